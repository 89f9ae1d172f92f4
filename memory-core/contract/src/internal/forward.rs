//! The trait implementations of a type that only wraps a block or a backend.

/// Implements `MemoryDescriptor`, `Region`, `RegionMut` and `NixlCompatible` for a struct through
/// one of its fields: `forward_region!(SystemStorage => block)`, or with generics,
/// `forward_region!([T: Pod] Mem<T> => block)`. `as_any` gives the struct itself.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_region {
    ([$($generics:tt)*] $handle:ty => $field:tt) => {
        $crate::describe_by_field!([$($generics)*] $handle => $field);

        #[allow(unsafe_code)]
        // SAFETY: the field keeps the promises, and is borrowed whenever the handle is.
        unsafe impl<$($generics)*> $crate::Region for $handle {
            #[inline]
            fn span(&self) -> $crate::Span<'_> {
                $crate::Region::span(&self.$field)
            }
        }

        #[allow(unsafe_code)]
        // SAFETY: as for `Region`.
        unsafe impl<$($generics)*> $crate::RegionMut for $handle {
            #[inline]
            fn span_mut(&mut self) -> $crate::Span<'_> {
                $crate::RegionMut::span_mut(&mut self.$field)
            }
        }

        #[allow(unsafe_code)]
        // SAFETY: as for `Region`.
        unsafe impl<$($generics)*> $crate::NixlCompatible for $handle {
            fn nixl_range(&self) -> $crate::Result<$crate::NixlDescriptor> {
                $crate::NixlCompatible::nixl_range(&self.$field)
            }
        }
    };
    ($handle:ty => $field:tt) => {
        $crate::forward_region!([] $handle => $field);
    };
}

/// Implements `Backend` for a type through the one backend inside it, which a field or a method
/// gives: `forward_backend!([] HostBackend => 0)`.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_backend {
    ([$($generics:tt)*] $backend:ty => $($inner:tt)+) => {
        #[allow(unsafe_code)]
        #[deny(clippy::missing_trait_methods)]
        // SAFETY: every call reaches the one backend inside, which keeps the promises.
        unsafe impl<$($generics)*> $crate::Backend for $backend {
            $crate::delegate! {
                to self.$($inner)+;
                fn info(&self) -> &$crate::BackendInfo;
                unsafe fn allocate(&self, request: &$crate::Request<'_>)
                    -> $crate::Result<$crate::Allocation>;
                unsafe fn release(&self, allocation: $crate::Allocation, streams: &[$crate::Stream]);
                fn transfer(&self) -> Option<&dyn $crate::Transfer>;
                fn virtual_memory(&self) -> Option<&dyn $crate::VirtualMemory>;
                fn ordering(&self) -> Option<&dyn $crate::StreamOrder>;
                fn registration(&self) -> Option<&dyn $crate::Registration>;
                fn subscribe(&self, holder: ::std::sync::Weak<dyn $crate::Reclaim>);
                fn find_layer(&self, kind: ::std::any::TypeId) -> Option<&dyn ::std::any::Any>;
            }
        }
    };
}

forward_backend!([B: crate::Backend + ?Sized] std::sync::Arc<B> => as_ref());
forward_backend!([B: crate::Backend + ?Sized] Box<B> => as_ref());
