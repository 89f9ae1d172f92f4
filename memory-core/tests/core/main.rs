//! The core handles, through their public API.

mod blocks;
mod descriptors;
mod operations;
mod values;

use memory_core::Memory;
use memory_core::conformance::{Faults, Faulty};
use memory_host::HostBackend;

/// Host memory, and the counters of what is outstanding.
fn counted() -> (Memory<Faulty<HostBackend>>, Faults) {
    let faults = Faults::new();
    (
        Memory::new(Faulty::new(HostBackend::new(), &faults)),
        faults,
    )
}

#[test]
fn the_fault_injector_conforms_until_it_injects() {
    memory_core::conformance::check(counted().0).unwrap();
    let (memory, faults) = counted();
    faults.fail_nth(30);
    let error = memory_core::conformance::check(memory).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("in the check of placement: injected fault"),
        "{error}"
    );
    assert!(faults.is_clean());
}
