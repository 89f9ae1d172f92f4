//! Changing the size of a block where it lies.

use std::slice;

use memory_core_handles::internal::contain_panic;
use memory_core_handles::internal::ordering::FreeLists;
use memory_core_handles::{Allocation, Request, Stream};

use super::engine::{CACHEABLE, Engine, cacheable};
use super::paging::fuse;
use super::request::Miss;
use super::size_classes::Class;
use super::taken_node::TakenNode;
use crate::placement::NodeId;

pub(super) fn in_place(
    engine: &Engine,
    allocation: Allocation,
    request: &Request<'_>,
    streams: &[Stream],
) -> Option<Allocation> {
    let heap = engine.own_heap()?;
    let (size, token) = (engine.rounded(request.size()), allocation.token());
    let resized = Allocation::new(allocation.addr(), request)
        .with_token(token)
        .with_granted(allocation.granted());
    if token & CACHEABLE != 0 {
        let (class, _) = cacheable(&allocation);
        return (size <= class.size() && Class::of(size) == class).then_some(resized);
    }
    let node = token as NodeId;
    let mut state = heap.state.lock();
    // A capture counts the blocks of its set, and must see whatever its streams allocate.
    if token > CACHEABLE || state.pending.is_capturing() || state.placement.is_full() {
        return None;
    }
    state.check_awake().ok()?;
    let old_size = state.size_of(node);
    if size < old_size {
        let tail = state.placement.split(node, size);
        drop(state);
        // A fence or the upstream may panic, and the caller must still learn that the tail is gone.
        contain_panic(|| engine.release(allocation.with_token(tail.into()), streams));
        return Some(resized);
    } else if size == old_size {
        return Some(resized);
    }

    let miss = Miss {
        extends: Some(node),
        ..engine.miss(size - old_size, *request)
    };
    let own = miss.own_bin(&mut state);
    let window = miss.window(&state, 1, own, 0)?;
    let tail = if window.cost == 0 && heap.waiters.is_empty() {
        let segments = state.placement.claim_window(&window);
        fuse(&mut state, &segments, &window, &miss)
    } else {
        drop(state);
        // A chunk has no holes, so what is in the way there is an earlier request.
        heap.paging()?;
        let tail = obtain_tail(engine, miss)?;
        state = heap.state.lock();
        tail
    };
    state.placement.absorb(node, tail.node());
    Some(resized.with_granted(allocation.granted().intersect(tail.granted())))
}

/// Puts pages under the added bytes, making room as for any request.
fn obtain_tail(engine: &Engine, miss: Miss<'_>) -> Option<TakenNode> {
    let streams = miss.request.stream().map_or(&[][..], slice::from_ref);
    let (tail, set) = engine.serve(miss).ok()?;
    if set.is_some() {
        // A capture has begun meanwhile.
        engine.free_ordered(tail.node(), set, streams);
        return None;
    }
    Some(tail)
}
