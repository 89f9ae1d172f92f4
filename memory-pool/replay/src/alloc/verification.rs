//! The replay that fills every block and checks it on free.

use memory_core_handles::prelude::*;

use super::streams::{self, Streams};
use crate::progress;
use crate::trace::Trace;

/// Bytes go in and out through buffers of this size, which works for every kind of memory.
const PIECE: usize = 1 << 20;

/// How many blocks did not hold their bytes until their free, or until the end. Those that
/// `was_refused` names are left out: they are counted already, and any other refusal is an error.
pub(super) fn corrupt_blocks(
    trace: &Trace,
    streams: &Streams,
    memory: &Memory,
    was_refused: impl Fn(u32) -> bool,
) -> Result<u64, Error> {
    let mut slots: Vec<Option<(u32, Block)>> = (0..trace.slots).map(|_| None).collect();
    let mut contents = Contents {
        expected: vec![0; PIECE / 8],
        found: vec![0; PIECE],
    };
    let mut corrupt = 0;
    let bar = progress::bar(
        "verifying",
        trace
            .blocks
            .iter()
            .map(|block| block.bytes)
            .fold(0, u64::saturating_add),
    );
    for &event in trace
        .events
        .iter()
        .filter(|event| !was_refused(event.block))
    {
        let traced = trace.block(event);
        let slot = &mut slots[traced.slot as usize];
        if let Some((number, block)) = slot.take() {
            corrupt += u64::from(!contents.is_intact(number, &block)?);
            streams::free(block, streams.of(event));
        } else {
            let request = streams::request(traced.bytes as usize, streams.of(event));
            let mut block = memory.alloc_with(request)?;
            contents.fill(event.block, &mut block)?;
            *slot = Some((event.block, block));
            bar.inc(traced.bytes);
        }
    }
    for (number, block) in slots.iter().flatten() {
        corrupt += u64::from(!contents.is_intact(*number, block)?);
    }
    Ok(corrupt)
}

struct Contents {
    expected: Vec<u64>,
    found: Vec<u8>,
}

impl Contents {
    fn fill(&mut self, number: u32, block: &mut Block) -> Result<(), Error> {
        pieces(block.size()).try_for_each(|(offset, len)| {
            block.write_at(offset, pattern(&mut self.expected, number, offset, len))
        })
    }

    fn is_intact(&mut self, number: u32, block: &Block) -> Result<bool, Error> {
        for (offset, len) in pieces(block.size()) {
            block.read_at(offset, &mut self.found[..len])?;
            if self.found[..len] != *pattern(&mut self.expected, number, offset, len) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn pieces(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size)
        .step_by(PIECE)
        .map(move |offset| (offset, PIECE.min(size - offset)))
}

/// Bytes that depend on the block and the offset, so that an overlap or a shift shows.
fn pattern(words: &mut [u64], number: u32, offset: usize, len: usize) -> &[u8] {
    const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;
    let start = (u64::from(number) + 1).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mut next = start.wrapping_add(STRIDE.wrapping_mul(offset as u64 / 8));
    for word in &mut words[..len.div_ceil(8)] {
        *word = next;
        next = next.wrapping_add(STRIDE);
    }
    &bytemuck::cast_slice(words)[..len]
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use memory_core_handles::{Access, Allocation, BackendInfo};

    use super::*;

    /// Breaks the contract: every block is the same memory.
    #[derive(Debug)]
    struct Overlapping(BackendInfo, Block);

    // SAFETY: the blocks overlap on purpose. They are `Shared`, so they give no slices, they fit
    // the memory behind them, and one thread copies to one at a time.
    unsafe impl Backend for Overlapping {
        fn info(&self) -> &BackendInfo {
            &self.0
        }

        unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation, Error> {
            assert!(request.size() <= self.1.size());
            Ok(Allocation::new(self.1.addr(), request))
        }

        unsafe fn release(&self, _: Allocation, _: &[Stream]) {}
    }

    #[test]
    fn overwritten_blocks_are_found_on_free_and_at_the_end() {
        let text = "event,id,bytes\nalloc,1,1048579\nalloc,2,9\nfree,1,\nalloc,3,1\n";
        let trace = Trace::from_reader("trace", text.as_bytes(), None).unwrap();
        let host = Memory::new(memory_host::HostBackend::new());
        assert_eq!(
            corrupt_blocks(&trace, &Streams::default(), &host.erased(), |_| false).unwrap(),
            0
        );

        let info = host.info().clone().with_access(Access::Shared);
        let broken = Memory::new(Overlapping(info, host.alloc(2 * PIECE).unwrap()));
        assert_eq!(
            corrupt_blocks(&trace, &Streams::default(), &broken.erased(), |_| false).unwrap(),
            2
        );
    }
}
