//! Prometheus text.

use std::collections::BTreeMap;
use std::fmt;

use memory_core_handles::{Measure, Metric, MetricValue};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::snapshot::Snapshot;
use crate::budget::Budget;
use crate::discovery::{MemoryResource, MemoryResourceKind};

/// Figures gathered for one scrape. `Display` gives them in the OpenMetrics text format, which
/// Prometheus reads. A figure that is unknown is left out, and one that is given twice under the
/// same labels keeps its later value.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_telemetry::{MemoryResource, Metrics, Tracker};
///
/// let memory = Memory::new(Tracker::new(memory_host::HostBackend::new()));
/// let _cache = memory.alloc_with(Request::new(4096).with_label("cache"))?;
///
/// let text = Metrics::new()
///     .resources(&[MemoryResource::host()])
///     .tracker("main", &memory.snapshot())
///     .to_string();
/// assert!(text.contains("memory_label_live_bytes{tracker=\"main\",label=\"cache\"} 4096\n"));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Metrics(Families);

#[derive(Clone, Debug, Default)]
struct Families(BTreeMap<Family, BTreeMap<Labels, MetricValue>>);

type Labels = Vec<(&'static str, String)>;

/// A metric's name, its help text, and whether it is a counter rather than a gauge.
type Family = (&'static str, &'static str, bool);

/// Adds metrics that have the same labels.
struct Series<'a> {
    families: &'a mut Families,
    labels: Labels,
}

impl Series<'_> {
    fn gauge(self, name: &'static str, help: &'static str, value: impl Into<Option<u64>>) -> Self {
        match value.into() {
            Some(value) => self.add(Metric::gauge(name, help, value)),
            None => self,
        }
    }

    /// The encoder adds `_total` to the name.
    fn counter(self, name: &'static str, help: &'static str, value: u64) -> Self {
        self.add(Metric::counter(name, help, value))
    }

    fn add(self, metric: Metric<'_>) -> Self {
        let is_counter = !matches!(metric.value, MetricValue::Gauge(_));
        let family = (metric.name, metric.help, is_counter);
        let values = self.families.0.entry(family).or_default();
        values.insert(self.labels.clone(), metric.value);
        self
    }
}

impl Metrics {
    /// No figures yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds each resource's total and available bytes.
    pub fn resources(mut self, resources: &[MemoryResource]) -> Self {
        for resource in resources {
            let kind = format!("{:?}", resource.kind).to_lowercase();
            self.series(&[labels_of(resource), vec![("kind", &kind)]].concat())
                .gauge(
                    "memory_resource_total_bytes",
                    "Capacity.",
                    resource.total_bytes,
                )
                .gauge(
                    "memory_resource_available_bytes",
                    "What could be allocated now.",
                    resource.available_bytes,
                );
        }
        self
    }

    /// Adds a budget's limit, what is held against it, and by whom.
    pub fn budget(mut self, budget: &Budget) -> Self {
        let (resource, outer) = (budget.resource(), budget.outer_path());
        let mut labels = [vec![("budget", budget.name())], labels_of(&resource)].concat();
        labels.extend(outer.as_deref().map(|path| ("within", path)));
        self.series(&labels)
            .gauge(
                "memory_budget_limit_bytes",
                "The most that may be held.",
                budget.limit_bytes(),
            )
            .gauge("memory_budget_held_bytes", "Held now.", budget.held_bytes())
            .gauge(
                "memory_budget_peak_bytes",
                "The most that has been held.",
                budget.peak_bytes(),
            );
        // A series for each nested budget would be one for each query.
        let mut by_name = BTreeMap::<String, (u64, u64)>::new();
        for holder in budget.holders() {
            let sums = by_name.entry(holder.name).or_default();
            *sums = (sums.0 + holder.held_bytes, sums.1 + holder.idle_bytes);
        }
        for (holder, (held, idle)) in by_name {
            self.series(&[&labels[..], &[("holder", &holder)]].concat())
                .gauge("memory_holder_held_bytes", "Held against the budget.", held)
                .gauge("memory_holder_idle_bytes", "Held but not in use.", idle);
        }
        self
    }

    /// Adds a tracker's figures under `name`: those of each label, which can be summed, and those
    /// of the whole, which cannot be had by summing.
    pub fn tracker(mut self, name: &str, snapshot: &Snapshot) -> Self {
        const LIVE: &str = "Allocated and not yet freed.";
        const PEAK: &str = "The most that has been live.";
        self.series(&[("tracker", name)])
            .gauge("memory_tracker_live_bytes", LIVE, snapshot.usage.live_bytes)
            .gauge("memory_tracker_peak_bytes", PEAK, snapshot.usage.peak_bytes)
            .gauge(
                "memory_tracker_peak_error_bytes",
                "How far a peak may be off.",
                snapshot.peak_error_bytes,
            )
            .gauge(
                "memory_tracker_reserved_bytes",
                "Held by the pool, idle or not.",
                snapshot.reserved_bytes,
            );
        for (label, usage) in &snapshot.labels {
            self.series(&[("tracker", name), ("label", label)])
                .gauge("memory_label_live_bytes", LIVE, usage.live_bytes)
                .gauge("memory_label_peak_bytes", PEAK, usage.peak_bytes)
                .gauge(
                    "memory_label_live_blocks",
                    "Blocks not yet freed.",
                    usage.live_blocks,
                )
                .counter(
                    "memory_label_allocated_bytes",
                    "Ever allocated.",
                    usage.total_bytes,
                )
                .counter(
                    "memory_label_allocations",
                    "Blocks ever allocated.",
                    usage.allocations,
                )
                .counter(
                    "memory_label_failed_allocations",
                    "Requests refused.",
                    usage.failed_allocations,
                );
        }
        self
    }

    /// Adds the figures of a pool, a block pool, tiers or any other `source`, each with the label
    /// `name`.
    pub fn source(mut self, name: &str, source: &(impl Measure + ?Sized)) -> Self {
        source.measure(&mut |metric| {
            let labels = [&[("name", name)], metric.labels].concat();
            self.series(&labels).add(metric);
        });
        self
    }

    fn series(&mut self, labels: &[(&'static str, &str)]) -> Series<'_> {
        let labels = labels.iter().map(|&(key, value)| (key, value.to_owned()));
        Series {
            families: &mut self.0,
            labels: labels.collect(),
        }
    }
}

/// Every disk has the id `disk`, so its folder tells it from the others.
fn labels_of(resource: &MemoryResource) -> Vec<(&'static str, &str)> {
    let mut labels = vec![("resource", &*resource.id)];
    if resource.kind == MemoryResourceKind::Disk {
        labels.push(("folder", &resource.name));
    }
    labels
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (&(name, help, is_counter), series) in &self.0 {
            let kind = if is_counter {
                MetricType::Counter
            } else {
                MetricType::Gauge
            };
            let mut encoder = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, &value) in series {
                let encoder = encoder.encode_family(labels)?;
                match value {
                    MetricValue::Counter(count) => ConstCounter::new(count).encode(encoder),
                    MetricValue::Time(time) => {
                        ConstCounter::new(time.as_secs_f64()).encode(encoder)
                    }
                    MetricValue::Gauge(value) => {
                        ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)).encode(encoder)
                    }
                    _ => Err(fmt::Error),
                }?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.0.clone()));
        text::encode(f, &registry)
    }
}
