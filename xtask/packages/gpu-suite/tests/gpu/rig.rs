//! What a case is given: a vendor's devices, real or simulated, and ways to slow them down.
#![allow(unsafe_code)]

use std::env;
use std::ffi::c_int;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use gpu_suite::{Class, Vendor, ok};
use memory_core::Result;
use memory_core::prelude::*;
use memory_cuda::Gpu;
use memory_disk::DiskBackend;
use memory_pool::{Growth, Pool, PoolBuilder};
use sim_harness::Sim;

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;
/// Longer than anything should take, even on a loaded machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
const ROLE: &str = "GPU_SUITE_ROLE";

pub(crate) struct Rig {
    pub(crate) vendor: Vendor,
    sim: Option<Sim>,
}

/// Holds a stream up until it is dropped.
pub(crate) struct Gate(#[allow(dead_code)] Sender<()>);

impl Rig {
    pub(crate) fn new(vendor: Vendor) -> Self {
        Self {
            vendor,
            sim: Sim::attach(),
        }
    }

    pub(crate) fn sim(&self) -> &Sim {
        self.sim
            .as_ref()
            .expect("the case says that it needs the simulated driver")
    }

    /// The bytes taken from a simulated device.
    pub(crate) fn used(&self, ordinal: u32) -> usize {
        self.sim().used_bytes(&self.vendor.to_string(), ordinal) as usize
    }

    /// Keeps what has leaked so far from failing the case. A broken rule fails it, as in any case.
    pub(crate) fn forgive_leaks(&self) {
        let violations = self.sim.as_ref().map(Sim::take_violations);
        assert_eq!(violations.unwrap_or_default(), [""; 0]);
    }

    pub(crate) fn gpu(&self) -> Result<Gpu> {
        self.vendor.open(0)
    }

    pub(crate) fn memory(&self, class: Class) -> Result<Memory> {
        self.vendor.memory(class, 0)
    }

    /// Each class of memory that the first device has.
    pub(crate) fn every_memory(&self) -> Result<Vec<(Class, Memory)>> {
        let opened = Class::ALL
            .into_iter()
            .filter_map(|class| match self.memory(class) {
                Err(error)
                    if error.kind() == ErrorKind::Unsupported
                        && matches!(class, Class::DriverPool | Class::Unified) =>
                {
                    None
                }
                memory => Some(memory.map(|memory| (class, memory))),
            });
        opened.collect()
    }

    /// A pool that grows by pages wherever it can, which on ROCm has to be asked for.
    pub(crate) fn pool_builder(&self, class: Class) -> Result<PoolBuilder> {
        let memory = self.memory(class)?;
        let growth = memory
            .virtual_memory()
            .map_or(Growth::Chunks, |_| Growth::Pages);
        Ok(Pool::builder(memory).growth(growth))
    }

    pub(crate) fn pool(&self, class: Class, limit: usize) -> Result<Memory<Pool>> {
        self.pool_builder(class)?
            .limit(limit)
            .build()
            .map(Memory::new)
    }

    pub(crate) fn raw(&self, stream: &Stream) -> Result<usize> {
        Ok(self.gpu()?.raw_stream(stream)?.addr())
    }

    /// Keeps later work on a stream of the first device from starting while the gate lives.
    pub(crate) fn hold(&self, stream: &Stream) -> Result<Gate> {
        self.block(stream, PATIENCE).map(Gate)
    }

    /// Stands for a slow kernel, so that a missing wait shows on real hardware too.
    pub(crate) fn delay(&self, stream: &Stream) -> Result<()> {
        let pause = Duration::from_millis(if self.sim.is_some() { 2 } else { 100 });
        self.block(stream, pause).map(std::mem::forget)
    }

    fn block(&self, stream: &Stream, most: Duration) -> Result<Sender<()>> {
        type Wait = (Receiver<()>, Duration);
        unsafe extern "C" fn wait(_stream: usize, _status: c_int, data: usize) {
            // SAFETY: `data` is the box made below, and the driver calls this once.
            let (gate, most) = *unsafe { Box::from_raw(data as *mut Wait) };
            let _ = gate.recv_timeout(most);
        }
        let (sender, receiver) = mpsc::channel();
        let (raw, data) = (
            self.raw(stream)?,
            Box::into_raw(Box::<Wait>::new((receiver, most))),
        );
        self.vendor.make_current(0);
        // SAFETY: the stream is alive, and `wait` makes no driver call.
        ok(unsafe {
            self.vendor
                .cuStreamAddCallback(raw, Some(wait), data as usize, 0)
        });
        Ok(sender)
    }

    /// A command that runs this same case again, on the same machine, with a [`role`](Self::role).
    pub(crate) fn again(&self, role: &str) -> Command {
        let mut command = Command::new(env::current_exe().expect("the suite has an executable"));
        command.env(ROLE, role);
        command
    }

    pub(crate) fn role(&self) -> Option<String> {
        env::var(ROLE).ok()
    }
}

pub(crate) fn disk() -> Result<Memory> {
    Ok(Memory::new(DiskBackend::new(env::temp_dir())?).erased())
}

/// Bytes that differ with the seed and have a prime period, so a shifted or stale piece shows.
pub(crate) fn pattern(seed: usize, size: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..size.min(1021))
        .map(|at| ((at + 1) * (2 * seed + 131) / 7 + seed) as u8)
        .collect();
    let mut bytes = period.repeat(size.div_ceil(1021));
    bytes.truncate(size);
    bytes
}

/// A new block that holds [`pattern`].
pub(crate) fn patterned<B: Backend + ?Sized>(
    memory: &Memory<B>,
    seed: usize,
    size: usize,
) -> Result<Block> {
    let mut block = memory.alloc(size)?;
    block.write_at(0, &pattern(seed, size))?;
    Ok(block)
}

pub(crate) fn on_stream<B: Backend + ?Sized>(
    memory: &Memory<B>,
    stream: &Stream,
    size: usize,
) -> Result<Block> {
    memory.alloc_with(Request::new(size).on_stream(stream))
}

/// Panics unless the region holds `expected`. A failure to read it is returned.
#[track_caller]
pub(crate) fn assert_holds(region: &impl Region, expected: &[u8]) -> Result<()> {
    let mut found = vec![0u8; region.span().size()];
    region.read_at(0, &mut found)?;
    let first_wrong = || found.iter().zip(expected).position(|(a, b)| a != b);
    assert!(
        found == expected,
        "{:?} is wrong from byte {:?} on",
        region.span(),
        first_wrong()
    );
    Ok(())
}
