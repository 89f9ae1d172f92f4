//! The ranges that are registered with an agent.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use memory_core_handles::internal::lock;
use memory_core_handles::{ErrorKind, NixlDescriptor, NixlMemType, Result};
use nixl_sys::{MemType, RegistrationHandle};

use super::error::{error, failure};
use super::file_rules::FileRules;

pub(super) fn mem_type(range: &NixlDescriptor) -> MemType {
    match range.mem_type {
        NixlMemType::Dram => MemType::Dram,
        NixlMemType::Vram => MemType::Vram,
        NixlMemType::Block => MemType::Block,
        NixlMemType::Object => MemType::Object,
        NixlMemType::File => MemType::File,
        _ => MemType::Unknown,
    }
}

/// A registration, which lasts until the table and every transfer have dropped it.
#[derive(Debug)]
pub(super) struct RegisteredRange {
    range: NixlDescriptor,
    pub(super) file: Option<FileRules>,
    /// Unset while NIXL is still pinning the memory.
    handle: OnceLock<RegistrationHandle>,
}

/// The class of memory, the device and the address.
type Key = (u8, u64, u64);

fn key(range: &NixlDescriptor, addr: u64) -> Key {
    (mem_type(range) as u8, range.device_id, addr)
}

/// Ranges never overlap, so the one found here for a buffer is the one that NIXL will use.
#[derive(Default)]
pub(super) struct Registrations(Mutex<BTreeMap<Key, Arc<RegisteredRange>>>);

/// The registration that starts last at or before `addr`, in the address space of `range`.
fn before<'a>(
    entries: &'a BTreeMap<Key, Arc<RegisteredRange>>,
    range: &NixlDescriptor,
    addr: u64,
) -> Option<&'a Arc<RegisteredRange>> {
    let mut candidates = entries.range(key(range, 0)..=key(range, addr));
    candidates.next_back().map(|(_, entry)| entry)
}

fn end(range: &NixlDescriptor) -> u64 {
    range.addr.saturating_add(range.size as u64)
}

impl Registrations {
    pub(super) fn register(&self, agent: &nixl_sys::Agent, range: &NixlDescriptor) -> Result<()> {
        let is_file = range.mem_type == NixlMemType::File;
        let entry = Arc::new(RegisteredRange {
            range: *range,
            file: is_file.then(|| FileRules::of(range)).transpose()?,
            handle: OnceLock::new(),
        });
        let mut entries = lock(&self.0);
        if before(&entries, range, end(range) - 1).is_some_and(|old| end(&old.range) > range.addr) {
            let detail = format!("{range:?} overlaps memory that is already registered");
            return Err(error(ErrorKind::InvalidInput, "register", detail));
        }
        entries.insert(key(range, range.addr), Arc::clone(&entry));
        drop(entries);
        match agent.register_memory(&*entry, None) {
            Ok(handle) => {
                entry.handle.get_or_init(|| handle);
                Ok(())
            }
            Err(cause) => {
                lock(&self.0).remove(&key(range, range.addr));
                let subject = format_args!("no plugin takes {range:?}");
                Err(failure("register", subject, &cause))
            }
        }
    }

    pub(super) fn deregister(&self, range: &NixlDescriptor) -> Result<()> {
        let key = key(range, range.addr);
        let mut entries = lock(&self.0);
        // Transfers take their clones under this lock.
        if entries
            .get(&key)
            .is_some_and(|it| Arc::strong_count(it) > 1)
        {
            let detail = format!("a transfer may still be using {range:?}");
            return Err(error(ErrorKind::Device, "deregister", detail));
        }
        let entry = entries.remove(&key);
        drop(entries);
        drop(entry);
        Ok(())
    }

    /// The registration that holds all of `range`.
    pub(super) fn find(&self, range: &NixlDescriptor) -> Option<Arc<RegisteredRange>> {
        before(&lock(&self.0), range, range.addr)
            .filter(|entry| entry.handle.get().is_some() && end(range) <= end(&entry.range))
            .cloned()
    }
}

impl nixl_sys::MemoryRegion for RegisteredRange {
    unsafe fn as_ptr(&self) -> *const u8 {
        std::ptr::with_exposed_provenance(self.range.addr as usize)
    }

    fn size(&self) -> usize {
        self.range.size
    }
}

impl nixl_sys::NixlDescriptor for RegisteredRange {
    fn mem_type(&self) -> MemType {
        mem_type(&self.range)
    }

    fn device_id(&self) -> u64 {
        self.range.device_id
    }
}
