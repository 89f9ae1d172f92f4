//! The blocks that captured graphs use.
//!
//! A graph replays its work with the same addresses, so its blocks belong to a *set* for as long as
//! a scope keeps that alive. While a capture runs, each of its streams has a free list, from which
//! only that stream allocates. All other freed blocks of the set are *held*.

use std::mem;

use crate::Stream;
use crate::internal::{is_live_hold, retain_stream, stream_id};

use super::capture_sets::{CapturedStream, Held, Set};
use super::stream_state::Shortcut;
use super::{FreeLists, ListId, Member, PendingFrees, SetId};

impl<B: Copy> PendingFrees<B> {
    /// Frees a block behind `streams`. It was allocated in the capture set `born_in`, if any. If
    /// it is `reusable`, the CPU cannot touch it, so stream order is enough to protect it.
    #[inline(never)]
    pub fn free<T: FreeLists<Block = B>>(
        tables: &mut T,
        block: B,
        born_in: Option<SetId>,
        streams: &[Stream],
        reusable: bool,
    ) {
        let has_sets = !tables.pending().captures.sets.is_empty();
        if born_in.is_some()
            || tables.pending().is_capturing()
            || has_sets && streams.iter().any(is_live_hold)
        {
            free_in_set(tables, block, born_in, streams, reusable);
        } else {
            Self::free_behind(tables, block, streams, reusable);
        }
    }

    /// The bytes that sets hold, apart from the [free lists](Self::capture_lists) of captures.
    #[inline(always)]
    pub fn held_bytes(&self) -> usize {
        self.captures.held_bytes
    }

    /// The streams that had used the blocks which sets hold, when those were freed.
    pub fn held_streams(&self) -> impl Iterator<Item = &Stream> {
        self.captures.held.iter().flat_map(|held| &held.streams)
    }

    pub fn capture_lists(&self) -> impl Iterator<Item = ListId> {
        self.captures.running.iter().filter_map(|it| it.member.list)
    }

    /// Whether `stream` is known to be captured. See [`lock_for`](super::lock_for).
    pub fn member(&self, stream: &Stream) -> Option<Member> {
        let found = self.captures.running.iter().find(|it| it.stream == *stream);
        found.map(|it| it.member)
    }

    /// Notes that a block has been allocated in `set`.
    pub fn note_allocated(&mut self, set: SetId) {
        if let Some(set) = self.captures.set(set) {
            set.live += 1;
        }
    }

    /// Asks for a fence behind the blocks that a new graph of `set` could use.
    pub(super) fn prepare_to_share(&mut self, set: SetId) {
        let mut held = mem::take(&mut self.captures.held);
        for held in held.iter_mut().filter(|held| held.is_spare_in(set)) {
            held.is_fenced = true;
            held.streams.iter().for_each(|on| self.ask_for_fence(on));
        }
        self.captures.held = held;
    }
}

/// Frees a block that was allocated in a set or that a graph uses, or while a capture runs.
fn free_in_set<T: FreeLists>(
    tables: &mut T,
    block: T::Block,
    born_in: Option<SetId>,
    streams: &[Stream],
    reusable: bool,
) {
    let captures = &mut tables.pending().captures;
    let mut held = Held {
        block,
        streams: streams.iter().map(retain_stream).collect(),
        sets: Vec::new(),
        born_in,
        reusable,
        is_fenced: false,
    };
    if let Some(set) = born_in.and_then(|id| captures.set(id)) {
        set.live = set.live.saturating_sub(1);
        match set.holds.len() {
            0 => add_missing(&mut held.streams, &set.origins),
            _ => held.sets.push(set.id),
        }
        // The block keeps the origins alive, so none is destroyed here.
        captures.sets.retain(|set| set.holds.len() + set.live > 0);
    }
    captures.adopt(&mut held);
    hold_or_free(tables, held);
}

fn hold_or_free<T: FreeLists>(tables: &mut T, mut held: Held<T::Block>) {
    let running = &tables.pending().captures.running;
    let mut last_user = None;
    for (at, captured) in running.iter().enumerate() {
        if held.streams.contains(&captured.stream) {
            add_missing(&mut held.sets, &[captured.member.set]);
            last_user = Some(at);
        }
    }
    if held.sets.is_empty() {
        return PendingFrees::free_behind(tables, held.block, &held.streams, held.reusable);
    }
    let reuses = |&at: &usize| running[at].is_certain && held.is_spare_in(running[at].member.set);
    let reuser = last_user.filter(|at| held.streams.len() == 1 && reuses(at));
    match reuser.and_then(|at| list_at(tables, at)) {
        Some(list) => tables.push(list, held.block, None),
        None => hold(tables, held),
    }
}

fn hold<T: FreeLists>(tables: &mut T, held: Held<T::Block>) {
    tables.pending().captures.held_bytes += tables.size_of(held.block);
    tables.pending().captures.held.push(held);
}

/// Stops holding the blocks that `filter` picks.
fn take_held<T: FreeLists>(
    tables: &mut T,
    mut filter: impl FnMut(&mut PendingFrees<T::Block>, &mut Held<T::Block>) -> bool,
) -> Vec<Held<T::Block>> {
    let pending = tables.pending();
    let mut kept = mem::take(&mut pending.captures.held);
    let taken: Vec<_> = kept.extract_if(.., |it| filter(pending, it)).collect();
    pending.captures.held = kept;
    let bytes: usize = taken.iter().map(|it| tables.size_of(it.block)).sum();
    tables.pending().captures.held_bytes -= bytes;
    taken
}

/// The free list of the captured stream `at`, made if need be.
fn list_at<T: FreeLists>(tables: &mut T, at: usize) -> Option<ListId> {
    if tables.pending().captures.running[at].member.list.is_none() {
        let list = PendingFrees::new_list(tables);
        tables.pending().captures.running[at].member.list = list;
    }
    tables.pending().captures.running[at].member.list
}

fn add_missing<I: PartialEq + Clone>(items: &mut Vec<I>, more: &[I]) {
    for item in more {
        if !items.contains(item) {
            items.push(item.clone());
        }
    }
}

/// Starts a capture in the set `shared`, or in a new one. Returns the ids of the capture and the
/// set, and streams that must be dropped outside the lock.
pub(super) fn begin<T: FreeLists>(
    tables: &mut T,
    stream: &Stream,
    hold: &Stream,
    shared: Option<SetId>,
) -> (SetId, SetId, Vec<Stream>) {
    tables.pending().shortcut = Shortcut::NONE;
    let captures = &mut tables.pending().captures;
    let next = captures.last_id.checked_add(1);
    captures.last_id = next.filter(|id| id.get() < 1 << 31).unwrap_or(SetId::MIN);
    let (capture, id) = (captures.last_id, shared.unwrap_or(captures.last_id));
    if let Some(set) = captures.set(id) {
        set.holds.push(stream_id(hold));
        add_missing(&mut set.origins, &[retain_stream(stream)]);
    } else {
        captures.sets.push(Set {
            id,
            origins: vec![retain_stream(stream)],
            holds: vec![stream_id(hold)],
            live: 0,
        });
    }
    let at = captures.running.len();
    captures.running.push(CapturedStream {
        stream: retain_stream(stream),
        capture,
        is_origin: true,
        is_certain: true,
        member: Member {
            set: id,
            list: None,
        },
    });
    let mut unused = Vec::new();
    if let Some(list) = shared.and_then(|_| list_at(tables, at)) {
        let is_ready = |pending: &mut PendingFrees<T::Block>, held: &mut Held<T::Block>| {
            let is_quiet = |on| pending.find(stream_id(on)).is_none_or(|it| it.is_quiet());
            held.is_spare_in(id) && held.is_fenced && held.streams.iter().all(is_quiet)
        };
        for held in take_held(tables, is_ready) {
            tables.push(list, held.block, None);
            unused.extend(held.streams);
        }
    }
    (capture, id, unused)
}

/// Ends a capture, whose set holds its free lists from now on. Returns its streams.
pub(super) fn end_capture<T: FreeLists>(tables: &mut T, capture: SetId) -> Vec<CapturedStream> {
    let running = &mut tables.pending().captures.running;
    let ended: Vec<_> = running.extract_if(.., |it| it.capture == capture).collect();
    for captured in &ended {
        let Member { set, list } = captured.member;
        let Some(list) = list else { continue };
        for block in tables.drain(list) {
            let held = Held {
                block,
                // Work from before or after the driver's capture is queued, and may be running.
                streams: vec![retain_stream(&captured.stream)],
                sets: vec![set],
                born_in: Some(set),
                reusable: true,
                is_fenced: false,
            };
            hold(tables, held);
        }
        tables.pending().vacant_lists.push(list);
    }
    ended
}

/// Ends one scope of a set. After the last, the blocks go back behind the set's origins. Returns
/// streams that must be dropped outside the lock.
pub(super) fn end_scope<T: FreeLists>(tables: &mut T, id: SetId, hold: &Stream) -> Vec<Stream> {
    let captures = &mut tables.pending().captures;
    let Some(set) = captures.set(id) else {
        return Vec::new();
    };
    if let Some(at) = set.holds.iter().position(|&it| it == stream_id(hold)) {
        set.holds.swap_remove(at);
    }
    let origins = set.origins.clone();
    if !set.holds.is_empty() {
        return origins;
    }
    captures.sets.retain(|set| set.holds.len() + set.live > 0);
    let is_unheld = |_: &mut PendingFrees<T::Block>, held: &mut Held<T::Block>| {
        if held.sets.contains(&id) {
            held.sets.retain(|&set| set != id);
            add_missing(&mut held.streams, &origins);
        }
        held.sets.is_empty()
    };
    // A running capture that uses one of these blocks put its own set on it when it was freed.
    for held in take_held(tables, is_unheld) {
        PendingFrees::free_behind(tables, held.block, &held.streams, held.reusable);
    }
    origins
}
