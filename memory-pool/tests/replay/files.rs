use std::fs;

use memory_telemetry::Snapshot;

use crate::{Folder, MIB, TRACE};

#[test]
fn the_log_repeats_the_trace_with_addresses_and_can_be_replayed() {
    let folder = Folder::with_trace(TRACE);
    fs::write(
        folder.path("log.csv"),
        "an older, longer file\n".repeat(100),
    )
    .unwrap();
    folder.figures(&["trace.csv", "--log", "log.csv"]);

    let log = folder.read("log.csv");
    let (rows, addresses): (Vec<_>, Vec<_>) = log
        .lines()
        .map(|line| line.rsplit_once(',').unwrap())
        .unzip();
    assert_eq!((rows, addresses[0]), (TRACE.lines().collect(), "address"));
    let address = |row: usize| addresses[row].parse::<u64>().unwrap();
    assert_eq!((address(1), address(2)), (address(7), address(4)));
    assert!(address(1) + 8 * MIB <= address(2) || address(2) + 32 * MIB <= address(1));
    assert_eq!(
        folder.figures(&["log.csv"])["peak_live_bytes"],
        40 * MIB + 100
    );
}

#[test]
fn a_refused_block_has_no_address_in_the_log() {
    let folder = Folder::with_trace(TRACE);
    folder.run(1, &["trace.csv", "--limit", "20MiB", "--log", "log.csv"]);
    let log = folder.read("log.csv");
    assert_eq!(
        log.lines()
            .filter(|line| line.ends_with(','))
            .collect::<Vec<_>>(),
        ["alloc,b,33554432,", "free,b,33554432,"]
    );
}

#[test]
fn the_snapshot_is_the_state_at_the_peak_and_gives_the_same_page() {
    let folder = Folder::with_trace(TRACE);
    let figures = folder.figures(&[
        "trace.csv",
        "--snapshot",
        "peak.json",
        "--report",
        "page.html",
    ]);
    let snapshot = Snapshot::read_json(folder.read("peak.json").as_bytes()).unwrap();

    let mut sizes: Vec<_> = snapshot.blocks.iter().map(|block| block.bytes).collect();
    sizes.sort_unstable();
    assert_eq!(sizes, [100, 8 * MIB, 32 * MIB]);
    let usage = snapshot.usage;
    assert_eq!(
        (
            usage.live_bytes,
            usage.peak_bytes,
            usage.live_blocks,
            usage.allocations
        ),
        (40 * MIB + 100, 40 * MIB + 100, 3, 5)
    );
    assert_eq!(
        snapshot.peak_reserved_bytes,
        figures["peak_reserved_bytes"].as_u64()
    );
    assert_eq!(snapshot.timeline.samples().len(), 8);
    assert!(
        snapshot
            .timeline
            .samples()
            .iter()
            .all(|sample| sample.reserved_bytes >= Some(sample.most_live_bytes))
    );

    let mut page = Vec::new();
    snapshot.write_html(&mut page).unwrap();
    assert_eq!(String::from_utf8(page).unwrap(), folder.read("page.html"));
}

#[test]
fn no_output_overwrites_the_trace_or_another_output() {
    let folder = Folder::with_trace(TRACE);
    fs::hard_link(folder.path("trace.csv"), folder.path("alias.csv")).unwrap();
    assert!(
        folder
            .run(2, &["trace.csv", "--log", "alias.csv"])
            .1
            .contains("same file as the trace")
    );
    assert_eq!(folder.read("trace.csv"), TRACE);

    fs::write(folder.path("out"), "precious").unwrap();
    assert!(
        folder
            .run(2, &["trace.csv", "--log", "out", "--report", "./out"])
            .1
            .contains("same file as --log")
    );
    assert_eq!(folder.read("out"), "precious");
}

#[test]
fn a_full_disk_under_any_output_gives_status_1() {
    for flag in ["--log", "--snapshot", "--report"] {
        let (_, stderr) = Folder::with_trace(TRACE).run(1, &["trace.csv", flag, "/dev/full"]);
        assert!(stderr.contains("cannot write /dev/full"), "{stderr}");
    }
}
