//! Support for the other crates of this workspace. It is not public API and may change.

pub mod asymmetric;
mod backoff;
mod byte_size;
mod delegate;
mod describe;
mod fork;
mod forward;
pub(crate) mod graph_hold;
mod lock;
mod per_process;
mod per_thread;
mod sharded_arc;
mod stealable;
mod stream_waits;
mod time_limit;

pub use backoff::Backoff;
pub use byte_size::ByteSize;
pub use fork::{ForkStamp, inherited_error};
pub use graph_hold::{GraphHold, after_graphs, is_live_hold};
pub use lock::lock;
pub use per_process::{ForeignCalls, PerProcess};
pub use per_thread::PerThread;
pub use sharded_arc::{ShardedArc, ShardedRef};
pub use stealable::{Closed, Gate, StealableCell};
pub use stream_waits::{follow_all, join_streams, wait_for_streams};
pub use time_limit::TimeLimit;

pub use crate::allocation::{granted_from_bits, granted_to_bits};
pub use crate::error::check_range;
pub use crate::info::OnFork;
pub use crate::stream::{
    drop_retained, is_abandoned, queue_of, record_all, retain_stream, stream_id,
};
