//! The checked form that a trace of any format becomes.

use std::num::NonZeroU32;

/// A program's allocations and frees, in which every free matches an earlier allocation.
#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    /// Which kind of file it came from.
    pub(crate) format: String,
    pub(crate) events: Vec<Event>,
    /// One for each allocation.
    pub(crate) blocks: Vec<TracedBlock>,
    /// The first is empty, and stands for no label.
    pub(crate) labels: Vec<String>,
    /// How many different streams the file names.
    pub(crate) streams: usize,
    pub(crate) slots: usize,
    pub(crate) peak_live_bytes: u64,
    pub(super) notes: Vec<String>,
    /// Every block's id, end to end.
    pub(super) ids: String,
}

/// An allocation or a free, from [`Trace::events`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceEvent<'a> {
    /// Whether the block is freed, and not allocated.
    pub is_free: bool,
    /// An index below [`Trace::slots`] that no other block has while this one lives.
    pub slot: usize,
    /// The block's size.
    pub bytes: u64,
    /// The block's label, or empty text.
    pub label: &'a str,
    /// The stream that the file names, numbered from zero in order of appearance. A free has one
    /// only where it differs from that of the allocation.
    pub stream: Option<usize>,
}

/// The compact form of a [`TraceEvent`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Event {
    pub(crate) block: u32,
    pub(crate) is_free: bool,
    /// Counted from one, in order of appearance.
    pub(super) stream: Option<NonZeroU32>,
}

impl Event {
    /// The index of the stream that the file names. A free has one only where it differs from that
    /// of the allocation.
    pub(crate) fn stream(self) -> Option<usize> {
        self.stream.map(|number| number.get() as usize - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TracedBlock {
    pub(crate) bytes: u64,
    /// A small index that no other block has while this one lives, so that a replay needs no map.
    pub(crate) slot: u32,
    pub(crate) label: u32,
    pub(super) id_end: usize,
}

impl Trace {
    /// The events, in order. Blocks may still be live after the last.
    pub fn events(&self) -> impl ExactSizeIterator<Item = TraceEvent<'_>> {
        self.events.iter().map(|&event| {
            let block = self.block(event);
            TraceEvent {
                is_free: event.is_free,
                slot: block.slot as usize,
                bytes: block.bytes,
                label: &self.labels[block.label as usize],
                stream: event.stream(),
            }
        })
    }

    /// The length of a table that holds each live block at its [slot](TraceEvent::slot).
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The most bytes that are live at once if every request is granted.
    pub fn peak_live_bytes(&self) -> u64 {
        self.peak_live_bytes
    }

    /// What the reader rebuilt, assumed or left out, as sentences for people.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub(crate) fn block(&self, event: Event) -> TracedBlock {
        self.blocks[event.block as usize]
    }

    /// The id that the file gave to a block.
    pub(crate) fn id(&self, block: u32) -> &str {
        let block = block as usize;
        let start = block
            .checked_sub(1)
            .map_or(0, |previous| self.blocks[previous].id_end);
        &self.ids[start..self.blocks[block].id_end]
    }
}
