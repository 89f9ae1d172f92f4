//! Real workloads, which are not part of the project.

use crate::{Folder, MIB};

/// Each trace with its events, its peak live bytes and the most that reserved ÷ live may be.
const TRACES: [(&str, u64, u64, f64); 6] = [
    ("recorded/bert-base-train.csv", 60_218, 12_743_703_848, 1.04),
    (
        "recorded/llama-1b-finetune.csv",
        68_296,
        26_247_866_948,
        1.12,
    ),
    (
        "recorded/llama-8b-generate.csv",
        96_652,
        29_685_993_280,
        1.04,
    ),
    (
        "recorded/resnet-50-multiscale.csv",
        38_148,
        9_904_167_020,
        1.04,
    ),
    (
        "public/gpu-transformer-ctx128-train.csv",
        13_495,
        7_013_335_044,
        1.04,
    ),
    (
        "public/gpu-transformer-ctx1024-train.csv",
        15_625,
        24_207_167_496,
        1.04,
    ),
];

fn path(trace: &str) -> String {
    let shared = std::env::var("MEMORY_SHARED_DIR").expect("MEMORY_SHARED_DIR names the folder");
    std::fs::canonicalize(shared)
        .unwrap()
        .join("traces")
        .join(trace)
        .display()
        .to_string()
}

#[test]
#[ignore = "needs MEMORY_SHARED_DIR"]
fn shared_traces_reach_their_peaks_and_reserve_little_more() {
    let mut wasteful = Vec::new();
    for (trace, events, peak, most) in TRACES {
        let figures = Folder::with_trace("").figures(&[&path(trace)]);
        assert_eq!(
            (&figures["events"], &figures["peak_live_bytes"]),
            (&events.into(), &peak.into()),
            "{trace}"
        );
        let ratio = figures["peak_reserved_bytes"].as_f64().unwrap() / peak as f64;
        println!("{trace}: reserved / live {ratio:.4}");
        wasteful.extend((!(1.0..=most).contains(&ratio)).then_some(trace));
    }
    assert_eq!(wasteful, [""; 0]);
}

#[test]
#[ignore = "needs MEMORY_SHARED_DIR"]
fn shared_traces_fit_a_limit_just_above_their_peak() {
    for (trace, _, peak, _) in TRACES {
        let limit = peak + peak / 100 + 16 * MIB;
        let figures =
            Folder::with_trace("").figures(&[&path(trace), "--limit", &limit.to_string()]);
        assert_eq!(
            (&figures["failed_allocations"], &figures["peak_live_bytes"]),
            (&0.into(), &peak.into()),
            "{trace}"
        );
        assert!(
            figures["peak_reserved_bytes"].as_u64().unwrap() <= limit,
            "{trace}"
        );
    }
}

#[test]
#[ignore = "needs MEMORY_SHARED_DIR"]
fn shared_pytorch_snapshot_reaches_its_peak() {
    let figures =
        Folder::with_trace("").figures(&[&path("public/gpu-transformer-ctx128-infer.pickle")]);
    assert_eq!(figures["peak_live_bytes"], 1_736_962_048_u64);
}

#[test]
#[ignore = "needs MEMORY_SHARED_DIR"]
fn shared_finetune_trace_gives_a_page_under_2_mib() {
    let folder = Folder::with_trace("");
    folder.figures(&[
        &path("recorded/llama-1b-finetune.csv"),
        "--report",
        "page.html",
    ]);
    let page = folder.read("page.html");
    assert!(page.contains("26,247,866,948 bytes") && (page.len() as u64) < 2 * MIB);
}
