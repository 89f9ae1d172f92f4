//! A paged key-value cache in which sequences share the blocks of a common prefix.
//!
//! Run it with `cargo run -p memory-pool --example paged_kv_cache`. On a GPU only the backend
//! changes: the block table and `pool.base()` are what a paged-attention kernel takes.

use std::collections::HashMap;

use memory_core::prelude::*;
use memory_core::{DType, Result, Tensor};
use memory_host::HostBackend;
use memory_pool::{PoolBlock, ReservedBlock, SharedPoolBlock, TensorBlockPool, gather};

const TOKENS_PER_BLOCK: usize = 16;
const WIDTH: usize = 64;
const POOL_BLOCKS: usize = 48;

/// Stands in for the model: the keys and values of the last token depend on every token so far.
fn attend(tokens: &[u32]) -> [f32; WIDTH] {
    let state = tokens.iter().fold(1u32, |state, &token| {
        (state ^ token).wrapping_mul(0x9E37_79B1).rotate_left(7)
    });
    std::array::from_fn(|channel| (state % 100_003) as f32 + channel as f32)
}

#[derive(Default)]
struct Sequence {
    tokens: Vec<u32>,
    full: Vec<SharedPoolBlock>,
    filling: Option<PoolBlock>,
    /// Set aside on admission, so that a running sequence never runs out of memory.
    reserved: Vec<ReservedBlock>,
}

struct Cache {
    pool: TensorBlockPool,
    /// Full blocks by all the tokens up to their end, with when each was last used.
    prefixes: HashMap<Vec<u32>, (SharedPoolBlock, u64)>,
    clock: u64,
    reused_tokens: usize,
    evicted_blocks: usize,
}

impl Cache {
    /// Starts a sequence that will be at most `length` tokens long.
    fn admit(&mut self, prompt: &[u32], length: usize) -> Result<Sequence> {
        let mut sequence = Sequence::default();
        self.clock += 1;
        for end in (TOKENS_PER_BLOCK..=prompt.len()).step_by(TOKENS_PER_BLOCK) {
            let Some((block, used)) = self.prefixes.get_mut(&prompt[..end]) else {
                break;
            };
            *used = self.clock;
            sequence.full.push(block.clone());
        }
        let needed = length.div_ceil(TOKENS_PER_BLOCK) - sequence.full.len();
        while self.pool.stats().free_blocks < needed && self.evict() {}
        sequence.reserved = self.pool.reserve("chat", needed)?;

        let (known, new) = prompt.split_at(sequence.full.len() * TOKENS_PER_BLOCK);
        self.reused_tokens += known.len();
        sequence.tokens.extend(known);
        new.iter()
            .try_for_each(|&token| self.append(&mut sequence, token))?;
        Ok(sequence)
    }

    /// Frees the stalest block that no sequence holds; of a chain, the end goes first.
    fn evict(&mut self) -> bool {
        let idle = self
            .prefixes
            .iter()
            .filter(|(_, (block, _))| block.ref_count() == 1);
        let stalest = idle.min_by_key(|(tokens, (_, used))| (*used, usize::MAX - tokens.len()));
        let Some(tokens) = stalest.map(|(tokens, _)| tokens.clone()) else {
            return false;
        };
        self.evicted_blocks += 1;
        self.prefixes.remove(&tokens).is_some()
    }

    fn append(&mut self, sequence: &mut Sequence, token: u32) -> Result<()> {
        let row = sequence.tokens.len() % TOKENS_PER_BLOCK;
        sequence.tokens.push(token);
        let mut block = sequence.filling.take().unwrap_or_else(|| {
            let reserved = sequence.reserved.pop();
            reserved.expect("the length was given on admission").alloc()
        });
        let rows = Tensor::new(&mut block, DType::F32, &[TOKENS_PER_BLOCK, WIDTH])?;
        copy(
            &attend(&sequence.tokens),
            &mut rows.select(0, row)?.data_mut()?,
        )?;
        if row + 1 < TOKENS_PER_BLOCK {
            sequence.filling = Some(block);
        } else {
            let block = block.freeze();
            self.prefixes
                .insert(sequence.tokens.clone(), (block.clone(), self.clock));
            sequence.full.push(block);
        }
        Ok(())
    }
}

/// Gathers the full blocks of a sequence and compares them with a run that had no cache.
fn verify(sequence: &Sequence) -> Result<()> {
    let mut rows = vec![[0f32; WIDTH]; sequence.full.len() * TOKENS_PER_BLOCK];
    gather(&sequence.full, &mut rows)?;
    for (at, row) in rows.iter().enumerate() {
        assert_eq!(*row, attend(&sequence.tokens[..=at]), "token {at}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let block_size = TOKENS_PER_BLOCK * WIDTH * size_of::<f32>();
    let mut cache = Cache {
        pool: TensorBlockPool::new(HostBackend::new(), block_size, POOL_BLOCKS)?,
        prefixes: HashMap::new(),
        clock: 0,
        reused_tokens: 0,
        evicted_blocks: 0,
    };
    // Unshared, one batch would need 8 × 14 blocks, more than twice the pool.
    let system_prompt = 0..160;
    let mut prompt_tokens = 0;
    for batch in 0..5 {
        let mut running = Vec::new();
        for user in batch * 8 + 1..=batch * 8 + 8 {
            let question = user * 1000..user * 1000 + 20;
            let prompt: Vec<u32> = system_prompt.clone().chain(question).collect();
            prompt_tokens += prompt.len();
            running.push(cache.admit(&prompt, prompt.len() + 40)?);
        }
        for step in 0..40 {
            for sequence in &mut running {
                cache.append(sequence, step)?;
            }
        }
        running.iter().try_for_each(verify)?;
        let table: Vec<u64> = running[7].full.iter().map(SharedPoolBlock::id).collect();
        println!("batch {batch}: the last sequence's block table is {table:?}");
    }

    println!(
        "{} of {prompt_tokens} prompt tokens came from the cache; {} blocks were evicted",
        cache.reused_tokens, cache.evicted_blocks
    );
    assert_eq!(cache.reused_tokens, 39 * system_prompt.len());
    cache.prefixes.clear();
    assert_eq!(cache.pool.stats().free_blocks, POOL_BLOCKS);
    Ok(())
}
