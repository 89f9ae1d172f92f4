//! The [`Backend`] contract as a test suite, and a wrapper that injects faults.
//!
//! ```
//! let report = memory_core_conformance::check(memory_host::HostBackend::new())?;
//! assert!(report.passed().contains(&"virtual memory"));
//! # Ok::<(), memory_core_handles::Error>(())
//! ```

mod allocations;
mod capabilities;
mod faulty;
mod pattern;
mod verdict;

use memory_core_handles::{Backend, Memory, Result};

pub use faulty::{Faults, Faulty};
use verdict::Verdict;

/// Which checks ran on a backend that broke none.
#[derive(Clone, Debug, Default)]
pub struct Report {
    passed: Vec<&'static str>,
    skipped: Vec<&'static str>,
}

impl Report {
    /// The checks that ran and passed.
    pub fn passed(&self) -> &[&'static str] {
        &self.passed
    }

    /// The checks of capabilities that the backend does not offer.
    pub fn skipped(&self) -> &[&'static str] {
        &self.skipped
    }
}

type Check = fn(&Memory) -> Result<Verdict>;

/// Addresses are checked before any byte is written, so that a broken backend does little harm.
const CHECKS: [(&str, Check); 12] = [
    ("placement", allocations::placement),
    ("large alignment", allocations::large_alignment),
    ("impossible requests", allocations::impossible_requests),
    ("contents", allocations::contents),
    ("zeroing", allocations::zeroing),
    ("resizing", allocations::resizing),
    ("threads", allocations::threads),
    ("partial writes", capabilities::partial_writes),
    ("batches", capabilities::batches),
    ("virtual memory", capabilities::virtual_memory),
    ("ordering", capabilities::ordering),
    ("registration", capabilities::registration),
];

/// Runs the whole suite. The error names the check that failed and how.
///
/// The backend needs room for 16 MiB, in up to 32 allocations, and for four of its pages.
pub fn check(backend: impl Backend) -> Result<Report> {
    let memory = Memory::new(backend).erased();
    let mut report = Report::default();
    for (name, check) in CHECKS {
        match check(&memory) {
            Ok(Verdict::Passed) => report.passed.push(name),
            Ok(Verdict::Skipped) => report.skipped.push(name),
            Err(error) => {
                let error = error.with_context(format_args!("in the check of {name}"));
                return Err(error.with_backend(memory.info().name()));
            }
        }
    }
    Ok(report)
}
