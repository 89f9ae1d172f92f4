//! Streams: the library's own, and the program's.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, OnceLock};

use memory_core::internal::ForkStamp;
use memory_core::{Error, ErrorKind, Result};
use memory_cuda::Gpu;

use crate::arguments::{Handle, deadline, handle, required};
use crate::pool::Pool;
use crate::status::{Status, guarded};

/// A GPU's queue of work. It can be used with any pool.
pub struct Stream {
    pub(crate) inner: memory_core::Stream,
    pub(crate) gpu: Gpu,
    made_in: ForkStamp,
}

impl Handle for Stream {
    const NAME: &str = "stream";

    fn made_in(&self) -> ForkStamp {
        self.made_in
    }
}

/// Tells the program that its stream is no longer needed.
struct Release {
    call: unsafe extern "C" fn(*mut c_void),
    /// A pointer whose provenance is exposed.
    context: usize,
    made_in: ForkStamp,
}

impl Drop for Release {
    fn drop(&mut self) {
        // A child has no use of its parent's driver.
        if !self.made_in.is_inherited() {
            // SAFETY: the program gave this function and its argument, to be called once.
            unsafe { (self.call)(ptr::with_exposed_provenance_mut(self.context)) }
        }
    }
}

fn gpu_of(pool: Option<&Pool>) -> Result<Gpu> {
    let backend = handle(pool)?.backend;
    backend.gpu()?.ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "make a stream",
            "this memory has no streams",
        )
        .with_backend(backend.to_string())
    })
}

fn boxed(inner: memory_core::Stream, gpu: Gpu) -> Box<Stream> {
    let made_in = ForkStamp::now();
    Box::new(Stream {
        inner,
        gpu,
        made_in,
    })
}

/// Makes a stream on the GPU of a pool of device or pinned memory. It does not wait for the
/// default stream.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_stream_create(
    pool: Option<&Pool>,
    out: Option<&mut MaybeUninit<Box<Stream>>>,
) -> Status {
    guarded(|| {
        let (gpu, out) = (gpu_of(pool)?, required(out, "out")?);
        out.write(boxed(gpu.create_stream()?, gpu));
        Ok(())
    })
}

/// Wraps the program's own `cudaStream_t`, `CUstream` or `hipStream_t` on the GPU of `pool`. Null
/// is the default stream, and the per-thread stream is refused. Wrap each stream only once.
///
/// A pool may need the native stream after `hetmem_stream_destroy`. It must stay valid until
/// `release(context)` is called, once and on any thread, which only follows a success. If `release`
/// is null, it must stay valid until this handle and every pool that it was used with are destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_stream_wrap(
    pool: Option<&Pool>,
    native: *mut c_void,
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<Box<Stream>>>,
) -> Status {
    guarded(|| {
        let (gpu, out) = (gpu_of(pool)?, required(out, "out")?);
        let owner = Arc::new(OnceLock::new());
        // SAFETY: the caller keeps the stream valid until the owner is dropped, or for longer.
        let stream = unsafe { gpu.wrap_stream(native, owner.clone()) }?;
        if let Some(call) = release {
            let (context, made_in) = (context.expose_provenance(), ForkStamp::now());
            owner.get_or_init(|| Release {
                call,
                context,
                made_in,
            });
        }
        out.write(boxed(stream, gpu));
        Ok(())
    })
}

/// Gives the `cudaStream_t` or `hipStream_t`, for launching kernels. It is valid as long as `stream`.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_stream_get_native(
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guarded(|| {
        let stream = handle(stream)?;
        required(out, "out")?.write(stream.gpu.raw_stream(&stream.inner)?);
        Ok(())
    })
}

/// Waits for the work queued so far, for up to `timeout_ms`, or for ever if that is negative.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_stream_synchronize(stream: Option<&Stream>, timeout_ms: i64) -> Status {
    guarded(|| handle(stream)?.inner.synchronize(deadline(timeout_ms)))
}

/// Gives up the handle. The stream itself stays for as long as a pool or a block needs it.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_stream_destroy(stream: Option<Box<Stream>>) -> Status {
    guarded(|| required(stream, "stream").map(drop))
}
