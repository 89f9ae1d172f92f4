//! The blocks of one sequence.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use memory_core_handles::internal::lock;
use memory_core_handles::{Deadline, Error, ErrorKind, Fence, Result, Stream};

use crate::calls::{self, Standing};
use crate::hold::Hold;
use crate::runtime::Runtime;
use crate::state::{Demand, Grant};
use crate::view::{CacheBlock, CacheBlockMut};

const VIEW: &str = "view a block";

/// The blocks of one sequence, held in the top tier: first the published ones, which are read-only
/// and may be shared, and then new ones, which are its own to fill.
///
/// It borrows nothing. Dropping it frees the blocks that it has not published, and does not wait
/// for its streams; the cache does. Like a handle, it keeps the cache open.
pub struct CacheLease {
    hold: Arc<Hold>,
    ids: Vec<u32>,
    /// Those of its published blocks.
    keys: Vec<u128>,
    fences: Vec<Fence>,
    standing: Standing,
    /// Last, so that the blocks have gone back when the cache stops.
    runtime: Arc<Runtime>,
}

impl CacheLease {
    /// `grant` is the answer to a request for `keys` on `stream`.
    pub(crate) fn new(
        runtime: &Arc<Runtime>,
        keys: &[u128],
        stream: Option<&Stream>,
        grant: Grant,
    ) -> Self {
        let cached = grant.blocks.iter().filter(|it| it.entry.is_some()).count();
        let mut lease = Self {
            hold: Arc::new(Hold::new(runtime.engine.clone(), runtime.storage.clone())),
            ids: Vec::new(),
            keys: keys[..cached].to_vec(),
            fences: Vec::new(),
            standing: Standing::default(),
            runtime: runtime.clone(),
        };
        stream.inspect(|stream| lease.use_on(stream));
        lease.append(grant);
        lease
    }

    fn append(&mut self, grant: Grant) {
        self.ids.extend(grant.blocks.iter().map(|block| block.slot));
        self.standing.blocks = self.ids.len();
        self.standing.has_turn = grant.has_turn;
        lock(&self.hold.blocks).extend(grant.blocks);
        self.fences.extend(grant.fences);
    }

    /// How many blocks it has.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether it has no block.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// How many blocks at its start are published. In a new lease these are the cached prefix.
    pub fn published(&self) -> usize {
        self.keys.len()
    }

    /// The block table for a kernel: the id of each block in the top tier, below 2³¹. They do not
    /// change. See [`PrefixCache::layer_addr`](crate::PrefixCache::layer_addr).
    pub fn block_ids(&self) -> &[u32] {
        &self.ids
    }

    /// Adds `count` new blocks, all or none. It waits for copies, but fails with
    /// [`ErrorKind::OutOfMemory`] if another lease would have to end.
    pub fn alloc(&mut self, count: usize) -> Result<()> {
        self.alloc_by(count, None)
    }

    /// Like [`alloc`](Self::alloc), but waits for other leases too, until `deadline`. It takes free
    /// blocks ahead of the requests that wait, unless the lease was itself granted ahead of them.
    pub fn alloc_with(&mut self, count: usize, deadline: impl Into<Deadline>) -> Result<()> {
        self.alloc_by(count, Some(deadline.into()))
    }

    fn alloc_by(&mut self, blocks: usize, deadline: Option<Deadline>) -> Result<()> {
        let demand = Demand {
            keys: &[],
            blocks,
            stream: None,
        };
        let grant = calls::acquire(&self.runtime.engine, demand, self.standing, deadline)?;
        self.append(grant);
        Ok(())
    }

    /// [`alloc_with`](Self::alloc_with) as a future, which is cancelled by dropping it.
    pub async fn alloc_async(&mut self, count: usize, deadline: impl Into<Deadline>) -> Result<()> {
        let (engine, demand) = (&self.runtime.engine, (Arc::default(), count, None));
        let grant = calls::acquire_async(engine, demand, self.standing, deadline.into()).await?;
        self.append(grant);
        Ok(())
    }

    /// Puts its first `keys.len()` blocks in the cache, where `keys` is the whole chain so far.
    /// They become read-only. If a key is cached already, that block is kept, and this lease goes
    /// on using its own. If that block is evicted, the next call that adds keys publishes this one.
    ///
    /// It does not wait. Other requests get the blocks once the work now queued on the lease's
    /// streams has ended. It fails, publishing nothing, if `keys` disagrees with the keys that are
    /// published, is longer than the lease, or includes a block that has a writable view.
    pub fn publish(&mut self, keys: &[u128]) -> Result<()> {
        self.runtime.engine.check_owner()?;
        let refuse = |detail: String| Err(Error::invalid("publish blocks", detail));
        let (from, count, len) = (self.published(), keys.len(), self.len());
        if count > len {
            return refuse(format!("there are {count} keys for {len} blocks"));
        }
        if let Some(position) = keys.iter().zip(&self.keys).position(|(a, b)| a != b) {
            return refuse(format!("the block at position {position} has another key"));
        }
        let first_written = lock(&self.hold.writers).first().map(|claim| claim.0);
        if let Some(position) = first_written.filter(|&position| position < count) {
            return refuse(format!(
                "the block at position {position} still has a writable view"
            ));
        }
        if count > from {
            self.hold.publish(keys, from)?;
            self.keys.extend(&keys[from..]);
        }
        Ok(())
    }

    /// Notes that kernels on `stream` use its blocks. Publishing, reuse and access through a view
    /// then wait for the work queued there. It does not make `stream` wait for anything.
    pub fn use_on(&self, stream: &Stream) {
        if self.runtime.engine.check_owner().is_ok() {
            self.hold.streams.insert(stream);
        }
    }

    /// Completes when `layer` of the cached prefix has arrived. Only a lease that was fetched
    /// [on a stream](crate::FetchOptions::on_stream) has anything to wait for. It is for kernels:
    /// a view waits for all of the lease's streams.
    pub fn layer_fence(&self, layer: usize) -> Result<Fence> {
        self.layers(Some(layer))?;
        Ok(self.fences.get(layer).cloned().unwrap_or(Fence::done()))
    }

    /// The published block at `position`. Fails if its layers lie apart.
    pub fn block(&self, position: usize) -> Result<CacheBlock> {
        self.view(position, None)
    }

    /// One layer of the published block at `position`.
    pub fn layer(&self, position: usize, layer: usize) -> Result<CacheBlock> {
        self.view(position, Some(layer))
    }

    /// The new block at `position`, whose bytes are unspecified. Fails if its layers lie apart.
    pub fn block_mut(&mut self, position: usize) -> Result<CacheBlockMut> {
        self.view_mut(position, None)
    }

    /// One layer of the new block at `position`.
    pub fn layer_mut(&mut self, position: usize, layer: usize) -> Result<CacheBlockMut> {
        self.view_mut(position, Some(layer))
    }

    fn view(&self, position: usize, layer: Option<usize>) -> Result<CacheBlock> {
        let layers = self.layers(layer)?;
        let slot = self.slot(position, 0..self.published(), "published")?;
        // SAFETY: the hold has the slot, and the layers are one range. A published block has no
        // writable view, and a fetch that is still writing it is on one of the hold's streams.
        Ok(unsafe { CacheBlock::new(&self.hold, slot, layers) })
    }

    fn view_mut(&mut self, position: usize, layer: Option<usize>) -> Result<CacheBlockMut> {
        let layers = self.layers(layer)?;
        let slot = self.slot(position, self.published()..self.len(), "new")?;
        // SAFETY: the hold has the slot, the layers are one range, and the block is not published.
        unsafe { CacheBlockMut::new(&self.hold, (position, slot), layers) }
    }

    fn slot(&self, position: usize, among: Range<usize>, kind: &str) -> Result<u32> {
        if !among.contains(&position) {
            let detail = format!("the {kind} blocks are at positions {among:?}, not at {position}");
            return Err(Error::invalid(VIEW, detail));
        }
        Ok(self.ids[position])
    }

    /// One layer, or all of them if they are one range.
    fn layers(&self, layer: Option<usize>) -> Result<Range<usize>> {
        self.runtime.engine.check_owner()?;
        let storage = &self.runtime.storage;
        let layers = storage.shape.layers;
        match layer {
            Some(layer) if layer < layers => Ok(layer..layer + 1),
            Some(layer) => {
                let detail = format!("there is no layer {layer} in a block of {layers}");
                Err(Error::invalid(VIEW, detail))
            }
            None if storage.tiers[0].strides.is_whole => Ok(0..layers),
            None => {
                let detail = "the blocks are laid out by layer, so view one layer at a time";
                Err(Error::new(ErrorKind::Unsupported, VIEW, detail))
            }
        }
    }
}

impl fmt::Debug for CacheLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheLease")
            .field("block_ids", &self.ids)
            .field("published", &self.published())
            .finish()
    }
}
