//! Checks events as they are read, whatever their format, and gathers them into a trace.

use std::collections::HashMap;
use std::num::NonZeroU32;

use memory_core_handles::internal::ByteSize;

use super::events::{Event, Trace, TracedBlock};
use crate::failure::excerpt;

const MAX_EVENTS: usize = 50_000_000;
const MAX_BLOCK_BYTES: u64 = 1 << 44;
const MAX_ID_BYTES: usize = 64;
const MAX_LABELS: usize = 65_535;
const MAX_LABEL_BYTES: usize = 4096;
const OVERFLOW: &str = "the live bytes overflow 64 bits";
const EARLIER: &str = "allocated before the recording";

pub(super) struct Builder {
    trace: Trace,
    /// What the file's positions are called: "line" or "entry".
    unit: &'static str,
    /// The allocation of each live id, and where it is in the file.
    live: HashMap<Box<str>, (Event, u64)>,
    streams: HashMap<Box<str>, NonZeroU32>,
    labels: HashMap<String, u32>,
    vacant_slots: Vec<u32>,
    live_bytes: u64,
    /// The allocations from before the recording, which go in front of the file's own events.
    earlier: Vec<Event>,
    failed_requests: usize,
}

impl Builder {
    pub(super) fn new(format: String, unit: &'static str) -> Self {
        Self {
            trace: Trace {
                format,
                labels: vec![String::new()],
                ..Trace::default()
            },
            unit,
            live: HashMap::new(),
            streams: HashMap::new(),
            labels: HashMap::new(),
            vacant_slots: Vec::new(),
            live_bytes: 0,
            earlier: Vec::new(),
            failed_requests: 0,
        }
    }

    /// An empty `label` or `stream` stands for none.
    pub(super) fn allocate(
        &mut self,
        id: &str,
        bytes: u64,
        label: &str,
        stream: &str,
        position: u64,
    ) -> Result<(), String> {
        let slot = self.vacant_slots.pop();
        let event = self.add_block(id, bytes, label, stream, position, slot)?;
        self.trace.peak_live_bytes = self.trace.peak_live_bytes.max(self.live_bytes);
        self.push(event)
    }

    /// Adds a block that has been live since before the first event. No event so far has its id.
    pub(super) fn allocate_earlier(
        &mut self,
        id: &str,
        bytes: u64,
        label: Option<&str>,
        stream: &str,
    ) -> Result<(), String> {
        // A vacant slot has been used since then, so it takes a new one.
        let event = self.add_block(id, bytes, label.unwrap_or(EARLIER), stream, 0, None)?;
        let peak = self.trace.peak_live_bytes.checked_add(bytes);
        self.trace.peak_live_bytes = peak.ok_or(OVERFLOW)?;
        self.check_length()?;
        self.earlier.push(event);
        Ok(())
    }

    /// Adds a request that the program was refused. The program never had the block, so it is
    /// freed at once.
    pub(super) fn failed_request(
        &mut self,
        bytes: u64,
        label: &str,
        stream: &str,
        position: u64,
    ) -> Result<(), String> {
        self.failed_requests += 1;
        let id = format!("failed at {} {position}", self.unit);
        // An absurd size is a common cause of failure, and no reason to refuse the file.
        self.allocate(&id, bytes.min(MAX_BLOCK_BYTES), label, stream, position)?;
        self.free(&id, None, stream)
    }

    pub(super) fn note(&mut self, note: String) {
        self.trace.notes.push(note);
    }

    fn add_block(
        &mut self,
        id: &str,
        bytes: u64,
        label: &str,
        stream: &str,
        position: u64,
        slot: Option<u32>,
    ) -> Result<Event, String> {
        if id.len() > MAX_ID_BYTES {
            return Err(format!(
                "id {} is longer than the limit of {MAX_ID_BYTES} bytes",
                excerpt(id)
            ));
        }
        if bytes > MAX_BLOCK_BYTES {
            return Err(format!(
                "a block of {bytes} bytes is above the limit of {} TiB",
                MAX_BLOCK_BYTES >> 40
            ));
        }
        if let Some((_, earlier)) = self.live.get(id) {
            let (id, unit) = (excerpt(id), self.unit);
            return Err(format!(
                "id {id} is reused while still live (allocated at {unit} {earlier})"
            ));
        }
        self.live_bytes = self.live_bytes.checked_add(bytes).ok_or(OVERFLOW)?;
        let label = self.label(label);
        // `MAX_EVENTS` keeps the counts of blocks and slots within 32 bits.
        let event = Event {
            block: self.trace.blocks.len() as u32,
            is_free: false,
            stream: self.stream(stream),
        };
        let trace = &mut self.trace;
        let slot = slot.unwrap_or(trace.slots as u32);
        trace.slots = trace.slots.max(slot as usize + 1);
        trace.ids += id;
        trace.blocks.push(TracedBlock {
            bytes,
            slot,
            label,
            id_end: trace.ids.len(),
        });
        self.live.insert(id.into(), (event, position));
        Ok(event)
    }

    /// `bytes`, where the file repeats the size, must be that of the allocation.
    pub(super) fn free(
        &mut self,
        id: &str,
        bytes: Option<u64>,
        stream: &str,
    ) -> Result<(), String> {
        let Some((allocation, position)) = self.live.remove(id) else {
            let was_live =
                (0..self.trace.blocks.len() as u32).any(|block| self.trace.id(block) == id);
            let id = excerpt(id);
            return Err(if was_live {
                format!("double free of id {id}")
            } else {
                format!("free of unknown id {id}, which was never allocated")
            });
        };
        let allocated = self.trace.block(allocation);
        if let Some(bytes) = bytes.filter(|&bytes| bytes != allocated.bytes) {
            return Err(format!(
                "id {} is freed with {bytes} bytes but was allocated with {} at {} {position}",
                excerpt(id),
                allocated.bytes,
                self.unit
            ));
        }
        self.live_bytes -= allocated.bytes;
        self.vacant_slots.push(allocated.slot);
        let stream = self.stream(stream);
        self.push(Event {
            block: allocation.block,
            is_free: true,
            stream: stream.filter(|_| stream != allocation.stream),
        })
    }

    pub(super) fn finish(mut self) -> Trace {
        if !self.earlier.is_empty() {
            let sizes = self.earlier.iter().map(|&it| self.trace.block(it).bytes);
            let bytes = ByteSize(sizes.sum::<u64>() as usize);
            let blocks = counted(self.earlier.len(), "block");
            self.note(format!(
                "rebuilt {blocks} ({bytes}) from before the recording"
            ));
        }
        if self.failed_requests > 0 {
            let requests = counted(self.failed_requests, "request");
            self.note(format!(
                "the program was refused {requests}; each is tried, and freed at once if granted"
            ));
        }
        self.trace.events.splice(..0, self.earlier);
        self.trace
    }

    fn push(&mut self, event: Event) -> Result<(), String> {
        self.check_length()?;
        self.trace.events.push(event);
        Ok(())
    }

    fn check_length(&self) -> Result<(), String> {
        if self.trace.events.len() + self.earlier.len() == MAX_EVENTS {
            return Err(format!("more than the limit of {MAX_EVENTS} events"));
        }
        Ok(())
    }

    fn stream(&mut self, name: &str) -> Option<NonZeroU32> {
        if name.is_empty() {
            return None;
        }
        if let Some(&number) = self.streams.get(name) {
            return Some(number);
        }
        // `MAX_EVENTS` keeps the count within 32 bits.
        let number = NonZeroU32::MIN.saturating_add(self.trace.streams as u32);
        self.trace.streams += 1;
        self.streams.insert(name.into(), number);
        Some(number)
    }

    /// Labels only name things in a report, so past their limits they are cut or left out rather
    /// than making the trace unusable.
    fn label(&mut self, text: &str) -> u32 {
        let text = &text[..text.floor_char_boundary(MAX_LABEL_BYTES)];
        if let Some(&index) = self.labels.get(text) {
            return index;
        }
        if text.is_empty() || self.labels.len() == MAX_LABELS {
            return 0;
        }
        let index = self.trace.labels.len() as u32;
        self.trace.labels.push(text.to_owned());
        self.labels.insert(text.to_owned(), index);
        index
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
