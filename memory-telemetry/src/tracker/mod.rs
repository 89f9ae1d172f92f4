//! The wrapper that counts who holds memory.

mod builder;
mod counters;
mod gauge;
mod handle;
mod history;
mod label_counts;
mod late_labels;
mod leaks;
mod live_ranges;
mod recording;
mod wrapper;

pub use builder::TrackerBuilder;
pub use handle::Tracker;
