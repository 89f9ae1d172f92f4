//! Tests on a kernel with several nodes. `cargo xtask test-numa` runs them.

mod kernel;
mod placement;
#[path = "../numa/seccomp.rs"]
mod seccomp;
mod shortage;
mod uneven_nodes;

use memory_numa::prelude::*;
use memory_numa::{NumaBackend, Placement};

const MIB: usize = 1 << 20;

/// Memory that requires both a placement and a page type.
fn required(placement: Placement, page_type: PageType) -> Memory<NumaBackend> {
    let backend = NumaBackend::new(placement, Need::Required).unwrap();
    Memory::new(backend.with_page_type(page_type, Need::Required))
}

fn cache_then_spill(cache_node: u16, spill_node: u16, cache_limit: Option<usize>) -> Placement {
    Placement::CacheThenSpill {
        cache_node,
        spill_node,
        cache_limit,
    }
}

/// Checks that a call failed in this way, with a message that has these words.
#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("the call succeeded");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
