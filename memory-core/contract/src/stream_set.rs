//! The streams on which a region is in use.
#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{fmt, iter, ptr};

use crate::Stream;
use crate::internal::{ShardedRef, retain_stream};

/// Streams that are only ever appended. It has no lock, so a forked child can read it.
struct List {
    stream: Stream,
    /// Null, or a box that this list owns.
    rest: AtomicPtr<List>,
}

impl List {
    fn boxed(stream: Stream, rest: *mut Self) -> *mut Self {
        let rest = rest.into();
        Box::into_raw(Box::new(Self { stream, rest }))
    }

    fn links(&self) -> impl Iterator<Item = &Self> {
        // SAFETY: a link, once set, is freed only with the whole list.
        iter::successors(Some(self), |link| unsafe {
            link.rest.load(Ordering::Acquire).as_ref()
        })
    }

    /// Returns whether `stream` is there now. It is not if another thread appended first.
    fn try_insert(&self, stream: &Stream) -> bool {
        let mut last = self;
        for link in self.links() {
            if link.stream == *stream {
                return true;
            }
            last = link;
        }
        let (end, new) = (
            ptr::null_mut(),
            Self::boxed(retain_stream(stream), ptr::null_mut()),
        );
        let linked = (last.rest).compare_exchange(end, new, Ordering::AcqRel, Ordering::Acquire);
        if linked.is_err() {
            // SAFETY: the box was made above and never shared.
            drop(unsafe { Box::from_raw(new) });
        }
        linked.is_ok()
    }
}

/// The low bit of a pointer to a boxed [`List`]. Without it, the pointer is one stream's reference.
const LIST: usize = 1;

/// The streams on which a region is in use, for implementors of [`Region`](crate::Region).
///
/// The owner of the set must wait for its streams before the memory is freed or reused. A set is
/// one word, and allocates nothing until it holds a second stream.
///
/// A graph that uses the region counts as a stream, which gives no fence until the graph's capture
/// scope has been dropped. So to wait before a read or a write, use [`Span::settle`](crate::Span::settle).
#[derive(Default)]
pub struct StreamSet(AtomicPtr<()>);

enum Contents<'a> {
    Empty,
    /// Borrows the set's reference.
    One(ManuallyDrop<Stream>),
    Many(&'a List),
}

impl StreamSet {
    /// An empty set.
    #[inline]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn of(stream: Option<&Stream>) -> Self {
        match stream {
            Some(stream) => Self(stream.to_ref().into_raw().into()),
            None => Self::new(),
        }
    }

    /// Whether it holds no stream.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.load(Ordering::Acquire).is_null()
    }

    /// The set's word, and what it stands for. A `One` must not outlive the borrow of the set.
    #[inline]
    fn load(&self) -> (*mut (), Contents<'_>) {
        let raw = self.0.load(Ordering::Acquire);
        let contents = if raw.is_null() {
            Contents::Empty
        } else if raw.addr() & LIST == 0 {
            // SAFETY: the reference stays counted, in the word or in the list that replaces it,
            // until the set is mutably borrowed, and this copy is not dropped.
            let reference = unsafe { ShardedRef::from_raw(raw) };
            Contents::One(ManuallyDrop::new(Stream::from_ref(reference)))
        } else {
            // SAFETY: a list, once set, is freed only through `&mut self`.
            Contents::Many(unsafe { &*list_of(raw) })
        };
        (raw, contents)
    }

    /// Adds `stream`, unless it is there.
    pub fn insert(&self, stream: &Stream) {
        loop {
            let (old, contents) = self.load();
            let mut new = match contents {
                Contents::Empty => Self::of(Some(stream)),
                Contents::One(only) if *only == *stream => return,
                Contents::One(only) => {
                    let second = List::boxed(retain_stream(stream), ptr::null_mut());
                    let list = List::boxed(Stream::clone(&only), second);
                    Self(list.map_addr(|addr| addr | LIST).cast::<()>().into())
                }
                Contents::Many(list) if list.try_insert(stream) => return,
                Contents::Many(_) => continue,
            };
            let word = new.0.get_mut();
            let swapped =
                (self.0).compare_exchange(old, *word, Ordering::AcqRel, Ordering::Acquire);
            if swapped.is_ok() {
                // This drops the old reference. Readers that still borrow it are safe, since the
                // list holds the same stream.
                *word = old;
                return;
            }
        }
    }

    /// The streams, in the order in which they were added.
    pub fn to_vec(&self) -> Vec<Stream> {
        match self.load().1 {
            Contents::Empty => Vec::new(),
            Contents::One(only) => vec![Stream::clone(&only)],
            Contents::Many(list) => list.links().map(|link| link.stream.clone()).collect(),
        }
    }

    /// Empties the set and returns its streams.
    pub fn take(&mut self) -> Vec<Stream> {
        if let Some(only) = self.take_single() {
            return vec![only];
        }
        let (mut next, mut streams) = (list_of(mem::take(self.0.get_mut())), Vec::new());
        while !next.is_null() {
            // SAFETY: each link came from `Box::into_raw`, and `&mut self` excludes every reader.
            let List { stream, rest } = *unsafe { Box::from_raw(next) };
            streams.push(stream);
            next = rest.into_inner();
        }
        streams
    }

    /// Empties a set of exactly one stream, and returns that stream.
    #[doc(hidden)]
    #[inline]
    pub fn take_single(&mut self) -> Option<Stream> {
        let word = self.0.get_mut();
        if word.is_null() || word.addr() & LIST != 0 {
            return None;
        }
        // SAFETY: the word owned this reference, and is cleared.
        Some(Stream::from_ref(unsafe {
            ShardedRef::from_raw(mem::take(word))
        }))
    }
}

fn list_of(raw: *mut ()) -> *mut List {
    raw.map_addr(|addr| addr & !LIST).cast()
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
