//! Readers of allocation traces and key-value traces, and the replays behind `memory-replay`.
//!
//! [`alloc::Trace`] and [`kv::Workload`] read the files, for a replay of your own:
//!
//! ```
//! use memory_pool_replay::{alloc, kv};
//!
//! let csv = "event,id,bytes\nalloc,a,4096\nalloc,b,100\nfree,a,4096\n";
//! let trace = alloc::Trace::from_reader("example", csv.as_bytes(), None)?;
//! let mut live = vec![None; trace.slots()];
//! for event in trace.events() {
//!     live[event.slot] = (!event.is_free).then(|| vec![0u8; event.bytes as usize]);
//! }
//! assert_eq!(trace.peak_live_bytes(), 4196);
//!
//! let lines = r#"{"hash_ids": [70, 80]} {"hash_ids": [70, 90]}"#;
//! let workload = kv::Workload::from_reader("example", lines.as_bytes())?;
//! assert!(workload.requests().eq([[0, 1], [0, 2]]));
//! # Ok::<(), memory_pool_replay::Failure>(())
//! ```
//!
//! [`alloc::run`] replays a trace through the pool, [`kv::run`] runs a key-value cache on the
//! tiers, and [`cache::run`] runs the prefix cache. Each takes the options of its command.
//!
//! ```
//! use clap::Parser;
//! use memory_pool_replay::alloc;
//!
//! #[derive(Parser)]
//! struct Options {
//!     #[command(flatten)]
//!     replay: alloc::Args,
//! }
//!
//! let trace = tempfile::NamedTempFile::new()?;
//! std::fs::write(&trace, "event,id,bytes\nalloc,1,4096\nfree,1,4096\n")?;
//! let options = Options::parse_from(["replay".as_ref(), trace.path()]);
//! assert!(alloc::run(&options.replay).and_then(|outcome| outcome.print(true)).is_ok());
//! # Ok::<(), std::io::Error>(())
//! ```

pub mod alloc;
mod backends;
pub mod cache;
mod failure;
pub mod kv;
mod lines;
mod outcome;
mod progress;
mod trace;

pub use failure::Failure;
pub use outcome::Outcome;
