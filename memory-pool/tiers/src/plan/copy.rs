//! The copy of one buffer between tiers, and what its start and its end do to the state.

use memory_core_handles::internal::stream_id;
use memory_core_handles::{Error, ErrorKind, Stream, StreamSet};

use crate::state::{Id, Motion, State};

/// What to do about a checksum on the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checksum {
    Ignore,
    Take,
    Expect(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) tier: usize,
    pub(crate) addr: usize,
}

/// The copy of one buffer, whose range at the destination has been taken.
pub(crate) struct BufferCopy {
    pub(super) id: Id,
    /// Those of its job's streams that came from this buffer.
    pub(super) stream_ids: Vec<usize>,
    pub(crate) from: Place,
    pub(crate) to: Place,
    pub(crate) size: usize,
    /// The bytes to copy. To and from a disk they include the padding that both sides have.
    pub(crate) len: usize,
    pub(crate) checksum: Checksum,
    /// The checksum, once it has been copied.
    pub(crate) outcome: Option<Result<u32, Error>>,
}

impl BufferCopy {
    /// Begins to copy the primary of `id`, and adds the streams that it must wait for to `streams`.
    pub(super) fn begin(
        state: &mut State,
        id: Id,
        to: Place,
        is_spill: bool,
        streams: &mut Vec<Stream>,
    ) -> Self {
        let (size, checksum) = (state.entries[id].size, state.entries[id].checksum);
        let source = state.entries[id].primary;
        let source = source.expect("a discarded buffer does not move");
        let [tier, target] = (state.tiers.get_disjoint_mut([source.tier(), to.tier]))
            .expect("a copy is between two tiers");
        let replica = &mut tier.replicas[source.slot()];
        let (addr, is_readable) = (replica.addr, replica.streams.is_empty());
        let stream_ids = take_streams(streams, &mut replica.streams);
        tier.victims.remove(source.slot());
        let footprint = tier.footprint(size);
        let copy = Self {
            id,
            stream_ids,
            from: Place {
                tier: source.tier(),
                addr,
            },
            to,
            size,
            len: match tier.layout.is_disk || target.layout.is_disk {
                true => footprint.min(target.footprint(size)),
                false => size,
            },
            checksum: match (tier.is_storage, target.is_storage) {
                (false, true) => Checksum::Take,
                (true, false) => Checksum::Expect(checksum),
                _ => Checksum::Ignore,
            },
            outcome: None,
        };
        (tier.in_flight, target.in_flight) = (tier.in_flight + 1, target.in_flight + 1);
        target.was_filled_by_fetch = !is_spill || tier.was_filled_by_fetch;
        let motion = if is_spill {
            tier.leaving += footprint;
            Motion::Spilling { is_readable }
        } else {
            tier.outgoing += footprint;
            state.failures.remove(&id);
            Motion::Fetching { to: to.tier as u8 }
        };
        state.edit(id, |entry| entry.motion = motion);
        copy
    }

    /// `failure` stands for the outcome of a copy that has none.
    pub(super) fn finish(mut self, state: &mut State, failure: Option<&Error>, is_spill: bool) {
        state.edit(self.id, |entry| entry.motion = Motion::None);
        let source = &mut state.tiers[self.from.tier];
        let footprint = source.footprint(self.size);
        *if is_spill {
            &mut source.leaving
        } else {
            &mut source.outgoing
        } -= footprint;
        source.in_flight -= 1;
        state.tiers[self.to.tier].in_flight -= 1;
        let outcome = self.outcome.take().or(failure.cloned().map(Err));
        match outcome.expect("a job that did not fail has made its copies") {
            Ok(checksum) => self.commit(state, checksum, is_spill),
            Err(error) => self.roll_back(state, error, is_spill),
        }
        if !state.free_if_unused(self.id) {
            state.touch(self.id);
        }
    }

    fn commit(&self, state: &mut State, checksum: u32, is_spill: bool) {
        let (id, from, to) = (self.id, self.from.tier, self.to.tier);
        let new = state.add_replica(id, to, self.to.addr);
        state.tiers[from].stats.bytes_out += self.len as u64;
        state.tiers[to].stats.bytes_in += self.len as u64;
        let entry = &mut state.entries[id];
        if self.checksum == Checksum::Take {
            entry.checksum = checksum;
        }
        let backup = entry.backup;
        if is_spill && entry.pins > 0 {
            // It was asked for while it was being spilled, so it stays, and is now clean.
            return match backup {
                None => state.set_backup(id, new),
                Some(_) => state.free(new),
            };
        }
        entry.origin = (!is_spill).then_some(from as u8);
        let old = state.edit(id, |entry| entry.primary.replace(new));
        let old = old.expect("nothing frees the source of a copy");
        if to < from && backup.is_none() {
            return state.set_backup(id, old);
        }
        if backup.is_some_and(|backup| backup.tier() <= to) {
            state.drop_backup(id);
        }
        state.free(old);
    }

    fn roll_back(&self, state: &mut State, error: Error, is_spill: bool) {
        let len = state.tiers[self.to.tier].footprint(self.size);
        state.give_back(self.to.tier, self.to.addr..self.to.addr + len);
        if error.kind() == ErrorKind::Corrupt {
            state.tiers[self.from.tier].stats.corrupt_reads += 1;
        } else {
            state.tiers[self.to.tier].stats.failed_copies += 1;
        }
        if is_spill {
            state.tiers[self.to.tier].close(error);
        } else if state.entries[self.id].pins > 0 {
            state.failures.insert(self.id, error);
        }
    }
}

/// Adds those of `more` that are not among `streams`.
pub(super) fn add_streams(streams: &mut Vec<Stream>, more: Vec<Stream>) {
    for stream in more {
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }
}

/// Moves a buffer's streams to those of a job, and returns their ids.
pub(super) fn take_streams(streams: &mut Vec<Stream>, from: &mut StreamSet) -> Vec<usize> {
    let taken = from.take();
    let ids = taken.iter().map(stream_id).collect();
    add_streams(streams, taken);
    ids
}
