//! The tests' way in: one entry point that takes a line of text. `sim-harness` is its only caller.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard};

use crate::call::Call;
use crate::cards::Vendor;
use crate::error::{Error, Result};
use crate::model::Driver;
use crate::pointer::{In, Out};
use crate::pose::setting;

struct Control {
    calls: BTreeMap<&'static str, u64>,
    fault: Option<Fault>,
    failed: &'static str,
    shut_down: bool,
}

struct Fault {
    /// How many matching calls succeed first.
    after: u64,
    /// What the name of a matching call contains.
    pattern: String,
    /// Whether every matching call after that fails too.
    persists: bool,
}

fn control() -> MutexGuard<'static, Control> {
    static CONTROL: Mutex<Control> = Mutex::new(Control {
        calls: BTreeMap::new(),
        fault: None,
        failed: "",
        shut_down: false,
    });
    CONTROL.lock().expect("a panic in the driver aborts")
}

/// Counts a call, and fails it if a test asked for that.
pub(crate) fn count(name: &'static str) -> Result {
    let mut control = control();
    if control.calls.is_empty() && control.fault.is_none() {
        control.fault = setting("FAIL_CALL").and_then(|nth| Fault::new(nth, ""));
    }
    *control.calls.entry(name).or_default() += 1;
    if control.shut_down {
        return Err(Error::Deinitialized);
    }
    let Some(fault) = control
        .fault
        .as_mut()
        .filter(|fault| name.contains(&fault.pattern))
    else {
        return Ok(());
    };
    if let Some(after) = fault.after.checked_sub(1) {
        fault.after = after;
        return Ok(());
    }
    let allocates = [
        "MemAlloc",
        "HostAlloc",
        "Malloc",
        "MemCreate",
        "HostRegister",
    ];
    let error = if allocates.iter().any(|word| name.contains(word)) {
        Error::OutOfMemory
    } else {
        Error::Unknown
    };
    control.fault.take_if(|fault| !fault.persists);
    control.failed = name;
    Err(error)
}

impl Fault {
    fn new(nth: u64, pattern: &str) -> Option<Self> {
        Some(Self {
            after: nth.checked_sub(1)?,
            pattern: pattern.to_owned(),
            persists: false,
        })
    }
}

fn each_driver<T>(mut ask: impl FnMut(&mut Driver) -> T) -> [T; 2] {
    [Vendor::Nvidia, Vendor::Amd].map(|vendor| ask(&mut Call::lock(vendor)))
}

fn total(ask: impl FnMut(&mut Driver) -> usize) -> String {
    each_driver(ask).iter().sum::<usize>().to_string()
}

fn vendor_named(name: &str) -> Vendor {
    if name == "cuda" {
        Vendor::Nvidia
    } else {
        Vendor::Amd
    }
}

fn answer(request: &str) -> Option<String> {
    let words: Vec<&str> = request.split(' ').collect();
    Some(match words[..] {
        ["calls"] => control()
            .calls
            .iter()
            .map(|(name, n)| format!("{name} {n}\n"))
            .collect(),
        ["fail", nth, pattern] => {
            let mut control = control();
            (control.fault, control.failed) = (Fault::new(nth.parse().ok()?, pattern), "");
            String::new()
        }
        ["fail-all", pattern] => {
            let fault = Fault {
                persists: true,
                ..Fault::new(1, pattern)?
            };
            let mut control = control();
            (control.fault, control.failed) = (Some(fault), "");
            String::new()
        }
        ["failed"] => control().failed.to_owned(),
        ["shut-down"] => {
            control().shut_down = true;
            String::new()
        }
        ["patience", polls] => {
            let polls = polls.parse().ok()?;
            each_driver(|driver| driver.patience = polls);
            String::new()
        }
        ["capture-before", vendor, pattern, stream] => {
            let trigger = (pattern.to_owned(), stream.parse().ok()?);
            Call::lock(vendor_named(vendor)).capture_before = Some(trigger);
            String::new()
        }
        ["live-memory"] => each_driver(|driver| driver.live_memory())
            .concat()
            .join("\n"),
        ["live-handles"] => total(|driver| driver.live_handles()),
        ["pending"] => total(|driver| driver.pending()),
        ["pinned"] => total(|driver| driver.pinned_bytes()),
        ["used", vendor, ordinal] => Call::lock(vendor_named(vendor))
            .device(ordinal.parse().ok()?)
            .ok()?
            .used
            .to_string(),
        _ => return None,
    })
}

/// Answers `request` into `reply`, cut to `room` bytes. False if the request makes no sense.
#[unsafe(no_mangle)]
extern "C" fn memory_sim_control(request: In<c_char>, reply: Out<c_char>, room: u32) -> bool {
    let answer = request.text().ok().and_then(|request| answer(&request));
    answer.is_some_and(|text| reply.set_text(&text, room.into()).is_ok())
}
