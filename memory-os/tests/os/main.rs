//! The kernel and CPU support, on this machine and on small captured trees.

mod barrier;
mod capacity;
mod copy;
