//! The HIP call for each thing that a GPU backend does. A context is a device's ordinal.
//!
//! An unsafe method passes on its caller's promises of a current device and of live handles and
//! ranges; the rest of each argument list is constants and pointers to locals.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use memory_core_handles::StorageKind;
use memory_gpu::{
    Advice, CallError, CallResult, Capabilities, Cause, Class, CopyRange, Driver, Identity,
    Location, Vendor, abi, out_handle, out_string, out_value, tolerate, uuid_text,
};

use super::queries::{Hip, page_properties};
use super::table::*;

/// AMD's UUID is sixteen hexadecimal digits as text, or `XX` for a device that has none.
fn uuid(bytes: [u8; 16]) -> Option<String> {
    if bytes.iter().all(u8::is_ascii_hexdigit) {
        Some(format!("GPU-{}", String::from_utf8_lossy(&bytes)))
    } else {
        uuid_text("GPU", bytes).filter(|_| !bytes.starts_with(b"XX"))
    }
}

// SAFETY: each method is the call that hip_runtime_api.h documents for its purpose.
unsafe impl Driver for Hip {
    memory_gpu::shared_driver_methods! {
        swap_capture_mode: hipThreadExchangeStreamCaptureMode,
        free_bytes: hipMemGetInfo,
        free: hipFree,
        free_pinned: hipHostFree,
        current_pool: hipDeviceGetMemPool,
        trim_pool: hipMemPoolTrimTo,
        pool_attribute: hipMemPoolGetAttribute,
        set_pool_attribute: hipMemPoolSetAttribute,
        register: hipHostRegister,
        device_address: hipHostGetDevicePointer,
        prefetch: hipMemPrefetchAsync,
        set_access: hipMemSetAccess,
        create_stream: hipStreamCreateWithFlags,
        is_capturing: hipStreamIsCapturing,
        capture_id: hipStreamGetCaptureInfo(),
        copy: hipMemcpyAsync(hipMemcpyDefault),
        copy_peer: hipMemcpyPeerAsync,
        fill: hipMemsetAsync,
        export: hipIpcGetMemHandle(hipIpcMemHandle_t),
        address_range: hipMemGetAddressRange,
        fn free_on(address, stream) = hipFreeAsync(address, stream);
        fn unregister(address) = hipHostUnregister(address);
        fn unreserve(address, size) = hipMemAddressFree(address, size);
        fn release_physical(handle) = hipMemRelease(handle);
        fn map(address, size, handle) = hipMemMap(address, size, 0, handle, 0);
        fn unmap(address, size) = hipMemUnmap(address, size);
        fn destroy_stream(stream) = hipStreamDestroy(stream);
        fn synchronize_stream(stream) = hipStreamSynchronize(stream);
        fn synchronize_device() = hipDeviceSynchronize();
        fn wait_event(stream, event) = hipStreamWaitEvent(stream, event, 0);
        fn record_event(event, stream) = hipEventRecord(event, stream);
        fn synchronize_event(event) = hipEventSynchronize(event);
        fn destroy_event(event) = hipEventDestroy(event);
        fn close_import(address) = hipIpcCloseMemHandle(address);
    }

    fn vendor(&self) -> &'static Vendor {
        &Vendor {
            name: "rocm",
            device_kind: StorageKind::RocmDevice,
            unified_kind: StorageKind::RocmManaged,
            splits_at_mappings: true,
            records_access: true,
            rerecords_events: false,
            streams_know_device: true,
            // Several releases keep released pages, or spend a file descriptor on each.
            prefers_chunks: true,
        }
    }

    fn cause(&self, code: c_int) -> Cause {
        match code {
            hipErrorOutOfMemory => Cause::OutOfMemory,
            hipErrorInvalidValue | hipErrorHostMemoryAlreadyRegistered => Cause::Invalid,
            hipErrorNotSupported => Cause::Unsupported,
            hipErrorDeinitialized => Cause::ShutDown,
            hipErrorECCNotCorrectable
            | hipErrorIllegalAddress
            | hipErrorLaunchTimeOut
            | hipErrorContextIsDestroyed
            | hipErrorAssert
            | hipErrorLaunchFailure => Cause::Lost,
            _ => Cause::Other,
        }
    }

    fn explain(&self, code: c_int) -> String {
        // SAFETY: it takes any code.
        match unsafe { self.table.hipGetErrorString(code) } {
            // SAFETY: the runtime's strings are static and end in NUL.
            Ok(text) if !text.is_null() => unsafe { CStr::from_ptr(text) }.to_string_lossy().into(),
            _ => "an unknown error".into(),
        }
    }

    fn clear_last_error(&self) {
        // Otherwise the check after the application's next kernel launch would report our error.
        // SAFETY: it takes no argument.
        let _ = unsafe { self.table.hipGetLastError() };
    }

    fn identity(&self, ordinal: u32) -> CallResult<Identity> {
        let (t, device) = (&self.table, ordinal as c_int);
        // SAFETY: each call writes to a local of the size that it is told.
        unsafe {
            Ok(Identity {
                name: out_string(|text, len| t.hipDeviceGetName(text, len, device))?,
                uuid: match out_value(hipUUID { bytes: [0; 16] }, |uuid| {
                    t.hipDeviceGetUuid(uuid, device)
                }) {
                    Err(CallError { code: None, .. }) => None,
                    found => uuid(found?.bytes.map(|byte| byte as u8)),
                },
                pci_bus_id: out_string(|text, len| t.hipDeviceGetPCIBusId(text, len, device))?,
                total_bytes: out_value(0, |bytes| t.hipDeviceTotalMem(bytes, device))?,
                integrated: self.attribute(ordinal, hipDeviceAttributeIntegrated)? != 0,
            })
        }
    }

    fn capabilities(&self, device: u32) -> CallResult<Capabilities> {
        Ok(Capabilities {
            granularity: self.granularity(device)?,
            driver_pool: self.attribute(device, hipDeviceAttributeMemoryPoolsSupported)? != 0,
            // Where pages cannot migrate, HIP makes managed memory from pinned host memory.
            unified: true,
            concurrent_unified: true,
            batches_pinned: true,
            // The fix, github.com/ROCm/rocm-systems/pull/3176, is from February 2026. Later patches
            // of 7.2 have it too, but the runtime's version does not tell them apart.
            queries_in_capture: (self.version, self.minor) >= (7, 12),
        })
    }

    fn retain_context(&self, device: u32) -> CallResult<usize> {
        Ok(device as usize)
    }

    unsafe fn release_context(&self, _device: u32) -> CallResult {
        Ok(())
    }

    unsafe fn enter(&self, context: usize) -> CallResult<usize> {
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            let previous = out_value(0, |device| self.table.hipGetDevice(device))? as usize;
            if previous != context {
                self.table.hipSetDevice(context as c_int)?;
            }
            Ok(previous)
        }
    }

    unsafe fn leave(&self, entered: usize, previous: usize) -> CallResult {
        if entered == previous {
            return Ok(());
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.table.hipSetDevice(previous as c_int) }
    }

    unsafe fn enable_peer(&self, device: u32, peer: u32, _peer_context: usize) -> CallResult<bool> {
        let (device, peer) = (device as c_int, peer as c_int);
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            if out_value(0, |can| {
                self.table.hipDeviceCanAccessPeer(can, device, peer)
            })? == 0
            {
                return Ok(false);
            }
            let enabled = self.table.hipDeviceEnablePeerAccess(peer, 0);
            self.tolerate(enabled, hipErrorPeerAccessAlreadyEnabled, ())
                .map(|()| true)
        }
    }

    fn allocate(&self, class: Class, size: usize) -> CallResult<usize> {
        let (t, everywhere) = (&self.table, hipHostMallocPortable | hipHostMallocMapped);
        // SAFETY: each call writes to a local.
        let address = out_handle(|out| unsafe {
            match class {
                Class::Pinned => t.hipHostMalloc(out, size, everywhere),
                Class::PinnedWith(flags) => t.hipHostMalloc(out, size, everywhere | flags),
                Class::Unified => t.hipMallocManaged(out, size, hipMemAttachGlobal),
                Class::DeviceWith(flags) => t.hipExtMallocWithFlags(out, size, flags),
                Class::Device | Class::DriverPool => t.hipMalloc(out, size),
            }
        })?;
        not_null(address, "the allocator")
    }

    unsafe fn allocate_on(&self, size: usize, stream: usize) -> CallResult<usize> {
        // SAFETY: the caller vouches for the arguments.
        let address =
            out_handle(|out| unsafe { self.table.hipMallocAsync(out, size, stream as _) })?;
        not_null(address, "hipMallocAsync")
    }

    fn owner_of(&self, address: usize) -> CallResult<Option<u32>> {
        let pointer = self
            .pointer(address)?
            .filter(|pointer| self.is_device_memory(pointer));
        Ok(pointer.map(|pointer| pointer.device.cast_unsigned()))
    }

    unsafe fn advise(&self, address: usize, size: usize, advice: Advice) -> CallResult {
        let (advice, place) = abi::advice_code(advice);
        // Some versions check the device even for advice that names none.
        let device = place.map_or(Ok(0), |place| self.location(place))?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.table.hipMemAdvise(address as _, size, advice, device) }
    }

    fn reserve(&self, size: usize, align: usize) -> CallResult<usize> {
        // SAFETY: it writes to a local.
        let address = out_handle(|out| unsafe {
            self.table
                .hipMemAddressReserve(out, size, align, null_mut(), 0)
        })?;
        not_null(address, "hipMemAddressReserve")
    }

    fn create_physical(&self, device: u32, size: usize) -> CallResult<usize> {
        // SAFETY: it reads and writes locals.
        out_handle(|page| unsafe {
            self.table
                .hipMemCreate(page, size, &page_properties(device), 0)
        })
    }

    unsafe fn belongs_to(&self, stream: usize, context: usize) -> CallResult<bool> {
        // The default stream's two handles mean the current device's, and the runtime would follow
        // the second as a pointer.
        if stream < abi::STREAM_PER_THREAD {
            return Ok(true);
        }
        // It returns an ordinal in place of a status.
        let device_of = self.table.hipGetStreamDeviceId.ok_or(CallError {
            call: "hipGetStreamDeviceId",
            code: None,
        })?;
        // SAFETY: the caller vouches for the arguments.
        Ok(unsafe { device_of(stream as _) } == context as c_int)
    }

    fn create_event(&self) -> CallResult<usize> {
        // By default an event does not make writes to non-coherent host memory visible to the CPU.
        let flags = hipEventDisableTiming | hipEventReleaseToSystem;
        // SAFETY: it writes to a local.
        out_handle(|event| unsafe { self.table.hipEventCreateWithFlags(event, flags) })
    }

    unsafe fn query_event(&self, event: usize) -> CallResult<bool> {
        // SAFETY: the caller vouches for the arguments.
        let passed = unsafe { self.table.hipEventQuery(event as _) }.map(|()| true);
        if self.version < 7 {
            return self.tolerate(passed, hipErrorNotReady, false);
        }
        // This answer is no longer noted as an error, so clearing would lose the application's own.
        tolerate(passed, hipErrorNotReady, false)
    }

    unsafe fn import(&self, bytes: [u8; 64]) -> CallResult<usize> {
        let open = |flag| {
            let named = hipIpcMemHandle_t {
                reserved: bytes.map(|byte| byte as c_char),
            };
            // SAFETY: the caller vouches for the arguments.
            out_handle(|out| unsafe { self.table.hipIpcOpenMemHandle(out, named, flag) })
        };
        // The runtime requires this one flag, whose value changed at some point after HIP 5.4.
        if self.version < 6
            && let Some(address) = self.tolerate(
                open(hipIpcMemLazyEnablePeerAccess_V5).map(Some),
                hipErrorInvalidValue,
                None,
            )?
        {
            return Ok(address);
        }
        open(hipIpcMemLazyEnablePeerAccess)
    }
}

/// Some versions report success and give a null pointer when there is no room.
fn not_null(address: usize, call: &'static str) -> CallResult<usize> {
    if address == 0 {
        Err(CallError {
            call,
            code: Some(hipErrorOutOfMemory),
        })
    } else {
        Ok(address)
    }
}
