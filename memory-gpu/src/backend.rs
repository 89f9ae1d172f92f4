//! One class of memory on one device, as a [`Backend`].
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Mutex;

use memory_core_handles::internal::{after_graphs, lock, wait_for_streams};
use memory_core_handles::{
    Access, Allocation, Backend, BackendInfo, Error, ErrorKind, Granted, Request, Result,
    StorageKind, Stream, StreamOrder, Transfer, VirtualMemory,
};
use memory_os::{Mapping, memory_node_near_pci, page_size};

use crate::allocation_map::{Backing, Record};
use crate::context::Context;
use crate::driver::Class;
use crate::gpu::Gpu;
use crate::pages::Pages;
use crate::platform::Device;
use crate::transfer::{DeviceTransfer, HostTransfer};

/// What both vendors guarantee of every allocation.
const ALIGNMENT: usize = 256;
/// The driver packs smaller allocations into blocks of this size, and shares whole blocks.
const DRIVER_BLOCK: usize = 2 << 20;

/// The backend behind each vendor's own type.
#[derive(Debug)]
pub struct GpuBackend {
    device: &'static Device,
    context: &'static Context,
    class: Class,
    info: BackendInfo,
    /// Every allocation is padded to a multiple of this.
    unit: usize,
    pages: Option<Pages>,
    /// Where pinned memory should be.
    node: Option<u16>,
    /// The pinned allocations that were mapped here, by address.
    mappings: Mutex<HashMap<usize, Mapping>>,
    device_transfer: DeviceTransfer,
    host_transfer: HostTransfer,
}

impl GpuBackend {
    /// A backend for `class`. Ordinary device memory has virtual memory where the device does.
    pub fn new(Gpu(device): Gpu, class: Class) -> Result<Self> {
        let context = device.context;
        let (vendor, can) = (context.runtime.vendor, context.capabilities);
        let missing = match class {
            Class::DriverPool if !can.driver_pool => Some("stream-ordered pool"),
            Class::Unified if !can.unified => Some("unified memory"),
            _ => None,
        };
        if let Some(missing) = missing {
            let detail = format!("this device or its driver has no {missing}");
            return Err(context.error(ErrorKind::Unsupported, "open a backend", detail));
        }
        let info = match class {
            Class::Pinned | Class::PinnedWith(_) => BackendInfo::new(
                format!("pinned:{}", context.name),
                StorageKind::Pinned,
                Access::Direct,
            )
            .with_granularity(page_size()),
            Class::Unified => {
                // Without concurrent access, a touch while any kernel runs is a segmentation fault.
                let access = if can.concurrent_unified {
                    Access::Direct
                } else {
                    Access::Opaque
                };
                let kind = (vendor.unified_kind)(context.ordinal());
                BackendInfo::new(format!("unified:{}", context.name), kind, access)
                    .with_granularity(page_size())
            }
            _ => BackendInfo::new(&context.name, context.device_kind(), Access::Opaque)
                .with_granularity(ALIGNMENT),
        };
        let near = || memory_node_near_pci(Path::new("/"), &context.info.pci_bus_id);
        Ok(Self {
            device,
            context,
            class,
            info: (info.with_alignment(ALIGNMENT)).with_chunks_preferred(vendor.prefers_chunks),
            unit: 1,
            pages: Pages::of(device).filter(|_| class == Class::Device),
            node: (class == Class::Pinned).then(near).flatten(),
            mappings: Mutex::default(),
            device_transfer: DeviceTransfer(device),
            host_transfer: HostTransfer(context.runtime),
        })
    }

    /// Device memory that other processes can open: it has no virtual memory, and no two
    /// allocations share a block of the driver's.
    pub fn shareable(gpu: Gpu) -> Result<Self> {
        let mut backend = Self::new(gpu, Class::Device)?;
        (backend.pages, backend.unit) = (None, DRIVER_BLOCK);
        backend.info = backend.info.clone().with_granularity(DRIVER_BLOCK);
        Ok(backend)
    }

    /// The device.
    pub fn gpu(&self) -> Gpu {
        Gpu(self.device)
    }

    /// Maps, touches and registers host memory, which is faster than the driver's own allocator
    /// and lets us choose the node. `None` if the platform cannot register memory.
    fn map_and_register(&self, request: &Request<'_>) -> Result<Option<Allocation>> {
        let mapping = Mapping::populated_near(request.size(), request.align(), self.node)?;
        let address = mapping.as_ptr().as_ptr().expose_provenance();
        // A fork would copy every pinned page at once or, before Linux 5.12, move the parent to new
        // pages on its next write while the device goes on using the old ones.
        (mapping.extent().exclude_from_fork())
            .map_err(|cause| Error::from_io("allocate", "madvise", &cause))?;
        // SAFETY: the mapping is ours, and is kept until it has been unregistered.
        match self.context.run("allocate", |driver| unsafe {
            driver.register(address, mapping.len())
        }) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            registered => registered?,
        }
        let node = self.node.filter(|&node| mapping.is_on_node(node));
        lock(&self.mappings).insert(address, mapping);
        let granted = Granted::default().with_locked(true).with_node(node);
        let allocation = Allocation::new(address, request).with_token(address as u64);
        Ok(Some(allocation.with_granted(granted).with_zeroed(true)))
    }

    /// Takes memory from the driver, with room to align within it. The token is the driver's address.
    fn allocate_from_driver(&self, request: &Request<'_>) -> Result<Allocation> {
        let (context, align) = (self.context, request.align().max(ALIGNMENT));
        let size = (request.size() + (align - ALIGNMENT)).next_multiple_of(self.unit);
        let pool = &self.device.driver_pool;
        let base = match self.class {
            Class::DriverPool => pool.allocate(size, request.stream())?,
            class @ (Class::Pinned | Class::PinnedWith(_)) => {
                context.run("allocate", |driver| driver.allocate(class, size))?
            }
            class => context.run("allocate", |driver| {
                pool.allocate_or_trim(driver, || driver.allocate(class, size))
            })?,
        };
        let granted = Granted::default().with_locked(self.info.kind() == StorageKind::Pinned);
        let allocation = Allocation::new(base.next_multiple_of(align), request);
        if allocation.addr() + request.size() > base + size {
            // SAFETY: it was allocated above, for the request's stream if any.
            unsafe { self.free(base, request.stream().cloned().as_slice()) };
            let detail = format!("the driver gave {base:#x}, which is not aligned to {ALIGNMENT}");
            return Err(context.error(ErrorKind::Device, "allocate", detail));
        }
        Ok(allocation.with_token(base as u64).with_granted(granted))
    }

    /// # Safety
    ///
    /// `base` is the token of a live allocation, which nothing uses but the work on `streams`.
    unsafe fn free(&self, base: usize, streams: &[Stream]) {
        let (device, class) = (self.device, self.class);
        // The mapping is leaked unless the device is known to have lost its access to it.
        let mapping = lock(&self.mappings).remove(&base).map(ManuallyDrop::new);
        after_graphs(streams, move |streams| {
            if class == Class::DriverPool {
                // SAFETY: the caller's duties are the same.
                return unsafe { device.driver_pool.free(base, streams) };
            }
            let freed = wait_for_streams(streams)
                // SAFETY: nothing uses the memory any more, and it is freed by the call that matches its allocation.
                && device.context.clean_up(|driver| unsafe {
                    if mapping.is_some() { driver.unregister(base) } else { driver.free(class, base) }
                });
            if freed {
                drop(mapping.map(ManuallyDrop::into_inner));
            }
        });
    }

    fn allocate_untracked(&self, request: &Request<'_>) -> Result<Allocation> {
        let context = self.context;
        context.check_usable("allocate")?;
        match self.class {
            Class::Pinned => self
                .map_and_register(request)?
                .map_or_else(|| self.allocate_from_driver(request), Ok),
            Class::Unified => {
                let Device {
                    unified,
                    driver_pool,
                    ..
                } = self.device;
                unified.acquire(context, driver_pool, request.size())?;
                self.allocate_from_driver(request)
                    .inspect_err(|_| unified.release(request.size()))
            }
            _ => self.allocate_from_driver(request),
        }
    }
}

impl Drop for GpuBackend {
    fn drop(&mut self) {
        // What is left was not released, so it is still registered.
        if let Ok(mappings) = self.mappings.get_mut() {
            mappings.drain().for_each(std::mem::forget);
        }
    }
}

impl StreamOrder for GpuBackend {
    fn create_stream(&self) -> Result<Stream> {
        self.gpu().create_stream()
    }
}

// SAFETY: the driver's allocations are disjoint and stay put, and are aligned within their padding.
// Memory is freed only after its streams, or in order behind them, and otherwise leaked.
unsafe impl Backend for GpuBackend {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        let (context, size) = (self.context, request.size());
        let allocation = self.allocate_untracked(request).map_err(|error| {
            let error = error.with_backend(self.info.name());
            match self.info.kind() {
                StorageKind::Pinned => error.with_requested(size),
                _ => context.with_sizes(error, size),
            }
        })?;
        let backing = Backing::Allocation {
            base: allocation.token() as usize,
        };
        let record = Record::new(
            allocation.addr(),
            size,
            self.class,
            context.ordinal(),
            backing,
        );
        context.runtime.allocations_unchecked().insert(record);
        Ok(allocation)
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        if !self.context.runtime.is_usable() {
            return;
        }
        self.context
            .runtime
            .allocations_unchecked()
            .remove(allocation.addr());
        // SAFETY: the caller's duties are the same.
        unsafe { self.free(allocation.token() as usize, streams) };
        if self.class == Class::Unified {
            self.device.unified.release(allocation.size());
        }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(if self.info.access().is_addressable() {
            &self.host_transfer
        } else {
            &self.device_transfer
        })
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn ordering(&self) -> Option<&dyn StreamOrder> {
        Some(self)
    }
}
