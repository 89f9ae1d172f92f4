//! What only ROCm has, on the simulated runtime. The GPU suite tests what both vendors have.
#![cfg(not(feature = "linked"))]

mod listing;
mod versions;
