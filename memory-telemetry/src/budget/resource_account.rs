//! The account of each resource, shared by all budgets on it, and the capacity that limits it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use memory_core_handles::Result;
use memory_core_handles::internal::{PerProcess, lock};

use super::account::Account;
use super::account_tree::Role;
use crate::discovery::{CapacitySource, MemoryResource, MemoryResourceKind, ProcessUsage};

/// A refused request reads the resource again only if the last reading is this old.
const MAX_READING_AGE: Duration = Duration::from_millis(50);

/// A forked child starts afresh: what its parent holds is missing from its available figure.
static RESOURCE_ACCOUNTS: PerProcess<Mutex<BTreeMap<Key, Weak<ResourceAccount>>>> =
    PerProcess::new();

/// Identifies a resource, whichever of its names was used.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Host,
    PartOfHost(String),
    Device(String),
    FileSystem(u64),
    Folder(String),
}

#[derive(Debug)]
pub(super) struct ResourceAccount {
    pub(super) account: Account,
    /// The host, for a part of it.
    host: Option<Arc<ResourceAccount>>,
    is_host: bool,
    history: Mutex<History>,
}

#[derive(Debug, Default)]
struct History {
    /// What was read last, and when.
    last: Option<(MemoryResource, Instant)>,
    /// The process's anonymous memory that is not leased.
    unleased: Option<u64>,
    /// What was found touched last time, and stays so when others free memory.
    lazy_touched: u64,
}

/// A new reading of a resource.
pub(super) struct Reading {
    pub(super) resource: MemoryResource,
    /// The leased bytes that the available figure has already lost.
    pub(super) touched: u64,
}

impl ResourceAccount {
    pub(super) fn of(resource: &MemoryResource) -> Arc<Self> {
        let key = Key::of(resource);
        let host = matches!(key, Key::PartOfHost(_)).then(|| Self::find(Key::Host, "host", None));
        let name = if key == Key::Host {
            "host"
        } else {
            &resource.id
        };
        Self::find(key, name, host)
    }

    fn find(key: Key, name: &str, host: Option<Arc<Self>>) -> Arc<Self> {
        let mut known = lock(RESOURCE_ACCOUNTS.get_or_default());
        if let Some(account) = known.get(&key).and_then(Weak::upgrade) {
            return account;
        }
        let parent = host.as_ref().map(|host| &host.account);
        let account = Arc::new(Self {
            account: Account::open(parent, name.to_owned(), Role::Resource, u64::MAX),
            host,
            is_host: key == Key::Host,
            history: Mutex::default(),
        });
        known.retain(|_, account| account.strong_count() > 0);
        known.insert(key, Arc::downgrade(&account));
        account
    }

    /// Reads `resource` again, and makes the limit what is available plus what is leased and
    /// already missing from that. `None` if its figures were stated by the program or guessed.
    pub(super) fn observe(&self, resource: &MemoryResource) -> Result<Option<Reading>> {
        // The process's use is read first: pages touched in between then err on the safe side.
        let read_use = || ProcessUsage::current().anonymous_bytes;
        let own_use = (self.is_host && !is_stated(resource)).then(read_use);
        let mut resource = resource.clone();
        resource.refresh()?;
        if is_stated(&resource) {
            return Ok(None);
        }
        if let Some(host) = &self.host {
            host.observe(&MemoryResource::host())?;
        }

        let mut history = lock(&self.history);
        let mut touched = 0;
        self.account.update(|entry| {
            let lazy = entry.held - entry.eager;
            let lazy_touched = match (own_use.flatten(), &history.last) {
                (Some(own_use), _) => {
                    let unleased = history.unleased.filter(|_| lazy > 0).unwrap_or(own_use);
                    own_use - *history.unleased.insert(unleased.min(own_use))
                }
                // The cause of a fall in the available figure is unknown, so leases count first.
                (None, Some(_)) => (entry.limit.saturating_sub(entry.eager))
                    .saturating_sub(resource.available_bytes.unwrap_or(u64::MAX))
                    .max(history.lazy_touched),
                (None, None) => 0,
            };
            history.lazy_touched = lazy_touched.min(lazy);
            touched = entry.eager + history.lazy_touched;
            let usable = resource.available_bytes.map(|b| b.saturating_add(touched));
            let figures = usable.into_iter().chain(resource.total_bytes);
            entry.limit = figures.min().unwrap_or(u64::MAX);
        });
        history.last = Some((resource.clone(), Instant::now()));
        Ok(Some(Reading { resource, touched }))
    }

    /// Reads the resource again, unless that has just been done.
    pub(super) fn observe_if_stale(&self) {
        let last = lock(&self.history).last.clone();
        if let Some((resource, _)) = last.filter(|(_, at)| at.elapsed() >= MAX_READING_AGE)
            && let Err(cause) = self.observe(&resource)
        {
            tracing::warn!(resource = resource.id, %cause, "keeping the last known capacity");
        }
    }
}

fn is_stated(resource: &MemoryResource) -> bool {
    use CapacitySource::{Adaptive, User};
    matches!(resource.capacity_source, User | Adaptive)
}

impl Key {
    fn of(resource: &MemoryResource) -> Self {
        let id = resource.id.clone();
        match resource.kind {
            MemoryResourceKind::Host if id == "host" => Self::Host,
            MemoryResourceKind::Host => Self::PartOfHost(id),
            MemoryResourceKind::Device if resource.is_host_memory() => Self::Host,
            MemoryResourceKind::Device => {
                let by_identity = resource.device_identity.as_ref().and_then(|device| {
                    // MIG instances share an address, and whole cards may be known by it alone.
                    let is_instance = device.uuid.as_ref().is_some_and(|u| u.starts_with("MIG-"));
                    let address = device.pci_name().filter(|_| !is_instance);
                    address.or_else(|| device.bare_uuid())
                });
                Self::Device(by_identity.unwrap_or(id))
            }
            MemoryResourceKind::Disk => match std::fs::metadata(&resource.name) {
                Ok(folder) => Self::FileSystem(folder.dev()),
                Err(_) => Self::Folder(resource.name.clone()),
            },
        }
    }
}
