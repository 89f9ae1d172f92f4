//! Queueing work on an application's stream, which may be captured into a graph.
//!
//! A graph uses its addresses again at every launch, long after the borrow that gave them has
//! ended. So work goes into a capture only if a scope will hold its memory.
#![allow(unsafe_code)]

use memory_core_handles::{ErrorKind, Result, Span, Stream};

use crate::driver::Driver;
use crate::function_table::CallResult;
use crate::native_stream::NativeStream;

/// The number of the capture that `stream` is in, unless the application answers for its memory.
/// The context is entered.
fn checked_capture(stream: &NativeStream, driver: &dyn Driver) -> CallResult<Option<u64>> {
    // SAFETY: the stream is alive.
    let id = unsafe {
        match driver.is_capturing(stream.handle)? {
            true => driver.capture_id(stream.handle)?,
            false => None,
        }
    };
    Ok(id.filter(|&id| !stream.is_unscoped_capture(id)))
}

fn hold_of(stream: &NativeStream, operation: &'static str, capture: u64) -> Result<Stream> {
    stream.context.captures.find(capture).ok_or_else(|| {
        let detail = "the stream is being captured, and nothing would hold the memory for the \
                      graph; call a pool's `begin_capture` first";
        (stream.context).error(ErrorKind::Unsupported, operation, detail)
    })
}

fn put_on(spans: &[Span<'_>], hold: &Stream) {
    for streams in spans.iter().filter_map(Span::streams) {
        streams.insert(hold);
    }
}

/// Makes the graph hold `span` if `stream` is being captured. Fails if that capture has no scope.
pub(crate) fn hold_if_captured(stream: &NativeStream, span: Span<'_>) -> Result<()> {
    const OPERATION: &str = "use on a stream";
    let ask = |driver: &dyn Driver| checked_capture(stream, driver);
    if let Some(capture) = stream.context.run_capture_safe(OPERATION, ask)? {
        put_on(&[span], &hold_of(stream, OPERATION, capture)?);
    }
    Ok(())
}

/// Calls `mark`, which notes the stream in every span or fails, and then `enqueue`. In a capture
/// the graph holds the spans as well, and in one with no scope neither is called.
pub(crate) fn enqueue_checked(
    stream: &NativeStream,
    operation: &'static str,
    spans: &[Span<'_>],
    mark: impl FnOnce() -> Result<()>,
    enqueue: impl FnOnce(&dyn Driver) -> CallResult,
) -> Result<()> {
    let context = stream.context;
    let explain = |fault| context.explain(operation, fault);
    let work = |driver: &dyn Driver| {
        let ask = || {
            context
                .runtime
                .if_usable(|| checked_capture(stream, driver))
        };
        let hold_for =
            |capture: Option<_>| (capture.map(|id| hold_of(stream, operation, id))).transpose();
        let before = ask().map_err(explain)?;
        let hold = hold_for(before)?;
        mark()?;
        hold.iter().for_each(|hold| put_on(spans, hold));
        let queued = context.runtime.if_usable(|| enqueue(driver));
        // Another thread may have begun a capture since, and the work may be in it.
        let late_hold = (context.runtime.retry_once(ask).map_err(explain))
            .and_then(|after| hold_for(after.filter(|_| after != before)))
            .inspect_err(|_| {
                // A capture does not survive a wait for its stream, so no graph comes of it.
                // SAFETY: the stream is alive.
                let wait = || unsafe { driver.synchronize_stream(stream.handle) };
                let _ = context.runtime.if_usable(wait);
            });
        late_hold
            .iter()
            .flatten()
            .for_each(|hold| put_on(spans, hold));
        queued.map_err(explain).and(late_hold.map(drop))
    };
    context.run(operation, |driver| Ok(work(driver)))?
}
