//! NVML: the NVIDIA cards in PCI order, whatever `CUDA_VISIBLE_DEVICES` says.
#![allow(unsafe_code, nonstandard_style)]

use std::ffi::{c_char, c_int, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::call::Call;
use crate::cards::{Card, Vendor};
use crate::control;
use crate::error::Error;
use crate::model::Handle;
use crate::pointer::{In, Out};
use crate::pose::POSE;

const NVML_SUCCESS: c_uint = 0;
const NVML_ERROR_UNINITIALIZED: c_uint = 1;
const NVML_ERROR_INVALID_ARGUMENT: c_uint = 2;
const NVML_ERROR_NOT_SUPPORTED: c_uint = 3;
const NVML_ERROR_NOT_FOUND: c_uint = 6;
const NVML_ERROR_INSUFFICIENT_SIZE: c_uint = 7;
const NVML_ERROR_DRIVER_NOT_LOADED: c_uint = 9;
const NVML_ERROR_ARGUMENT_VERSION_MISMATCH: c_uint = 25;
const NVML_ERROR_UNKNOWN: c_uint = 999;
const nvmlMemory_v2: c_uint = 0x0200_0028;

/// The device and vendor id of an H100, as NVML packs them.
const PCI_ID: c_uint = 0x2330_10de;
const MIG_SLOTS: c_uint = 7;

#[repr(C)]
struct nvmlPciInfo_t {
    busIdLegacy: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    pciDeviceId: c_uint,
    pciSubSystemId: c_uint,
    busId: [u8; 32],
}

#[repr(C)]
struct nvmlMemory_v2_t {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

static STARTS: AtomicUsize = AtomicUsize::new(0);

struct Failure(c_uint);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(if error == Error::InvalidValue {
            NVML_ERROR_INVALID_ARGUMENT
        } else {
            NVML_ERROR_UNKNOWN
        })
    }
}

type Result<T = ()> = std::result::Result<T, Failure>;

fn enter(name: &'static str, body: impl FnOnce() -> Result) -> c_uint {
    if STARTS.load(SeqCst) == 0 && !name.starts_with("nvmlInit") {
        return NVML_ERROR_UNINITIALIZED;
    }
    let outcome = control::count(name)
        .map_err(Failure::from)
        .and_then(|()| body());
    outcome.map_or_else(|failure| failure.0, |()| NVML_SUCCESS)
}

fn everything() -> impl Iterator<Item = (Handle, Card)> {
    (1..).zip(Card::all(Vendor::Nvidia).flat_map(Card::with_instances))
}

fn card(device: Handle) -> Result<Card> {
    let found = everything().find(|&(handle, _)| handle == device);
    found
        .map(|(_, card)| card)
        .ok_or(Failure(NVML_ERROR_INVALID_ARGUMENT))
}

fn give(device: Out<Handle>, missing: c_uint, wanted: impl Fn(Card) -> bool) -> Result {
    Ok(device.set(
        everything()
            .find(|&(_, card)| wanted(card))
            .ok_or(Failure(missing))?
            .0,
    )?)
}

fn give_text(into: Out<c_char>, room: c_uint, text: &str) -> Result {
    if text.len() >= room as usize {
        return Err(Failure(NVML_ERROR_INSUFFICIENT_SIZE));
    }
    Ok(into.set_text(text, room.into())?)
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

fn start() -> Result {
    if POSE.stub || POSE.nvidia == 0 {
        return Err(Failure(NVML_ERROR_DRIVER_NOT_LOADED));
    }
    STARTS.fetch_add(1, SeqCst);
    Ok(())
}

macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> c_uint {
            enter(stringify!($name), || $body)
        }
    )*};
}

entry_points! {
    fn nvmlInit_v2() {
        start()
    }

    fn nvmlInitWithFlags(_flags: c_uint) {
        start()
    }

    fn nvmlShutdown() {
        STARTS.fetch_sub(1, SeqCst);
        Ok(())
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<c_int>) {
        Ok(version.set(POSE.cuda_version)?)
    }

    fn nvmlSystemGetDriverVersion(version: Out<c_char>, room: c_uint) {
        give_text(version, room, "0.0 (simulated)")
    }

    fn nvmlDeviceGetCount_v2(count: Out<c_uint>) {
        Ok(count.set(POSE.nvidia.into())?)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: Out<Handle>) {
        give(device, NVML_ERROR_INVALID_ARGUMENT, |card| c_uint::from(card.index) == index)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: In<c_char>, device: Out<Handle>) {
        let uuid = uuid.text()?;
        give(device, NVML_ERROR_NOT_FOUND, |card| card.uuid_text() == uuid)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(address: In<c_char>, device: Out<Handle>) {
        let address = address.text()?;
        let numbers = address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
        let numbers: Vec<u32> = numbers.collect::<Option<_>>().ok_or(Error::InvalidValue)?;
        give(device, NVML_ERROR_NOT_FOUND, |card| numbers == [0, card.pci_bus().into(), 0, 0])
    }

    fn nvmlDeviceGetIndex(device: Handle, index: Out<c_uint>) {
        let card = card(device)?;
        Ok(index.set(card.instance.unwrap_or(card.index).into())?)
    }

    fn nvmlDeviceGetName(device: Handle, name: Out<c_char>, room: c_uint) {
        give_text(name, room, &card(device)?.name())
    }

    fn nvmlDeviceGetUUID(device: Handle, uuid: Out<c_char>, room: c_uint) {
        give_text(uuid, room, &card(device)?.uuid_text())
    }

    fn nvmlDeviceGetPciInfo_v3(device: Handle, info: Out<nvmlPciInfo_t>) {
        let card = card(device)?;
        // Only the whole card is documented to have an address.
        if card.instance.is_some() {
            return Err(Error::InvalidValue.into());
        }
        Ok(info.set(nvmlPciInfo_t {
            busIdLegacy: padded(&card.pci_address()),
            domain: 0,
            bus: card.pci_bus().into(),
            device: 0,
            pciDeviceId: PCI_ID,
            pciSubSystemId: 0,
            busId: padded(&format!("0000{}", card.pci_address())),
        })?)
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Handle, info: Out<nvmlMemory_v2_t>) {
        let card = card(device)?;
        let version = info.input().get()?.version;
        if version != nvmlMemory_v2 {
            return Err(Failure(NVML_ERROR_ARGUMENT_VERSION_MISMATCH));
        }
        if POSE.unified {
            return Err(Failure(NVML_ERROR_NOT_SUPPORTED));
        }
        let driver = Call::lock(Vendor::Nvidia);
        let own = driver.devices.iter().filter(|device| device.card == card || device.card.whole() == card);
        let (total, used) = (card.capacity() as u64, own.map(|device| device.used as u64).sum());
        Ok(info.set(nvmlMemory_v2_t { version, total, reserved: 0, free: total - used, used })?)
    }

    fn nvmlDeviceGetMigMode(device: Handle, current: Out<c_uint>, pending: Out<c_uint>) {
        let mode = card(device)?.instances().next().is_some().into();
        Ok(current.set(mode).and(pending.set(mode))?)
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, count: Out<c_uint>) {
        Ok(count.set(card(device)?.instances().next().map_or(0, |_| MIG_SLOTS))?)
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: c_uint, instance: Out<Handle>) {
        let wanted = card(device)?.instances().nth(index as usize);
        give(instance, NVML_ERROR_NOT_FOUND, |card| Some(card) == wanted)
    }

    fn nvmlDeviceIsMigDeviceHandle(device: Handle, is_instance: Out<c_uint>) {
        Ok(is_instance.set(card(device)?.instance.is_some().into())?)
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance: Handle, device: Out<Handle>) {
        let whole = card(instance)?.whole();
        give(device, NVML_ERROR_NOT_FOUND, |card| card == whole)
    }
}
