//! A driver's devices, each opened on first use.
//!
//! A [`Platform`] owns its [`Device`]s, and each device refers back to it. That cycle lets a `Gpu`
//! be one pointer, from which a copy finds a second device with no lock and no reference count.

use std::fmt;
use std::sync::OnceLock;

use memory_core_handles::internal::PerProcess;
use memory_core_handles::{Error, ErrorKind, Result, Stream};

use crate::context::Context;
use crate::copy_streams::CopyStreams;
use crate::device_info::DeviceInfo;
use crate::driver::Driver;
use crate::driver_pool::DriverPool;
use crate::ipc::Imports;
use crate::once::get_or_try_init;
use crate::peer_access::PeerAccess;
use crate::runtime::Runtime;
use crate::unified::UnifiedQuota;

/// An initialised driver and its devices. A vendor's crate keeps one in a static.
#[derive(Debug)]
pub struct Platform {
    /// The driver, for calls that need no device.
    pub runtime: Runtime,
    devices: Box<[(OnceLock<Context>, OnceLock<Device>)]>,
}

/// An open device: its context, and everything that the library keeps for it.
pub(crate) struct Device {
    pub(crate) platform: &'static Platform,
    pub(crate) context: &'static Context,
    pub(crate) copy_streams: CopyStreams,
    pub(crate) driver_pool: DriverPool,
    pub(crate) peers: PeerAccess,
    pub(crate) unified: UnifiedQuota,
    pub(crate) imports: Imports,
    /// Stands for all of its streams.
    pub(crate) all_streams: PerProcess<Stream>,
}

impl Platform {
    /// Takes over a driver that has been initialised and sees `devices` devices.
    pub fn new(driver: &'static dyn Driver, devices: u32) -> Self {
        Self {
            runtime: Runtime::new(driver),
            devices: (0..devices).map(|_| Default::default()).collect(),
        }
    }

    /// Lists the devices, making no context.
    pub fn devices(&'static self) -> Result<Vec<DeviceInfo>> {
        (0..self.devices.len() as u32)
            .map(|ordinal| DeviceInfo::read(&self.runtime, ordinal))
            .collect()
    }

    pub(crate) fn device(&'static self, ordinal: u32) -> Result<&'static Device> {
        let (runtime, count) = (&self.runtime, self.devices.len());
        runtime.query("open a device", || Ok(()))?;
        let (context, device) = self.devices.get(ordinal as usize).ok_or_else(|| {
            let detail = format!("there is no device {ordinal}; the driver sees {count}");
            Error::new(ErrorKind::Unavailable, "open a device", detail)
                .with_backend(format!("{}:{ordinal}", runtime.vendor.name))
        })?;
        get_or_try_init(device, || {
            // The loser of a race only leaves one more reference to a context that stays anyway.
            let context = get_or_try_init(context, || Context::open(runtime, ordinal))?;
            Ok(Device {
                platform: self,
                context,
                copy_streams: CopyStreams::new(context),
                driver_pool: DriverPool::new(context),
                peers: PeerAccess::default(),
                unified: UnifiedQuota::default(),
                imports: Imports::default(),
                all_streams: PerProcess::new(),
            })
        })
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.context.fmt(f)
    }
}
