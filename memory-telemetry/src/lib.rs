//! Memory discovery, budgets, tracking and reports.
mod budget;
mod discovery;
mod report;
mod tracker;
pub use budget::*;
pub use discovery::*;
pub use report::*;
pub use tracker::*;
