//! The readers against clean, untidy and damaged files.

mod snapshots;
mod tables;

use std::io::Read;

use super::Trace;
use crate::failure::Failure;

fn read(file: impl Read) -> Result<Trace, String> {
    Trace::from_reader("file", file, None).map_err(|failure| {
        assert!(
            matches!(failure, Failure::Input(_)),
            "{failure:?} should have status 2"
        );
        failure.to_string()
    })
}

#[track_caller]
fn assert_refused(file: impl Read, expected: &str) {
    let message = read(file).expect_err(expected);
    assert!(
        message.contains(expected),
        "{message:?} does not say {expected:?}"
    );
}

/// Each event's change to the live bytes.
fn changes(trace: &Trace) -> Vec<i64> {
    let change = |&event: &super::Event| {
        trace.block(event).bytes as i64 * if event.is_free { -1 } else { 1 }
    };
    trace.events.iter().map(change).collect()
}

fn streams(trace: &Trace) -> Vec<Option<usize>> {
    trace.events.iter().map(|event| event.stream()).collect()
}

/// `pattern`, over and over, without end.
struct Endless(std::iter::Cycle<std::slice::Iter<'static, u8>>);

fn endless(pattern: &'static [u8]) -> Endless {
    Endless(pattern.iter().cycle())
}

impl Read for Endless {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        out.iter_mut()
            .zip(&mut self.0)
            .for_each(|(slot, &byte)| *slot = byte);
        Ok(out.len())
    }
}
