//! The streams on which a region is in use.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, ptr};

use crate::Stream;

type List = Mutex<Vec<Stream>>;

/// The streams on which a region is in use, for implementors of [`Region`](crate::Region).
///
/// The owner of the set must wait for its streams before the memory is freed or reused. An empty
/// set is one word and allocates nothing.
#[derive(Default)]
pub struct StreamSet(AtomicPtr<List>);

impl StreamSet {
    /// An empty set.
    #[inline]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Whether it holds no stream.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.load(Ordering::Acquire).is_null()
    }

    /// Adds `stream`, unless it is there.
    pub fn insert(&self, stream: &Stream) {
        if self.is_empty() {
            let fresh = Box::into_raw(Box::new(List::new(vec![stream.clone()])));
            let null = ptr::null_mut();
            if self
                .0
                .compare_exchange(null, fresh, Ordering::AcqRel, Ordering::Acquire)
                .is_ok()
            {
                return;
            }
            // SAFETY: the box was made above and never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
        if let Some(mut list) = self.lock()
            && !list.contains(stream)
        {
            list.push(stream.clone());
        }
    }

    /// The streams, in the order in which they were added.
    pub fn to_vec(&self) -> Vec<Stream> {
        self.lock().map(|list| list.clone()).unwrap_or_default()
    }

    /// Empties the set and returns its streams.
    pub fn take(&mut self) -> Vec<Stream> {
        let list = std::mem::take(self.0.get_mut());
        if list.is_null() {
            return Vec::new();
        }
        // SAFETY: the pointer came from `Box::into_raw`, and `&mut self` excludes every reader.
        unsafe { Box::from_raw(list) }
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self) -> Option<MutexGuard<'_, Vec<Stream>>> {
        // SAFETY: a list, once set, is freed only through `&mut self`.
        let list = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        Some(list.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Clone for StreamSet {
    fn clone(&self) -> Self {
        let copy = Self::new();
        self.to_vec().iter().for_each(|stream| copy.insert(stream));
        copy
    }
}

impl Drop for StreamSet {
    #[inline]
    fn drop(&mut self) {
        if !self.0.get_mut().is_null() {
            self.take();
        }
    }
}

impl fmt::Debug for StreamSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.to_vec()).finish()
    }
}
