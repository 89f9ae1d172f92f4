//! From a range of addresses to the bytes behind it, with every check on the way.

use super::store::{CHUNK, Store};
use super::{Access, Driver, Handle, Kind};
use crate::error::{Error, Result};
use crate::os;
use crate::report::refuse;

/// What a piece of work reads or writes.
pub(super) enum Place {
    Host(usize),
    /// Consecutive pieces, as (store, offset in it, length).
    Device(Vec<(Store, usize, usize)>),
}

/// Who touches the memory. A copy engine reaches other devices unaided; a kernel does not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Agent {
    CopyEngine,
    Kernel,
}

impl Place {
    /// A private copy of host memory, like the one a driver stages pageable memory in.
    pub(super) fn snapshot(address: usize, len: usize) -> Self {
        let copy = Place::Device(vec![(Store::default(), 0, len)]);
        copy.update(len, |at, bytes| os::read_host(address + at, bytes));
        copy
    }

    pub(super) fn read(&self, at: usize, into: &mut [u8]) {
        match self {
            Place::Host(address) => os::read_host(address + at, into),
            Place::Device(pieces) => {
                each_piece(pieces, at, into.len(), |store, offset, from, to| {
                    store.lock().read(offset, &mut into[from..to]);
                })
            }
        }
    }

    /// Overwrites the first `len` bytes, a chunk at a time, with what `make` gives for each offset.
    pub(super) fn update(&self, len: usize, mut make: impl FnMut(usize, &mut [u8])) {
        let mut buffer = vec![0; len.min(CHUNK)];
        for at in (0..len).step_by(CHUNK) {
            let bytes = &mut buffer[..CHUNK.min(len - at)];
            make(at, bytes);
            match self {
                Place::Host(address) => os::write_host(address + at, bytes),
                Place::Device(pieces) => {
                    each_piece(pieces, at, bytes.len(), |store, offset, from, to| {
                        store.lock().write(offset, &bytes[from..to]);
                    })
                }
            }
        }
    }
}

/// Visits what `at..at + len` covers: each store, the offset in it, and its share of `0..len`.
fn each_piece(
    pieces: &[(Store, usize, usize)],
    at: usize,
    len: usize,
    mut visit: impl FnMut(&Store, usize, usize, usize),
) {
    let mut start = 0;
    for (store, offset, piece) in pieces {
        let (from, to) = (at.max(start), (at + len).min(start + piece));
        if from < to {
            visit(store, offset + from - start, from - at, to - at);
        }
        start += piece;
    }
}

impl Driver {
    pub(super) fn resolve(
        &self,
        stream: Handle,
        agent: Agent,
        address: usize,
        len: usize,
        need: Access,
    ) -> Result<Place> {
        let bad = |why: &str| {
            refuse(
                Error::InvalidValue,
                format!("{why}: {len} bytes at {address:#x}"),
            )
        };
        let Some(found) = self.find(address) else {
            return if self.was_freed(address) {
                Err(bad("use after free"))
            } else if agent == Agent::Kernel || !os::is_mapped(address, len) {
                Err(bad("not memory that the device can reach"))
            } else {
                Ok(Place::Host(address))
            };
        };
        if len > found.range().end - address {
            return Err(bad("out of range"));
        }
        if found.read_only && need == Access::ReadWrite {
            return Err(bad("no access"));
        }
        if found.kind.cpu_may_touch() {
            return Ok(Place::Host(address));
        }
        let context = &self.contexts[&self.streams[&stream].context];
        if found.kind != Kind::Reserved {
            let near = found.device == context.device || context.peers.contains(&found.device);
            if agent == Agent::Kernel && !near {
                return Err(bad("no access to another device's memory"));
            }
            return Ok(Place::Device(vec![(
                found.store.clone(),
                address - found.start,
                len,
            )]));
        }
        let (mut pieces, mut at) = (Vec::new(), address);
        while at < address + len {
            let (start, mapping) = self.mapping_at(at).ok_or_else(|| bad("not mapped"))?;
            let physical = &self.physicals[&mapping.physical];
            let allows = |device| {
                mapping
                    .access
                    .get(&device)
                    .is_some_and(|&granted| granted >= need)
            };
            if !(allows(context.device) || agent == Agent::CopyEngine && allows(physical.device)) {
                return Err(bad("no access"));
            }
            let end = (start + mapping.len).min(address + len);
            pieces.push((physical.store.clone(), at - start, end - at));
            at = end;
        }
        Ok(Place::Device(pieces))
    }
}
