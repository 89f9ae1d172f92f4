//! File-backed memory: direct I/O in batches, and mapped files.
//!
//! ```
//! use memory_disk::DiskBackend;
//! use memory_disk::prelude::*;
//!
//! let disk = Memory::new(DiskBackend::new(std::env::temp_dir())?);
//! println!("{}", disk.io_mode());
//!
//! let mut block = disk.alloc(1 << 20)?;
//! block.write_at(100, b"spilled")?;
//! let mut back = [0u8; 7];
//! block.read_at(100, &mut back)?;
//! assert_eq!(&back, b"spilled");
//! # Ok::<(), Error>(())
//! ```
//!
//! | For | Use |
//! |---|---|
//! | Many blocks in one scratch file, a pool or a tier | [`DiskBackend`] |
//! | One file, scratch or named | [`DiskStorage`] |
//! | A file that the CPU addresses | [`MappedFile`] |
//! | A model's weights | `SafetensorsFile`, with the feature `safetensors` |
//! | Requiring or turning off direct I/O and io_uring | [`DiskOptions`], [`IoMode`] |

mod backend;
mod blocking;
mod bounce;
mod engine;
mod file;
mod mapped;
mod mode;
mod offset_allocator;
mod open;
mod options;
mod plan;
mod reserve;
#[cfg(feature = "safetensors")]
mod safetensors;
mod sector_locks;
mod storage;
mod syncs;
mod sys;
mod transfer;

pub use backend::DiskBackend;
pub use mapped::MappedFile;
pub use memory_core_handles::prelude;
pub use mode::{Fallback, IoMode};
pub use options::DiskOptions;
#[cfg(feature = "safetensors")]
pub use safetensors::{SafetensorsFile, StoredTensor};
pub use storage::DiskStorage;
