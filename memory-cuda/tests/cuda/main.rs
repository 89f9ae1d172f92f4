//! What only CUDA has, on the simulated driver. The GPU suite tests what both vendors have.

#[cfg(feature = "cudarc-0_19")]
mod cudarc_views;
mod drivers;
mod storage;
mod unanswered;
