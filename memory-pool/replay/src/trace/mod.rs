//! Allocation traces: the three formats that are read, and how a file's format is chosen.

mod builder;
mod call_site;
mod events;
mod number;
mod pickle;
mod pytorch;
mod records;
mod table;
#[cfg(test)]
mod tests;

use std::io::Read;

pub(crate) use self::events::Event;
pub use self::events::{Trace, TraceEvent};
use crate::failure::Failure;
use crate::lines::{Lines, Source};

impl Trace {
    /// Reads a CSV trace, an RMM log or a PyTorch memory snapshot, whichever the content shows.
    ///
    /// `name` is what messages call the input. `device` chooses among a snapshot's GPUs, and is by
    /// default the one with the most events.
    pub fn from_reader(name: &str, bytes: impl Read, device: Option<u32>) -> Result<Self, Failure> {
        Self::read(Source::new(name, bytes)?, device)
    }

    pub(crate) fn read(source: Source<'_>, device: Option<u32>) -> Result<Self, Failure> {
        if pickle::is_pickle(&source.head) {
            pickle::Pickle::decode(source.bytes)
                .and_then(|pickle| pytorch::read(&pickle, device))
                .map_err(|cause| Failure::input(format!("{}: {cause}", source.name)))
        } else if device.is_some() {
            let name = source.name;
            Err(Failure::input(format!(
                "--trace-device needs a PyTorch snapshot, and {name} is not one"
            )))
        } else {
            table::read(Lines::new(source))
        }
    }
}
