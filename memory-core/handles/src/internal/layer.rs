//! What one wrapper in a stack tells those above it, through `Backend::find_layer`.

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::Backend;

/// The value of type `T` that the highest wrapper in `backend` offers, if any does.
pub fn find_layer<T: Any>(backend: &(impl Backend + ?Sized)) -> Option<&T> {
    backend.find_layer(TypeId::of::<T>())?.downcast_ref()
}

/// `value`, if it is of the type that is asked for.
pub fn offer<T: Any>(value: &T, kind: TypeId) -> Option<&dyn Any> {
    (kind == TypeId::of::<T>()).then_some(value)
}

/// Offered by a backend that serves a request without blocking, or refuses it, whenever
/// [`may_block`](super::wait::may_block) says so.
pub struct HeedsMayBlock;

/// What a pool holds from its upstream, which can be read with no lock. Clones share the figures.
#[derive(Clone, Debug)]
pub struct Reserved {
    /// The bytes now, and the most that they have been.
    figures: Arc<[AtomicUsize; 2]>,
    pub limit: Option<usize>,
}

impl Reserved {
    pub fn new(limit: Option<usize>) -> Self {
        let figures = Arc::default();
        Self { figures, limit }
    }

    /// Only one thread at a time may call this.
    pub fn set(&self, bytes: usize) {
        self.figures[1].store(self.peak().max(bytes), Relaxed);
        self.figures[0].store(bytes, Relaxed);
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.figures[0].load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.figures[1].load(Relaxed)
    }
}
