//! Device memory that something else owns.
#![allow(unsafe_code)]

use std::any::Any;
use std::mem::ManuallyDrop;

use memory_core_handles::{Access, NixlCompatible, Region, RegionMut, Span, StreamSet};

use crate::platform::Device;
use crate::transfer::DeviceTransfer;
use memory_core_handles::internal::{after_graphs, wait_for_streams};

/// Device memory that another library or process owns, from
/// [`Gpu::external`](crate::Gpu::external) or [`Gpu::open_shared`](crate::Gpu::open_shared). It is
/// never freed here.
///
/// Dropping it waits for the streams that use it, and then drops the owner.
#[derive(Debug)]
pub struct ExternalDeviceMemory {
    address: usize,
    size: usize,
    transfer: DeviceTransfer,
    streams: StreamSet,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl ExternalDeviceMemory {
    /// # Safety
    ///
    /// As for `Gpu::external`.
    pub(crate) unsafe fn new(
        device: &'static Device,
        address: usize,
        size: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            address,
            size,
            transfer: DeviceTransfer(device),
            streams: StreamSet::new(),
            owner: Some(Box::new(owner)),
        }
    }
}

impl Drop for ExternalDeviceMemory {
    fn drop(&mut self) {
        // The owner is leaked if it would free memory that may be in use.
        let (context, owner) = (
            self.transfer.0.context,
            ManuallyDrop::new(self.owner.take()),
        );
        after_graphs(&self.streams.take(), move |streams| {
            if wait_for_streams(streams) {
                context.drop_owner(ManuallyDrop::into_inner(owner));
            }
        });
    }
}

// SAFETY: the caller of `new` vouched for the range, and the owner is kept until the streams have stopped.
unsafe impl Region for ExternalDeviceMemory {
    fn span(&self) -> Span<'_> {
        let kind = self.transfer.0.context.device_kind();
        Span::new(self.address, self.size, kind, Access::Opaque)
            .with_transfer(Some(&self.transfer))
            .with_streams(Some(&self.streams))
            .made_by(self.transfer.0.context.runtime.fork_stamp, false)
    }
}

// SAFETY: it cannot be cloned, and the caller of `new` vouched that other uses are ordered.
unsafe impl RegionMut for ExternalDeviceMemory {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, and device memory does not move with its handle.
unsafe impl NixlCompatible for ExternalDeviceMemory {}

memory_core_handles::describe_by_span!([] ExternalDeviceMemory);
