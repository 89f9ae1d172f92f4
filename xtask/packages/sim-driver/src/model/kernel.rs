//! Modules and their kernels. Whatever code is loaded, it holds `add_one(u32 *data, u32 count)`,
//! with one thread for each element, and `fault`, which takes the same and kills its context.

use super::{Driver, Handle, Work};
use crate::error::{Error, Result, require};
use crate::pose::POSE;
use crate::report::refuse;

// A function's handle is its module's plus one of these.
const ADD_ONE: Handle = 4;
const FAULT: Handle = 8;

impl Driver {
    pub(crate) fn load_module(&mut self) -> Result<Handle> {
        let (context, module) = (self.current()?, self.new_handle());
        self.modules.insert(module, context);
        Ok(module)
    }

    pub(crate) fn unload_module(&mut self, module: Handle) -> Result {
        self.modules
            .remove(&module)
            .map(drop)
            .ok_or(Error::InvalidHandle)
    }

    pub(crate) fn function(&self, module: Handle, name: &str) -> Result<Handle> {
        self.modules.get(&module).ok_or(Error::InvalidHandle)?;
        match name {
            "add_one" => Ok(module + ADD_ONE),
            "fault" => Ok(module + FAULT),
            _ => Err(Error::NotFound),
        }
    }

    /// After a fault, a call in that context fails unless it only concerns the thread or a device.
    pub(crate) fn check_fault(&self, entry_point: &str) -> Result {
        let spared = [
            "Current",
            "PrimaryCtx",
            "GetDevice",
            "SetDevice",
            "DeviceGet",
            "CaptureMode",
        ];
        let faulted = (self.top_context()).is_some_and(|context| self.faulted.contains(&context));
        if faulted && !spared.iter().any(|part| entry_point.contains(part)) {
            return Err(POSE.fault);
        }
        Ok(())
    }

    pub(crate) fn launch(
        &mut self,
        function: Handle,
        stream: Handle,
        threads: u64,
        data: usize,
        count: u32,
    ) -> Result {
        let stream = self.stream_in_context(stream)?;
        let context = self.stream_context(stream);
        let is = |kernel| self.modules.get(&function.wrapping_sub(kernel)) == Some(&context);
        if !is(ADD_ONE) && !is(FAULT) {
            return Err(refuse(
                Error::InvalidHandle,
                "the kernel is not of the stream's context",
            ));
        }
        require(threads > 0)?;
        if is(FAULT) {
            return self.submit(stream, Work::Fault);
        }
        match threads.min(count.into()) as usize * size_of::<u32>() {
            0 => Ok(()),
            len => self.submit(stream, Work::Increment { address: data, len }),
        }
    }
}
