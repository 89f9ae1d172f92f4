//! The hooks of a `torch.cuda.MemPool`, which takes large blocks, called segments, from a pool.
//!
//! PyTorch calls them with its allocator's lock held, so they must never wait for the GIL.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use memory_core::internal::{PerProcess, lock, queue_of};
use memory_core::{Block, Deadline, Error, ErrorKind, Memory, MemoryDescriptor, Result};
use memory_cuda::Gpu;
use memory_gpu::all_streams;
use pyo3::prelude::*;

use super::library::{RawStream, never_throw, or_throw};

type Alloc = extern "C-unwind" fn(usize, c_int, RawStream) -> usize;

/// A hook has no argument that says which pool it serves, so each pool gets a function of its own.
const ALLOCS: &[Alloc] = {
    macro_rules! table {
        ($($eights:literal)*) => {
            [$(table!($eights: 0 1 2 3 4 5 6 7)),*].as_flattened()
        };
        ($eights:literal: $($ones:literal)*) => {
            [$(alloc::<{ 8 * $eights + $ones }> as Alloc),*]
        };
    }
    table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
};

/// Where one `MemPool` gets its segments. It lives as long as that does, or any of the segments.
struct Source {
    memory: Memory,
    gpu: Gpu,
}

#[derive(Default)]
struct Tables {
    /// By the index of its function in [`ALLOCS`].
    sources: BTreeMap<usize, Weak<Source>>,
    segments: BTreeMap<usize, (Block, Arc<Source>)>,
}

/// A forked child starts with none, so it leaves its parent's segments alone.
fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: PerProcess<Mutex<Tables>> = PerProcess::new();
    lock(TABLES.get_or_init(Mutex::default))
}

thread_local! {
    /// The hook and the size of this thread's last request, if that was answered with null.
    static REFUSED: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// The addresses of a `MemPool`'s hooks, which serve it for as long as this object lives.
#[pyclass(module = "hetmem._native", frozen)]
pub(super) struct SegmentHooks {
    #[pyo3(get)]
    alloc: usize,
    #[pyo3(get)]
    free: usize,
    #[pyo3(get)]
    device: u32,
    _source: Arc<Source>,
}

impl SegmentHooks {
    pub(super) fn new(memory: Memory, gpu: Gpu) -> Result<Self> {
        let source = Arc::new(Source { memory, gpu });
        let sources = &mut tables().sources;
        sources.retain(|_, source| source.strong_count() > 0);
        let index = (0..ALLOCS.len()).find(|index| !sources.contains_key(index));
        let index = index.ok_or_else(|| {
            let detail = format!("{} exist already, or still have memory", ALLOCS.len());
            Error::new(ErrorKind::Unsupported, "make a MemPool", detail)
        })?;
        sources.insert(index, Arc::downgrade(&source));
        Ok(Self {
            alloc: (ALLOCS[index] as *const ()).expose_provenance(),
            free: (free as *const ()).expose_provenance(),
            device: gpu.info().ordinal,
            _source: source,
        })
    }
}

extern "C-unwind" fn alloc<const INDEX: usize>(size: usize, device: c_int, on: RawStream) -> usize {
    alloc_or_throw(INDEX, size, device, on)
}

#[inline(never)]
fn alloc_or_throw(index: usize, size: usize, device: c_int, stream: RawStream) -> usize {
    or_throw(|| {
        let source = tables().sources.get(&index).and_then(Weak::upgrade);
        let source = source.filter(|it| it.gpu.info().ordinal == device as u32);
        let detail = "the MemPool has been dropped, or is for another device";
        let source = source.ok_or_else(|| Error::invalid("allocate", detail))?;
        let is_retry = REFUSED.take() == Some((index, size));
        // With no stream, as from `cudaMalloc`: PyTorch may use a segment on any.
        match source.memory.alloc(size) {
            Ok(block) => {
                let addr = block.addr();
                tables().segments.insert(addr, (block, source));
                Ok(addr)
            }
            // Null makes PyTorch empty its cache and ask again, except in a capture. After a second
            // null it would report the device's free memory, which hides a limit of ours.
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && !is_retry
                    && !is_captured(source.gpu, stream) =>
            {
                REFUSED.set(Some((index, size)));
                Ok(0)
            }
            Err(error) => Err(error),
        }
    })
}

fn is_captured(gpu: Gpu, stream: RawStream) -> bool {
    // SAFETY: PyTorch passes its current stream, which outlives this call.
    let stream = unsafe { gpu.wrap_stream(stream, ()) };
    stream.is_ok_and(|stream| matches!(queue_of(&stream).capture_id(), Ok(Some(_))))
}

extern "C" fn free(addr: usize, _size: usize, _device: c_int, _stream: RawStream) {
    never_throw(|| {
        let segment = tables().segments.remove(&addr);
        // PyTorch takes this for `cudaFree`, and so frees segments that queued work still uses.
        if let Some((block, source)) = segment
            && (all_streams(source.gpu).synchronize(Deadline::NEVER)).is_err()
        {
            mem::forget(block);
        }
    });
}
