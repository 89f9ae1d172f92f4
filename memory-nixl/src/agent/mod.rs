//! The real transport, through `nixl-sys`.

mod batch;
mod connections;
mod error;
mod file_queue;
mod file_rules;
mod handle;
mod metadata;
mod notification;
mod peer;
mod poller;
mod registrations;
mod state;
mod transfer;

pub use handle::NixlAgent;
pub use notification::Notification;
pub use peer::Peer;
