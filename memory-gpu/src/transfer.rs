//! The [`Transfer`] capability of each kind of GPU memory.
#![allow(unsafe_code)]

use memory_core_handles::{Deadline, Fence, Move, RegionMut, Result, Span, Stream, Transfer};
use memory_os::CpuTransfer;

use crate::abi::STREAM_PER_THREAD;
use crate::copies::{Copies, can_access, check_route, fill, is_on_a_stream, is_pageable};
use crate::driver::Driver;
use crate::event::Event;
use crate::platform::Device;
use crate::runtime::Runtime;
use crate::stream::native_in;
use crate::unfenced_work::UnfencedWork;

/// The [`Transfer`] of memory that the CPU cannot address.
#[derive(Debug)]
pub(crate) struct DeviceTransfer(pub(crate) &'static Device);

impl DeviceTransfer {
    /// Copies between two devices through host memory, and waits for that.
    ///
    /// # Safety
    ///
    /// As for [`Transfer::submit`].
    unsafe fn copy_through_host(&self, step: &Move<'_>, after: &[Fence]) -> Result<()> {
        let whole = step.src.size();
        let mut buffer = vec![0u8; whole.min(8 << 20)];
        for offset in (0..whole).step_by(buffer.len()) {
            let size = buffer.len().min(whole - offset);
            let host = buffer[..size].span_mut();
            let download = Move::new(step.src.narrow(offset, size)?, host);
            let upload = Move::new(host, step.dst.narrow(offset, size)?);
            for half in [download, upload] {
                // SAFETY: the caller vouches for the device's side, and the buffer outlives the wait.
                unsafe { self.submit(&[half], after) }?.wait_until_stopped()?;
            }
        }
        Ok(())
    }
}

// SAFETY: work goes on a copy stream behind `after`, the fence is an event behind that work, and a
// failure counts as stopped only once its stream has been waited for, as a blocking copy does.
unsafe impl Transfer for DeviceTransfer {
    fn supports(&self, Move { src, dst, .. }: &Move<'_>) -> bool {
        let owner_of = |span: &Span<'_>| self.0.context.runtime.owner_of(span);
        let known = |span: &Span<'_>| span.access().is_addressable() || owner_of(span).is_some();
        known(src) && known(dst) && owner_of(src).or(owner_of(dst)).is_some()
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        let (platform, runtime) = (self.0.platform, self.0.context.runtime);
        // A driver may read pageable memory at once, ahead of the stream. That is harmless only
        // where the fences stand for streams that use other memory.
        let from_streams = moves
            .iter()
            .any(|step| is_on_a_stream(&step.src) || is_on_a_stream(&step.dst));
        if moves
            .iter()
            .any(|step| is_pageable(&step.src) && (is_on_a_stream(&step.src) || !from_streams))
        {
            after
                .iter()
                .try_for_each(|fence| fence.wait(Deadline::NEVER))?;
        }
        // The source's device does the work, since a write to a peer is faster than a read.
        let mut batches: Vec<(&'static Device, Vec<Move<'_>>)> = Vec::new();
        for step in moves {
            let owner = runtime.owner_of(&step.src).or(runtime.owner_of(&step.dst));
            let device = platform.device(owner.unwrap_or(0))?;
            if !can_access(device, &step.dst) {
                // SAFETY: the caller's duties are the same.
                unsafe { self.copy_through_host(step, after) }?;
            } else if let Some((_, batch)) = batches.iter_mut().find(|(known, _)| *known == device)
            {
                batch.push(*step);
            } else {
                batches.push((device, vec![*step]));
            }
        }
        Ok(Fence::all(batches.into_iter().map(|(device, batch)| {
            let fence = Copies::sort(device, &batch).and_then(|copies| {
                // SAFETY: the caller holds the memory until the fence has stopped.
                (device.copy_streams).submit("copy", after, |driver, stream| unsafe {
                    copies.enqueue(driver, stream)
                })
            });
            fence.unwrap_or_else(Fence::failed)
        })))
    }

    unsafe fn copy_blocking(&self, moves: &[Move<'_>], streams: &[Stream]) -> Option<Result<()>> {
        let (context, runtime) = (self.0.context, self.0.context.runtime);
        let is_local = |Move { src, dst, .. }: &Move<'_>| {
            let mut owners = [src, dst]
                .into_iter()
                .filter_map(|span| runtime.owner_of(span));
            owners.all(|owner| owner == context.ordinal())
        };
        if !(runtime.is_usable() && moves.iter().all(is_local)) {
            return None;
        }
        let user = match streams {
            [] => None,
            [only] => Some(native_in(context, only)?),
            _ => return None,
        };
        // Never the application's stream, on which another thread can begin a capture at any time.
        // The graph would then keep the addresses of memory that is only borrowed.
        let (stream, _load) = self.0.copy_streams.least_loaded().ok()?;
        let copies = Copies::sort(self.0, moves).ok()?;
        let mut is_queued = false;
        // SAFETY: both streams are alive. The memory is this device's or the host's, its one user
        // is waited for first, and the caller holds it until the copy stream has been waited for.
        let work = || unsafe {
            let driver = runtime.driver;
            if let Some(user) = user {
                if driver.is_capturing(user.handle)? {
                    return Ok(());
                }
                driver.synchronize_stream(user.handle)?;
            }
            is_queued = true;
            copies.enqueue(driver, stream.handle)?;
            driver.synchronize_stream(stream.handle)
        };
        // The wait for the user costs a call, which not changing the device makes up for.
        let names_device = user.is_some_and(|user| user.handle > STREAM_PER_THREAD);
        let outcome = if runtime.vendor.streams_know_device && names_device {
            runtime.with_relaxed_mode(work)
        } else {
            runtime.with_context(context.handle, work)
        };
        match outcome.map_err(|fault| context.explain("copy", fault)) {
            Ok(()) => is_queued.then_some(Ok(())),
            Err(error) if is_queued => Some(
                UnfencedWork::wait_or_fence(stream, error)
                    .and_then(|fence| fence.wait_until_stopped()),
            ),
            Err(error) => Some(Err(error)),
        }
    }

    unsafe fn submit_on(
        &self,
        stream: &Stream,
        batches: &[Vec<Move<'_>>],
    ) -> Option<Result<Vec<Fence>>> {
        let native = native_in(self.0.context, stream)?;
        let sort = |batch: &Vec<Move<'_>>| {
            (batch.iter()).try_for_each(|step| check_route(self.0, step))?;
            Copies::sort(self.0, batch)
        };
        let batches = batches.iter().map(sort).collect::<Result<Vec<_>>>().ok()?;
        // SAFETY: the routes are checked, and the caller holds the memory until the last fence.
        let enqueue = |step: usize, driver: &dyn Driver| unsafe {
            batches[step].enqueue(driver, native.handle)
        };
        match Event::record_after_each(native, batches.len(), enqueue) {
            Ok(fences) => fences.map(Ok),
            Err(error) => Some(
                UnfencedWork::wait_or_fence(native, error).map(|fence| vec![fence; batches.len()]),
            ),
        }
    }

    unsafe fn fill(&self, dst: Span<'_>, byte: u8, after: &[Fence]) -> Result<Fence> {
        self.0.context.check_usable("fill")?;
        // SAFETY: `dst` is this device's, and the caller holds it until the fence has stopped.
        (self.0.copy_streams).submit("fill", after, |_, stream| unsafe {
            fill(self.0.context.runtime, dst, byte, stream)
        })
    }
}

/// The [`Transfer`] of pinned and unified memory: the CPU's, with each access recorded.
#[derive(Debug)]
pub(crate) struct HostTransfer(pub(crate) &'static Runtime);

#[deny(clippy::missing_trait_methods)]
// SAFETY: the CPU's transfer does all the work, and keeps the promises.
unsafe impl Transfer for HostTransfer {
    fn supports(&self, step: &Move<'_>) -> bool {
        CpuTransfer.supports(step)
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        for Move { src, dst, .. } in moves {
            self.0.record_access(src);
            self.0.record_access(dst);
        }
        // SAFETY: the caller's duties are the same.
        unsafe { CpuTransfer.submit(moves, after) }
    }

    unsafe fn copy_blocking(&self, _moves: &[Move<'_>], _streams: &[Stream]) -> Option<Result<()>> {
        // `submit` already blocks.
        None
    }

    unsafe fn submit_on(&self, _: &Stream, _: &[Vec<Move<'_>>]) -> Option<Result<Vec<Fence>>> {
        None
    }

    unsafe fn fill(&self, dst: Span<'_>, byte: u8, after: &[Fence]) -> Result<Fence> {
        self.0.record_access(&dst);
        // SAFETY: the caller's duties are the same.
        unsafe { CpuTransfer.fill(dst, byte, after) }
    }
}
