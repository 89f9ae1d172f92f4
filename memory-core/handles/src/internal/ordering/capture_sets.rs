//! The records of running captures, and of the blocks that their graphs hold.

use std::num::NonZeroU32;

use super::ListId;
use crate::Stream;
use crate::internal::{retain_stream, stream_id};

/// Names a set of blocks, or a capture. It is below 2³¹.
pub type SetId = NonZeroU32;

/// What a stream that is being captured allocates from.
#[derive(Clone, Copy)]
pub struct Member {
    pub set: SetId,
    pub list: Option<ListId>,
}

/// A stream in a running capture.
pub(super) struct CapturedStream {
    pub(super) stream: Stream,
    pub(super) capture: SetId,
    /// The capture began on it. The other streams have joined through events.
    pub(super) is_origin: bool,
    /// If not, the stream would not say whether it is captured, so its blocks are only held.
    pub(super) is_certain: bool,
    pub(super) member: Member,
}

pub(super) struct Set {
    pub(super) id: SetId,
    /// The streams on which its graphs were captured.
    pub(super) origins: Vec<Stream>,
    /// The id of the `GraphHold` of each of its scopes.
    pub(super) holds: Vec<usize>,
    /// Its blocks that the program has not freed. The last launch may still be using them.
    pub(super) live: usize,
}

pub(super) struct Held<B> {
    pub(super) block: B,
    pub(super) streams: Vec<Stream>,
    /// It goes back when all of these have ended.
    pub(super) sets: Vec<SetId>,
    pub(super) born_in: Option<SetId>,
    pub(super) reusable: bool,
    /// A fence has been asked for on each of `streams` since the block was freed.
    pub(super) is_fenced: bool,
}

impl<B> Held<B> {
    /// Whether a later graph of `set` may overwrite it.
    pub(super) fn is_spare_in(&self, set: SetId) -> bool {
        self.reusable && self.born_in == Some(set) && self.sets == [set]
    }
}

pub(super) struct Captures<B> {
    pub(super) running: Vec<CapturedStream>,
    pub(super) sets: Vec<Set>,
    pub(super) held: Vec<Held<B>>,
    pub(super) held_bytes: usize,
    pub(super) last_id: SetId,
}

impl<B> Captures<B> {
    pub(super) fn new() -> Self {
        Self {
            running: Vec::new(),
            sets: Vec::new(),
            held: Vec::new(),
            held_bytes: 0,
            last_id: SetId::MIN,
        }
    }

    pub(super) fn set(&mut self, id: SetId) -> Option<&mut Set> {
        self.sets.iter_mut().find(|set| set.id == id)
    }

    /// Replaces each `GraphHold` of a scope of this pool by its set, which can do more than wait
    /// for it: it reuses the block in the same capture, and in one that shares the set.
    pub(super) fn adopt(&self, held: &mut Held<B>) {
        held.streams.retain(|stream| {
            let mut is_own = false;
            for set in (self.sets.iter()).filter(|set| set.holds.contains(&stream_id(stream))) {
                is_own = true;
                if !held.sets.contains(&set.id) {
                    held.sets.push(set.id);
                }
            }
            !is_own
        });
    }

    pub(super) fn origins(&self) -> impl Iterator<Item = &Stream> {
        self.sets.iter().flat_map(|set| &set.origins)
    }

    /// Adds `stream` to a capture, unless that has ended or has it already.
    pub(super) fn join(&mut self, capture: SetId, stream: &Stream, is_certain: bool) {
        let mut members = self.running.iter().filter(|it| it.capture == capture);
        let set = members.clone().next().map(|origin| origin.member.set);
        if let Some(set) = set.filter(|_| members.all(|it| it.stream != *stream)) {
            self.running.push(CapturedStream {
                stream: retain_stream(stream),
                capture,
                is_origin: false,
                is_certain,
                member: Member { set, list: None },
            });
        }
    }
}
