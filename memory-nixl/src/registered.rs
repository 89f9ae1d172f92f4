//! One region together with its registration.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{
    Failed, MemoryDescriptor, NixlCompatible, NixlDescriptor, Region, RegionMut, Result, Span,
    StorageKind,
};

use crate::registrar::{NixlRegistrar, registered};

/// Storage that is registered for as long as this value lives, and deregistered before it is freed.
///
/// A peer may be writing it, so it gives no slice; `read_at`, `write_at` and copies work. For the
/// same reason the storage cannot be reached until [`into_inner`](Self::into_inner), and must not
/// be borrowed, since forgetting this value would end the borrow but not the registration:
///
/// ```compile_fail,E0521
/// # use memory_core::NixlCompatible;
/// # use memory_nixl::{NixlRegistered, NixlRegistrar};
/// fn escape<'a, S: 'a>(storage: &'a S, agent: impl NixlRegistrar)
/// where
///     &'a S: NixlCompatible,
/// {
///     std::mem::forget(NixlRegistered::new(storage, agent));
/// }
/// ```
pub struct NixlRegistered<S: NixlCompatible + 'static> {
    /// Freed only once the registration is known to have ended. `None` after that.
    storage: Option<ManuallyDrop<S>>,
    range: NixlDescriptor,
    registrar: Box<dyn NixlRegistrar>,
    process: ForkStamp,
}

impl<S: NixlCompatible + 'static> NixlRegistered<S> {
    /// Registers all of `storage`. A failure gives back the storage and the cause.
    pub fn new(storage: S, registrar: impl NixlRegistrar) -> Result<Self, Failed<S>> {
        // If the registrar panics it may have registered the range.
        let storage = ManuallyDrop::new(storage);
        let outcome = storage.nixl_range().and_then(|range| {
            storage.span().check_process("register")?;
            if range.size != 0 {
                // SAFETY: the storage stays where it is when moved, and is kept until `end`.
                unsafe { registrar.register(&range) }?;
            }
            Ok(range)
        });
        match outcome {
            Ok(range) => Ok(Self {
                storage: Some(storage),
                range,
                registrar: Box::new(registrar),
                process: ForkStamp::now(),
            }),
            Err(error) => Err(Failed::new(error, Some(ManuallyDrop::into_inner(storage)))),
        }
    }

    /// Deregisters the storage and gives it back. If that fails, it is leaked.
    pub fn into_inner(mut self) -> Result<S> {
        self.end().expect("only this method and `drop` end it")
    }

    fn end(&mut self) -> Option<Result<S>> {
        let storage = self.storage.take()?;
        let ended = self
            .process
            .check("deregister")
            .and_then(|()| match self.range.size {
                0 => Ok(()),
                // SAFETY: `new` registered this range, and the storage can be taken only once.
                _ => unsafe { self.registrar.deregister(&self.range) },
            });
        Some(ended.map(|()| ManuallyDrop::into_inner(storage)))
    }

    fn storage(&self) -> &S {
        self.storage.as_ref().expect("it is there until the end")
    }
}

impl<S: NixlCompatible + 'static> Drop for NixlRegistered<S> {
    fn drop(&mut self) {
        self.end();
    }
}

// SAFETY: the span is the storage's, which is borrowed whenever this is, with no more access.
unsafe impl<S: NixlCompatible + 'static> Region for NixlRegistered<S> {
    fn span(&self) -> Span<'_> {
        let span = self.storage().span();
        span.with_access(registered(span.access()))
            .made_by(self.process, false)
    }
}

// SAFETY: as above, with a mutable borrow.
unsafe impl<S: NixlCompatible + RegionMut + 'static> RegionMut for NixlRegistered<S> {
    fn span_mut(&mut self) -> Span<'_> {
        let storage = self.storage.as_mut().expect("it is there until the end");
        let span = storage.span_mut();
        span.with_access(registered(span.access()))
            .made_by(self.process, false)
    }
}

// SAFETY: the range is the storage's own.
unsafe impl<S: NixlCompatible + 'static> NixlCompatible for NixlRegistered<S> {
    fn nixl_range(&self) -> Result<NixlDescriptor> {
        Ok(self.range)
    }
}

impl<S: NixlCompatible + 'static> MemoryDescriptor for NixlRegistered<S> {
    fn addr(&self) -> usize {
        self.span().addr()
    }

    fn size(&self) -> usize {
        self.range.size
    }

    fn storage_kind(&self) -> StorageKind {
        self.span().kind()
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        Some(self.range)
    }
}

impl<S: NixlCompatible + 'static> fmt::Debug for NixlRegistered<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NixlRegistered({:?})", self.span())
    }
}
