//! Backends by name, and a budget, a pool, a tracker and tiers from one configuration.
//!
//! ```
//! use memory_pool_stack::StackConfig;
//!
//! let config: StackConfig = serde_json::from_str(
//!     r#"{ "backend": "host", "budget": "64MiB", "pool": { "initial": "8MiB" } }"#,
//! )?;
//! let stack = config.build()?;
//! let _block = stack.memory().alloc(1 << 20)?;
//! assert_eq!(stack.pool().stats().reserved_bytes, 8 << 20);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend_name;
mod config;
mod stack;

pub use backend_name::BackendName;
pub use config::{PoolConfig, StackConfig, TierConfig, TrackerConfig, TrackerDetail};
pub use stack::Stack;
