//! `memory-replay alloc`: a trace through the public pool.
//!
//! The trace is replayed once to observe it, then again to time it, so that neither disturbs the
//! other, and with `--verify` once more with every byte written and read.

mod args;
mod observation;
mod output_files;
mod streams;
mod timing;
mod verification;

use memory_core_handles::Memory;
use memory_core_handles::internal::ByteSize;
use memory_pool_alloc::Pool;
use memory_pool_stack::BackendName;
use serde::Serialize;

pub use self::args::Args;
use self::observation::Observation;
use self::output_files::OutputFiles;
use self::streams::{StreamChoice, Streams};
use crate::backends;
use crate::failure::Failure;
use crate::lines::Source;
use crate::outcome::{Outcome, Table};
pub use crate::trace::{Trace, TraceEvent};

#[derive(Serialize)]
struct Summary<'a> {
    format: &'a str,
    /// What the reader rebuilt, assumed or left out.
    notes: &'a [String],
    backend: String,
    events: usize,
    streams: usize,
    limit_bytes: Option<u64>,
    peak_live_bytes: u64,
    peak_reserved_bytes: u64,
    /// The peak over the first replay and all the timed ones.
    warm_peak_reserved_bytes: u64,
    failed_allocations: u64,
    /// Absent without `--verify`.
    #[serde(skip_serializing_if = "Option::is_none")]
    corrupt_blocks: Option<u64>,
    /// Null for a trace that allocates nothing.
    ns_per_pair: Option<f64>,
}

/// Runs the replay.
pub fn run(args: &Args) -> Result<Outcome, Failure> {
    let dir = args.dir.as_deref();
    let backend = backends::open(args.backend, dir)?;
    let limit = args
        .limit
        .map(|limit| args.backend.resolve(limit, dir).map_err(Failure::input))
        .transpose()?;
    let new_pool = || {
        let mut builder = Pool::builder(backend.clone());
        if let Some(limit) = limit {
            builder = builder.limit(limit as usize);
        }
        if let Some(share) = args.max_waste {
            builder = builder.max_waste(share);
        }
        builder.build().map(Memory::new).map_err(Failure::input)
    };
    let trace = Trace::read(Source::open(&args.trace)?, args.trace_device)?;
    if args.verify {
        require_room(args, trace.peak_live_bytes.min(limit.unwrap_or(u64::MAX)))?;
    }
    let choice = args.streams.unwrap_or(match args.backend {
        BackendName::Cuda(_) | BackendName::Rocm(_) => StreamChoice::Trace,
        _ => StreamChoice::None,
    });
    let streams = Streams::create(choice, &trace, &*backend)?;
    let pool = new_pool()?;
    let files = OutputFiles::open(args)?;

    let observed = Observation::of(
        &trace,
        &streams,
        &pool,
        args.snapshot.is_some() || args.report.is_some(),
    );
    let ns_per_pair = timing::ns_per_pair(&trace, &streams, &pool, args.repeat);
    let warm_peak_reserved_bytes = pool.stats().peak_reserved_bytes as u64;
    drop(pool);
    let name = args.trace.file_name().unwrap_or_default().display();
    files.write(
        &trace,
        &observed,
        format!("{name} on {}", args.backend),
        limit,
    )?;

    let corrupt_blocks = if args.verify {
        // Only now is it known how much the pool reserves beyond what is live.
        require_room(args, observed.peak_reserved_bytes)?;
        let was_refused = |block: u32| observed.addresses[block as usize].is_none();
        let corrupt =
            verification::corrupt_blocks(&trace, &streams, &new_pool()?.erased(), was_refused);
        Some(corrupt.map_err(|error| Failure::run(format!("while verifying: {error}")))?)
    } else {
        None
    };

    let summary = Summary {
        format: &trace.format,
        notes: trace.notes(),
        backend: args.backend.to_string(),
        events: trace.events.len(),
        streams: streams.count(),
        limit_bytes: limit,
        peak_live_bytes: observed.peak_live_bytes,
        peak_reserved_bytes: observed.peak_reserved_bytes,
        warm_peak_reserved_bytes,
        failed_allocations: observed.failures,
        corrupt_blocks,
        ns_per_pair,
    };
    let corruption = corrupt_blocks
        .filter(|&blocks| blocks > 0)
        .map(|blocks| format!("{blocks} blocks were corrupt"));
    let refusal = observed.first_failure.map(|first| {
        format!(
            "{} of {} allocations failed; the first was {first}",
            observed.failures,
            trace.blocks.len()
        )
    });
    Ok(Outcome::new(&summary, vec![summary.table()])?.with_problem(corruption.or(refusal)))
}

/// Touching more host memory than there is ends in the kernel's OOM killer, not in an error.
fn require_room(args: &Args, bytes: u64) -> Result<(), Failure> {
    // Page tables and the replay's own data need room too.
    let needed = bytes.saturating_add(bytes / 128);
    match backends::available(args.backend, args.dir.as_deref()) {
        Some(available) if available < needed => Err(Failure::input(format!(
            "--verify needs {} of memory, and {} has {} available",
            ByteSize(needed as usize),
            args.backend,
            ByteSize(available as usize)
        ))),
        _ => Ok(()),
    }
}

impl Summary<'_> {
    fn table(&self) -> Table {
        let bytes = |bytes: u64| format!("{} ({bytes} bytes)", ByteSize(bytes as usize));
        let over_live = |reserved: u64| {
            let ratio = reserved as f64 / self.peak_live_bytes as f64;
            ratio.is_finite().then(|| format!("{ratio:.3}"))
        };
        let rows = [
            ("input", Some(self.format.to_owned())),
            ("backend", Some(self.backend.clone())),
            ("events", Some(self.events.to_string())),
            (
                "streams",
                (self.streams > 0).then(|| self.streams.to_string()),
            ),
            ("limit", self.limit_bytes.map(bytes)),
            ("peak live", Some(bytes(self.peak_live_bytes))),
            ("peak reserved", Some(bytes(self.peak_reserved_bytes))),
            ("reserved / live", over_live(self.peak_reserved_bytes)),
            (
                "the same when warm",
                over_live(self.warm_peak_reserved_bytes),
            ),
            (
                "failed allocations",
                Some(self.failed_allocations.to_string()),
            ),
            (
                "corrupt blocks",
                self.corrupt_blocks.map(|blocks| blocks.to_string()),
            ),
            (
                "allocate and free",
                self.ns_per_pair.map(|ns| format!("{ns:.1} ns")),
            ),
        ];
        let mut table = Table::default();
        for (name, value) in rows {
            if let Some(value) = value {
                table.row(&[&name, &value]);
            }
        }
        for note in self.notes {
            table.row(&[&"note", note]);
        }
        table
    }
}
