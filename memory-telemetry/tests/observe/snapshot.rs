use std::io::{self, ErrorKind};
use std::time::Duration;

use memory_telemetry::{Snapshot, TimeUnit, Timeline};
use serde_json::Value;

/// Users have files like this one. It is never edited.
pub(crate) const VERSION_1: &str = include_str!("fixtures/snapshot-v1.json");

fn read(text: &str) -> io::Result<Snapshot> {
    Snapshot::read_json(text.as_bytes())
}

#[test]
fn version_1_opens_and_is_written_back_whole() {
    let snapshot = read(VERSION_1).unwrap();
    assert_eq!(snapshot.usage.peak_bytes, 16384);
    assert_eq!(snapshot.labels["weights"].live_bytes, 8192);
    assert_eq!(snapshot.blocks[0].age, Some(Duration::from_millis(2500)));
    assert_eq!(snapshot.timeline.samples()[1].reserved_bytes, Some(65536));

    let mut json = Vec::new();
    snapshot.write_json(&mut json).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&json).unwrap(),
        serde_json::from_str::<Value>(VERSION_1).unwrap()
    );
}

#[test]
fn a_byte_order_mark_crlf_and_fields_of_a_later_release_change_nothing() {
    let edited = VERSION_1
        .replace("\"title\"", "\"new\": [{}], \"title\"")
        .replace('\n', "\r\n");
    assert_eq!(
        read(&format!("\u{feff}{edited}")).unwrap(),
        read(VERSION_1).unwrap()
    );
}

#[test]
fn other_content_is_refused_with_its_cause() {
    for (text, expected) in [
        (
            &VERSION_1.replace("\"version\": 1", "\"version\": 2")[..],
            "version 2",
        ),
        (&VERSION_1.replace("131072", "-1"), "line 8"),
        (&VERSION_1[..60], "line 4"),
        ("{\"version\": 1}", "missing field `usage`"),
        ("{}", "missing field `version`"),
        ("event,id,bytes", "expected a JSON object"),
        (
            &format!("{{\"deep\": {}", "[".repeat(100_000)),
            "not a memory snapshot",
        ),
    ] {
        let error = read(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(
            error.to_string().contains(expected),
            "{error} does not say {expected}"
        );
    }
    assert_eq!(
        Snapshot::read_json(io::repeat(0)).unwrap_err().kind(),
        ErrorKind::InvalidData
    );
}

#[test]
fn a_long_timeline_stays_small_detailed_and_keeps_its_extremes() {
    let mut timeline = Timeline::new(TimeUnit::Events);
    for at in 0..200_000 {
        let live = match at {
            777 => 1,
            150_001 => 9000,
            _ => 500,
        };
        timeline.record(at, live, Some(live + 1));
    }
    let samples = timeline.samples();
    assert!((400..=1024).contains(&samples.len()), "{}", samples.len());
    assert_eq!(
        samples.iter().map(|sample| sample.least_live_bytes).min(),
        Some(1)
    );
    let peak = samples
        .iter()
        .max_by_key(|sample| sample.most_live_bytes)
        .unwrap();
    assert_eq!(
        (peak.most_live_bytes, peak.reserved_bytes),
        (9000, Some(9001))
    );
    assert!((149_500..=150_001).contains(&peak.at));
}
