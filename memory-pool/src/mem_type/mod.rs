//! Choosing memory by a value, which can come from a configuration file.

mod allocator;
mod choice;
mod mem;
mod sources;

pub use allocator::Allocator;
pub use choice::{CacheSpillType, DerefMemType, MemType};
pub use mem::{DerefMem, Mem};
