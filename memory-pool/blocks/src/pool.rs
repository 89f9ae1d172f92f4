//! The public methods of a block pool.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::sync::Arc;
use std::{fmt, slice};

use memory_core_handles::internal::Backoff;
use memory_core_handles::internal::ordering::{CaptureHost, CaptureScope};
use memory_core_handles::internal::spin::SpinLock;
use memory_core_handles::internal::wait::{self, OwnedRequest};
use memory_core_handles::{
    Deadline, Error, ErrorKind, Label, Measure, Metric, RegionExt, Request, Result, Stream,
};

use super::maintenance::MaintenanceGuard;
use super::raw_block::RawBlock;
use super::records::{BlockState, FreeSlot};
use super::shared::{LINE, PoolTable, Shared, tear_down};
use super::snapshot;
use super::{BlockHandle, BlockPin, BlockPoolStats, MemoryBlock, PoolBlock, ReservedBlock};

/// Equal blocks of any backend's memory. Clones are the same pool.
///
/// Taking, freeing, pinning and looking up a block take constant time. A block that was [used on a
/// stream](memory_core_handles::RegionExt::use_on) is reused only after that stream's work.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_pool::TensorBlockPool;
///
/// let pool = TensorBlockPool::new(memory_host::HostBackend::new(), 64 << 10, 128)?;
/// let mut block = pool.alloc("prefill")?;
/// block.as_typed_mut::<f32>()?.fill(1.0);
/// let prefix = block.freeze();
/// let for_another_sequence = prefix.clone();
/// assert_eq!(pool.stats().allocated_blocks, 1);
/// # Ok::<(), Error>(())
/// ```
///
/// An owner is a [`Label`], whose text is kept for the life of the process: name a model, a tenant
/// or a batch slot rather than each request, and on a hot path pass a `Label` made once.
#[derive(Clone)]
pub struct TensorBlockPool {
    shared: Arc<Shared>,
    open: Arc<OpenPool>,
}

/// The clones of a pool share this value. Dropping it marks the table as closed.
struct OpenPool(Arc<Shared>);

impl Drop for OpenPool {
    fn drop(&mut self) {
        if let Some(mut table) = self.0.own_table(&[]) {
            table.closed = true;
            let remains = table.take_remains();
            drop(table);
            tear_down(remains);
        }
    }
}

impl CaptureHost for OpenPool {
    type Tables = PoolTable;

    fn tables(&self) -> Option<&SpinLock<PoolTable>> {
        (!self.0.fork_stamp.is_inherited()).then_some(&self.0.table)
    }

    fn is_busy(table: &PoolTable) -> bool {
        table.in_maintenance
    }

    fn resume(&self) {
        self.0.waiters.wake(LINE);
    }

    fn after_scope(&self) {
        self.0.waiters.wake(LINE);
    }
}

impl TensorBlockPool {
    pub(super) fn start(shared: Arc<Shared>) -> Result<Self> {
        let pool = Self {
            open: Arc::new(OpenPool(shared.clone())),
            shared: shared.clone(),
        };
        let config = shared.config;
        let guard =
            MaintenanceGuard::try_take(&shared.table).expect("nothing else knows the pool yet");
        for done in (0..config.initial_blocks).step_by(config.chunk_blocks) {
            let blocks = config.chunk_blocks.min(config.initial_blocks - done);
            shared.add_chunk(&guard, blocks, None)?;
        }
        // The lowest ids go out first, which leaves the last chunks free the longest.
        let sort = |idle: &mut Vec<FreeSlot>| idle.sort_unstable_by_key(|it| Reverse(it.id));
        shared.table.lock().records.edit_idle(sort);
        if config.resizable {
            let holder = Arc::downgrade(&shared);
            shared.backing.memory.subscribe(holder);
        }
        Ok(pool)
    }

    /// Allocates one block, whose bytes are initialised but unspecified.
    // Inlined, the handle is built in registers rather than copied out of a `Result` in memory.
    #[inline(always)]
    pub fn alloc(&self, owner: impl Into<Label>) -> Result<PoolBlock> {
        let owner = owner.into();
        self.shared.fork_stamp.check("allocate blocks")?;
        let mut table = self.shared.table.lock();
        let slot = if self.shared.waiters.is_empty()
            && let Some(slot) = table.records.pop_idle()
        {
            table.note_taken(slot, BlockState::Pinned, owner);
            slot
        } else {
            drop(table);
            let slot = self.shared.take_one(owner)?;
            table = self.shared.table.lock();
            slot
        };
        // SAFETY: the slot has left the idle blocks, is counted as taken, and has no other owner.
        Ok(PoolBlock(unsafe { RawBlock::new(&table, slot) }))
    }

    /// Allocates `count` blocks, or none.
    pub fn alloc_many(&self, owner: impl Into<Label>, count: usize) -> Result<Vec<PoolBlock>> {
        let request = Request::new(0).with_label(owner);
        self.shared
            .take(count, BlockState::Pinned, &request, PoolBlock)
    }

    /// Allocates as many blocks as hold `request.size()` bytes, or none. The request's label is
    /// their owner, and its stream, deadline and zeroing mean what they do for any memory.
    pub fn alloc_with(&self, request: Request<'_>) -> Result<Vec<PoolBlock>> {
        let request = request.started();
        request.check()?;
        let alignment = self.shared.backing.memory.info().alignment();
        if request.align() > alignment {
            let detail = format!("blocks are aligned to {alignment}, not {}", request.align());
            let error = Error::new(ErrorKind::Unsupported, "allocate blocks", detail);
            return Err(error);
        }
        let count = request.size().div_ceil(self.block_size());
        let streams = request.stream().map_or(&[][..], slice::from_ref);
        let on_stream = |raw: RawBlock| {
            raw.note_streams(streams);
            PoolBlock(raw)
        };
        let mut blocks = (self.shared).take(count, BlockState::Pinned, &request, on_stream)?;
        if request.is_zeroed() {
            for block in &mut blocks {
                block.fill_bytes(0)?;
            }
        }
        Ok(blocks)
    }

    /// Allocates one block, and waits for as long as that takes. See
    /// [`alloc_with_async`](Self::alloc_with_async).
    pub fn alloc_async(
        &self,
        owner: impl Into<Label>,
    ) -> impl Future<Output = Result<PoolBlock>> + Send {
        let blocks = self.alloc_many_async(owner.into(), 1);
        async { Ok(blocks.await?.swap_remove(0)) }
    }

    /// Allocates `count` blocks or none, and waits for as long as that takes. See
    /// [`alloc_with_async`](Self::alloc_with_async).
    pub fn alloc_many_async(
        &self,
        owner: impl Into<Label>,
        count: usize,
    ) -> impl Future<Output = Result<Vec<PoolBlock>>> + Send {
        let (pool, request) = (self.clone(), Request::new(0).with_label(owner));
        let request = request.with_deadline(Deadline::NEVER);
        let attempt = move || (pool.shared).take(count, BlockState::Pinned, &request, PoolBlock);
        wait::in_turn_async(Deadline::NEVER, true, attempt)
    }

    /// Like [`alloc_with`](Self::alloc_with), on any executor. It takes its place among the waiting
    /// requests when it is first polled, and waits until the request's deadline, or with none until
    /// it is dropped. Dropping it frees whatever it has got.
    ///
    /// A poll takes only blocks that are free. Anything that could block, such as growing, zeroing
    /// or asking other holders for memory, runs on a shared background thread.
    pub async fn alloc_with_async(&self, request: Request<'_>) -> Result<Vec<PoolBlock>> {
        let can_try_now = !request.is_zeroed();
        let (pool, request) = (self.clone(), OwnedRequest::new(request));
        let deadline = request.deadline();
        wait::in_turn_async(deadline, can_try_now, move || {
            pool.alloc_with(request.get())
        })
        .await
    }

    /// Prepares for a CUDA or HIP graph capture on `stream`, as
    /// `Pool::begin_capture` does. Within the capture, take blocks
    /// with [`alloc_with`](Self::alloc_with) and name the stream.
    pub fn begin_capture(&self, stream: &Stream) -> CaptureScope {
        CaptureScope::begin(self.open.clone(), stream)
    }

    /// Sets `count` blocks aside, or none.
    pub fn reserve(&self, owner: impl Into<Label>, count: usize) -> Result<Vec<ReservedBlock>> {
        let request = Request::new(0).with_label(owner);
        self.shared
            .take(count, BlockState::Reserved, &request, ReservedBlock)
    }

    /// Gives sole access to a block that was [unpinned](PoolBlock::unpin), after waiting for a
    /// [`defragment`](Self::defragment) that is moving it.
    ///
    /// Fails with [`ErrorKind::Stale`] if the block has been freed since, and with
    /// [`ErrorKind::InvalidInput`] if it is pinned or belongs to another pool.
    pub fn pin(&self, handle: BlockHandle) -> Result<BlockPin> {
        self.pin_as(handle, "pin a block")
    }

    /// Frees a block that was [unpinned](PoolBlock::unpin). Fails as [`pin`](Self::pin) does.
    pub fn free(&self, handle: BlockHandle) -> Result<()> {
        drop(self.pin_as(handle, "free a block")?.into_block());
        Ok(())
    }

    fn pin_as(&self, handle: BlockHandle, operation: &'static str) -> Result<BlockPin> {
        let refuse = |kind, why: &str| {
            let detail = format!("block {} {why}", handle.id);
            Err(Error::new(kind, operation, detail))
        };
        self.shared.fork_stamp.check(operation)?;
        if handle.pool != self.shared.serial {
            return refuse(ErrorKind::InvalidInput, "belongs to another pool");
        }
        let mut backoff = Backoff::new();
        loop {
            let mut table = self.shared.table.lock();
            let record = table.records.all()[handle.id as usize];
            let current = record.generation == handle.generation;
            if current && record.state == BlockState::Unpinned {
                let (slot, streams) = table.pin(handle.id);
                // SAFETY: the table had the only claim to the block, and now counts it as pinned.
                let raw = unsafe { RawBlock::new(&table, slot) };
                drop(table);
                raw.note_streams(&streams);
                return Ok(BlockPin(raw));
            }
            drop(table);
            if !current {
                return refuse(
                    ErrorKind::Stale,
                    "has been freed since this handle was made",
                );
            } else if record.state != BlockState::Moving {
                return refuse(ErrorKind::InvalidInput, "is pinned");
            }
            backoff.pause(Deadline::NEVER);
        }
    }

    /// A snapshot of the block with this id, if the pool has one.
    pub fn block(&self, id: u64) -> Option<MemoryBlock> {
        let at = usize::try_from(id).ok()?;
        let record = *self.shared.own_table(&[])?.records.all().get(at)?;
        record.snapshot(id, self.block_size())
    }

    /// A snapshot of every block, in order of id.
    pub fn blocks(&self) -> Vec<MemoryBlock> {
        let records = (self.shared.own_table(&[])).map(|mut table| table.records.all().to_vec());
        (0..)
            .zip(records.unwrap_or_default())
            .filter_map(|(id, record)| record.snapshot(id, self.block_size()))
            .collect()
    }

    /// The counts of its blocks.
    pub fn stats(&self) -> BlockPoolStats {
        let table = self.shared.own_table(&[]);
        table.map(|table| table.stats()).unwrap_or_default()
    }

    /// The bytes of each block.
    pub fn block_size(&self) -> usize {
        self.shared.config.block_size
    }

    /// The distance between neighbouring blocks: their size, rounded up to the backend's alignment.
    pub fn stride(&self) -> usize {
        self.shared.config.stride
    }

    /// The address of block 0 of a contiguous pool, which never changes; otherwise `None`.
    pub fn base(&self) -> Option<usize> {
        let shared = &self.shared;
        let first = || Some(shared.own_table(&[])?.chunks.first()?.as_ref()?.extent.addr);
        let base = || shared.backing.base().or_else(first);
        shared.config.contiguous.then(base)?
    }

    /// Gives back every chunk whose blocks are all free and past their streams, and returns the
    /// bytes. A contiguous pool shrinks only from its end, and a pool that cannot grow not at all.
    ///
    /// Like [`defragment`](Self::defragment), it does nothing inside a
    /// [`Reclaim`](memory_core_handles::Reclaim) that the pool's own growth has called.
    pub fn shrink_to_fit(&self) -> usize {
        if !self.shared.config.resizable || self.shared.fork_stamp.is_inherited() {
            return 0;
        }
        MaintenanceGuard::take(&self.shared.table, Deadline::NEVER)
            .map_or(0, |guard| self.shared.shrink(&guard, usize::MAX, 0))
    }

    /// Moves [unpinned](PoolBlock::unpin) blocks out of sparse chunks, so that
    /// [`shrink_to_fit`](Self::shrink_to_fit) can give those back, and returns how many it moved.
    /// Ids, handles and contents stay as they are, even on failure. A contiguous pool refuses.
    pub fn defragment(&self) -> Result<usize> {
        self.shared.fork_stamp.check("defragment")?;
        if self.shared.config.contiguous {
            let detail = "the blocks of a contiguous pool never move";
            return Err(Error::new(ErrorKind::Unsupported, "defragment", detail));
        }
        super::defragment::run(&self.shared)
    }
}

impl Measure for TensorBlockPool {
    fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
        let Some(table) = self.shared.own_table(&[]) else {
            return;
        };
        let (stats, counts) = (table.stats(), (table.hits(), table.counts));
        drop(table);
        let metrics = snapshot::metrics(stats, counts, self.shared.waiters.stats(), self.stride());
        metrics.into_iter().for_each(report);
    }
}

impl fmt::Debug for TensorBlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorBlockPool")
            .field("backend", &self.shared.backing.memory.info().name())
            .field("block_size", &self.block_size())
            .field("stats", &self.stats())
            .finish()
    }
}
