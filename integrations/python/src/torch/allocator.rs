//! The hooks of `CUDAPluggableAllocator`, where this library is PyTorch's whole allocator. None of
//! them touches Python, so they work on any thread and after the interpreter has ended.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, OnceLock};

use memory_core::internal::lock;
use memory_core::{Error, RegionExt, Result, Stream};
use memory_pool::{BackendName, Growth, StackConfig};
use memory_telemetry::MemoryBudget;

use super::device::Device;
use super::graphs::GraphPoolId;
use super::library::{RawStream, never_throw, or_throw, torch};

/// PyTorch's index of a device is a signed byte.
const MOST_DEVICES: usize = 128;

/// Each is opened by its first tensor, since a context costs hundreds of megabytes.
static DEVICES: [OnceLock<Box<Device>>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// The limit of each device. Its lock is held while one is opened.
static LIMIT: Mutex<Option<MemoryBudget>> = Mutex::new(None);

/// Returns the address of each hook.
pub(super) fn prepare(limit: Option<MemoryBudget>) -> [(&'static str, usize); 7] {
    *lock(&LIMIT) = limit;
    let hooks = [
        ("alloc", alloc as *const ()),
        ("free", free as _),
        ("record_stream", record_stream as _),
        ("empty_cache", empty_cache as _),
        ("begin_capture", begin_capture as _),
        ("end_capture", end_capture as _),
        ("release_graph", release_graph as _),
    ];
    hooks.map(|(name, hook)| (name, hook.expose_provenance()))
}

/// `None` before the device's first tensor. Fails in a child that has inherited the device.
pub(super) fn opened(ordinal: c_int) -> Result<Option<&'static Device>> {
    let device = DEVICES.get(ordinal as usize).and_then(OnceLock::get);
    device.map_or(Ok(None), |device| {
        device.made_in.check("use PyTorch's allocator")?;
        Ok(Some(&**device))
    })
}

fn all_opened() -> impl Iterator<Item = &'static Device> {
    let devices = DEVICES.iter().filter_map(OnceLock::get).map(Box::as_ref);
    devices.filter(|device| !device.made_in.is_inherited())
}

fn device(ordinal: c_int) -> Result<&'static Device> {
    opened(ordinal)?.map_or_else(|| open(ordinal as u32), Ok)
}

#[cold]
fn open(ordinal: u32) -> Result<&'static Device> {
    let limit = lock(&LIMIT);
    let gpu = memory_cuda::open(ordinal)?;
    let place = &DEVICES[ordinal as usize];
    if let Some(device) = place.get() {
        return Ok(device);
    }
    let mut config = StackConfig::default();
    config.backend = BackendName::Cuda(ordinal);
    config.pool.limit = *limit;
    // PyTorch copies between devices with `cudaMemcpyAsync`, which cannot reach another device's
    // pages without peer access. It can always reach chunks.
    let mut others = (0..memory_cuda::devices()?.len() as u32).filter(|&it| it != ordinal);
    if !others.all(|other| torch().can_access_peer(other, ordinal)) {
        config.pool.growth = Some(Growth::Chunks);
    }
    let device = Box::new(Device::new(gpu, config.build()?));
    // PyTorch enables peer access without telling us, and that does not cover pages. Where this
    // fails, so does PyTorch's own attempt.
    for other in all_opened() {
        let _ = gpu.enable_peer_access(other.gpu);
        let _ = other.gpu.enable_peer_access(gpu);
    }
    Ok(place.get_or_init(|| device))
}

extern "C-unwind" fn alloc(size: usize, ordinal: c_int, stream: RawStream) -> usize {
    // PyTorch never frees null, and it aborts when it frees one address twice.
    if size == 0 {
        return 0;
    }
    // It does not check for null either, so a failure must be an exception.
    or_throw(|| {
        torch().note_thread(ordinal as u32);
        device(ordinal)?.alloc(size, stream)
    })
}

/// `stream` is that of the allocation. Programs often make a tensor on a side stream and then use
/// and drop it on the current one, without `record_stream`. PyTorch's own allocator forgives that,
/// since it keeps the memory for the side stream. A pool gives it to any, so it waits for both.
extern "C" fn free(addr: usize, size: usize, ordinal: c_int, stream: RawStream) {
    never_throw(|| {
        if let Ok(Some(device)) = opened(ordinal) {
            let current = torch().current_stream_in_free(ordinal as u32);
            device.free(addr, size, current.filter(|&it| it != stream));
        }
    });
}

extern "C-unwind" fn record_stream(addr: usize, raw: RawStream) {
    or_throw(|| {
        // A tensor may be empty, or on another library's memory.
        let Some(block) = all_opened().find_map(|device| device.block(addr)) else {
            return Ok(());
        };
        if raw.is_null() {
            // That is the default stream of every device, and PyTorch does not say which it means.
            all_opened().try_for_each(|device| block.use_on(device.stream(raw)?))
        } else {
            block.use_on(stream_of_any_device(raw)?)
        }
    });
}

fn stream_of_any_device(raw: RawStream) -> Result<&'static Stream> {
    let known = all_opened().find_map(|device| device.known_stream(raw));
    if let Some(stream) = known.or_else(|| all_opened().find_map(|it| it.stream(raw).ok())) {
        return Ok(stream);
    }
    let mut ordinals = 0..memory_cuda::devices()?.len() as c_int;
    let found = ordinals.find_map(|ordinal| device(ordinal).ok()?.stream(raw).ok());
    let detail = "it is the per-thread stream, or not of any device's primary context";
    found.ok_or_else(|| Error::invalid("record a stream", detail))
}

extern "C" fn empty_cache() {
    never_throw(|| all_opened().for_each(Device::empty_cache));
}

/// It is called on the stream of the capture, just before that begins. The last argument is a
/// `std::function`, by address, that says which streams have joined. The driver tells us the same.
extern "C-unwind" fn begin_capture(ordinal: c_int, id: GraphPoolId, _filter: *const c_void) {
    or_throw(|| {
        let stream = torch().current_stream(ordinal as u32);
        let missing = || Error::invalid("capture a graph", "PyTorch has no current stream");
        device(ordinal)?.begin_capture(id, stream.ok_or_else(missing)?)
    });
}

extern "C" fn end_capture(ordinal: c_int, id: GraphPoolId) {
    never_throw(|| {
        if let Ok(Some(device)) = opened(ordinal) {
            device.graphs.end(id);
        }
    });
}

extern "C" fn release_graph(ordinal: c_int, id: GraphPoolId) {
    never_throw(|| {
        if let Ok(Some(device)) = opened(ordinal) {
            device.graphs.release(id);
        }
    });
}
