//! Typed buffers in any memory.
#![allow(unsafe_code)]

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;
use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{
    Failed, NixlCompatible, NodeLen, Region, RegionExt, RegionMut, Result, Span,
};
use memory_pool_staging::internal::copy_through_heap;

use super::sources::{self, Storage};

/// Values of `T` in any memory, from an [`Allocator`](crate::Allocator).
///
/// It is a [`RegionMut`], so [`RegionExt`] reads and writes it wherever it lives.
pub struct Mem<T> {
    storage: Box<dyn Storage>,
    len: usize,
    cached_bytes: Option<usize>,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Mem<T> {
    pub(super) fn new(storage: Box<dyn Storage>, len: usize, cached_bytes: Option<usize>) -> Self {
        Self {
            storage,
            len,
            cached_bytes,
            element: PhantomData,
        }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no value.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies all of `src`, which has the same size, from any memory. Two kinds with no direct
    /// route go through host memory; for many such copies a [`Copier`](crate::Copier) is faster.
    pub fn copy_from(&mut self, src: &(impl Region + ?Sized)) -> Result<()> {
        copy_through_heap(&mut [(src, self)])
    }

    /// The real split of host memory over NUMA nodes, as the kernel gives it now: consecutive
    /// ranges, leaving out pages that have never been touched. Feature `numa`.
    pub fn node_shares(&self) -> Result<Vec<NodeLen>> {
        sources::node_shares(self)
    }

    /// How many of its first bytes were put on the cache node, if it was allocated as
    /// [`CacheAndSpill`](crate::CacheSpillType::CacheAndSpill).
    pub fn cached_bytes(&self) -> Option<usize> {
        self.cached_bytes
    }
}

/// Values of `T` that the CPU can address, which deref to `[T]`.
///
/// A slice is always safe to take because no stream can be noted on it. To queue device work on
/// it, convert it to a [`Mem`]; converting back waits for that work.
///
/// Dereferencing panics in a forked child that has no copy of the memory, where
/// [`as_typed`](RegionExt::as_typed) gives an error.
pub struct DerefMem<T> {
    mem: Mem<T>,
    values: NonNull<[T]>,
    /// The only process that can address it, unless a fork copies it.
    process: Option<ForkStamp>,
}

// SAFETY: it owns its values, like a `Box<[T]>`.
unsafe impl<T: Send> Send for DerefMem<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for DerefMem<T> {}

impl<T: Pod> DerefMem<T> {
    /// See [`Mem::copy_from`].
    pub fn copy_from(&mut self, src: &(impl Region + ?Sized)) -> Result<()> {
        self.mem.copy_from(src)
    }

    /// See [`Mem::node_shares`].
    pub fn node_shares(&self) -> Result<Vec<NodeLen>> {
        self.mem.node_shares()
    }
}

/// Fails, giving the buffer back, if its memory gives no slice.
impl<T: Pod> TryFrom<Mem<T>> for DerefMem<T> {
    type Error = Failed<Mem<T>>;

    fn try_from(mut mem: Mem<T>) -> Result<Self, Self::Error> {
        if let Err(error) = mem.as_typed_mut::<T>() {
            return Err(Failed::new(error, Some(mem)));
        }
        let first = NonNull::new(mem.span_mut().as_ptr().cast::<T>()).filter(|it| it.is_aligned());
        let values = NonNull::slice_from_raw_parts(first.unwrap_or(NonNull::dangling()), mem.len);
        let process = (!mem.span().is_copied_by_fork()).then(ForkStamp::now);
        Ok(Self {
            mem,
            values,
            process,
        })
    }
}

impl<T> From<DerefMem<T>> for Mem<T> {
    fn from(values: DerefMem<T>) -> Self {
        values.mem
    }
}

impl<T> DerefMem<T> {
    #[inline]
    fn values(&self) -> NonNull<[T]> {
        assert!(
            !self.process.is_some_and(ForkStamp::is_inherited),
            "this memory belongs to the process from which this one was forked"
        );
        self.values
    }
}

impl<T> Deref for DerefMem<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the memory gave this slice and was idle when the value was made, it stays in
        // place, and no stream can have been noted on it since.
        unsafe { self.values().as_ref() }
    }
}

impl<T> DerefMut for DerefMem<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, with a unique borrow. A `Pod` leaves no byte uninitialised.
        unsafe { self.values().as_mut() }
    }
}

/// Implements the region traits through the storage at `$path`, with its spans put through `$map`.
macro_rules! region_of_storage {
    ($handle:ident [$($bounds:tt)*], $($path:ident).+, $map:expr) => {
        // SAFETY: the storage keeps the promises, and is borrowed whenever the handle is.
        unsafe impl<T: $($bounds)*> Region for $handle<T> {
            #[inline]
            fn span(&self) -> Span<'_> {
                $map(self.$($path).+.span())
            }
        }

        // SAFETY: as for `Region`.
        unsafe impl<T: $($bounds)*> RegionMut for $handle<T> {
            #[inline]
            fn span_mut(&mut self) -> Span<'_> {
                $map(self.$($path).+.span_mut())
            }
        }

        // SAFETY: the default range is the span, and the storage is boxed.
        unsafe impl<T: $($bounds)*> NixlCompatible for $handle<T> {}

        memory_core_handles::describe_by_field!([T: $($bounds)*] $handle<T> => $($path).+);

        impl<T> fmt::Debug for $handle<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let (name, span) = (stringify!($handle), self.$($path).+.span());
                write!(f, "{name}<{}>({span:?})", type_name::<T>())
            }
        }
    };
}

fn without_streams(span: Span<'_>) -> Span<'_> {
    span.with_streams(None)
}

region_of_storage!(Mem[Pod], storage, std::convert::identity);
region_of_storage!(DerefMem[Pod + Send + Sync], mem.storage, without_streams);
