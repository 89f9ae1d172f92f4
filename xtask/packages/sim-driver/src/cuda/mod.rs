//! The entry points that only CUDA has in this shape.

mod device;
mod memory;
