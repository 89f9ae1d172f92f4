//! State that a forked child replaces, since a thread that it lacks may have been changing it.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::{fmt, ptr};

use super::ForkStamp;

/// A `OnceLock` that is empty again in a forked child, which leaks its parent's value.
///
/// It has no lock that a fork could strand. Threads that race each make a value, and all but one of
/// those are dropped.
pub struct PerProcess<T> {
    latest: AtomicPtr<(ForkStamp, T)>,
    /// It owns and shares a `T` as a `OnceLock` does.
    owns: PhantomData<OnceLock<T>>,
}

impl<T> PerProcess<T> {
    /// No value yet.
    pub const fn new() -> Self {
        Self {
            latest: AtomicPtr::new(ptr::null_mut()),
            owns: PhantomData,
        }
    }

    #[inline]
    fn latest(&self) -> Option<&(ForkStamp, T)> {
        // SAFETY: the pointer is null or a box, which only `drop` frees.
        unsafe { self.latest.load(Ordering::Acquire).as_ref() }
    }

    /// This process's value, if it has been made.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        let (stamp, value) = self.latest()?;
        (!stamp.is_inherited()).then_some(value)
    }

    /// An ancestor's value, until this process makes its own. No lock in it may be taken.
    pub fn inherited(&self) -> Option<&T> {
        let (stamp, value) = self.latest()?;
        stamp.is_inherited().then_some(value)
    }

    /// This process's value, made if need be.
    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(|| Ok::<_, Infallible>(make()));
        value
    }

    /// Like [`get_or_init`](Self::get_or_init). A failure is not remembered.
    #[inline]
    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        self.get().map_or_else(|| Ok(self.insert(make()?)), Ok)
    }

    #[cold]
    fn insert(&self, value: T) -> &T {
        let fresh = Box::into_raw(Box::new((ForkStamp::now(), value)));
        let replace = |old: *mut (ForkStamp, T)| {
            // SAFETY: as in `latest`.
            let is_vacant = unsafe { old.as_ref() }.is_none_or(|old| old.0.is_inherited());
            is_vacant.then_some(fresh)
        };
        let outcome = (self.latest).fetch_update(Ordering::AcqRel, Ordering::Acquire, replace);
        // SAFETY: whichever box is in place lives as long as `self`. If that is another thread's,
        // the fresh one was never shared.
        unsafe {
            let kept = outcome.map(|_| fresh).unwrap_or_else(|first| {
                drop(Box::from_raw(fresh));
                first
            });
            &(*kept).1
        }
    }
}

impl<T: Default> PerProcess<T> {
    /// This process's value, which starts as the default.
    #[inline]
    pub fn get_or_default(&self) -> &T {
        self.get_or_init(T::default)
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: it came from `Box::into_raw`, and no borrow of the value is left.
            drop(unsafe { Box::from_raw(*self.latest.get_mut()) });
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for PerProcess<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// Counts the calls in progress into another library, whose locks a child cannot replace.
#[derive(Debug, Default)]
pub struct ForeignCalls(PerProcess<AtomicUsize>);

impl ForeignCalls {
    /// No calls yet.
    pub const fn new() -> Self {
        Self(PerProcess::new())
    }

    /// Makes `call`, unless this process was forked while another thread was in such a call.
    pub fn run<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let is_stranded = |calls: &AtomicUsize| calls.load(Ordering::SeqCst) > 0;
        if self.0.inherited().is_some_and(is_stranded) {
            return None;
        }
        let calls = self.0.get_or_default();
        calls.fetch_add(1, Ordering::SeqCst);
        // After a panic the count stays raised, which only makes later children more careful.
        let result = call();
        calls.fetch_sub(1, Ordering::SeqCst);
        Some(result)
    }
}
