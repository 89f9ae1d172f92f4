//! Checks of the required methods.

use std::{panic, thread};

use super::pattern::{expect, pattern};
use super::verdict::{Verdict, require};
use memory_core_handles::{
    Backend, Block, ErrorKind, Label, Memory, MemoryDescriptor, RegionExt, Request, Result,
};

const SIZES: [usize; 10] = [1, 7, 64, 255, 1000, 4096, 4097, 65_536, 300_001, 1 << 20];

/// Allocates, and checks the block against the request and against its `neighbours`.
fn place(memory: &Memory, request: Request<'_>, neighbours: &[Block]) -> Result<Block> {
    let block = memory.alloc_with(request)?;
    let align = request.align().max(memory.info().alignment());
    require(
        block.size() == request.size() && block.label() == request.label(),
        || format!("{block:?} does not have the size and the label of {request:?}"),
    )?;
    require(block.addr().is_multiple_of(align), || {
        format!("{block:?} is not aligned to {align}")
    })?;
    for other in neighbours {
        let apart = block.addr() >= other.addr() + other.size()
            || other.addr() >= block.addr() + block.size();
        require(apart, || format!("{block:?} overlaps {other:?}"))?;
    }
    Ok(block)
}

pub(super) fn placement(memory: &Memory) -> Result<Verdict> {
    let label = Label::new("conformance");
    let mut live = Vec::new();
    for align in [1, 16, 256, 4096] {
        for size in SIZES {
            let request = Request::new(size).with_align(align).with_label(label);
            live.push(place(memory, request, &live)?);
        }
        // Freeing every other block makes the next round reuse the gaps.
        live = live.into_iter().step_by(2).collect();
    }
    Ok(Verdict::Passed)
}

pub(super) fn large_alignment(memory: &Memory) -> Result<Verdict> {
    let mut live = Vec::new();
    for align in [1 << 16, 1 << 16, 1 << 21] {
        match place(memory, Request::new(5000).with_align(align), &live) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(Verdict::Skipped),
            block => live.push(block?),
        }
    }
    Ok(Verdict::Passed)
}

pub(super) fn impossible_requests(memory: &Memory) -> Result<Verdict> {
    for size in [usize::MAX >> 2, 1 << 60] {
        require(memory.alloc(size).is_err(), || {
            format!("{size} bytes were granted")
        })?;
    }
    place(memory, Request::new(4096), &[]).map(|_| Verdict::Passed)
}

fn fill_and_compare(memory: &Memory, seed: usize, sizes: &[usize]) -> Result<()> {
    let mut live = Vec::new();
    for (index, &size) in sizes.iter().enumerate() {
        let mut block = place(memory, Request::new(size), &live)?;
        block.write_at(0, &pattern(seed + index, size))?;
        live.push(block);
    }
    // Each is read after its neighbours have been written and some of them freed.
    while let Some(block) = live.pop() {
        expect(&block, &pattern(seed + live.len(), block.size()))?;
    }
    Ok(())
}

pub(super) fn contents(memory: &Memory) -> Result<Verdict> {
    fill_and_compare(memory, 0, &SIZES)?;
    fill_and_compare(memory, 100, &[(3 << 20) + 1]).map(|()| Verdict::Passed)
}

pub(super) fn zeroing(memory: &Memory) -> Result<Verdict> {
    for size in SIZES {
        let mut dirty = memory.alloc(size)?;
        dirty.fill_bytes(0xEE)?;
        expect(&dirty, &vec![0xEE; size])?;
        drop(dirty);
        expect(
            &memory.alloc_with(Request::new(size).zeroed())?,
            &vec![0; size],
        )?;
    }
    Ok(Verdict::Passed)
}

pub(super) fn resizing(memory: &Memory) -> Result<Verdict> {
    let label = Label::new("conformance");
    let mut block = place(memory, Request::new(300_001).with_label(label), &[])?;
    let mut neighbours = Vec::new();
    for (seed, size) in [1 << 20, 70_000, 200_000, 4097, 4100, 1, 65_537]
        .into_iter()
        .enumerate()
    {
        let mut bytes = pattern(seed, block.size());
        block.write_at(0, &bytes)?;
        block.resize_with(Request::new(size).zeroed())?;
        require(block.size() == size && block.label() == label, || {
            format!("{block:?} was to have {size} bytes and keep its label")
        })?;
        // Whatever was cut off can be handed out again, and nothing else can.
        neighbours.push(block);
        let mut neighbour = place(memory, Request::new(100_000), &neighbours)?;
        neighbour.fill_bytes(0xEE)?;
        block = std::mem::replace(&mut neighbours[seed], neighbour);
        bytes.resize(size, 0);
        expect(&block, &bytes)?;
    }
    let untouched = vec![0xEE; 100_000];
    (neighbours.iter()).try_for_each(|neighbour| expect(neighbour, &untouched))?;
    Ok(Verdict::Passed)
}

pub(super) fn threads(memory: &Memory) -> Result<Verdict> {
    let work = |worker: usize| -> Result<Block> {
        (0..8)
            .try_for_each(|round| fill_and_compare(memory, worker * 100 + round, &SIZES[2..8]))?;
        let mut parting = memory.alloc(1000)?;
        parting.write_at(0, &pattern(worker, 1000))?;
        Ok(parting)
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..4)
            .map(|worker| scope.spawn(move || work(worker)))
            .collect();
        for (worker, handle) in workers.into_iter().enumerate() {
            let block = handle
                .join()
                .unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            expect(&block, &pattern(worker, 1000))?;
        }
        Ok(Verdict::Passed)
    })
}
