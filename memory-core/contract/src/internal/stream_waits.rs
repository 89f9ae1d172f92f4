//! Waiting for several streams, on this thread or on another stream.

use crate::internal::queue_of;
use crate::{Deadline, Error, ErrorKind, Result, Span, Stream};

/// Waits for the work queued so far on `streams`. Returns whether it is known to have stopped.
/// If it is not, the caller must leak the memory that the work may be using.
pub fn wait_for_streams(streams: &[Stream]) -> bool {
    streams.iter().all(|stream| {
        // A failure leaks memory, so it is tried twice.
        let fence = stream.record().or_else(|_| stream.record());
        // Not `wait_until_stopped`: a destructor would hang for as long as the driver fails.
        fence.is_ok_and(|fence| fence.wait(Deadline::NEVER).is_ok() || fence.poll().has_stopped())
    })
}

/// Puts the later work of `stream` behind what is on each other stream of `all` now.
pub fn follow_all(stream: &Stream, all: &[Stream]) -> Result<()> {
    let follow = |other: &Stream| match other.record() {
        Ok(fence) => stream.wait_for(&fence),
        // A stream that is being captured gives no fence, but its graph can hold the dependency.
        Err(_) if queue_of(stream).follow_in_capture(other)? => Ok(()),
        Err(error) => Err(error),
    };
    all.iter()
        .filter(|&other| other != stream)
        .try_for_each(follow)
}

/// Makes `stream` wait for the other streams that use `spans`, and adds it to them.
pub fn join_streams(stream: &Stream, spans: &[Span<'_>]) -> Result<()> {
    for span in spans {
        span.check_process("use on a stream")?;
        let users = span.streams().ok_or_else(|| {
            let detail = "this region keeps no streams, so it could be freed while in use";
            Error::new(ErrorKind::Unsupported, "use on a stream", detail)
        })?;
        let mut others = Vec::new();
        span.collect_streams(&mut others);
        follow_all(stream, &others)?;
        users.insert(stream);
    }
    Ok(())
}
