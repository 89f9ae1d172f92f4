//! NVIDIA GPUs as the management library shows them. Asking it costs no GPU memory.

use memory_core_handles::internal::{ForeignCalls, PerProcess};
use memory_core_handles::{Error, Result};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::host;
use super::identity::DeviceIdentity;
use super::probe::unavailable;
use super::resource::{Capacity, CapacitySource};

/// What NVML knows of a GPU or of a MIG instance.
pub(super) struct Gpu {
    pub(super) name: String,
    pub(super) identity: DeviceIdentity,
    pub(super) capacity: Result<Capacity>,
}

pub(super) fn gpus() -> Result<Vec<Result<Gpu>>> {
    with_library(list)
}

pub(super) fn find(wanted: &DeviceIdentity) -> Result<Gpu> {
    with_library(|nvml| look_up(nvml, wanted))
}

fn list(nvml: &Nvml) -> Result<Vec<Result<Gpu>>> {
    let count = nvml.device_count().map_err(failure)?;
    let gpu = |index| Ok(describe(&nvml.device_by_index(index).map_err(failure)?));
    Ok((0..count).map(gpu).collect())
}

/// A UUID that NVML does not know never falls back on the PCI address: for a MIG instance that
/// would give the figures of the whole card.
fn look_up(nvml: &Nvml, wanted: &DeviceIdentity) -> Result<Gpu> {
    let device = match (wanted.bare_uuid(), wanted.pci_name()) {
        // CUDA gives the sixteen bytes without saying which kind of UUID they are.
        (Some(uuid), _) => (nvml.device_by_uuid(format!("GPU-{uuid}")))
            .or_else(|_| nvml.device_by_uuid(format!("MIG-{uuid}")))
            .or_else(|_| nvml.device_by_uuid(wanted.uuid.as_deref().unwrap_or_default())),
        (None, Some(address)) => nvml.device_by_pci_bus_id(address),
        (None, None) => Err(NvmlError::NotFound),
    };
    Ok(describe(&device.map_err(failure)?))
}

fn describe(device: &Device<'_>) -> Gpu {
    let mut identity = DeviceIdentity::new("");
    identity.uuid = device.uuid().ok();
    if let Ok(pci) = device.pci_info() {
        identity.pci_bus_id = memory_os::pci_name(&pci.bus_id).unwrap_or(pci.bus_id);
        identity.vendor_id = Some(pci.pci_device_id & 0xffff);
        identity.device_id = Some(pci.pci_device_id >> 16);
    }
    let capacity = match device.memory_info() {
        Ok(memory) => Ok(Capacity::known(
            memory.total,
            Some(memory.free),
            CapacitySource::Nvml,
        )),
        // This is how NVML describes a GPU whose memory is the host's.
        Err(NvmlError::NotSupported) => Ok(host::live_capacity()),
        Err(cause) => Err(failure(cause)),
    };
    Gpu {
        name: device.name().unwrap_or_else(|_| "NVIDIA GPU".to_owned()),
        identity,
        capacity,
    }
}

/// Starting NVML can take seconds, so it stays loaded. A failure is tried again next time.
/// A forked child cannot use its parent's session, and starts its own.
fn with_library<T>(ask: impl FnOnce(&Nvml) -> Result<T>) -> Result<T> {
    static NVML: PerProcess<Nvml> = PerProcess::new();
    static CALLS: ForeignCalls = ForeignCalls::new();
    let answer = CALLS.run(|| ask(NVML.get_or_try_init(Nvml::init).map_err(failure)?));
    answer.unwrap_or_else(|| {
        Err(unavailable(
            "NVML was in use when this process was forked".to_owned(),
        ))
    })
}

fn failure(cause: NvmlError) -> Error {
    unavailable(match cause {
        NvmlError::LibloadingError(_) => {
            "NVML (libnvidia-ml.so.1) cannot be loaded; it comes with NVIDIA's driver".to_owned()
        }
        cause => format!("NVML: {cause}"),
    })
}
