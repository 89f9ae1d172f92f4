use std::time::Duration;

use memory_core::prelude::*;
use memory_core::{Measure, Metric};
use memory_host::HostBackend;
use memory_telemetry::{Budget, MemoryBudget, MemoryResource, Metrics, Tracker};

use crate::HOSTILE_LABEL;

fn samples(metrics: Metrics) -> Vec<String> {
    let text = metrics.to_string();
    assert!(text.ends_with("# EOF\n"));
    text.lines()
        .filter(|line| !line.starts_with('#'))
        .map(String::from)
        .collect()
}

#[test]
fn unknown_figures_are_left_out() {
    let known = MemoryResource::adaptive_device("cuda:0", "").with_capacity(100, Some(60));
    assert_eq!(
        samples(Metrics::new().resources(&[known, MemoryResource::adaptive_device("cuda:1", "")])),
        [
            r#"memory_resource_available_bytes{resource="cuda:0",kind="device"} 60"#,
            r#"memory_resource_total_bytes{resource="cuda:0",kind="device"} 100"#,
        ]
    );
}

#[test]
fn holders_of_one_name_are_one_series() {
    let resource = MemoryResource::adaptive_device("metrics", "").with_capacity(1 << 30, None);
    let budget = Budget::new(&resource, MemoryBudget::Bytes(1 << 20)).unwrap();
    let _blocks = [(); 2].map(|()| {
        Memory::new(budget.wrap("cache", HostBackend::new()))
            .alloc(1 << 16)
            .unwrap()
    });
    let samples = samples(Metrics::new().budget(&budget));
    let ending = |name: &str| {
        samples
            .iter()
            .filter(|line| line.starts_with(name))
            .map(|line| line.rsplit(',').next().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        ending("memory_budget_limit_bytes"),
        [r#"resource="metrics"} 1048576"#]
    );
    assert_eq!(
        ending("memory_holder_held_bytes"),
        [r#"holder="cache"} 131072"#]
    );
}

#[test]
fn labels_stay_text() {
    let with = |label: &str| {
        let memory = Memory::new(Tracker::new(HostBackend::new()));
        drop(memory.alloc_with(Request::new(7).with_label(label)));
        samples(Metrics::new().tracker("t", &memory.snapshot()))
    };
    let escaped = r#"</title></svg><script>alert('x')</script> \"a\",b\\\nevil{} 1\n&amp;"#;
    let plain = with("PLAIN");
    assert!(
        plain
            .contains(&r#"memory_label_allocated_bytes_total{tracker="t",label="PLAIN"} 7"#.into())
    );
    assert_eq!(
        with(HOSTILE_LABEL),
        plain
            .iter()
            .map(|line| line.replace("PLAIN", escaped))
            .collect::<Vec<_>>()
    );
}

#[test]
fn a_source_gives_its_figures_under_its_name_and_their_own_labels() {
    struct Levels;
    impl Measure for Levels {
        fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
            for (level, hits) in [("0", 5), ("1", 7)] {
                report(Metric::counter("hits", "Hits.", hits).with_labels(&[("level", level)]));
            }
            report(Metric::gauge("used_bytes", "Used.", 9));
            report(Metric::time(
                "wait_seconds",
                "Waits.",
                Duration::from_millis(1500),
            ));
        }
    }
    assert_eq!(
        samples(Metrics::new().source("kv", &Levels)),
        [
            r#"hits_total{name="kv",level="0"} 5"#,
            r#"hits_total{name="kv",level="1"} 7"#,
            r#"used_bytes{name="kv"} 9"#,
            r#"wait_seconds_total{name="kv"} 1.5"#,
        ]
    );
}

#[test]
fn two_disks_and_their_budgets_are_two_series() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let disks = (folders.each_ref()).map(|folder| MemoryResource::disk(folder.path()).unwrap());
    let mut metrics = Metrics::new().resources(&disks);
    for disk in &disks {
        metrics = metrics.budget(&Budget::new(disk, MemoryBudget::Bytes(1)).unwrap());
    }
    let samples = samples(metrics);
    for name in ["memory_resource_total_bytes", "memory_budget_limit_bytes"] {
        for disk in &disks {
            let is_its = |line: &&String| line.starts_with(name) && line.contains(&disk.name);
            assert_eq!(samples.iter().filter(is_its).count(), 1, "{samples:?}");
        }
    }
}

#[test]
fn nested_budgets_of_one_name_are_a_series_each() {
    let process = Budget::new(&MemoryResource::host(), MemoryBudget::Bytes(3)).unwrap();
    let query = process.nested("host", MemoryBudget::Bytes(2));
    let sort = query.nested("host", MemoryBudget::Bytes(1));
    let mut limits = samples(
        [process, query, sort]
            .iter()
            .fold(Metrics::new(), Metrics::budget),
    );
    limits.retain(|line| line.starts_with("memory_budget_limit_bytes"));
    assert_eq!(limits.len(), 3, "{limits:?}");
    let is_the_sorts = |line: &String| line.ends_with(r#"within="host/host"} 1"#);
    assert!(limits.iter().any(is_the_sorts), "{limits:?}");
}
