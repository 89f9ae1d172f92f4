//! What the simulated driver poses as.

use std::collections::BTreeMap;
use std::fmt::Display;

/// The first CUDA version, and then HIP version, with each symbol that is newer than 12.0 or 5.2.
const CUDA_SINCE: [(&str, u32); 5] = [
    ("cuMemAdvise_v2", 12_020),
    ("cuMemPrefetchAsync_v2", 12_020),
    ("cuStreamGetDevice", 12_080),
    ("cuMemcpyBatchAsync", 12_080),
    ("cuMemcpyBatchAsync_v2", 13_000),
];
const HIP_SINCE: [(&str, u32); 3] = [
    ("hipLaunchHostFunc", 50_300_000),
    ("hipStreamGetDevice", 50_600_000),
    ("hipMemcpyBatchAsync", 70_100_000),
];

/// A simulated machine: by default two NVIDIA and two AMD devices of 1 GiB, CUDA 13.0 and HIP 7.1.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Machine {
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) hidden: Vec<String>,
    pub(crate) hip_major: Option<u32>,
    pub(crate) stub_name: Option<&'static str>,
    pub(crate) no_drivers: bool,
    pub(crate) allow_leaks: bool,
}

impl Machine {
    /// The default machine.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets an environment variable, such as `CUDA_VISIBLE_DEVICES`.
    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.variables.insert(name.to_owned(), value.to_string());
        self
    }

    fn set(self, name: &str, value: impl Display) -> Self {
        self.env(&format!("MEMORY_SIM_{name}"), value)
    }

    /// How many NVIDIA devices there are.
    pub fn nvidia(self, count: u8) -> Self {
        self.set("NVIDIA", count)
    }

    /// How many AMD devices there are.
    pub fn amd(self, count: u8) -> Self {
        self.set("AMD", count)
    }

    /// The bytes of each vendor's first, second, … card. The list repeats.
    pub fn capacities(self, bytes: &[u64]) -> Self {
        self.set(
            "CAPACITY",
            bytes
                .iter()
                .map(u64::to_string)
                .collect::<Vec<_>>()
                .join(","),
        )
    }

    /// Cuts the first NVIDIA card into equal MIG instances.
    pub fn mig(self, instances: u8) -> Self {
        self.set("MIG", instances)
    }

    /// Poses as this CUDA driver, without the symbols that came later.
    pub fn cuda_version(self, major: u32, minor: u32) -> Self {
        self.version("CUDA_VERSION", major * 1000 + minor * 10, &CUDA_SINCE)
    }

    /// Poses as this HIP runtime, with its file name and its numbers and without later symbols.
    pub fn hip_version(mut self, major: u32, minor: u32) -> Self {
        self.hip_major = Some(major);
        self.version(
            "HIP_VERSION",
            major * 10_000_000 + minor * 100_000,
            &HIP_SINCE,
        )
    }

    fn version(self, name: &str, version: u32, since: &[(&str, u32)]) -> Self {
        let later = since.iter().filter(|(_, since)| *since > version);
        later.fold(self.set(name, version), |machine, (symbol, _)| {
            machine.hide(symbol)
        })
    }

    /// Makes `dlsym` miss a symbol.
    pub fn hide(mut self, symbol: &str) -> Self {
        self.hidden.push(symbol.to_owned());
        self
    }

    /// Devices that cannot reserve addresses and map pages.
    pub fn without_virtual_memory(self) -> Self {
        self.set("VIRTUAL_MEMORY", false)
    }

    /// Devices without the driver's stream-ordered pool.
    pub fn without_pools(self) -> Self {
        self.set("POOLS", false)
    }

    /// Devices that cannot reach each other's memory.
    pub fn without_peer_access(self) -> Self {
        self.set("PEER_ACCESS", false)
    }

    /// NVIDIA devices that say, as under WSL, that they cannot use the CPU's address for registered
    /// memory.
    pub fn without_host_pointers(self) -> Self {
        self.set("HOST_POINTERS", false)
    }

    /// Integrated devices, for which NVML has no memory figures.
    pub fn unified_memory(self) -> Self {
        self.set("UNIFIED", true)
    }

    /// No library loads, whatever the real machine has installed.
    pub fn without_drivers(mut self) -> Self {
        self.no_drivers = true;
        self
    }

    /// NVIDIA's link-time stub in place of a driver.
    pub fn stub(self) -> Self {
        self.set("STUB", true)
    }

    /// NVIDIA's stub under one of the driver's two names, and the driver under the other.
    pub fn stub_named(mut self, name: &'static str) -> Self {
        self.stub_name = Some(name);
        self.set("STUB_NAME", name)
    }

    /// Makes a context answer `code` once a kernel has faulted in it, in place of 719.
    pub fn fault_code(self, code: i32) -> Self {
        self.set("FAULT_CODE", code)
    }

    /// Runs queued work at seeded random moments instead of as late as possible.
    pub fn seed(self, seed: u64) -> Self {
        self.set("SEED", seed)
    }

    /// Fails the `nth` driver call of each process, counting from 1.
    pub fn fail_call(self, nth: u64) -> Self {
        self.set("FAIL_CALL", nth)
    }

    /// Lets [`run`](Self::run) pass with memory still allocated at exit.
    pub fn allow_leaks(mut self) -> Self {
        self.allow_leaks = true;
        self
    }
}
