//! The built programs, which `cargo xtask test-gpu` names in the environment.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, fs};

use gpu_suite::Vendor;
use memory_core::Result;
use serde_json::Value;

use crate::case::{Case, LARGE, LATE, NO_DRIVERS, Need, case};
use crate::rig::{MIB, Rig};

const REPLAY: &str = "GPU_SUITE_REPLAY";
const BENCH: &str = "GPU_SUITE_BENCH";
pub(crate) const SHARED: &str = "MEMORY_SHARED_DIR";
pub(crate) const TRACES: &[&str] = &["traces/recorded", "traces/public"];

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(g1_replay_refuses_a_gpu_without_a_driver)
            .on(&[NO_DRIVERS])
            .needs(&[Need::Simulator, Need::Variables(&[REPLAY])]),
        case!(replay_runs_a_cache_over_gpu_pinned_and_disk).needs(&[Need::Variables(&[REPLAY])]),
        case!(replay_uses_the_streams_that_it_is_asked_for).needs(&[Need::Variables(&[REPLAY])]),
        // That takes growth by pages, which is not the default on ROCm.
        case!(real_traces_fit_one_percent_above_their_peak)
            .on(&[LARGE])
            .needs(&[Need::Simulator, Need::Variables(&[REPLAY, SHARED])])
            .only_for(Vendor::Cuda),
        case!(real_traces_waste_little_on_streams)
            .on(&[LARGE])
            .needs(&[Need::Simulator, Need::Variables(&[REPLAY, SHARED])])
            .only_for(Vendor::Cuda),
        case!(the_benchmarks_break_no_rule_and_quote_no_simulated_time)
            .on(&[LATE])
            .needs(&[Need::Simulator, Need::Variables(&[BENCH])])
            .only_for(Vendor::Cuda),
    ]
}

fn run(program: &str, arguments: &[&str]) -> Output {
    let path = env::var_os(program).expect("the case says that it needs this");
    Command::new(path)
        .args(arguments)
        .output()
        .expect("the program starts")
}

fn replay(arguments: &[&str]) -> Value {
    let output = run(REPLAY, &[arguments, &["--json"]].concat());
    assert!(
        output.status.success(),
        "{arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).expect("the output is JSON")
}

fn g1_replay_refuses_a_gpu_without_a_driver(rig: &Rig) -> Result<()> {
    let (name, trace) = (
        format!("{}:0", rig.vendor),
        env::temp_dir().join(format!("one-block-{}.csv", std::process::id())),
    );
    fs::write(&trace, "event,id,bytes\nalloc,1,64\n").expect("the temporary folder is writable");
    let alloc = run(
        REPLAY,
        &["alloc", &trace.to_string_lossy(), "--backend", &name],
    );
    fs::remove_file(trace).expect("the file is ours");
    for output in [
        alloc,
        run(REPLAY, &["kv", "--tier", &format!("{name}=64MiB")]),
    ] {
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && said.contains("is installed"),
            "{}: {said}",
            output.status
        );
    }
    Ok(())
}

fn replay_runs_a_cache_over_gpu_pinned_and_disk(rig: &Rig) -> Result<()> {
    let top = format!("{}:0=4MiB", rig.vendor);
    let tiers = [
        "--tier",
        &top,
        "--tier",
        "pinned=8MiB",
        "--tier",
        "disk=64MiB",
    ];
    let result = replay(&[&["kv", "--block", "4KiB", "--threads", "2"], &tiers[..]].concat());
    assert_eq!(result["corrupt_blocks"], 0);
    for tier in 0..3 {
        assert!(
            result["tiers"][tier]["hits"].as_u64() > Some(0),
            "a tier was never read: {result}"
        );
    }
    Ok(())
}

fn replay_uses_the_streams_that_it_is_asked_for(rig: &Rig) -> Result<()> {
    let gpu = format!("{}:0", rig.vendor);
    let path = env::temp_dir().join(format!("streams-{gpu}-{}.csv", std::process::id()));
    let streams_used = |trace: &str, backend: &str, options: &[&str]| {
        fs::write(&path, trace).expect("the temporary folder is writable");
        let alloc = [
            "alloc",
            &path.to_string_lossy(),
            "--backend",
            backend,
            "--repeat",
            "1",
            "--verify",
        ];
        let result = replay(&[&alloc[..], options].concat());
        fs::remove_file(&path).expect("the file is ours");
        assert!(
            result["corrupt_blocks"] == 0 && result["peak_live_bytes"] == 7000,
            "{result}"
        );
        result["streams"].clone()
    };
    let unnamed = "event,id,bytes\nalloc,1,5000\nalloc,2,2000\nfree,1,\nalloc,3,4000\nalloc,4,1\n";
    let named = "event,id,bytes,stream\nalloc,1,5000,a\nalloc,2,2000,b\nfree,1,,c\nalloc,3,4000,\n";
    assert_eq!(streams_used(unnamed, &gpu, &[]), 1);
    assert_eq!(streams_used(unnamed, &gpu, &["--streams", "3"]), 3);
    assert_eq!(streams_used(unnamed, &gpu, &["--streams", "9"]), 4);
    assert_eq!(streams_used(named, &gpu, &[]), 3);
    assert_eq!(streams_used(named, &gpu, &["--streams", "2"]), 2);
    assert_eq!(streams_used(named, &gpu, &["--streams", "none"]), 0);
    let pinned = format!("pinned:{gpu}");
    assert_eq!(streams_used(named, &pinned, &[]), 0);
    assert_eq!(streams_used(named, &pinned, &["--streams", "trace"]), 3);
    Ok(())
}

/// The CSV files in some folders of the shared data.
pub(crate) fn shared_traces(folders: &[&str]) -> Vec<String> {
    let shared = PathBuf::from(env::var_os(SHARED).expect("the case needs this"));
    let files = folders
        .iter()
        .flat_map(|folder| shared.join(folder).read_dir().expect("a folder"));
    let paths = files.map(|file| {
        file.expect("a readable folder")
            .path()
            .display()
            .to_string()
    });
    let paths: Vec<_> = paths.filter(|path| path.ends_with(".csv")).collect();
    assert!(!paths.is_empty());
    paths
}

fn real_traces_waste_little_on_streams(rig: &Rig) -> Result<()> {
    let mut paths = shared_traces(TRACES);
    paths.extend(
        shared_traces(&["inputs"])
            .into_iter()
            .filter(|it| it.contains("gaps")),
    );
    for path in paths {
        // Reserved over live, at the first replay and the tenth.
        let ratios = |options: &[&str]| {
            let gpu = format!("{}:0", rig.vendor);
            let alloc = ["alloc", &path, "--backend", &gpu, "--repeat", "9"];
            let result = replay(&[&alloc, options].concat());
            let bytes = |field: &str| result[field].as_f64().expect("a number");
            ["peak_reserved_bytes", "warm_peak_reserved_bytes"]
                .map(|it| bytes(it) / bytes("peak_live_bytes"))
        };
        let (none, one) = (ratios(&["--streams", "none"]), ratios(&["--streams", "1"]));
        let (four, tight) = (ratios(&["--streams", "4"]), ratios(&["--max-waste", "1%"]));
        assert!(
            (0..2).all(|at| one[at] <= none[at] + 0.01)
                && one[1] <= 1.16
                && four[1] <= 1.25
                && tight[1] <= 1.02,
            "{path}: {none:?}, {one:?}, {four:?}, {tight:?}"
        );
    }
    Ok(())
}

fn real_traces_fit_one_percent_above_their_peak(rig: &Rig) -> Result<()> {
    for path in shared_traces(TRACES) {
        let alloc = [
            "alloc",
            &path,
            "--backend",
            &format!("{}:0", rig.vendor),
            "--repeat",
            "1",
        ];
        let peak = replay(&alloc)["peak_live_bytes"]
            .as_u64()
            .expect("a number");
        let limit = peak + peak / 100 + 16 * MIB as u64;
        let result = replay(&[&alloc[..], &["--limit", &limit.to_string()]].concat());
        assert!(
            result["failed_allocations"] == 0
                && result["peak_reserved_bytes"]
                    .as_u64()
                    .is_some_and(|most| most <= limit),
            "{path}: {result}"
        );
    }
    Ok(())
}

fn the_benchmarks_break_no_rule_and_quote_no_simulated_time(_: &Rig) -> Result<()> {
    let output = run(BENCH, &[]);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(
        text.contains("beside cuMemAllocAsync")
            && text.contains("beside hipHostMalloc")
            && !text.contains(" us "),
        "{text}"
    );
    Ok(())
}
