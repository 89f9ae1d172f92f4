//! DataFusion's memory pool on a [`Budget`](memory_telemetry::Budget), and Arrow buffers from blocks.
//!
//! ```
//! use std::sync::Arc;
//!
//! use datafusion_execution::runtime_env::RuntimeEnvBuilder;
//! use hetmem_datafusion::BudgetPool;
//! use memory_telemetry::{Budget, MemoryResource};
//!
//! let budget = Budget::new(&MemoryResource::host(), "64MiB".parse()?)?;
//! let pool = Arc::new(BudgetPool::new(&budget));
//! let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc()?;
//! assert_eq!(runtime.memory_pool.reserved(), 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod budget_pool;
mod buffers;

pub use budget_pool::BudgetPool;
pub use buffers::{into_buffer, into_scalar_buffer};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/datafusion.md")]
mod manual {}
