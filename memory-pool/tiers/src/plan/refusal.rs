//! Explaining why a tier has no room.

use memory_core_handles::internal::ByteSize;
use memory_core_handles::{Error, ErrorKind};

use crate::state::State;

/// Whether waiting could ever give room for `bytes` in `tier`.
pub(super) fn could_hold(state: &State, tier: usize, bytes: usize) -> bool {
    let tier = &state.tiers[tier];
    let most = tier.last_error.as_ref().and_then(|refusal| {
        if let Some(ceiling) = refusal.ceiling() {
            return Some(ceiling.max(tier.map.held()));
        }
        // Any other limit may be only what is left, as a disk's is.
        let held = refusal.held().unwrap_or(0).max(tier.map.held());
        Some(refusal.limit()?.1.saturating_add(held))
    });
    bytes <= tier.capacity().min(most.unwrap_or(usize::MAX))
}

/// The error of a caller that got no room for `bytes` in tier `index`.
pub(super) fn no_room(state: &State, operation: &'static str, index: usize, bytes: usize) -> Error {
    let tier = &state.tiers[index];
    let mut kind = ErrorKind::OutOfMemory;
    let mut detail = format!("{} is pinned", ByteSize(tier.pinned));
    if bytes > tier.capacity() {
        detail = "it is more than the tier can hold".to_owned();
    } else if state.kept.bytes > tier.pinned && tier.pinned + bytes <= tier.limit() {
        let kept = ByteSize(state.kept.bytes);
        detail += &format!(", and no tier has room for more than the {kept} that is kept");
    }
    for below in &state.tiers[index..] {
        if let Some(last_error) = &below.last_error {
            detail += &format!("; {last_error}");
            if below.closed {
                kind = last_error.kind();
            }
        }
    }
    let (held, used) = (tier.map.held(), tier.map.used());
    let error = Error::new(kind, operation, detail)
        .with_backend(&tier.stats.name)
        .with_requested(bytes)
        .with_usage(held, held - used);
    match (
        tier.last_error.as_ref().and_then(Error::limit),
        tier.capacity(),
    ) {
        (Some((name, limit)), _) => error.with_limit(name, limit),
        (None, usize::MAX) => error,
        (None, capacity) => error.with_limit("the tier's capacity", capacity),
    }
}
