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
                let Self { $field: inner, .. } = self;
                $crate::Region::span(inner)
            }
        }

        #[allow(unsafe_code)]
        // SAFETY: as for `Region`.
        unsafe impl<$($generics)*> $crate::RegionMut for $handle {
            #[inline]
            fn span_mut(&mut self) -> $crate::Span<'_> {
                let Self { $field: inner, .. } = self;
                $crate::RegionMut::span_mut(inner)
            }
        }

        #[allow(unsafe_code)]
        // SAFETY: as for `Region`.
        unsafe impl<$($generics)*> $crate::NixlCompatible for $handle {
            fn nixl_range(&self) -> $crate::Result<$crate::NixlDescriptor> {
                let Self { $field: inner, .. } = self;
                $crate::NixlCompatible::nixl_range(inner)
            }
        }
    };
    ($handle:ty => $field:tt) => {
        $crate::forward_region!([] $handle => $field);
    };
}

/// Implements `Backend` for a struct through the backend in one of its fields:
/// `forward_backend!([] HostBackend => 0)`.
///
/// The caller writes no `unsafe`, so the field has to be a backend, not something with the same
/// methods:
///
/// ```compile_fail,E0277
/// # use memory_core_contract::{Backend, forward_backend};
/// #[derive(Debug)]
/// struct LookAlike(Box<dyn Backend>);
/// impl std::ops::Deref for LookAlike {
///     type Target = dyn Backend;
///     fn deref(&self) -> &Self::Target { &*self.0 }
/// }
/// #[derive(Debug)]
/// struct Wrapper(LookAlike);
/// forward_backend!([] Wrapper => 0);
/// ```
///
/// And it has to be the struct's own field, since `Deref` could give another backend each time:
///
/// ```compile_fail,E0026
/// # use memory_core_contract::{Backend, forward_backend};
/// #[derive(Debug)]
/// struct Wrapper { inner: (Box<dyn Backend>,) }
/// impl std::ops::Deref for Wrapper {
///     type Target = (Box<dyn Backend>,);
///     fn deref(&self) -> &Self::Target { &self.inner }
/// }
/// forward_backend!([] Wrapper => 0);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! forward_backend {
    ([$($generics:tt)*] $backend:ty => $field:tt) => {
        #[allow(unsafe_code)]
        #[deny(clippy::missing_trait_methods)]
        // SAFETY: every call reaches the one backend inside, which keeps the promises.
        unsafe impl<$($generics)*> $crate::Backend for $backend {
            $crate::backend_methods!(|self| {
                let Self { $field: inner, .. } = self;
                inner
            });
        }
    };
}

/// Writes the methods of `Backend` as calls to those of `$inner`. They go by the trait's path, so
/// that no other method of the same name is called.
#[doc(hidden)]
#[macro_export]
macro_rules! backend_methods {
    (|$this:ident| $inner:expr) => {
        $crate::backend_methods! {
            |$this| $inner;
            fn info() -> &$crate::BackendInfo;
            fn transfer() -> Option<&dyn $crate::Transfer>;
            fn virtual_memory() -> Option<&dyn $crate::VirtualMemory>;
            fn ordering() -> Option<&dyn $crate::StreamOrder>;
            fn registration() -> Option<&dyn $crate::Registration>;
            fn subscribe(holder: ::std::sync::Weak<dyn $crate::Reclaim>) -> ();
            fn find_layer(kind: ::std::any::TypeId) -> Option<&dyn ::std::any::Any>;
        }

        #[inline]
        unsafe fn allocate(&$this, request: &$crate::Request<'_>) -> $crate::Result<$crate::Allocation> {
            let inner = $inner;
            // SAFETY: the arguments are unchanged, so the caller's duties are the same.
            unsafe { $crate::Backend::allocate(inner, request) }
        }

        #[inline]
        unsafe fn release(&$this, allocation: $crate::Allocation, streams: &[$crate::Stream]) {
            let inner = $inner;
            // SAFETY: as in `allocate`.
            unsafe { $crate::Backend::release(inner, allocation, streams) }
        }

        #[inline]
        unsafe fn resize(
            &$this,
            allocation: $crate::Allocation,
            request: &$crate::Request<'_>,
            streams: &[$crate::Stream],
        ) -> Option<$crate::Allocation> {
            let inner = $inner;
            // SAFETY: as in `allocate`.
            unsafe { $crate::Backend::resize(inner, allocation, request, streams) }
        }
    };
    (|$this:ident| $inner:expr; $(fn $name:ident($($arg:ident: $type:ty)?) -> $output:ty;)*) => {$(
        #[inline]
        fn $name(&$this $(, $arg: $type)?) -> $output {
            $crate::Backend::$name($inner $(, $arg)?)
        }
    )*};
}

macro_rules! pointer_backend {
    ($($pointer:ty),*) => {$(
        #[allow(unsafe_code)]
        #[deny(clippy::missing_trait_methods)]
        // SAFETY: the pointer always leads to the same backend, which keeps the promises.
        unsafe impl<B: crate::Backend + ?Sized> crate::Backend for $pointer {
            backend_methods!(|self| &**self);
        }
    )*};
}

pointer_backend!(std::sync::Arc<B>, Box<B>);
