//! The machine to pose as, read once from the `MEMORY_SIM_*` variables that the harness sets.

use std::env;
use std::str::FromStr;
use std::sync::LazyLock;

use crate::error::Error;
use crate::os;

pub(crate) static POSE: LazyLock<Pose> = LazyLock::new(|| Pose {
    nvidia: setting("NVIDIA").unwrap_or(2),
    amd: setting("AMD").unwrap_or(2),
    capacities: setting::<String>("CAPACITY")
        .and_then(|list| list.split(',').map(|size| size.parse().ok()).collect())
        .unwrap_or_else(|| vec![1 << 30]),
    mig: setting("MIG").unwrap_or(0),
    cuda_version: setting("CUDA_VERSION").unwrap_or(13_000),
    hip_version: setting("HIP_VERSION").unwrap_or(70_100_000),
    virtual_memory: setting("VIRTUAL_MEMORY").unwrap_or(true),
    pools: setting("POOLS").unwrap_or(true),
    peer_access: setting("PEER_ACCESS").unwrap_or(true),
    host_pointers: setting("HOST_POINTERS").unwrap_or(true),
    unified: setting("UNIFIED").unwrap_or(false),
    stub: setting("STUB").unwrap_or(false)
        || setting::<String>("STUB_NAME").is_some_and(|name| os::library_path().ends_with(&name)),
    fault: (setting("FAULT_CODE").and_then(Error::from_code)).unwrap_or(Error::LaunchFailed),
    seed: setting("SEED"),
});

pub(crate) struct Pose {
    pub(crate) nvidia: u8,
    pub(crate) amd: u8,
    /// Bytes for each card of a vendor, repeated where there are more cards.
    pub(crate) capacities: Vec<usize>,
    /// How many MIG instances the first NVIDIA card is cut into; 0 for none.
    pub(crate) mig: u8,
    pub(crate) cuda_version: i32,
    pub(crate) hip_version: i32,
    pub(crate) virtual_memory: bool,
    pub(crate) pools: bool,
    pub(crate) peer_access: bool,
    pub(crate) host_pointers: bool,
    pub(crate) unified: bool,
    pub(crate) stub: bool,
    /// What a context answers once a kernel has faulted in it.
    pub(crate) fault: Error,
    /// Runs queued work at random moments instead of as late as possible.
    pub(crate) seed: Option<u64>,
}

impl Pose {
    /// The major and the minor part of the HIP version.
    pub(crate) fn hip_release(&self) -> (i32, i32) {
        (
            self.hip_version / 10_000_000,
            self.hip_version / 100_000 % 100,
        )
    }
}

pub(crate) fn setting<T: FromStr>(name: &str) -> Option<T> {
    env::var(format!("MEMORY_SIM_{name}")).ok()?.parse().ok()
}
