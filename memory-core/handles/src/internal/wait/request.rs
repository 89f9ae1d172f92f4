//! A request that a future can take to another thread.

use memory_core_contract::{Deadline, Request, Stream};

/// A [`Request`] with its own handle to its stream.
pub struct OwnedRequest {
    request: Request<'static>,
    stream: Option<Stream>,
}

impl OwnedRequest {
    /// A future can be cancelled, so with no deadline it waits for as long as it takes.
    pub fn new(from: Request<'_>) -> Self {
        let mut request = Request::new(from.size())
            .with_align(from.align())
            .with_label(from.label())
            .with_step(from.step())
            .with_deadline(from.started().deadline().unwrap_or(Deadline::NEVER));
        if from.is_zeroed() {
            request = request.zeroed();
        }
        if from.is_populated() {
            request = request.populated();
        }
        let stream = from.stream().cloned();
        Self { request, stream }
    }

    pub fn get(&self) -> Request<'_> {
        (self.stream.as_ref()).map_or(self.request, |stream| self.request.on_stream(stream))
    }

    pub fn deadline(&self) -> Deadline {
        self.request.deadline().unwrap_or(Deadline::NEVER)
    }
}
