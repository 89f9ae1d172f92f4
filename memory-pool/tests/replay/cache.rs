//! `memory-replay cache`.

use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::Folder;

/// A folder whose `trace` has conversations of four blocks, each asked for three times.
fn conversations(folder: &Folder, names: Range<usize>) {
    let request = |name: usize| {
        format!(
            "{}\n",
            json!({ "hash_ids": Vec::from_iter(4 * name..4 * name + 4) })
        )
    };
    fs::write(
        folder.path("trace"),
        names.map(request).collect::<String>().repeat(3),
    )
    .unwrap();
}

/// Standard output and standard error of a run that must end with `status`.
#[track_caller]
fn run(folder: &Folder, status: i32, options: &str) -> (String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memory-replay"));
    command
        .current_dir(&folder.0)
        .arg("cache")
        .args(options.split(' '));
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(output.status.code(), Some(status), "{options}: {out}{err}");
    (out, err)
}

/// The accesses, the hits and the recovered blocks.
#[track_caller]
fn figures(folder: &Folder, options: &str) -> [u64; 3] {
    let (out, _) = run(folder, 0, &format!("{options} --json"));
    let figures: Value = serde_json::from_str(&out).unwrap();
    let tiers = figures["tiers"].as_array().unwrap().iter();
    let hits: u64 = tiers.map(|tier| tier["hits"].as_u64().unwrap()).sum();
    assert_eq!([&figures["hits"], &figures["corrupt_blocks"]], [hits, 0]);
    ["accesses", "hits", "recovered_blocks"].map(|name| figures[name].as_u64().unwrap())
}

#[test]
fn every_repeat_is_a_hit_even_if_a_request_is_longer_than_the_top_tier() {
    let folder = Folder::with_trace("");
    conversations(&folder, 0..10);
    for options in [
        "--block 4KiB --tier host=160KiB",
        "--block 5001 --tier host=64KiB --tier disk=1MiB --policy lru",
        "--block 4KiB --tier host=12KiB --tier disk=1MiB",
        "--block 4KiB --tier host=4KiB --tier disk=1MiB",
        "--block 4KiB --tier disk=64KiB --tier host=1MiB",
    ] {
        assert_eq!(
            figures(&folder, &format!("trace {options}")),
            [120, 80, 0],
            "{options}"
        );
    }
    let threads = "trace --block 4KiB --tier host=32KiB --tier disk=1MiB --threads 4";
    assert_eq!(figures(&folder, threads)[0], 120);
    assert!(run(&folder, 0, "--block 64").0.contains("prefix hits"));
}

#[test]
fn only_an_unbroken_prefix_counts() {
    let folder = Folder::with_trace("");
    fs::write(
        folder.path("trace"),
        r#"{"hash_ids": [1, 2, 3]} {"hash_ids": [1, 9, 3]}"#,
    )
    .unwrap();
    assert_eq!(figures(&folder, "trace --block 1KiB"), [6, 1, 0]);
}

#[test]
fn a_kept_disk_tier_knows_blocks_by_their_ids_in_the_next_run() {
    let folder = Folder::with_trace("");
    let options = "trace --block 4KiB --tier host=64KiB --tier disk=1MiB --dir kept --keep";
    conversations(&folder, 0..10);
    assert_eq!(figures(&folder, options), [120, 80, 0]);
    conversations(&folder, 5..15);
    assert_eq!(figures(&folder, options), [120, 100, 40]);
    let (_, message) = run(&folder, 2, &options.replace("--block 4KiB", "--block 8KiB"));
    assert!(message.contains("another shape"), "{message}");
    fs::write(folder.path("kept/cache.blocks"), vec![0; 1 << 20]).unwrap();
    // With room to spare, one read covers a whole conversation and finds all of its damage.
    let options = options.replace("host=64KiB", "host=1MiB");
    assert_eq!(figures(&folder, &options), [120, 80, 60]);
}

#[test]
fn keeping_needs_a_folder_and_a_disk_below_another_tier() {
    let folder = Folder::with_trace("");
    assert!(run(&folder, 2, "--keep").1.contains("--dir"));
    for tier in ["host=1MiB", "disk=1MiB"] {
        let (_, message) = run(&folder, 2, &format!("--keep --dir . --tier {tier}"));
        assert!(message.contains("disk as the last tier"), "{message}");
    }
}

#[test]
#[ignore = "needs MEMORY_SHARED_DIR"]
fn shared_conversations_hit_more_often_than_with_lru() {
    let (folder, shared) = (
        Folder::with_trace(""),
        env::var("MEMORY_SHARED_DIR").unwrap(),
    );
    let trace = Path::new(&shared).join("traces/public/mooncake-conversation.jsonl");
    std::os::unix::fs::symlink(trace, folder.path("trace")).unwrap();
    for (blocks, least, lru) in [
        (4096, 14.5, 8.8),
        (8192, 20.0, 18.2),
        (16_384, 27.5, 26.6),
        (36_864, 34.4, 34.7),
    ] {
        let percent = |policy: &str| {
            let options = format!(
                "trace --block 8 --tier host={} --policy {policy}",
                8 * blocks
            );
            let [accesses, hits, _] = figures(&folder, &options);
            100.0 * hits as f64 / accesses as f64
        };
        let found = ["default", "lru"].map(percent);
        assert!(
            found[0] >= least && (found[1] - lru).abs() < 0.06,
            "{blocks}: {found:?}"
        );
    }
}
