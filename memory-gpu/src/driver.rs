//! What a vendor's crate supplies.
#![allow(unsafe_code)]

use std::ffi::c_int;

use memory_core_handles::StorageKind;

use crate::function_table::CallResult;
use crate::hints::{Advice, Location};

/// What differs between vendors, apart from their calls.
#[derive(Debug)]
pub struct Vendor {
    /// The start of backend names: `cuda` or `rocm`.
    pub name: &'static str,
    /// The kind of a device's own memory.
    pub device_kind: fn(u32) -> StorageKind,
    /// The kind of its unified memory.
    pub unified_kind: fn(u32) -> StorageKind,
    /// Whether the driver treats each mapping as an allocation, so that a copy or a fill must end
    /// where the mapping does, and can reach another device's mapping only with access to it.
    pub splits_at_mappings: bool,
    /// Whether the allocation map records the time of each copy.
    pub records_access: bool,
    /// Whether an event that has not passed may be recorded again. HIP leaves that undefined.
    pub rerecords_events: bool,
    /// Whether copies and waits on a stream other than the default one need no current context.
    pub streams_know_device: bool,
    /// Whether a pool should use virtual memory only when it is asked to.
    pub prefers_chunks: bool,
}

/// What a result code means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// There is no room.
    OutOfMemory,
    /// An argument was refused.
    Invalid,
    /// The device or the driver cannot do it.
    Unsupported,
    /// The driver has shut down.
    ShutDown,
    /// The context is dead, and none of its work runs any more.
    Lost,
    /// Anything else.
    Other,
}

/// A device's name, address and size.
#[derive(Debug)]
pub struct Identity {
    /// The product's name.
    pub name: String,
    /// The UUID as the vendor's tools print it.
    pub uuid: Option<String>,
    /// The PCI address as the driver prints it.
    pub pci_bus_id: String,
    /// The size of its memory.
    pub total_bytes: usize,
    /// Whether that memory is the host's.
    pub integrated: bool,
}

/// A UUID in its usual five groups after `prefix`, or `None` if it is all zeros.
pub fn uuid_text(prefix: &str, bytes: [u8; 16]) -> Option<String> {
    let mut digits = format!("{:032x}", u128::from_be_bytes(bytes));
    for group in [20, 16, 12, 8] {
        digits.insert(group, '-');
    }
    (bytes != [0; 16]).then(|| format!("{prefix}-{digits}"))
}

/// What a device and its driver can do together.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The unit of virtual memory, if there is any.
    pub granularity: Option<usize>,
    /// Whether there is a stream-ordered pool.
    pub driver_pool: bool,
    /// Whether there is unified memory.
    pub unified: bool,
    /// Whether the CPU may touch unified memory while unrelated kernels run.
    pub concurrent_unified: bool,
    /// Whether [`Driver::copy_batch`] can take registered memory by the CPU's address for it.
    pub batches_pinned: bool,
    /// Whether an event can be asked about while its stream is in a capture that began later.
    /// Where it cannot, the question invalidates that capture.
    pub queries_in_capture: bool,
}

/// Where an allocation comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Ordinary device memory.
    Device,
    /// Device memory with the vendor's flags.
    DeviceWith(u32),
    /// The driver's stream-ordered pool.
    DriverPool,
    /// Host memory that is mapped here and registered, or else allocated by the driver.
    Pinned,
    /// Host memory that the driver allocates with the vendor's flags.
    PinnedWith(u32),
    /// Unified memory.
    Unified,
}

/// One copy as the driver sees it.
#[derive(Clone, Copy, Debug)]
pub struct CopyRange {
    /// The address of the destination.
    pub to: usize,
    /// The address of the source.
    pub from: usize,
    /// The number of bytes.
    pub size: usize,
}

/// A GPU driver. Addresses and handles are integers, and devices are ordinals.
///
/// # Safety
///
/// An implementation promises that each method does what its vendor documents for the call of that
/// purpose, and that a method which fails has taken nothing.
///
/// The caller of an unsafe method has entered a context, passes only live handles and ranges of this
/// driver, and keeps memory alive and free of races for as long as queued work uses it.
/// [`Vendor::streams_know_device`] names the calls that need no context.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Driver: Send + Sync + 'static {
    /// The vendor's description.
    fn vendor(&self) -> &'static Vendor;
    /// What `code` means.
    fn cause(&self, code: c_int) -> Cause;
    /// The driver's message for `code`.
    fn explain(&self, code: c_int) -> String;
    /// Clears what a failed call left on this thread for the application to find.
    fn clear_last_error(&self) {}

    /// Describes a device without making a context.
    fn identity(&self, device: u32) -> CallResult<Identity>;
    /// What the device of the current context can do.
    fn capabilities(&self, device: u32) -> CallResult<Capabilities>;
    /// Takes a reference to a device's primary context.
    fn retain_context(&self, device: u32) -> CallResult<usize>;
    /// Gives such a reference back. No context need be entered.
    unsafe fn release_context(&self, device: u32) -> CallResult;
    /// Makes a retained context current, and returns what `leave` needs.
    unsafe fn enter(&self, context: usize) -> CallResult<usize>;
    /// Undoes the last `enter` on this thread.
    unsafe fn leave(&self, entered: usize, previous: usize) -> CallResult;
    /// Sets this thread's graph capture mode, relaxed for `None`, and returns the one before.
    fn swap_capture_mode(&self, mode: Option<c_int>) -> CallResult<c_int>;
    /// The free memory of the current device.
    fn free_bytes(&self) -> CallResult<usize>;
    /// Lets the current `device` reach `peer`. Returns `false` if the hardware cannot.
    unsafe fn enable_peer(&self, device: u32, peer: u32, peer_context: usize) -> CallResult<bool>;

    /// Allocates at an alignment of 256 bytes. The class is not [`Class::DriverPool`].
    fn allocate(&self, class: Class, size: usize) -> CallResult<usize>;
    /// Frees what `allocate` gave.
    unsafe fn free(&self, class: Class, address: usize) -> CallResult;
    /// Allocates from the driver's pool, for later work on `stream`.
    unsafe fn allocate_on(&self, size: usize, stream: usize) -> CallResult<usize>;
    /// Frees what `allocate_on` gave, behind the work on `stream`.
    unsafe fn free_on(&self, address: usize, stream: usize) -> CallResult;
    /// The stream-ordered pool that allocations come from now, which the application may change.
    fn current_pool(&self, device: u32) -> CallResult<usize>;
    /// Returns the idle memory of the driver's pool.
    fn trim_pool(&self, device: u32) -> CallResult;
    /// The memory that the driver's pool holds, live or idle.
    fn pool_reserved_bytes(&self, device: u32) -> CallResult<u64>;
    /// Sets how much the driver's pool may go on holding after a wait.
    fn set_pool_release_threshold(&self, device: u32, bytes: u64) -> CallResult;
    /// Page-locks host memory for every device.
    unsafe fn register(&self, address: usize, size: usize) -> CallResult;
    /// Undoes `register`.
    unsafe fn unregister(&self, address: usize) -> CallResult;
    /// The address at which kernels see pinned memory.
    fn device_address(&self, host: usize) -> CallResult<usize>;
    /// The device whose own memory holds `address`, if any does.
    fn owner_of(&self, address: usize) -> CallResult<Option<u32>>;
    /// The driver's number for a place where unified memory can be.
    fn location(&self, place: Location) -> CallResult<c_int>;
    /// Gives advice on unified memory.
    unsafe fn advise(&self, address: usize, size: usize, advice: Advice) -> CallResult;
    /// Queues a migration of unified memory.
    unsafe fn prefetch(
        &self,
        address: usize,
        size: usize,
        to: Location,
        stream: usize,
    ) -> CallResult;

    /// Reserves addresses. The driver may ignore `align`.
    fn reserve(&self, size: usize, align: usize) -> CallResult<usize>;
    /// Gives a whole reservation back.
    unsafe fn unreserve(&self, address: usize, size: usize) -> CallResult;
    /// Makes physical memory on `device`, and returns its handle.
    fn create_physical(&self, device: u32, size: usize) -> CallResult<usize>;
    /// Frees physical memory that is not mapped.
    unsafe fn release_physical(&self, handle: usize) -> CallResult;
    /// Maps all of a handle's memory at a reserved address.
    unsafe fn map(&self, address: usize, size: usize, handle: usize) -> CallResult;
    /// Undoes one `map`.
    unsafe fn unmap(&self, address: usize, size: usize) -> CallResult;
    /// Lets `devices` read and write whole mappings.
    unsafe fn set_access(&self, address: usize, size: usize, devices: &[u32]) -> CallResult;

    /// Makes a stream that does not wait for the default stream.
    fn create_stream(&self) -> CallResult<usize>;
    /// Destroys a stream once its work is done.
    unsafe fn destroy_stream(&self, stream: usize) -> CallResult;
    /// Waits for a stream.
    unsafe fn synchronize_stream(&self, stream: usize) -> CallResult;
    /// Waits for every stream of the current context.
    unsafe fn synchronize_device(&self) -> CallResult;
    /// Whether a stream belongs to `context`, which is current.
    unsafe fn belongs_to(&self, stream: usize, context: usize) -> CallResult<bool>;
    /// Whether a stream is being captured into a graph.
    unsafe fn is_capturing(&self, stream: usize) -> CallResult<bool>;
    /// The number of the capture that a stream is in. Fails if that capture has been invalidated,
    /// since the driver then gives no number.
    unsafe fn capture_id(&self, stream: usize) -> CallResult<Option<u64>>;
    /// Makes a stream wait for an event.
    unsafe fn wait_event(&self, stream: usize, event: usize) -> CallResult;
    /// Makes an event that keeps no time, and after which the CPU sees all earlier writes.
    fn create_event(&self) -> CallResult<usize>;
    /// Records an event. Waits that were queued for an earlier recording are not affected.
    unsafe fn record_event(&self, event: usize, stream: usize) -> CallResult;
    /// Whether an event has passed.
    unsafe fn query_event(&self, event: usize) -> CallResult<bool>;
    /// Waits for an event.
    unsafe fn synchronize_event(&self, event: usize) -> CallResult;
    /// Destroys an event once it has passed.
    unsafe fn destroy_event(&self, event: usize) -> CallResult;

    /// Queues a copy within the current device, or between it and the host.
    unsafe fn copy(&self, piece: CopyRange, stream: usize) -> CallResult;
    /// Queues independent copies of that sort, none from or to pageable memory.
    unsafe fn copy_batch(&self, pieces: &[CopyRange], stream: usize) -> CallResult {
        // SAFETY: the caller's duties are the same for each piece.
        pieces
            .iter()
            .try_for_each(|&piece| unsafe { self.copy(piece, stream) })
    }
    /// Queues a copy between the devices of two contexts.
    unsafe fn copy_peer(
        &self,
        piece: CopyRange,
        to: usize,
        from: usize,
        stream: usize,
    ) -> CallResult;
    /// Queues a fill.
    unsafe fn fill(&self, address: usize, size: usize, byte: u8, stream: usize) -> CallResult;

    /// The handle by which other processes open the allocation that starts at `base`.
    unsafe fn export(&self, base: usize) -> CallResult<[u8; 64]>;
    /// Opens another process's allocation.
    unsafe fn import(&self, handle: [u8; 64]) -> CallResult<usize>;
    /// Undoes `import`.
    unsafe fn close_import(&self, address: usize) -> CallResult;
    /// The start and the size of the allocation that holds `address`.
    fn address_range(&self, address: usize) -> CallResult<(usize, usize)>;
}
