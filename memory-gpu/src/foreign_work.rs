//! Holding memory for the work that another library queues.

use memory_core_handles::{Result, Span, Stream};

use crate::capture_check::hold_if_captured;
use crate::gpu::Gpu;
use crate::whole_device::WholeDevice;

/// Makes the graph hold `span` if `stream` is being captured. Fails if that capture has no scope.
pub fn hold_for_graph(gpu: Gpu, stream: &Stream, span: Span<'_>) -> Result<()> {
    hold_if_captured(gpu.native(stream)?, span)
}

/// Whether a capture that has a scope is running on the device. It calls no driver.
pub fn has_scoped_capture(Gpu(device): Gpu) -> bool {
    device.context.runtime.is_usable() && !device.context.captures.is_empty()
}

/// A stream that stands for all the streams of the device's primary context.
pub fn all_streams(Gpu(device): Gpu) -> &'static Stream {
    (device.all_streams).get_or_init(|| Stream::new(WholeDevice(device.context)))
}

/// [`all_streams`], if `context` is the device's primary context.
pub fn streams_of_context(gpu: Gpu, context: usize) -> Option<&'static Stream> {
    (gpu.0.context.handle == context).then(|| all_streams(gpu))
}
