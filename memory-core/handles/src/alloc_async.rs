//! Allocating from any backend as a future.

use crate::internal::wait::{self, OwnedRequest};
use crate::internal::{HeedsMayBlock, find_layer};
use crate::{Backend, Block, Memory, Request, Result};

impl<B: Backend + ?Sized> Memory<B> {
    /// Allocates `size` bytes, and waits for as long as that takes. See
    /// [`alloc_with_async`](Self::alloc_with_async).
    pub async fn alloc_async(&self, size: usize) -> Result<Block> {
        self.alloc_with_async(Request::new(size)).await
    }

    /// Allocates as `request` says, on any executor. In a pool or a budget it takes its place among
    /// the waiting requests when it is first polled, and waits until the request's deadline, or
    /// with none until it is dropped. Dropping it gives back whatever it has got.
    ///
    /// A poll takes only what is idle in a pool. Anything that could block, such as growing,
    /// zeroing or asking other holders for memory, runs on a shared background thread.
    ///
    /// ```
    /// # use memory_core::prelude::*;
    /// async fn scratch(pool: &Memory) -> Result<Block, Error> {
    ///     let request = Request::new(1 << 20).with_deadline(std::time::Duration::from_secs(5));
    ///     pool.alloc_with_async(request).await
    /// }
    /// ```
    pub async fn alloc_with_async(&self, request: Request<'_>) -> Result<Block> {
        let can_try_now = !request.is_zeroed() && find_layer::<HeedsMayBlock>(&**self).is_some();
        let (memory, request) = (self.clone(), OwnedRequest::new(request));
        let deadline = request.deadline();
        wait::in_turn_async(deadline, can_try_now, move || {
            memory.alloc_with(request.get())
        })
        .await
    }
}
