//! Discovery, budgets and `memory-probe`, through the public API.
#![cfg(not(loom))]

mod capacity;
mod devices;
mod leases;
#[cfg(feature = "cli")]
mod machines;
mod pressure;
#[cfg(feature = "cli")]
mod probe;
mod reclaim;
mod rig;
mod text;
mod wrapper;
