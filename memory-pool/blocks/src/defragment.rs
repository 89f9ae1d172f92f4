//! Emptying sparse chunks by moving their blocks into holes, the free slots of other chunks.
#![allow(unsafe_code)]

use std::mem;

use memory_core_handles::internal::is_live_hold;
use memory_core_handles::{Deadline, Result};
use memory_pool_staging::internal::copy_through_heap;

use super::maintenance::MaintenanceGuard;
use super::raw_block::RawBlock;
use super::records::{BlockState, FreeSlot};
use super::shared::{LINE, PoolTable, Shared};

/// The caller keeps the pool open.
pub(super) fn run(pool: &Shared) -> Result<usize> {
    let Some(_guard) = MaintenanceGuard::take(&pool.table, Deadline::NEVER) else {
        return Ok(0);
    };
    pool.collect_idle();
    let mut relocation = Relocation {
        pool,
        pairs: plan_moves(&mut pool.table.lock()),
        is_copied: false,
    };
    copy_through_heap(&mut relocation.pairs)?;
    relocation.is_copied = true;
    Ok(relocation.pairs.len())
}

/// Blocks with their holes. However the copy ends, a panic included, both go back to the table.
struct Relocation<'a> {
    pool: &'a Shared,
    pairs: Vec<(RawBlock, RawBlock)>,
    is_copied: bool,
}

impl Drop for Relocation<'_> {
    fn drop(&mut self) {
        let mut table = self.pool.table.lock();
        for (block, hole) in &self.pairs {
            let (mut block, mut hole) = (block.slot(), hole.slot());
            if self.is_copied {
                // The copy waited for the block's streams, so its old position is idle.
                mem::swap(&mut block.position, &mut hole.position);
                table.counts.moved += 1;
            }
            table.records.all()[block.id as usize].state = BlockState::Unpinned;
            table.unpinned_positions[block.id as usize] = block.position;
            table.records.push_idle(hole);
        }
        // The slots just emptied are allocated last, so that their chunks stay empty.
        table
            .records
            .edit_idle(|idle| idle.rotate_right(self.pairs.len()));
        drop(table);
        self.pool.waiters.wake(LINE);
    }
}

/// Pairs each block that is worth moving with a hole, and keeps both from everyone else.
fn plan_moves(table: &mut PoolTable) -> Vec<(RawBlock, RawBlock)> {
    if table.pending.is_capturing() {
        return Vec::new();
    }
    let mut movable: Vec<Vec<u32>> = vec![Vec::new(); table.chunks.len()];
    for (id, record) in (0..).zip(table.records.all()) {
        // A graph has the addresses of its blocks built in.
        let is_in_a_graph = table.capture_sets.contains_key(&id)
            || (table.unpinned_streams.get(&id)).is_some_and(|on| on.iter().any(is_live_hold));
        if record.state == BlockState::Unpinned && !is_in_a_graph {
            movable[table.unpinned_positions[id as usize].chunk as usize].push(id);
        }
    }
    let free = table.free_by_chunk();
    let blocks = |chunk: usize| table.chunks[chunk].as_ref().map_or(0, |chunk| chunk.blocks);
    // A chunk that is empty already can go as it is, so nothing moves into it.
    let mut receives: Vec<bool> = (0..free.len()).map(|at| free[at] < blocks(at)).collect();
    let in_use = || (0..free.len()).filter(|&at| receives[at]);
    let mut holes: usize = in_use().map(|at| free[at]).sum();
    let mut sources: Vec<usize> = in_use()
        .filter(|&at| free[at] + movable[at].len() == blocks(at))
        .collect();
    sources.sort_by_key(|&at| movable[at].len());

    let mut leaving = Vec::new();
    for source in sources {
        // Emptying a chunk loses its own holes and fills one elsewhere for each of its blocks.
        if let Some(left) = holes.checked_sub(blocks(source)) {
            (holes, receives[source]) = (left, false);
            leaving.append(&mut movable[source]);
        }
    }
    let holes: Vec<FreeSlot> = table.records.edit_idle(|idle| {
        idle.extract_if(.., |slot| receives[slot.position.chunk as usize])
            .take(leaving.len())
            .collect()
    });
    let pair = |(id, hole)| {
        table.records.all()[id as usize].state = BlockState::Moving;
        let block = table.unpinned_slot(id);
        // SAFETY: a moving block cannot be pinned or freed, the hole was idle and has left the free
        // list, and the pool is open. Both raw blocks are dropped before the maintenance guard is.
        let pair = unsafe { (RawBlock::new(table, block), RawBlock::new(table, hole)) };
        if let Some(streams) = table.unpinned_streams.get(&id) {
            pair.0.note_streams(streams);
        }
        pair
    };
    leaving.into_iter().zip(holes).map(pair).collect()
}
