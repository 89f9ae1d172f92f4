//! The replay that notes where each block went and how much the pool held.

use memory_core_handles::{Block, Memory, MemoryDescriptor};
use memory_pool_alloc::Pool;
use memory_telemetry::{LiveBlock, Snapshot, TimeUnit, Timeline, Usage};

use super::streams::{self, Streams};
use crate::failure::excerpt;
use crate::progress;
use crate::trace::Trace;

#[derive(Default)]
pub(super) struct Observation {
    /// For each block of the trace; `None` if it was refused.
    pub(super) addresses: Vec<Option<usize>>,
    pub(super) peak_live_bytes: u64,
    pub(super) peak_reserved_bytes: u64,
    pub(super) failures: u64,
    pub(super) first_failure: Option<String>,
    /// How many events lead up to the peak.
    peak_events: usize,
    reserved_at_peak: Option<u64>,
    timeline: Timeline,
}

impl Observation {
    /// `with_history` asks the pool for its figures after every event, as a snapshot needs.
    pub(super) fn of(
        trace: &Trace,
        streams: &Streams,
        pool: &Memory<Pool>,
        with_history: bool,
    ) -> Self {
        let mut seen = Self {
            addresses: vec![None; trace.blocks.len()],
            timeline: Timeline::new(TimeUnit::Events),
            ..Self::default()
        };
        let mut slots: Vec<Option<Block>> = (0..trace.slots).map(|_| None).collect();
        let mut live = 0;
        let bar = progress::bar("replaying", trace.events.len() as u64);
        for (position, &event) in bar.wrap_iter(trace.events.iter()).enumerate() {
            let traced = trace.block(event);
            let slot = &mut slots[traced.slot as usize];
            let stream = streams.of(event);
            if event.is_free {
                if let Some(block) = slot.take() {
                    streams::free(block, stream);
                    live -= traced.bytes;
                }
            } else {
                match pool.alloc_with(streams::request(traced.bytes as usize, stream)) {
                    Ok(block) => {
                        live += traced.bytes;
                        *slot = Some(block);
                    }
                    Err(error) => {
                        seen.failures += 1;
                        seen.first_failure.get_or_insert_with(|| {
                            format!("id {}: {error}", excerpt(trace.id(event.block)))
                        });
                    }
                }
                seen.addresses[event.block as usize] = slot.as_ref().map(Block::addr);
            }
            let reserved = with_history.then(|| pool.stats().reserved_bytes as u64);
            seen.timeline.record(position as u64 + 1, live, reserved);
            if live > seen.peak_live_bytes {
                (
                    seen.peak_live_bytes,
                    seen.peak_events,
                    seen.reserved_at_peak,
                ) = (live, position + 1, reserved);
            }
        }
        seen.peak_reserved_bytes = pool.stats().peak_reserved_bytes as u64;
        seen
    }

    /// What was live at the peak, with the peaks, totals and history of the whole run.
    pub(super) fn snapshot(&self, trace: &Trace) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let mut labels = vec![Usage::default(); trace.labels.len()];
        let mut live_at_peak = vec![None; trace.slots];
        for (position, &event) in trace.events.iter().enumerate() {
            let (traced, address) = (trace.block(event), self.addresses[event.block as usize]);
            if position < self.peak_events {
                live_at_peak[traced.slot as usize] =
                    address.filter(|_| !event.is_free).zip(Some(traced));
            }
            for usage in [&mut snapshot.usage, &mut labels[traced.label as usize]] {
                match (address, event.is_free) {
                    (None, is_free) => usage.failed_allocations += u64::from(!is_free),
                    (Some(_), true) => usage.live_bytes -= traced.bytes,
                    (Some(_), false) => {
                        usage.live_bytes += traced.bytes;
                        usage.peak_bytes = usage.peak_bytes.max(usage.live_bytes);
                        usage.total_bytes = usage.total_bytes.saturating_add(traced.bytes);
                        usage.allocations += 1;
                    }
                }
            }
        }

        // So far `live_bytes` is that of the end of the run.
        labels
            .iter_mut()
            .chain([&mut snapshot.usage])
            .for_each(|usage| usage.live_bytes = 0);
        for (address, traced) in live_at_peak.into_iter().flatten() {
            for usage in [&mut snapshot.usage, &mut labels[traced.label as usize]] {
                usage.live_bytes += traced.bytes;
                usage.live_blocks += 1;
            }
            let mut block = LiveBlock::default();
            (block.address, block.bytes) = (address as u64, traced.bytes);
            block.label.clone_from(&trace.labels[traced.label as usize]);
            snapshot.blocks.push(block);
        }
        snapshot.blocks.sort_by_key(|block| block.address);
        snapshot.labels = trace
            .labels
            .iter()
            .cloned()
            .zip(labels)
            .filter(|(_, usage)| *usage != Usage::default())
            .collect();
        snapshot.reserved_bytes = self.reserved_at_peak;
        snapshot.peak_reserved_bytes = Some(self.peak_reserved_bytes);
        snapshot.timeline = self.timeline.clone();
        snapshot
    }
}
