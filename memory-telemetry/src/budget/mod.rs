//! How much memory may be used, and what happens when more is asked for.

mod rule;
mod size;

pub use rule::{MemoryBudget, Percent};
pub use size::parse_size;
