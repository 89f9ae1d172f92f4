//! Reuse in stream order, for the pool and the block pool alike.
//!
//! Work that is queued on a stream may still use a block after the program has freed it. Device
//! memory that was used on one stream goes to that stream's *free list*, where only that stream can
//! have it. Any other block *waits* for every stream that used it. Freeing calls no driver: it
//! notes a [`Stamp`], and one fence later covers all the stamps before it.
//!
//! An owner keeps a [`PendingFrees`] under its lock, beside its own free lists. Nothing here calls
//! a driver, or drops a fence or the last handle of a stream, while that lock is held.

mod capture;
mod capture_sets;
mod fences;
mod members;
mod pending;
mod scope;
mod stamp;
mod stream_state;

pub use capture_sets::{Member, SetId};
pub use fences::{DEFAULT_WAIT, Fences, Outcome};
pub use members::lock_for;
pub use pending::{FreeLists, PendingFrees};
pub use scope::{CaptureHost, CaptureScope};
pub use stamp::{InFlight, Stamp};
pub use stream_state::{ListId, OwnList};
