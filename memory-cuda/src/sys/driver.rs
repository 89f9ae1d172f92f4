//! The CUDA call for each thing that a GPU backend does.
//!
//! An unsafe method passes on its caller's promises of a current context and of live handles and
//! ranges; the rest of each argument list is constants and pointers to locals.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::{null, null_mut};

use memory_core_handles::StorageKind;
use memory_gpu::{
    Advice, CallError, CallResult, Capabilities, Cause, Class, CopyRange, Driver, Identity,
    Location, Vendor, abi, out_handle, out_string, out_value, tolerate, uuid_text,
};

use super::queries::Cuda;
use super::table::*;

// SAFETY: each method is the call that cuda.h documents for its purpose.
unsafe impl Driver for Cuda {
    memory_gpu::shared_driver_methods! {
        swap_capture_mode: cuThreadExchangeStreamCaptureMode,
        free_bytes: cuMemGetInfo_v2,
        free: cuMemFree_v2,
        free_pinned: cuMemFreeHost,
        current_pool: cuDeviceGetMemPool,
        trim_pool: cuMemPoolTrimTo,
        pool_attribute: cuMemPoolGetAttribute,
        set_pool_attribute: cuMemPoolSetAttribute,
        register: cuMemHostRegister_v2,
        device_address: cuMemHostGetDevicePointer_v2,
        prefetch: cuMemPrefetchAsync,
        set_access: cuMemSetAccess,
        create_stream: cuStreamCreate,
        is_capturing: cuStreamIsCapturing,
        capture_id: cuStreamGetCaptureInfo_v2(null_mut(), null_mut(), null_mut()),
        copy: cuMemcpyAsync(),
        copy_peer: cuMemcpyPeerAsync,
        fill: cuMemsetD8Async,
        export: cuIpcGetMemHandle(CUipcMemHandle),
        address_range: cuMemGetAddressRange_v2,
        fn free_on(address, stream) = cuMemFreeAsync(address, stream);
        fn unregister(address) = cuMemHostUnregister(address);
        fn unreserve(address, size) = cuMemAddressFree(address, size);
        fn release_physical(handle) = cuMemRelease(handle);
        fn map(address, size, handle) = cuMemMap(address, size, 0, handle, 0);
        fn unmap(address, size) = cuMemUnmap(address, size);
        fn destroy_stream(stream) = cuStreamDestroy_v2(stream);
        fn synchronize_stream(stream) = cuStreamSynchronize(stream);
        fn synchronize_device() = cuCtxSynchronize();
        fn wait_event(stream, event) = cuStreamWaitEvent(stream, event, 0);
        fn record_event(event, stream) = cuEventRecord(event, stream);
        fn synchronize_event(event) = cuEventSynchronize(event);
        fn destroy_event(event) = cuEventDestroy_v2(event);
        fn close_import(address) = cuIpcCloseMemHandle(address);
    }

    fn vendor(&self) -> &'static Vendor {
        &Vendor {
            name: "cuda",
            device_kind: StorageKind::Device,
            unified_kind: StorageKind::Unified,
            splits_at_mappings: false,
            records_access: false,
            rerecords_events: true,
            streams_know_device: false,
            prefers_chunks: false,
        }
    }

    fn cause(&self, code: c_int) -> Cause {
        match code {
            CUDA_ERROR_OUT_OF_MEMORY => Cause::OutOfMemory,
            CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => Cause::Invalid,
            CUDA_ERROR_NOT_SUPPORTED => Cause::Unsupported,
            CUDA_ERROR_DEINITIALIZED => Cause::ShutDown,
            CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
            | CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_CONTEXT_IS_DESTROYED
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR..=CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_TENSOR_MEMORY_LEAK
            | CUDA_ERROR_MPS_CLIENT_TERMINATED
            | CUDA_ERROR_EXTERNAL_DEVICE => Cause::Lost,
            _ => Cause::Other,
        }
    }

    fn explain(&self, code: c_int) -> String {
        // SAFETY: it writes to a local.
        match out_value(null(), |text| unsafe {
            self.table.cuGetErrorString(code, text)
        }) {
            // SAFETY: the driver's strings are static and end in NUL.
            Ok(text) if !text.is_null() => unsafe { CStr::from_ptr(text) }.to_string_lossy().into(),
            _ => "an unknown error".into(),
        }
    }

    fn identity(&self, ordinal: u32) -> CallResult<Identity> {
        let (t, device) = (&self.table, self.device(ordinal)?);
        // SAFETY: each call writes to a local of the size that it is told.
        unsafe {
            let name = out_string(|text, len| t.cuDeviceGetName(text, len, device))?;
            // The older form gives every MIG instance the UUID of its card, so it is not used.
            let uuid = match out_value(CUuuid { bytes: [0; 16] }, |uuid| {
                t.cuDeviceGetUuid_v2(uuid, device)
            }) {
                Err(CallError { code: None, .. }) => None,
                uuid => Some(uuid?.bytes.map(|byte| byte as u8)),
            };
            let prefix = if name.contains(" MIG ") { "MIG" } else { "GPU" };
            Ok(Identity {
                uuid: uuid.and_then(|bytes| uuid_text(prefix, bytes)),
                name,
                pci_bus_id: out_string(|text, len| t.cuDeviceGetPCIBusId(text, len, device))?,
                total_bytes: out_value(0, |bytes| t.cuDeviceTotalMem_v2(bytes, device))?,
                integrated: self.has(ordinal, CU_DEVICE_ATTRIBUTE_INTEGRATED)?,
            })
        }
    }

    fn capabilities(&self, device: u32) -> CallResult<Capabilities> {
        Ok(Capabilities {
            granularity: self.granularity(device)?,
            driver_pool: self.has(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?,
            unified: self.has(device, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?,
            concurrent_unified: self.has(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?,
            // Where it cannot, as under WSL, the batched call faults and kills the context.
            batches_pinned: self.has(
                device,
                CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            )?,
            queries_in_capture: true,
        })
    }

    fn retain_context(&self, device: u32) -> CallResult<usize> {
        let device = self.device(device)?;
        // SAFETY: it writes to a local.
        out_handle(|context| unsafe { self.table.cuDevicePrimaryCtxRetain(context, device) })
    }

    unsafe fn release_context(&self, device: u32) -> CallResult {
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            self.table
                .cuDevicePrimaryCtxRelease_v2(self.device(device)?)
        }
    }

    unsafe fn enter(&self, context: usize) -> CallResult<usize> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.table.cuCtxPushCurrent_v2(context as _) }.map(|()| 0)
    }

    unsafe fn leave(&self, _entered: usize, _previous: usize) -> CallResult {
        // SAFETY: the caller vouches for the arguments.
        out_handle(|context| unsafe { self.table.cuCtxPopCurrent_v2(context) }).map(drop)
    }

    unsafe fn enable_peer(&self, device: u32, peer: u32, peer_context: usize) -> CallResult<bool> {
        let (device, peer) = (self.device(device)?, self.device(peer)?);
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            if out_value(0, |can| self.table.cuDeviceCanAccessPeer(can, device, peer))? == 0 {
                return Ok(false);
            }
            let enabled = self.table.cuCtxEnablePeerAccess(peer_context as _, 0);
            tolerate(enabled, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, ()).map(|()| true)
        }
    }

    fn allocate(&self, class: Class, size: usize) -> CallResult<usize> {
        let pinned = |flags: c_uint| {
            let flags = flags | CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: it writes to a local.
            out_handle(|out| unsafe { self.table.cuMemHostAlloc(out, size, flags) })
        };
        match class {
            Class::Pinned => pinned(0),
            Class::PinnedWith(flags) => pinned(flags),
            Class::Unified => {
                // SAFETY: it writes to a local.
                out_handle(|out| unsafe {
                    self.table
                        .cuMemAllocManaged(out, size, CU_MEM_ATTACH_GLOBAL)
                })
            }
            // SAFETY: it writes to a local.
            _ => out_handle(|out| unsafe { self.table.cuMemAlloc_v2(out, size) }),
        }
    }

    unsafe fn allocate_on(&self, size: usize, stream: usize) -> CallResult<usize> {
        // SAFETY: the caller vouches for the arguments.
        out_handle(|out| unsafe { self.table.cuMemAllocAsync(out, size, stream as _) })
    }

    fn owner_of(&self, address: usize) -> CallResult<Option<u32>> {
        let ask = |attribute| {
            // SAFETY: the address is looked up, not followed, and both attributes are 32 bits wide.
            out_value(0u32, |value| unsafe {
                self.table
                    .cuPointerGetAttribute(value.cast(), attribute, address as _)
            })
        };
        match tolerate(
            ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE),
            CUDA_ERROR_INVALID_VALUE,
            0,
        )? {
            CU_MEMORYTYPE_DEVICE => ask(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL).map(Some),
            _ => Ok(None),
        }
    }

    unsafe fn advise(&self, address: usize, size: usize, advice: Advice) -> CallResult {
        let (advice, place) = abi::advice_code(advice);
        let device = self.location(place.unwrap_or(Location::Host))?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.table.cuMemAdvise(address as _, size, advice, device) }
    }

    fn reserve(&self, size: usize, align: usize) -> CallResult<usize> {
        // SAFETY: it writes to a local.
        out_handle(|out| unsafe { self.table.cuMemAddressReserve(out, size, align, 0, 0) })
    }

    fn create_physical(&self, device: u32, size: usize) -> CallResult<usize> {
        let properties = self.page_properties(device)?;
        // SAFETY: it reads and writes locals.
        out_handle(|page| unsafe { self.table.cuMemCreate(page, size, &properties, 0) })
    }

    unsafe fn belongs_to(&self, stream: usize, context: usize) -> CallResult<bool> {
        // SAFETY: the caller vouches for the arguments.
        let found = out_handle(|out| unsafe { self.table.cuStreamGetCtx(stream as _, out) })?;
        Ok(found == context)
    }

    fn create_event(&self) -> CallResult<usize> {
        // SAFETY: it writes to a local.
        out_handle(|event| unsafe { self.table.cuEventCreate(event, CU_EVENT_DISABLE_TIMING) })
    }

    unsafe fn query_event(&self, event: usize) -> CallResult<bool> {
        // SAFETY: the caller vouches for the arguments.
        let passed = unsafe { self.table.cuEventQuery(event as _) }.map(|()| true);
        tolerate(passed, CUDA_ERROR_NOT_READY, false)
    }

    unsafe fn copy_batch(&self, pieces: &[CopyRange], stream: usize) -> CallResult {
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            // The batched call refuses the default stream, and capture.
            let can_batch = pieces.len().min(self.max_batch) > 1
                && stream > abi::STREAM_PER_THREAD
                && !self.is_capturing(stream)?;
            for batch in pieces.chunks(self.max_batch.max(1)) {
                if can_batch {
                    match self.table.copy_batched(batch, stream) {
                        Ok(()) => continue,
                        Err(CallError {
                            code: None | Some(CUDA_ERROR_NOT_SUPPORTED),
                            ..
                        }) => {}
                        failure => return failure,
                    }
                }
                batch
                    .iter()
                    .try_for_each(|&piece| self.copy(piece, stream))?;
            }
            Ok(())
        }
    }

    unsafe fn import(&self, handle: [u8; 64]) -> CallResult<usize> {
        let handle = CUipcMemHandle {
            reserved: handle.map(|byte| byte as c_char),
        };
        // SAFETY: the caller vouches for the arguments.
        out_handle(|out| unsafe {
            self.table
                .cuIpcOpenMemHandle_v2(out, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        })
    }
}
