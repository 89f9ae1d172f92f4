//! The trait that every source of memory implements.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::fmt::Debug;
use std::sync::Weak;

use crate::{
    Allocation, BackendInfo, Deadline, Registration, Request, Result, Stream, StreamOrder,
    Transfer, VirtualMemory,
};

/// A source of memory: a device, a file, or a pool, budget or tracker around another backend.
///
/// Users wrap a backend in `Memory` and never call it directly. A wrapper owns its upstream and
/// forwards or wraps every method, the provided ones too.
///
/// # Safety
///
/// An implementation promises that:
///
/// - [`info`](Self::info) is true, and neither it nor the set of capabilities ever changes.
/// - An allocation has the request's size, is aligned to both the request and
///   [`BackendInfo::alignment`], and overlaps no other live allocation.
/// - It stays valid, at the same address, until it is released or resized, even if the backend
///   is moved.
/// - Its bytes are initialised, though unspecified, and zero if it is marked as zeroed.
/// - Nothing else is using it, except earlier work on the request's stream.
/// - Memory with [`Access::Opaque`](crate::Access::Opaque) comes with a [`Transfer`], and its
///   [`StorageKind`](crate::StorageKind) and address together identify it within the process.
/// - If it offers [`ordering`](Self::ordering), released memory is neither freed nor reused in a
///   way that could overtake the work queued so far on the streams passed with it.
pub unsafe trait Backend: Debug + Send + Sync + 'static {
    /// Describes the backend.
    fn info(&self) -> &BackendInfo;

    /// Allocates. On failure, or a panic in a [`Reclaim`], nothing has been taken.
    ///
    /// # Safety
    ///
    /// The caller has seen the request pass [`Request::check`], and its size is not zero.
    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation>;

    /// Takes memory back. What cannot be freed safely is leaked.
    ///
    /// # Safety
    ///
    /// The caller passes a live allocation of this backend, once, with every byte initialised.
    /// Nothing uses it any more except work already queued on `streams`, which is empty unless
    /// the backend offers [`ordering`](Self::ordering).
    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]);

    /// Gives an allocation the request's size without copying it, if it can. By default it cannot.
    ///
    /// The result replaces `allocation`, as if `request` had been allocated, and starts with the
    /// same bytes. Its address may differ only if `streams` is empty. Bytes that are cut off are
    /// released behind `streams`. After `None`, or a panic in a [`Reclaim`], nothing has changed.
    ///
    /// # Safety
    ///
    /// The request is as for [`allocate`](Self::allocate) and has the allocation's label, and the
    /// address has the request's alignment. The allocation and `streams` are as for
    /// [`release`](Self::release), except that the bytes which are kept need not be initialised.
    unsafe fn resize(
        &self,
        _allocation: Allocation,
        _request: &Request<'_>,
        _streams: &[Stream],
    ) -> Option<Allocation> {
        None
    }

    /// Moves bytes in and out. Memory that the CPU can address needs none.
    fn transfer(&self) -> Option<&dyn Transfer> {
        None
    }

    /// Reserves addresses, and commits and decommits pages.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    /// Makes streams, and says that the backend honours the streams passed to
    /// [`release`](Self::release).
    fn ordering(&self) -> Option<&dyn StreamOrder> {
        None
    }

    /// Describes registered memory to peers.
    fn registration(&self) -> Option<&dyn Registration> {
        None
    }

    /// Notes a holder to ask for memory back when this backend, or one beneath it, runs short.
    fn subscribe(&self, holder: Weak<dyn Reclaim>) {
        drop(holder);
    }

    /// Lets this workspace's wrappers find each other in a stack. It is not public API.
    #[doc(hidden)]
    fn find_layer(&self, _kind: TypeId) -> Option<&dyn Any> {
        None
    }
}

/// A holder of memory that can give some back. See [`Backend::subscribe`].
pub trait Reclaim: Send + Sync {
    /// Tries to release at least `bytes` to its upstream by `deadline`, and returns how many it
    /// released. It may be called on any thread, even from inside one of the holder's own calls
    /// to its upstream, and never with a lock of the caller's held.
    fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize;

    /// The bytes that it holds but does not use.
    fn idle_bytes(&self) -> usize;
}
