//! All of a device's streams as one, for work whose stream another library does not name.
#![allow(unsafe_code)]

use memory_core_handles::{ErrorKind, Fence, Queue, Result};

use crate::context::Context;

#[derive(Debug)]
pub(crate) struct WholeDevice(pub(crate) &'static Context);

// SAFETY: it takes no work of its own, and gives a fence only once the device's work has stopped.
unsafe impl Queue for WholeDevice {
    /// Blocks, since not every driver has an event for a whole context.
    fn record(&self) -> Result<Fence> {
        const OPERATION: &str = "wait for a device";
        let context = self.0;
        context.check_usable(OPERATION)?;
        if !context.captures.is_empty() {
            let detail = "that would invalidate a graph capture on it";
            return Err(context.error(ErrorKind::Unsupported, OPERATION, detail));
        }
        // SAFETY: the context is entered.
        match context.call(|driver| unsafe { driver.synchronize_device() }) {
            Ok(()) => Ok(Fence::done()),
            Err(fault) if context.runtime.has_stopped(fault) => {
                Ok(Fence::failed(context.explain(OPERATION, fault)))
            }
            Err(fault) => Err(context.explain(OPERATION, fault)),
        }
    }
}
