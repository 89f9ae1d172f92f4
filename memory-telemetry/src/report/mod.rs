//! What was observed, as JSON, as an HTML page and as Prometheus text.

#[cfg(feature = "prometheus")]
mod metrics;
mod page;
mod snapshot;
mod timeline;

#[cfg(feature = "prometheus")]
pub use metrics::Metrics;
pub use snapshot::{LiveBlock, Snapshot, Usage};
pub use timeline::{Sample, TimeUnit, Timeline};
