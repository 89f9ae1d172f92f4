//! The command line of `memory-replay alloc`.

use std::path::PathBuf;

use memory_pool_stack::BackendName;
use memory_telemetry::MemoryBudget;

use super::streams::StreamChoice;

/// The options of `memory-replay alloc`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A CSV trace, an RMM log or a PyTorch memory snapshot; `-` reads standard input
    pub(super) trace: PathBuf,
    /// host, numa:N, cuda:N, rocm:N, pinned:cuda:N, pinned:rocm:N or disk
    #[arg(long, value_name = "NAME", default_value = "host")]
    pub(super) backend: BackendName,
    /// The most that the pool may reserve: `24GiB`, `50%`, `25% available` or `auto`
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub(super) limit: Option<MemoryBudget>,
    /// The streams that the trace names, no stream, or N streams that take the blocks in turn
    /// [default: `trace` on cuda:N and rocm:N, otherwise `none`]
    #[arg(long, value_name = "trace|none|N", allow_hyphen_values = true)]
    pub(super) streams: Option<StreamChoice>,
    /// How much more than its peak need the pool may hold before it moves idle pages: `5%`, or
    /// `none` for no bound [default: 15%]
    #[arg(long, value_name = "PERCENT", allow_hyphen_values = true, value_parser = parse_share)]
    pub(super) max_waste: Option<f64>,
    /// How many timed replays to take the median of
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) repeat: u32,
    /// Fill every buffer and check it on free; needs real memory for the whole peak
    #[arg(long)]
    pub(super) verify: bool,
    /// Write the trace again with a fourth column, `address`
    #[arg(long, value_name = "FILE")]
    pub(super) log: Option<PathBuf>,
    /// Write the state at the peak as JSON
    #[arg(long, value_name = "FILE")]
    pub(super) snapshot: Option<PathBuf>,
    /// Write an HTML page
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// The folder of the `disk` backend [default: the temporary folder]
    #[arg(long)]
    pub(super) dir: Option<PathBuf>,
    /// The GPU to take from a PyTorch snapshot [default: the one with the most events]
    #[arg(long, value_name = "N")]
    pub(super) trace_device: Option<u32>,
}

/// The sign `%` may be left out.
fn parse_share(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("none") {
        return Ok(f64::INFINITY);
    }
    let percent = text.strip_suffix('%').unwrap_or(text).trim_end().parse();
    let percent = percent
        .ok()
        .filter(|&percent: &f64| percent.is_finite() && percent >= 0.0);
    percent
        .map(|percent| percent / 100.0)
        .ok_or("give a percentage of 0 or more, such as 15%, or `none`")
}
