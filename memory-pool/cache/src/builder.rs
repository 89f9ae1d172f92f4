//! The settings of a cache.

use std::path::PathBuf;
use std::sync::Arc;

use memory_core_handles::{Access, Backend, Error, Memory, Request, Result, StorageKind};
use memory_pool_staging::Copier;
use memory_pool_staging::internal::Staging;

use crate::cache::PrefixCache;
use crate::engine::Engine;
use crate::events::EventQueue;
use crate::layout::{BlockLayout, Shape, Strides};
use crate::policy::{CachePolicy, Policy};
use crate::runtime::Runtime;
use crate::state::{Index, MAX_BLOCKS, MAX_TIERS, Planner, Slots};
use crate::stats::{CacheStats, CacheTierStats};
use crate::storage::{Storage, Store, TierBytes, TierMemory};

const MAX_LAYERS: usize = 1 << 16;
/// Suits direct I/O on every common disk.
const SECTOR: usize = 4096;
/// A job copies about this much, and at most so many blocks.
const BATCH: (usize, usize) = (1 << 20, 512);
/// A tier keeps this many batches copied down ahead of need, but no more than a sixteenth of itself.
const HEADROOM_BATCHES: usize = 16;
/// A disk that is the last tier gives up one block in this many to save writing blocks again.
const DUPLICATE_SHARE: usize = 16;
/// The bytes of staging memory, and the jobs that can use it at once.
const STAGING: (usize, usize) = (8 << 20, 4);

#[derive(Debug)]
struct StoreOptions {
    folder: PathBuf,
    bytes: usize,
    fingerprint: Vec<u8>,
}

/// Configures a [`PrefixCache`].
#[derive(Debug)]
#[must_use]
pub struct PrefixCacheBuilder {
    shape: Shape,
    layout: BlockLayout,
    tiers: Vec<(Memory, usize)>,
    store: Option<StoreOptions>,
    policy: CachePolicy,
    writes_through: bool,
    events: usize,
}

impl PrefixCache {
    /// Starts to configure a cache of blocks that have `layers` layers of `layer_size` bytes.
    pub fn builder(layers: usize, layer_size: usize) -> PrefixCacheBuilder {
        PrefixCacheBuilder {
            shape: Shape { layers, layer_size },
            layout: BlockLayout::default(),
            tiers: Vec::new(),
            store: None,
            policy: CachePolicy::default(),
            writes_through: false,
            events: 0,
        }
    }
}

impl PrefixCacheBuilder {
    /// Adds a tier below those so far, with as many whole blocks as fit in `bytes`. They are one
    /// allocation, which the cache holds for life. Leases are in the first tier.
    pub fn tier(mut self, backend: impl Backend, bytes: usize) -> Self {
        self.tiers.push((Memory::new(backend).erased(), bytes));
        self
    }

    /// Makes the last tier a folder that outlives the process, with up to `bytes` of blocks.
    ///
    /// `fingerprint` names everything that the blocks' bytes depend on, such as the weights, the
    /// data type and the rank. A folder that has another is refused.
    pub fn store(
        mut self,
        folder: impl Into<PathBuf>,
        bytes: usize,
        fingerprint: impl AsRef<[u8]>,
    ) -> Self {
        self.store = Some(StoreOptions {
            folder: folder.into(),
            bytes,
            fingerprint: fingerprint.as_ref().to_vec(),
        });
        self
    }

    /// How the tiers in memory are arranged.
    pub fn layout(mut self, layout: BlockLayout) -> Self {
        self.layout = layout;
        self
    }

    /// How it chooses the block to drop.
    pub fn policy(mut self, policy: CachePolicy) -> Self {
        self.policy = policy;
        self
    }

    /// Copies each block to the last tier as soon as it is published, so that a crash loses little.
    /// The cache then holds no more blocks than that tier does.
    pub fn write_through(mut self, writes_through: bool) -> Self {
        self.writes_through = writes_through;
        self
    }

    /// Queues up to `capacity` events for [`PrefixCache::events`]. By default there is no queue.
    pub fn events(mut self, capacity: usize) -> Self {
        self.events = capacity;
        self
    }

    /// Checks the settings, opens the store and allocates the tiers.
    pub fn build(self) -> Result<PrefixCache> {
        let capacities = self
            .capacities()
            .map_err(|it| Error::invalid("build a prefix cache", it))?;
        let (shape, size, last) = (self.shape, self.shape.block_size(), capacities.len() - 1);
        let open = |it: &StoreOptions| Store::open(&it.folder, &it.fingerprint, shape);
        let opened = self.store.as_ref().map(open).transpose()?;

        let (mut tiers, mut names) = (Vec::new(), Vec::new());
        for ((memory, _), &slots) in self.tiers.iter().zip(&capacities) {
            let mut request = Request::new(slots * size).with_label("prefix cache");
            // An arena may have room for exactly this much, wherever it starts.
            if !memory.info().is_one_region() {
                request = request.with_align(SECTOR);
            }
            let is_checked =
                !tiers.is_empty() && matches!(memory.info().kind(), StorageKind::Disk(_));
            let layout = if is_checked {
                BlockLayout::ByBlock
            } else {
                self.layout
            };
            names.push(memory.info().name().to_owned());
            tiers.push(TierMemory {
                bytes: TierBytes::Allocated(memory.alloc_with(request)?),
                strides: Strides::new(shape, layout, slots),
                is_checked,
            });
        }
        let (mut store, mut recovered) = (None, Vec::new());
        if let Some((opened, found)) = opened {
            // In a store that was once larger, the blocks that are kept can lie anywhere.
            let ends = found.iter().map(|block| block.slot as usize + 1);
            let slots = ends.fold(capacities[last], usize::max);
            let blocks = opened.reserve_blocks(slots, size)?;
            (store, recovered) = (Some(opened), found);
            names.push("disk".into());
            tiers.push(TierMemory {
                bytes: TierBytes::Stored(blocks),
                strides: Strides::new(shape, BlockLayout::ByBlock, slots),
                is_checked: true,
            });
        }

        let batch = (BATCH.0 / size).clamp(1, BATCH.1);
        let writes_through = self.writes_through && last > 0;
        let keeps_duplicates = writes_through || store.is_some();
        let slots = capacities
            .iter()
            .enumerate()
            .map(|(tier, &capacity)| match tier < last {
                true => Slots::new(
                    capacity,
                    (capacity / 16).min(HEADROOM_BATCHES * batch),
                    false,
                ),
                false if tiers[tier].is_checked => Slots::new(capacity, 0, keeps_duplicates)
                    .with_kept_spares(capacity / DUPLICATE_SHARE),
                false => Slots::new(capacity, 0, keeps_duplicates),
            });
        let policy = Policy::new(self.policy, capacities.iter().sum());
        let mut index = Index::new(slots.collect(), policy, EventQueue::new(self.events));
        index.recover(recovered);
        let tier_stats = |(name, &capacity_blocks)| CacheTierStats {
            name,
            capacity_blocks,
            ..CacheTierStats::default()
        };
        let stats = CacheStats {
            recovered_blocks: index.len(),
            tiers: names.into_iter().zip(&capacities).map(tier_stats).collect(),
            ..CacheStats::default()
        };
        let is_disk = tiers.iter().map(|tier| tier.is_checked).collect();
        let planner = Planner::new(index, is_disk, (size, batch), writes_through, stats);
        let copier = Copier::from_staging(self.staging(&tiers)?);
        let storage = Arc::new(Storage {
            shape,
            tiers,
            copier,
            store,
        });
        let engine = Engine::new(planner, &storage, capacities[0]);
        Ok(PrefixCache(Arc::new(Runtime { engine, storage })))
    }

    /// The blocks of each tier.
    fn capacities(&self) -> Result<Vec<usize>, String> {
        let Shape { layers, layer_size } = self.shape;
        let size = layers
            .checked_mul(layer_size)
            .filter(|&size| size > 0 && layers <= MAX_LAYERS);
        let size = size
            .ok_or_else(|| format!("a block cannot have {layers} layers of {layer_size} bytes"))?;
        let stored = self.store.iter().map(|store| store.bytes);
        let bytes = self.tiers.iter().map(|(_, bytes)| *bytes).chain(stored);
        let capacities: Vec<_> = bytes.map(|bytes| bytes / size).collect();
        if self.tiers.is_empty() {
            return Err("it needs a tier for leases, which a store is not".into());
        } else if capacities.len() > MAX_TIERS {
            return Err(format!("it can have at most {MAX_TIERS} tiers"));
        } else if let Some(tier) = capacities.iter().position(|&blocks| blocks == 0) {
            return Err(format!(
                "tier {tier} has no room for a block of {size} bytes"
            ));
        } else if capacities.iter().map(|&it| it as u128).sum::<u128>() > MAX_BLOCKS as u128 {
            return Err(format!(
                "its tiers are allocated whole, so each needs a real size, and they can have at most \
                 {MAX_BLOCKS} blocks in all"
            ));
        }
        Ok(capacities)
    }

    /// A GPU and a disk need memory between them, which is best page-locked like a tier between
    /// them. Otherwise the heap serves, where it costs nothing until it is used.
    fn staging(&self, tiers: &[TierMemory]) -> Result<Staging> {
        let is_pinned = |memory: &&Memory| {
            let info = memory.info();
            info.kind() == StorageKind::Pinned
                && info.access() == Access::Direct
                && !info.is_one_region()
        };
        let has_gpu_and_disk =
            tiers[0].span().access() == Access::Opaque && tiers.iter().any(|tier| tier.is_checked);
        match self.tiers.iter().map(|(memory, _)| memory).find(is_pinned) {
            Some(memory) if has_gpu_and_disk => {
                Staging::allocate(memory.clone(), STAGING.0, STAGING.1)
            }
            _ => Staging::on_heap(STAGING.0, STAGING.1),
        }
    }
}
