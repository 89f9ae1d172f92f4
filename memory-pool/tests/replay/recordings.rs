//! Recordings that began late, ended badly or come from an unusual installation.

use serde_json::{Value, json};

use crate::{Folder, MIB};

const GIB: u64 = 1024 * MIB;

fn fixture(name: &str) -> String {
    format!(
        "{}/tests/replay/fixtures/{name}",
        env!("CARGO_MANIFEST_DIR")
    )
}

#[test]
fn incomplete_recordings_are_replayed_with_a_note() {
    let folder = Folder::with_trace("");
    for (name, events, peak, note) in [
        (
            "rmm-late-logging.csv",
            4,
            MIB + 4096,
            "rebuilt 1 block (4 KiB)",
        ),
        ("rmm-killed.csv", 3, 3 * 4096, "left out line 5"),
        (
            "only-free_requested.pickle",
            4,
            GIB,
            "freed at `free_requested`",
        ),
    ] {
        let figures = folder.figures(&[&fixture(name), "--log", "log.csv"]);
        let sizes = |figures: &Value| json!([figures["events"], figures["peak_live_bytes"]]);
        assert_eq!(sizes(&figures), json!([events, peak]), "{name}");
        assert!(
            figures["notes"][0].as_str().unwrap().contains(note),
            "{figures}"
        );
        assert!(
            folder
                .run(0, &[&fixture(name), "--repeat", "1"])
                .0
                .contains(note)
        );

        let again = folder.figures(&["log.csv"]);
        assert_eq!(
            (sizes(&again), &again["notes"]),
            (sizes(&figures), &json!([]))
        );
    }
}

#[test]
fn the_request_that_ended_a_program_is_tried() {
    let folder = Folder::with_trace("");
    for name in ["ended-in-oom.pickle", "rmm-ended-in-oom.csv"] {
        let path = fixture(name);
        let (stdout, stderr) =
            folder.run(1, &[&path, "--limit", "8GiB", "--json", "--repeat", "1"]);
        let refused: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(refused["failed_allocations"], 1);
        assert_eq!(refused["peak_live_bytes"], 6 * GIB);
        assert!(
            stderr.contains("failed at") && stderr.contains("4 GiB"),
            "{stderr}"
        );

        let granted = folder.figures(&[&path, "--limit", "11GiB", "--log", "log.csv"]);
        assert_eq!(granted["peak_live_bytes"], 10 * GIB);
        let log = folder.read("log.csv");
        assert!(
            log.lines().last().unwrap().starts_with("free,failed at"),
            "{log}"
        );
    }
}

#[test]
fn a_label_is_the_innermost_frame_outside_pytorch_wherever_that_is_installed() {
    let folder = Folder::with_trace("");
    for (name, label) in [
        ("torch-windows.pickle", "train.py:1 step"),
        ("torch-env-named-torch.pickle", "modeling_llama.py:1 mlp"),
    ] {
        folder.figures(&[&fixture(name), "--snapshot", "peak.json"]);
        let snapshot: Value = serde_json::from_str(&folder.read("peak.json")).unwrap();
        assert_eq!(snapshot["blocks"][0]["label"], label);
    }
}

#[test]
fn gaps_that_are_too_small_to_reuse_stay_within_the_bound_on_waste() {
    let figures = Folder::with_trace("").figures(&[&fixture("gaps-too-small.csv")]);
    let figure = |name: &str| figures[name].as_f64().unwrap();
    let ratio = figure("peak_reserved_bytes") / figure("peak_live_bytes");
    assert!((1.0..=1.15).contains(&ratio), "{figures}");
}
