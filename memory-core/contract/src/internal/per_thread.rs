//! One value for each thread, owned by an object rather than by the threads.
//!
//! Unlike `thread_local!`, the values can be visited by any thread and die with their object. And
//! unlike the `thread_local` crate, access from a thread-local destructor cannot panic.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::{fmt, ptr};

use super::{PerProcess, lock};

const ROW: usize = 64;
const SLOTS: usize = ROW * ROW;
const UNASSIGNED: usize = usize::MAX;
const WITHOUT: usize = usize::MAX - 1;

/// The slots that exited threads gave back.
static RETURNED: PerProcess<Mutex<Vec<usize>>> = PerProcess::new();
/// The first slot that was never used. A forked child goes on from there, so it never gets the
/// values that a thread of its parent left half changed.
static UNUSED: AtomicUsize = AtomicUsize::new(0);

struct Lease;

impl Drop for Lease {
    fn drop(&mut self) {
        let slot = SLOT.replace(WITHOUT);
        if slot < SLOTS {
            lock(RETURNED.get_or_default()).push(slot);
        }
    }
}

thread_local! {
    static SLOT: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static LEASE: Lease = const { Lease };
}

fn claim_slot() -> usize {
    if SLOT.get() == UNASSIGNED {
        SLOT.set(WITHOUT);
        if LEASE.try_with(|_| ()).is_ok() {
            let returned = lock(RETURNED.get_or_default()).pop();
            let next = |slot| (slot < SLOTS).then_some(slot + 1);
            let unused = || UNUSED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
            SLOT.set(returned.or_else(|| unused().ok()).unwrap_or(WITHOUT));
        }
    }
    SLOT.get()
}

/// Two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
struct Padded<T>(T);

/// Boxes that are set once and freed with the table.
struct Table<T>([AtomicPtr<T>; ROW], PhantomData<Box<T>>);

impl<T> Table<T> {
    const fn new() -> Self {
        Self(
            [const { AtomicPtr::new(ptr::null_mut()) }; ROW],
            PhantomData,
        )
    }

    #[inline]
    fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: an entry is null or a box that lives until the table is dropped.
        unsafe { self.0.get(index)?.load(Ordering::Acquire).as_ref() }
    }

    fn get_or(&self, index: usize, make: impl FnOnce() -> T) -> Option<&T> {
        let entry = self.0.get(index)?;
        if self.get(index).is_none() {
            let fresh = Box::into_raw(Box::new(make()));
            if entry
                .compare_exchange(ptr::null_mut(), fresh, Ordering::SeqCst, Ordering::SeqCst)
                .is_err()
            {
                // SAFETY: the box was made above and never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
        self.get(index)
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        (0..ROW).filter_map(|index| self.get(index))
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        for entry in self
            .0
            .iter_mut()
            .map(|entry| *entry.get_mut())
            .filter(|entry| !entry.is_null())
        {
            // SAFETY: the entry came from `Box::into_raw`, and no borrow of the table is left.
            drop(unsafe { Box::from_raw(entry) });
        }
    }
}

/// A value for each thread, on cache lines of its own.
///
/// At most one live thread gets a given value from [`get`](Self::get), so a counter in it can be
/// updated with a plain load and store. When that thread exits, a later one inherits the value and
/// sees its writes. A thread that is exiting, or is beyond the 4096th alive, gets `None` and must
/// fall back on something shared.
pub struct PerThread<T: Send + Sync> {
    /// The first slots, which are all that most programs have, are one load away.
    near: Table<Padded<T>>,
    /// The other rows. Row 0 is unused.
    far: Table<Table<Padded<T>>>,
}

impl<T: Send + Sync> PerThread<T> {
    /// No values yet.
    pub const fn new() -> Self {
        Self {
            near: Table::new(),
            far: Table::new(),
        }
    }

    /// This thread's value, if it has been made.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        let slot = SLOT.get();
        if slot < ROW {
            return Some(&self.near.get(slot)?.0);
        }
        std::hint::cold_path();
        Some(&self.far.get(slot / ROW)?.get(slot % ROW)?.0)
    }

    /// This thread's value, made if need be.
    #[inline]
    pub fn get_or(&self, make: impl FnOnce() -> T) -> Option<&T> {
        self.get().or_else(|| self.insert(make))
    }

    #[cold]
    #[inline(never)]
    fn insert(&self, make: impl FnOnce() -> T) -> Option<&T> {
        let slot = claim_slot();
        let row = if slot < ROW {
            &self.near
        } else {
            self.far.get_or(slot / ROW, Table::new)?
        };
        Some(&row.get_or(slot % ROW, || Padded(make()))?.0)
    }

    /// The values of all threads, living or not.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.near
            .iter()
            .chain(self.far.iter().flat_map(Table::iter))
            .map(|value| &value.0)
    }
}

impl<T: Send + Sync> Default for PerThread<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Send + Sync> fmt::Debug for PerThread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PerThread({} values)", self.iter().count())
    }
}
