//! Host functions. Each gets a thread, since it must run even if nobody waits for its stream.

use std::ffi::c_int;
use std::thread;
use std::time::Duration;

use super::{Driver, Handle};
use crate::call::{Call, IN_HOST_FUNCTION};

/// Long enough that a caller who forgets to wait sees work that has not run.
const DELAY: Duration = Duration::from_micros(500);

#[derive(Clone, Copy)]
pub(crate) enum HostFunction {
    Plain(extern "C" fn(usize), usize),
    /// The older form, which is also told its stream and a status.
    Callback(extern "C" fn(Handle, c_int, usize), Handle, usize),
}

impl Driver {
    /// `function` must be the newest operation of `stream`.
    pub(super) fn start_host_function(&self, stream: Handle, function: HostFunction) {
        let vendor = self.vendor;
        let before = self.streams[&stream]
            .queue
            .back()
            .map(|own| own.after.clone())
            .unwrap_or_default();
        thread::spawn(move || {
            thread::sleep(DELAY);
            Call::lock(vendor).wait(&before);
            IN_HOST_FUNCTION.set(true);
            match function {
                HostFunction::Plain(run, data) => run(data),
                HostFunction::Callback(run, handle, data) => run(handle, 0, data),
            }
            let mut call = Call::lock(vendor);
            call.retire(stream);
            call.wake_waiters();
        });
    }
}
