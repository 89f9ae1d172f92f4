//! Steering the simulated driver from inside the process that uses it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;

use libloading::Library;

use crate::Report;
use crate::installation::{DRIVER, FOLDER, REPORT};

type Control = unsafe extern "C" fn(*const c_char, *mut u8, u32) -> bool;

/// Driver calls, counted by the name of the entry point.
#[derive(Debug)]
pub struct Calls(BTreeMap<String, u64>);

impl Calls {
    /// How many there are.
    pub fn total(&self) -> u64 {
        self.to("")
    }

    /// How many went to entry points whose name contains `pattern`.
    pub fn to(&self, pattern: &str) -> u64 {
        let matching = self.0.iter().filter(|(name, _)| name.contains(pattern));
        matching.map(|(_, count)| count).sum()
    }
}

/// The simulated driver of this process. Its methods panic if the driver does not answer.
#[derive(Debug)]
pub struct Sim {
    control: Control,
    report: PathBuf,
}

impl Sim {
    /// `None` unless the process runs on a simulated [`Machine`](crate::Machine).
    pub fn attach() -> Option<Self> {
        let folder = PathBuf::from(env::var_os(FOLDER)?);
        // SAFETY: the simulated driver runs no code on loading, and is linked never to be
        // unloaded, so the function outlives the handle. `Control` is its signature.
        let control = unsafe {
            *Library::new(folder.join(DRIVER))
                .ok()?
                .get(b"memory_sim_control")
                .ok()?
        };
        Some(Self {
            control,
            report: env::var_os(REPORT)?.into(),
        })
    }

    fn ask(&self, request: &str) -> String {
        let text = CString::new(request).expect("a request has no zero byte");
        let mut reply = vec![0; 1 << 16];
        // SAFETY: `text` is terminated, and `reply` has the room that is stated.
        let understood =
            unsafe { (self.control)(text.as_ptr(), reply.as_mut_ptr(), reply.len() as u32) };
        assert!(understood, "the simulated driver refused `{request}`");
        CStr::from_bytes_until_nul(&reply)
            .expect("a reply is terminated")
            .to_string_lossy()
            .into_owned()
    }

    fn count(&self, request: &str) -> u64 {
        self.ask(request).parse().expect("the reply is a number")
    }

    /// How often each entry point has been called.
    pub fn calls_by_name(&self) -> BTreeMap<String, u64> {
        let row = |line: &str| {
            line.split_once(' ')
                .and_then(|(name, n)| Some((name.to_owned(), n.parse().ok()?)))
        };
        self.ask("calls").lines().filter_map(row).collect()
    }

    /// How many calls CUDA, HIP and NVML have had.
    pub fn calls(&self) -> u64 {
        self.calls_to("")
    }

    /// How many calls there have been to entry points whose name contains `pattern`.
    pub fn calls_to(&self, pattern: &str) -> u64 {
        Calls(self.calls_by_name()).to(pattern)
    }

    /// Runs `work`, and returns its result with the calls that the process made meanwhile.
    pub fn calls_during<T>(&self, work: impl FnOnce() -> T) -> (T, Calls) {
        let before = self.calls_by_name();
        let result = work();
        let mut calls = self.calls_by_name();
        calls.retain(|name, count| {
            *count -= before.get(name).unwrap_or(&0);
            *count > 0
        });
        (result, Calls(calls))
    }

    /// Fails the `nth` call from now, counting from 1; 0 cancels. The call has no effect, and
    /// answers "out of memory" if it allocates and "unknown error" otherwise.
    pub fn fail_call(&self, nth: u64) {
        self.fail_call_to("", nth);
    }

    /// As [`fail_call`](Self::fail_call), counting only names that contain `pattern`.
    pub fn fail_call_to(&self, pattern: &str, nth: u64) {
        self.ask(&format!("fail {nth} {pattern}"));
    }

    /// Fails every call whose name contains `pattern`, until another fault is set or cancelled.
    pub fn fail_calls_to(&self, pattern: &str) {
        self.ask(&format!("fail-all {pattern}"));
    }

    /// The entry point that the last fault hit, if it has hit.
    pub fn failed_call(&self) -> Option<String> {
        Some(self.ask("failed")).filter(|name| !name.is_empty())
    }

    /// Makes every later call answer that the driver has shut down.
    pub fn shut_down(&self) {
        self.ask("shut-down");
    }

    /// Starts capturing `stream` just before the next call whose name contains `pattern`, as
    /// another thread might. `vendor` is `cuda` or `rocm`.
    pub fn begin_capture_before(&self, vendor: &str, pattern: &str, stream: usize) {
        self.ask(&format!("capture-before {vendor} {pattern} {stream}"));
    }

    /// How many queries answer "not ready" before one lets the work run; 2 at first.
    pub fn set_patience(&self, queries: u64) {
        self.ask(&format!("patience {queries}"));
    }

    /// How many operations are queued and have not run.
    pub fn pending(&self) -> u64 {
        self.count("pending")
    }

    /// The bytes taken from a device; `vendor` is `cuda` or `rocm`.
    pub fn used_bytes(&self, vendor: &str, ordinal: u32) -> u64 {
        self.count(&format!("used {vendor} {ordinal}"))
    }

    /// The bytes of host memory that are allocated as pinned, or registered.
    pub fn pinned_bytes(&self) -> u64 {
        self.count("pinned")
    }

    /// A line for each allocation, reservation and registration that is live.
    pub fn live_memory(&self) -> Vec<String> {
        self.ask("live-memory").lines().map(String::from).collect()
    }

    /// How many streams, events, graphs and pools are live.
    pub fn live_handles(&self) -> u64 {
        self.count("live-handles")
    }

    /// The violations so far, which then no longer fail the test.
    pub fn take_violations(&self) -> Vec<String> {
        Report::take(&self.report)
            .expect("the report is readable")
            .violations
    }
}
