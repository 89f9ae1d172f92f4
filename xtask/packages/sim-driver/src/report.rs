//! Telling of broken rules. They go to a file, so that they outlive the process, its forks and a
//! caller that ignores error codes.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::PathBuf;

use crate::error::Error;
use crate::pose::setting;

thread_local! {
    /// The entry point that this thread is in.
    pub(crate) static ENTRY: Cell<&'static str> = const { Cell::new("") };
}

/// Reports something that no correct program does.
pub(crate) fn violation(what: impl Display) {
    write(&format!("violation: {}: {what}\n", ENTRY.get()));
}

/// Reports a violation that the driver also refuses with `error`.
pub(crate) fn refuse(error: Error, what: impl Display) -> Error {
    violation(what);
    error
}

pub(crate) fn leak(what: &str) {
    write(&format!("leak: {what}\n"));
}

fn write(line: &str) {
    let filed = setting::<PathBuf>("REPORT").is_some_and(|path| {
        let file = OpenOptions::new().append(true).create(true).open(path);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .is_ok()
    });
    if !filed {
        // There is nowhere left to complain to if this fails too.
        let _ = write!(io::stderr(), "simulated driver: {line}");
    }
}
