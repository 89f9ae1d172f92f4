//! The options that `memory-replay kv` and `memory-replay cache` share.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use memory_core_handles::internal::ByteSize;

use super::reader;
use super::setup::TierArg;
use super::workload::Workload;
use crate::failure::Failure;
use crate::lines::Source;

const MAX_BLOCK: usize = 1 << 30;

#[derive(Debug, clap::Args)]
pub(crate) struct ServerArgs {
    /// JSON Lines with `hash_ids` for each request, or - for standard input [default: a seeded one]
    pub(crate) trace: Option<PathBuf>,
    /// The size of a block, up to 1 GiB
    #[arg(long, value_name = "SIZE", default_value = "64KiB", value_parser = block_size)]
    pub(crate) block: usize,
    /// A tier, fastest first: host, numa:N, cuda:N, rocm:N, pinned or disk, with a size or a
    /// budget such as 10% [default: small host and disk tiers]
    #[arg(long = "tier", value_name = "NAME=SIZE")]
    pub(crate) tiers: Vec<TierArg>,
    /// The folder of the disk tier [default: the temporary folder]
    #[arg(long)]
    pub(crate) dir: Option<PathBuf>,
    /// Threads that serve requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub(crate) threads: usize,
}

impl ServerArgs {
    pub(crate) fn workload(&self) -> Result<Workload, Failure> {
        match &self.trace {
            Some(path) => reader::read(Source::open(path)?),
            None => Ok(Workload::generated()),
        }
    }
}

fn block_size(text: &str) -> Result<usize, String> {
    let bytes = memory_telemetry::parse_size(text).map_err(|error| error.to_string())?;
    let within = usize::try_from(bytes).ok();
    within
        .filter(|bytes| (1..=MAX_BLOCK).contains(bytes))
        .ok_or_else(|| format!("a block has from 1 byte to {}", ByteSize(MAX_BLOCK)))
}
