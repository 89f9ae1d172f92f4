//! Finding the allocations that a set of blocks owns between them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::Block;
use crate::{Backend, Error, MemoryDescriptor, Result, Stream};

/// An allocation that nothing but the given blocks can reach.
#[derive(Debug)]
pub struct OwnedAllocation<'a> {
    /// Where it goes when it is freed.
    pub backend: &'a dyn Backend,
    /// The bytes that were asked for.
    pub range: Range<usize>,
    /// Those of all its pieces, including the ones that have been dropped.
    pub streams: Vec<Stream>,
}

/// The allocations behind `blocks` that are not empty, each once. Fails if a block is a piece, and
/// another piece of the same allocation lives elsewhere.
pub fn owned_allocations<'a>(
    blocks: &'a [Block],
    operation: &'static str,
) -> Result<Vec<OwnedAllocation<'a>>> {
    let describe = |block: &'a Block| OwnedAllocation {
        backend: &*block.state.backend,
        range: block.addr()..block.addr() + block.size(),
        streams: block.streams.to_vec(),
    };
    let mut owned = Vec::new();
    let mut split: HashMap<*const Block, (&Arc<Block>, Vec<&Block>)> = HashMap::new();
    for block in blocks {
        let Some(whole) = &*block.whole else {
            owned.push(describe(block));
            continue;
        };
        let (_, pieces) = (split.entry(Arc::as_ptr(whole))).or_insert((whole, Vec::new()));
        pieces.push(block);
    }
    for (whole, pieces) in split.into_values() {
        if Arc::strong_count(whole) != pieces.len() {
            let detail = format!("a piece of the block at {:#x} is missing", whole.addr());
            return Err(Error::invalid(operation, detail));
        }
        // A piece that another thread dropped gave its streams to the whole before its count went.
        fence(Ordering::Acquire);
        let mut allocation = describe(whole);
        (allocation.streams).extend(pieces.iter().flat_map(|piece| piece.streams.to_vec()));
        owned.push(allocation);
    }
    owned.retain(|allocation| !allocation.range.is_empty());
    Ok(owned)
}
