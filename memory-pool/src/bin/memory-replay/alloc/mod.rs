//! `memory-replay alloc`.

use std::path::PathBuf;

use crate::failure::Failure;
use crate::lines::Source;
use crate::outcome::{Outcome, Table};
use crate::trace::Trace;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A CSV trace, an RMM log or a PyTorch memory snapshot; `-` reads standard input
    trace: PathBuf,
    /// The GPU to take from a PyTorch snapshot [default: the one with the most events]
    #[arg(long, value_name = "N")]
    trace_device: Option<u32>,
}

pub(crate) fn run(args: &Args) -> Result<Outcome, Failure> {
    let trace = Trace::read(Source::open(&args.trace)?, args.trace_device)?;
    let (events, peak) = (trace.events.len(), trace.peak_live_bytes);
    let mut table = Table::default();
    table
        .row(&[&"events", &events])
        .row(&[&"peak live bytes", &peak]);
    Outcome::new(
        &serde_json::json!({ "events": events, "peak_live_bytes": peak }),
        vec![table],
    )
}
