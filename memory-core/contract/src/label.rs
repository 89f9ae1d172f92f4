//! Names under which allocations are counted.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{PoisonError, RwLock};
use std::{fmt, iter, ptr};

use crate::internal::PerProcess;

/// A name under which allocations are counted, such as `"kv-cache"`.
///
/// Making one takes a lock, and its text is kept for the life of the process: make a label once
/// for each purpose, not once for each request. Copying and comparing are free.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Label(u32);

struct Names {
    by_text: BTreeMap<&'static str, Label>,
    /// The label with index `i` is at `i - 1`.
    texts: Vec<&'static str>,
}

/// A link in the list of all texts, which is whole at every instant. A forked child builds its own
/// [`Names`] from it.
struct Text {
    text: &'static str,
    older: Option<&'static Text>,
}

static NEWEST: AtomicPtr<Text> = AtomicPtr::new(ptr::null_mut());

fn newest() -> Option<&'static Text> {
    // SAFETY: the pointer is null, or a leaked box that is never written again.
    unsafe { NEWEST.load(Ordering::Acquire).as_ref() }
}

fn names() -> &'static RwLock<Names> {
    static NAMES: PerProcess<RwLock<Names>> = PerProcess::new();
    NAMES.get_or_init(|| {
        let list = iter::successors(newest(), |link| link.older);
        let mut texts: Vec<_> = list.map(|link| link.text).collect();
        texts.reverse();
        let by_text = texts.iter().copied().zip((1..).map(Label)).collect();
        RwLock::new(Names { by_text, texts })
    })
}

impl Label {
    /// The label of a request that names none. Its text is empty.
    pub const NONE: Self = Self(0);

    /// The label with this text.
    pub fn new(text: &str) -> Self {
        if text.is_empty() {
            return Self::NONE;
        }
        let mut names = names().write().unwrap_or_else(PoisonError::into_inner);
        if let Some(&label) = names.by_text.get(text) {
            return label;
        }
        let Ok(index) = u32::try_from(names.texts.len() + 1) else {
            return Self::NONE;
        };
        let text: &'static str = String::leak(text.to_owned());
        let older = newest();
        NEWEST.store(
            Box::into_raw(Box::new(Text { text, older })),
            Ordering::Release,
        );
        names.texts.push(text);
        names.by_text.insert(text, Self(index));
        Self(index)
    }

    /// The label's text.
    pub fn as_str(self) -> &'static str {
        let Some(position) = self.index().checked_sub(1) else {
            return "";
        };
        names().read().unwrap_or_else(PoisonError::into_inner).texts[position]
    }

    /// A small number for indexing counters: 0 for [`Label::NONE`], then in order of creation.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<&str> for Label {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Label({:?})", self.as_str())
    }
}
