//! Freed blocks that work on a stream may still be using.

use memory_core::{Fence, Result, Stream};

use super::table::Ticket;

/// How many of the latest batches are searched, which keeps each call constant in time.
const SEARCHED: usize = 64;

/// Blocks freed on the same streams. One fence, recorded only when they are needed, covers all.
pub(super) struct Batch {
    pub(super) streams: Vec<Stream>,
    pub(super) tickets: Vec<Ticket>,
    fence: Option<Fence>,
}

impl Batch {
    /// The fence behind its blocks, recorded now if there is none.
    pub(super) fn fence(&mut self) -> Result<Fence> {
        if let Some(fence) = &self.fence {
            return Ok(fence.clone());
        }
        let fence = fence_behind(&self.streams)?;
        Ok(self.fence.insert(fence).clone())
    }

    fn is_only_on(&self, stream: &Stream) -> bool {
        matches!(&self.streams[..], [only] if only == stream)
    }
}

pub(super) fn fence_behind(streams: &[Stream]) -> Result<Fence> {
    let fences: Result<Vec<Fence>> = streams.iter().map(Stream::record).collect();
    fences.map(Fence::all)
}

/// Nothing here drops a fence or the last handle of a stream, since it runs under the pool's lock.
#[derive(Default)]
pub(super) struct Waiting(pub(super) Vec<Batch>);

impl Waiting {
    fn latest(&mut self) -> impl Iterator<Item = &mut Batch> {
        self.0.iter_mut().rev().take(SEARCHED)
    }

    pub(super) fn add(&mut self, ticket: Ticket, streams: &[Stream]) {
        let open = |batch: &&mut Batch| batch.fence.is_none() && batch.streams == streams;
        if let Some(batch) = self.latest().find(open) {
            return batch.tickets.push(ticket);
        }
        self.0.push(Batch {
            streams: streams.to_vec(),
            tickets: vec![ticket],
            fence: None,
        });
    }

    /// How many blocks no stream but `stream` is using.
    pub(super) fn count_on(&mut self, stream: &Stream) -> usize {
        self.latest()
            .filter(|batch| batch.is_only_on(stream))
            .map(|batch| batch.tickets.len())
            .sum()
    }

    /// One of the blocks that [`count_on`](Self::count_on) counts.
    pub(super) fn take_on(&mut self, stream: &Stream) -> Option<Ticket> {
        let (age, ticket) = self
            .latest()
            .enumerate()
            .filter(|(_, batch)| batch.is_only_on(stream))
            .find_map(|(age, batch)| Some((age, batch.tickets.pop()?)))?;
        let at = self.0.len() - 1 - age;
        if self.0[at].tickets.is_empty() && self.0[at].fence.is_none() {
            self.0.remove(at);
        }
        Some(ticket)
    }
}
