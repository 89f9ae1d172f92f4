//! The figures that pools and tiers report to a monitoring system.

use std::time::Duration;

use crate::Memory;

/// A type that reports named figures, as pools and tiers do for `memory_telemetry::Metrics`.
///
/// ```
/// use memory_core::{Measure, Metric};
///
/// struct Cache {
///     hits: u64,
/// }
///
/// impl Measure for Cache {
///     fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
///         let hits = Metric::counter("cache_hits", "Keys that were found.", self.hits);
///         report(hits.with_labels(&[("level", "1")]));
///     }
/// }
///
/// Cache { hits: 3 }.measure(&mut |metric| assert_eq!(metric.name, "cache_hits"));
/// ```
pub trait Measure {
    /// Calls `report` once for each figure, with no lock held.
    fn measure(&self, report: &mut dyn FnMut(Metric<'_>));
}

impl<B: Measure + ?Sized> Measure for Memory<B> {
    fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
        B::measure(self, report);
    }
}

/// One figure of a type that implements [`Measure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Metric<'a> {
    /// A Prometheus name that ends with the unit, if there is one. A counter's has no `_total`.
    pub name: &'static str,
    /// A sentence that says what it measures.
    pub help: &'static str,
    /// The keys and values that tell it from other figures of the same name.
    pub labels: &'a [(&'static str, &'a str)],
    /// The figure.
    pub value: MetricValue,
}

/// The figure in a [`Metric`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MetricValue {
    /// A quantity that rises and falls.
    Gauge(u64),
    /// A total that never falls.
    Counter(u64),
    /// A total of time, which never falls and is shown in seconds.
    Time(Duration),
}

impl Metric<'_> {
    /// A quantity that rises and falls.
    pub fn gauge(name: &'static str, help: &'static str, value: u64) -> Self {
        Self::new(name, help, MetricValue::Gauge(value))
    }

    /// A total that never falls.
    pub fn counter(name: &'static str, help: &'static str, value: u64) -> Self {
        Self::new(name, help, MetricValue::Counter(value))
    }

    /// A total of time, whose name ends with `_seconds`.
    pub fn time(name: &'static str, help: &'static str, value: Duration) -> Self {
        Self::new(name, help, MetricValue::Time(value))
    }

    /// Replaces the labels.
    pub fn with_labels<'b>(self, labels: &'b [(&'static str, &'b str)]) -> Metric<'b> {
        Metric {
            labels,
            ..Metric::new(self.name, self.help, self.value)
        }
    }

    fn new(name: &'static str, help: &'static str, value: MetricValue) -> Self {
        Self {
            name,
            help,
            labels: &[],
            value,
        }
    }
}
