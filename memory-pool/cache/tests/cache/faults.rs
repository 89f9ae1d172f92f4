//! Tiers that fail.

use memory_core::conformance::{Faults, Faulty};
use memory_disk::DiskBackend;

use crate::*;

fn on_a_faulty_disk(faults: &Faults, folder: &TempDir) -> PrefixCacheBuilder {
    let disk = Faulty::new(DiskBackend::new(folder.path()).unwrap(), faults);
    in_memory(&[8]).tier(disk, 64 * BLOCK)
}

#[test]
fn a_dead_disk_costs_hits_but_stops_no_request() {
    let (faults, folder) = (Faults::new(), folder());
    let cache = on_a_faulty_disk(&faults, &folder).build().unwrap();
    (0..4).for_each(|name| _ = serve(&cache, &chain(name, 8)));
    faults.fail_every(1);
    assert_eq!(
        (0..3)
            .map(|name| serve(&cache, &chain(name, 8)))
            .sum::<usize>(),
        0
    );
    assert!(
        cache
            .stats()
            .tiers
            .iter()
            .all(|tier| tier.failed_copies > 0)
    );
    faults.fail_every(0);
    serve(&cache, &chain(9, 8));
    assert_eq!(serve(&cache, &chain(2, 8)), 8);
    drop(cache);
    assert!(faults.is_clean());
}

#[test]
fn a_flush_that_fails_says_so_and_loses_nothing() {
    let (faults, folder) = (Faults::new(), folder());
    let cache = on_a_faulty_disk(&faults, &folder).build().unwrap();
    serve(&cache, &chain(1, 8));
    faults.fail_every(1);
    refusal(cache.flush(), ErrorKind::Io, "injected");
    refusal(block_on(cache.flush_async()), ErrorKind::Io, "injected");
    faults.fail_every(0);
    cache.flush().unwrap();
    assert_eq!(
        (
            cache.stats().tiers[1].used_blocks,
            serve(&cache, &chain(1, 8))
        ),
        (8, 8)
    );
}

#[test]
fn a_tier_that_cannot_be_allocated_leaves_nothing_held() {
    let (faults, folder) = (Faults::new(), folder());
    let build = || {
        let host = || Faulty::new(HostBackend::new(), &faults);
        let builder = in_memory(&[]).tier(host(), BLOCK).tier(host(), BLOCK);
        builder.store(folder.path(), BLOCK, "model").build()
    };
    faults.fail_nth(2);
    refusal(build(), ErrorKind::OutOfMemory, "injected");
    assert!(faults.is_clean());
    build().unwrap();
}
