//! The streams that stand for what other libraries queue on memory that they were given.
//!
//! No protocol says how long a consumer's stream lives, so only the default one is ever kept.

use std::ptr;
use std::sync::Mutex;

use memory_core::internal::{PerProcess, lock};
use memory_core::{Result, Stream};
use memory_cuda::Gpu;

/// What a consumer has said about where it will use GPU memory.
#[derive(Clone, Copy)]
pub(crate) enum Consumer {
    DefaultStream,
    Unknown,
}

/// The stream that copies and the reuse of the memory must wait for.
///
/// Pinned memory follows only the default stream. It is there to overlap copies with kernels, which
/// a wait for the whole device would undo.
pub(crate) fn stream_of(consumer: Consumer, gpu: Gpu, is_on_device: bool) -> Result<Stream> {
    match consumer {
        Consumer::Unknown if is_on_device => Ok(memory_gpu::all_streams(gpu).clone()),
        _ => default_stream(gpu),
    }
}

fn default_stream(gpu: Gpu) -> Result<Stream> {
    static WRAPPED: PerProcess<Mutex<Vec<(Gpu, Stream)>>> = PerProcess::new();
    let mut wrapped = lock(WRAPPED.get_or_init(Mutex::default));
    if let Some((_, stream)) = wrapped.iter().find(|(known, _)| *known == gpu) {
        return Ok(stream.clone());
    }
    // SAFETY: null is the default stream, which lives as long as the device's context.
    let stream = unsafe { gpu.wrap_stream(ptr::null_mut(), ()) }?;
    wrapped.push((gpu, stream.clone()));
    Ok(stream)
}
