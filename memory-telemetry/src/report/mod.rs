//! What was observed, as JSON, as an HTML page and as Prometheus text.

mod page;
mod snapshot;
mod timeline;

pub use snapshot::{LiveBlock, Snapshot, Usage};
pub use timeline::{Sample, TimeUnit, Timeline};
