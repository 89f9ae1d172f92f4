//! Every live range, one by one.

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use memory_core_handles::internal::{ForeignCalls, lock, stream_id};
use memory_core_handles::{Label, Result, Stream};

use super::counters::Counters;
use super::recording::{Recording, Row};
use crate::report::LiveBlock;

/// The standard library captures and prints every backtrace under one lock.
static BACKTRACES: ForeignCalls = ForeignCalls::new();

/// Counters and recording are updated under its lock, so that both see one order of events and a
/// replay reaches the very same peak.
#[derive(Default)]
pub(super) struct LiveRanges {
    backtraces: bool,
    recording: Option<Recording>,
    ranges: Mutex<Ranges>,
}

#[derive(Default)]
struct Ranges {
    by_address: BTreeMap<usize, Entry>,
    last_id: u64,
}

#[derive(Clone)]
struct Entry {
    id: u64,
    size: usize,
    label: Label,
    since: Instant,
    backtrace: Option<Arc<Backtrace>>,
}

/// The record of a block that is being resized, whose addresses another thread may get meanwhile.
/// It goes back on drop.
pub(super) struct SetAside<'a> {
    list: &'a LiveRanges,
    addr: usize,
    entry: Option<Entry>,
}

impl SetAside<'_> {
    pub(super) fn free(mut self, counters: &Counters, stream: Option<&Stream>) {
        if let Some(entry) = self.entry.take() {
            let _in_order = lock(&self.list.ranges);
            self.list.record("free", &entry, stream);
            counters.freed(entry.label, entry.size, 1);
        }
    }
}

impl Drop for SetAside<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            lock(&self.list.ranges).by_address.insert(self.addr, entry);
        }
    }
}

impl LiveRanges {
    pub(super) fn new(backtraces: bool, recording: Option<Recording>) -> Self {
        Self {
            backtraces,
            recording,
            ranges: Mutex::default(),
        }
    }

    pub(super) fn add(
        &self,
        counters: &Counters,
        addr: usize,
        size: usize,
        label: Label,
        stream: Option<&Stream>,
    ) {
        let capture = || BACKTRACES.run(Backtrace::force_capture).map(Arc::new);
        let backtrace = self.backtraces.then(capture).flatten();
        let entry = Entry {
            id: 0,
            size,
            label,
            since: Instant::now(),
            backtrace,
        };
        {
            let mut ranges = lock(&self.ranges);
            self.insert(&mut ranges, addr, entry, stream);
            counters.allocated(label, size);
        }
        self.recording.iter().for_each(Recording::write_if_due);
    }

    pub(super) fn set_aside(&self, addr: usize) -> SetAside<'_> {
        SetAside {
            list: self,
            addr,
            entry: lock(&self.ranges).by_address.remove(&addr),
        }
    }

    /// Removes a range, which for pages may cover several entries or a part of one.
    pub(super) fn remove(
        &self,
        counters: &Counters,
        addr: usize,
        size: usize,
        stream: Option<&Stream>,
    ) {
        let end = addr + size;
        let mut ranges = lock(&self.ranges);
        while let Some((&start, entry)) = ranges.by_address.range(..end).next_back()
            && start + entry.size > addr
            && let Some(entry) = ranges.by_address.remove(&start)
        {
            self.record("free", &entry, stream);
            let (mut bytes, mut blocks) = (entry.size, 1);
            for rest in [start..addr, end..start + entry.size]
                .into_iter()
                .filter(|rest| !rest.is_empty())
            {
                (bytes, blocks) = (bytes - rest.len(), blocks - 1);
                self.insert(
                    &mut ranges,
                    rest.start,
                    Entry {
                        size: rest.len(),
                        ..entry.clone()
                    },
                    None,
                );
            }
            counters.freed(entry.label, bytes, blocks);
        }
        drop(ranges);
        self.recording.iter().for_each(Recording::write_if_due);
    }

    fn insert(&self, ranges: &mut Ranges, addr: usize, entry: Entry, stream: Option<&Stream>) {
        ranges.last_id += 1;
        let entry = Entry {
            id: ranges.last_id,
            ..entry
        };
        self.record("alloc", &entry, stream);
        ranges.by_address.insert(addr, entry);
    }

    fn record(&self, event: &'static str, entry: &Entry, stream: Option<&Stream>) {
        if let Some(recording) = &self.recording {
            recording.push(Row {
                event,
                id: entry.id,
                bytes: entry.size,
                label: entry.label,
                stream: stream.map(stream_id),
            });
        }
    }

    pub(super) fn is_recorded(&self) -> bool {
        self.recording.is_some()
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.recording.as_ref().map_or(Ok(()), Recording::flush)
    }

    pub(super) fn blocks(&self) -> Vec<LiveBlock> {
        // Putting names to a backtrace reads files, so it waits until the lock is released.
        let entries = lock(&self.ranges).by_address.clone();
        let now = Instant::now();
        let block = |(address, entry): (usize, Entry)| LiveBlock {
            address: address as u64,
            bytes: entry.size as u64,
            label: entry.label.to_string(),
            age: Some(now - entry.since),
            backtrace: (entry.backtrace).and_then(|calls| BACKTRACES.run(|| calls.to_string())),
        };
        entries.into_iter().map(block).collect()
    }
}
