//! Modules and their one kernel. Whatever code is loaded, `add_one(u32 *data, u32 count)` is
//! what it holds, with one thread for each element.

use super::{Driver, Handle, Work};
use crate::error::{Error, Result, require};
use crate::report::refuse;

/// A function's handle is its module's plus this.
const FUNCTION: Handle = 8;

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
        if name == "add_one" {
            Ok(module + FUNCTION)
        } else {
            Err(Error::NotFound)
        }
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
        if self.modules.get(&function.wrapping_sub(FUNCTION)) != Some(&self.stream_context(stream))
        {
            return Err(refuse(
                Error::InvalidHandle,
                "the kernel is not of the stream's context",
            ));
        }
        require(threads > 0)?;
        match threads.min(count.into()) as usize * size_of::<u32>() {
            0 => Ok(()),
            len => self.submit(stream, Work::Increment { address: data, len }),
        }
    }
}
