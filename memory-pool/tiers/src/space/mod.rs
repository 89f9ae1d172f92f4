//! Where buffers lie in one tier's memory. It is all safe arithmetic on addresses.

mod compaction;
mod map;
mod resize;
mod survey;

pub(crate) use compaction::{Compaction, Relocation, Run, Runs, Target};
pub(crate) use map::{AddressMap, Supply};
pub(crate) use resize::{Growth, GrowthKind, Release};
pub(crate) use survey::{Occupant, Survey};
