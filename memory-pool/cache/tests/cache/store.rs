//! The store across clean stops, and the folders that it refuses.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use memory_core::conformance::{Faults, Faulty};
use memory_pool_cache::BlockLayout;

use crate::*;

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |path: PathBuf| {
        (
            path.strip_prefix(folder).unwrap().into(),
            fs::read(&path).unwrap(),
        )
    };
    fs::read_dir(folder)
        .unwrap()
        .map(|it| read(it.unwrap().path()))
        .collect()
}

/// Two chains that share their first two blocks.
fn sample_chains() -> [Vec<u128>; 2] {
    [chain(1, 4), [chain(1, 2), chain(2, 1)].concat()]
}

fn write_sample(folder: &Path) {
    let cache = stored(8, folder, 8).build().unwrap();
    sample_chains()
        .iter()
        .for_each(|keys| _ = serve(&cache, keys));
    cache.flush().unwrap();
}

/// Never rewrite these files: they stand for the stores that users have.
#[test]
fn a_store_of_version_1_opens() {
    let (folder, sample) = (
        folder(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store-v1"),
    );
    for (name, bytes) in files(&sample) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let cache = stored(8, folder.path(), 8).build().unwrap();
    assert_eq!(cache.stats().recovered_blocks, 5);
    assert_eq!(sample_chains().map(|keys| serve(&cache, &keys)), [4, 3]);
}

#[test]
fn everything_that_was_flushed_is_there_after_a_restart_in_any_layout() {
    let folder = folder();
    let cache = stored(32, folder.path(), 200).build().unwrap();
    (0..10).for_each(|name| _ = serve(&cache, &chain(name, 20)));
    block_on(cache.flush_async()).unwrap();
    drop(cache);
    let cache = stored(20, folder.path(), 200)
        .layout(BlockLayout::ByLayer)
        .events(999)
        .build()
        .unwrap();
    let stats = cache.stats();
    assert_eq!((stats.recovered_blocks, stats.tiers[1].bytes_out), (200, 0));
    assert_eq!(cache.events(Deadline::NOW).unwrap().len(), 200);
    (0..10).for_each(|name| assert_eq!(serve(&cache, &chain(name, 20)), 20));
    assert_eq!(
        cache.stats().tiers[1].bytes_in,
        0,
        "a block was written again"
    );
}

#[test]
fn with_no_flush_a_restart_finds_what_was_written_through() {
    for (writes_through, expected) in [(false, 0), (true, 6)] {
        let folder = folder();
        let open = || {
            stored(8, folder.path(), 8)
                .write_through(writes_through)
                .build()
                .unwrap()
        };
        serve(&open(), &chain(1, 6));
        assert_eq!(serve(&open(), &chain(1, 6)), expected);
    }
}

#[test]
fn a_flush_to_a_small_store_keeps_the_heads_of_chains_as_does_eviction_after_a_restart() {
    let folder = folder();
    let cache = stored(32, folder.path(), 10).build().unwrap();
    serve(&cache, &chain(1, 30));
    cache.flush().unwrap();
    drop(cache);
    let cache = stored(8, folder.path(), 10)
        .write_through(true)
        .build()
        .unwrap();
    assert_eq!(cache.lookup(&chain(1, 30)).unwrap(), 10);
    serve(&cache, &chain(2, 4));
    cache.settle(PATIENCE).unwrap();
    assert_eq!(
        (cache.lookup(&chain(1, 30)).unwrap(), cache.stats().blocks),
        (6, 10)
    );
}

#[test]
fn a_store_that_is_opened_smaller_or_larger_loses_nothing() {
    let folder = folder();
    write_sample(folder.path());
    let recovered = |blocks| {
        stored(8, folder.path(), blocks)
            .build()
            .unwrap()
            .stats()
            .recovered_blocks
    };
    assert_eq!([2, 100, 5].map(recovered), [2, 5, 5]);
}

#[test]
fn a_store_that_is_opened_smaller_keeps_the_heads_of_its_chains_and_no_more_than_its_size() {
    let folder = folder();
    let open = |blocks| stored(16, folder.path(), blocks).events(999).build();
    let conversation = |name| [chain(0, 4), chain(name, 6)].concat();
    let cache = open(64).unwrap();
    (1..11).for_each(|name| _ = serve(&cache, &conversation(name)));
    cache.flush().unwrap();
    drop(cache);

    let cache = open(20).unwrap();
    let tails = (1..11).map(|name| cache.lookup(&conversation(name)).unwrap() - 4);
    assert_eq!(
        (tails.sum::<usize>(), cache.stats().recovered_blocks),
        (16, 20)
    );
    assert_eq!(cache.events(Deadline::NOW).unwrap().len(), 20);
    for name in (1..30).rev() {
        assert!(serve(&cache, &conversation(name)) >= 4);
        cache.flush().unwrap();
        assert_eq!(cache.stats().tiers[1].used_blocks, 20);
    }
    drop(cache);
    assert_eq!(serve(&open(64).unwrap(), &conversation(1)), 10);
}

#[test]
fn a_cache_whose_memory_is_refused_takes_no_room_on_disk() {
    let (folder, faults) = (folder(), Faults::new());
    faults.fail_every(1);
    let builder = in_memory(&[]).tier(Faulty::new(HostBackend::new(), &faults), BLOCK);
    assert!(builder.store(folder.path(), 1 << 20, "").build().is_err());
    assert_eq!(files(folder.path())[Path::new("cache.blocks")].len(), 0);
}

#[test]
fn a_folder_that_is_refused_is_left_as_it_was() {
    let folder = folder();
    let (path, header) = (folder.path(), folder.path().join("cache.header"));
    let refused = |builder: PrefixCacheBuilder, kind, cause| {
        let before = files(path);
        refusal(builder.build(), kind, cause);
        assert_eq!(files(path), before, "{cause}");
    };
    write_sample(path);
    let first = stored(8, path, 8).build().unwrap();
    refused(
        stored(8, path, 99),
        ErrorKind::Unavailable,
        "in use by another cache",
    );
    drop(first);
    refused(
        in_memory(&[8]).store(path, 99 * BLOCK, "other"),
        ErrorKind::InvalidInput,
        "another fingerprint",
    );
    let flat = PrefixCache::builder(1, BLOCK).tier(HostBackend::new(), BLOCK);
    refused(
        flat.store(path, BLOCK, "model"),
        ErrorKind::InvalidInput,
        "2 layers of 128 bytes",
    );

    let intact = fs::read(&header).unwrap();
    fs::write(&header, b"KVPREFIX\x02\0\0\0 and a longer header").unwrap();
    refused(stored(8, path, 99), ErrorKind::Unsupported, "has format 2");
    for at in 12..intact.len() {
        let mut flipped = intact.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &intact[..at - 12]] {
            fs::write(&header, damaged).unwrap();
            refused(stored(8, path, 99), ErrorKind::Corrupt, "damaged header");
        }
    }
    fs::remove_file(&header).unwrap();
    refused(stored(8, path, 99), ErrorKind::Corrupt, "lost its header");
    fs::write(&header, intact).unwrap();
    assert_eq!(serve(&stored(8, path, 8).build().unwrap(), &chain(1, 4)), 4);
}

#[test]
fn the_files_of_another_model_under_this_header_give_no_block() {
    let (ours, theirs) = (folder(), folder());
    write_sample(theirs.path());
    let open = || {
        in_memory(&[8])
            .store(ours.path(), 8 * BLOCK, "ours")
            .build()
            .unwrap()
    };
    drop(open());
    for name in ["cache.index", "cache.blocks"] {
        fs::copy(theirs.path().join(name), ours.path().join(name)).unwrap();
    }
    assert_eq!(open().stats().recovered_blocks, 0);
}

#[test]
fn a_damaged_block_ends_the_prefix_once_and_its_children_come_back_with_it() {
    let (folder, keys) = (folder(), chain(1, 4));
    write_sample(folder.path());
    let path = folder.path().join("cache.blocks");
    let mut bytes = fs::read(&path).unwrap();
    let second = bytes
        .chunks_mut(BLOCK)
        .find(|it| it[..LAYER] == contents(keys[1], 0, LAYER));
    second.unwrap()[BLOCK - 1] ^= 0x80;
    fs::write(&path, bytes).unwrap();
    for corrupt_reads in [1, 0] {
        let cache = stored(8, folder.path(), 8).build().unwrap();
        assert_eq!(cache.fetch(&keys).unwrap().published(), 1);
        assert_eq!(cache.stats().tiers[1].corrupt_reads, corrupt_reads);
        serve(&cache, &keys[..2]);
        assert_eq!(serve(&cache, &keys), 4);
    }
}

#[test]
fn other_users_cannot_read_a_store_in_a_folder_that_they_can_list() {
    let folder = folder();
    write_sample(folder.path());
    for name in ["cache.lock", "cache.index", "cache.blocks"] {
        let found = fs::metadata(folder.path().join(name)).unwrap();
        assert_eq!(found.permissions().mode() & 0o077, 0, "{name}");
    }
}

#[test]
fn a_path_that_names_no_folder_is_refused() {
    let folder = folder();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    for path in [&file, Path::new("")] {
        let refused = stored(8, path, 8).build();
        refusal(refused, ErrorKind::InvalidInput, "is not a folder");
    }
}
