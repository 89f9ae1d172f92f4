//! A store whose process is killed, and whose files are damaged.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::*;

const FOLDER: &str = "CACHE_TEST_FOLDER";
const SEED: &str = "CACHE_TEST_SEED";
const CHAINS: usize = 24;
const DEPTH: usize = 6;

/// Layers of 2 KiB make blocks that go by direct I/O. The store holds a third of all blocks.
fn open(folder: &Path, seed: u64) -> Result<PrefixCache, Error> {
    let builder = PrefixCache::builder(LAYERS, 2048).tier(HostBackend::new(), 16 * 4096);
    builder
        .store(folder, 48 * 4096, "model")
        .write_through(seed.is_multiple_of(2))
        .build()
}

/// Fetches and checks every block that the store lists, and returns how many it gave.
fn check_all(cache: &PrefixCache) -> usize {
    let fetch = |keys: &[u128]| {
        let lease = cache.fetch(keys).unwrap();
        check(&lease, keys);
        lease.published()
    };
    let keys = (0..CHAINS).flat_map(|name| chain(name, DEPTH));
    keys.map(|key| fetch(&[key])).sum()
}

fn serve_until_killed(folder: &Path, seed: u64) {
    println!("\nopening");
    let (cache, mut random) = (open(folder, seed).unwrap(), Random(seed));
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        serve(
            &cache,
            &chain(random.below(CHAINS), 1 + random.below(DEPTH)),
        );
        println!("served");
    }
}

#[test]
fn killed_at_200_random_points_it_never_returns_a_wrong_block() {
    if let (Some(folder), Ok(seed)) = (env::var_os(FOLDER), env::var(SEED)) {
        return serve_until_killed(folder.as_ref(), seed.parse().unwrap());
    }
    let (mut folder, mut random, mut found) = (folder(), Random(7), 0);
    for round in 0..200 {
        // Some are killed while they make the store.
        let is_new = round % 20 == 0;
        if is_new {
            folder = crate::folder();
        }
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["crashes::killed_at_200", "--nocapture"])
            .env(FOLDER, folder.path())
            .env(SEED, round.to_string())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        // However slow the machine is, the others have filled their top tier by then.
        let (stage, times) = if is_new {
            ("opening", 1)
        } else {
            ("served", 10)
        };
        for _ in 0..times {
            assert!(lines.any(|line| line.unwrap() == stage), "the child failed");
        }
        if round == 1 {
            refusal(open(folder.path(), 1), ErrorKind::Unavailable, "in use");
        }
        thread::sleep(Duration::from_micros(
            random.below(if is_new { 2000 } else { 20_000 }) as u64,
        ));
        child.kill().unwrap();
        assert_eq!(
            child.wait().unwrap().code(),
            None,
            "the child met a wrong block"
        );
        found += check_all(&open(folder.path(), 1).unwrap());
    }
    assert!(found > 2000, "only {found} blocks survived");
}

#[test]
fn with_bytes_flipped_files_cut_and_writes_torn_it_never_returns_a_wrong_block() {
    let (folder, mut random) = (folder(), Random(3));
    let paths = ["cache.index", "cache.blocks"].map(|name| folder.path().join(name));
    let [old, new] = [0..8, 8..16].map(|names| {
        let cache = open(folder.path(), 0).unwrap();
        names.for_each(|name| _ = serve(&cache, &chain(name, DEPTH)));
        drop(cache);
        paths.each_ref().map(|path| fs::read(path).unwrap())
    });
    let (mut found, mut refused) = (0, 0);
    for round in 0..120 {
        let (mut files, which) = (new.clone(), round % 2);
        let (bytes, len) = (&mut files[which], new[which].len());
        match round / 2 % 4 {
            0 => (0..8).for_each(|_| bytes[random.below(len)] ^= 1 << random.below(8)),
            1 => bytes.truncate(random.below(len)),
            2 => bytes.rotate_left([64, 4096][which] * (1 + random.below(8))),
            // As after a power failure, some sectors have the bytes from before.
            _ => {
                let sectors = bytes.chunks_mut(512).zip(old[which].chunks(512));
                let torn =
                    sectors.filter(|(new, old)| new.len() == old.len() && random.below(6) == 0);
                torn.for_each(|(new, old)| new.copy_from_slice(old));
            }
        }
        paths
            .iter()
            .zip(files)
            .for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        let cache = open(folder.path(), 1).unwrap();
        found += check_all(&cache);
        refused += cache.stats().tiers[1].corrupt_reads;
    }
    assert!(
        found > 1000 && refused > 100,
        "{found} were right and {refused} refused"
    );
}
