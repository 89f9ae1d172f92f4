//! Requests as lists of blocks, and a seeded workload for when there is no trace.

use std::ops::Range;

use super::pattern::mix;

/// The requests that a key-value cache serves, each a list of blocks.
#[derive(Debug, Default, Eq)]
pub struct Workload {
    /// The block of every access. Blocks are numbered in the order of their first access.
    pub(crate) accesses: Vec<u32>,
    /// Where each request ends in `accesses`.
    pub(crate) ends: Vec<usize>,
    pub(crate) blocks: usize,
    /// For each block, a key that depends only on the id that the file gave it.
    pub(crate) keys: Vec<u128>,
}

/// Equal workloads have the same requests, whatever ids their files used.
impl PartialEq for Workload {
    fn eq(&self, other: &Self) -> bool {
        self.requests().eq(other.requests())
    }
}

impl Workload {
    /// The blocks of each request. They are numbered from zero in the order of their first access,
    /// whatever ids the file gave them.
    pub fn requests(&self) -> impl Iterator<Item = &[u32]> {
        (0..).map_while(|index| Some(&self.accesses[self.request(index)?]))
    }

    pub(crate) fn request(&self, index: usize) -> Option<Range<usize>> {
        let end = *self.ends.get(index)?;
        Some(index.checked_sub(1).map_or(0, |last| self.ends[last])..end)
    }

    /// Conversations that begin with one system prompt and grow turn by turn. A turn reads all of
    /// its conversation so far, and recent conversations are the likeliest to go on.
    pub(crate) fn generated() -> Self {
        const REQUESTS: usize = 3000;
        const PROMPT: u32 = 2;
        const LONGEST: usize = 48;
        let mut draws = (0..).map(mix);
        let mut below = |bound: usize| draws.next().unwrap_or(0) as usize / 256 % bound;
        let mut workload = Self::default();
        let mut conversations: Vec<Vec<u32>> = Vec::new();
        let mut blocks = PROMPT;
        for _ in 0..REQUESTS {
            let reach = 1 << below(11);
            let resumed = conversations.len().checked_sub(1 + below(reach));
            let mut turn = match resumed {
                Some(index) if below(2) == 0 && conversations[index].len() < LONGEST => {
                    conversations.remove(index)
                }
                _ => (0..PROMPT).collect(),
            };
            let first = blocks;
            blocks += 1 + below(12) as u32;
            turn.extend(first..blocks);
            workload.accesses.extend(&turn);
            workload.ends.push(workload.accesses.len());
            conversations.push(turn);
        }
        workload.blocks = blocks as usize;
        // Beyond the ids of any file.
        workload.keys = (0..blocks)
            .map(|block| 1 << 64 | u128::from(block))
            .collect();
        workload
    }
}
