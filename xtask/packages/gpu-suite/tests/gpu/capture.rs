//! The pool during and after the capture of a graph.
#![allow(unsafe_code)]

use std::thread;

use gpu_suite::{CU_STREAM_CAPTURE_MODE_GLOBAL, Class, Vendor, made, ok};
use memory_core::Result;
use memory_core::prelude::*;

use crate::case::{Case, LATE, PLAIN, RANDOM, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, on_stream, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_graphs_blocks_are_held_until_its_scope_is_dropped).on(&[LATE, RANDOM, PLAIN]),
        case!(the_pool_neither_polls_nor_gives_memory_back_in_a_scope).only_on(&[LATE, PLAIN]),
        case!(another_threads_work_leaves_a_capture_intact),
    ]
}

struct Graph {
    vendor: Vendor,
    stream: usize,
    executable: usize,
}

impl Graph {
    /// Captures in the strictest mode. Panics if `work` spoils the capture.
    fn capture(rig: &Rig, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (vendor, stream) = (rig.vendor, rig.raw(stream)?);
        vendor.make_current(0);
        // SAFETY: the stream is alive, and the graph is destroyed once.
        unsafe {
            ok(vendor.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
            let outcome = work();
            let graph = made(|graph| vendor.cuStreamEndCapture(stream, graph));
            let executable =
                made(|executable| vendor.cuGraphInstantiateWithFlags(executable, graph, 0));
            ok(vendor.cuGraphDestroy(graph));
            outcome.map(|()| Self {
                vendor,
                stream,
                executable,
            })
        }
    }

    fn launch(&self) {
        // SAFETY: each case keeps the stream, and the memory that the graph uses, alive.
        ok(unsafe { self.vendor.cuGraphLaunch(self.executable, self.stream) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once; a launch that is still queued keeps what it needs.
        ok(unsafe { self.vendor.cuGraphExecDestroy(self.executable) });
    }
}

fn a_graphs_blocks_are_held_until_its_scope_is_dropped(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 8 * MIB)?);
    let stream = gpu.create_stream()?;
    let (mut input, mut output) = (
        on_stream(&pool, &stream, MIB)?,
        on_stream(&pool, &stream, MIB)?,
    );
    let mut scope = pool.begin_capture(&stream);
    let graph = Graph::capture(rig, &stream, || {
        let mut scratch = on_stream(&pool, &stream, 2 * MIB)?;
        gpu.copy_on(&stream, &input, &mut scratch.part_mut(0, MIB)?)?;
        gpu.copy_on(&stream, &scratch.part(0, MIB)?, &mut output)
    })?;
    scope.end_capture();
    pool.trim();
    let mut others = Vec::new();
    while let Ok(mut other) = on_stream(&pool, &stream, MIB) {
        other.fill_bytes(0xee)?;
        others.push(other);
    }
    assert_eq!(
        others.len(),
        4,
        "the scratch block was reused, or more than it was held"
    );
    for seed in 0..2 {
        input.write_at(0, &pattern(seed, MIB))?;
        graph.launch();
        assert_holds(&output, &pattern(seed, MIB))?;
    }
    others
        .iter()
        .try_for_each(|other| assert_holds(other, &[0xee; MIB]))?;
    // The last launch is still queued when its memory goes back.
    rig.delay(&stream)?;
    graph.launch();
    drop(scope);
    patterned(&pool, 9, 2 * MIB)?;
    assert_holds(&output, &pattern(1, MIB))
}

fn the_pool_neither_polls_nor_gives_memory_back_in_a_scope(rig: &Rig) -> Result<()> {
    let builder = memory_pool::Pool::builder(rig.memory(Class::Device)?)
        .limit(16 * MIB)
        .idle_threshold(0);
    let (gpu, pool) = (rig.gpu()?, Memory::new(builder.build()?));
    let (captured, other) = (gpu.create_stream()?, gpu.create_stream()?);
    let (idle, busy) = (pool.alloc(4 * MIB)?, on_stream(&pool, &other, 4 * MIB)?);
    let mut scope = pool.begin_capture(&captured);
    let forbidden =
        || ["Event", "Query", "Synchronize", "Unmap", "Free"].map(|name| rig.sim().calls_to(name));
    let before = forbidden();
    Graph::capture(rig, &captured, || {
        drop((idle, busy));
        pool.trim();
        let refusal = on_stream(&pool, &captured, 16 * MIB).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory, "{refusal}");
        gpu.fill_on(&captured, &mut on_stream(&pool, &captured, 6 * MIB)?, 1)
    })?;
    assert_eq!(forbidden(), before);
    scope.end_capture();
    drop(scope);
    pool.trim();
    assert_eq!(rig.used(0), 0);
    Ok(())
}

fn another_threads_work_leaves_a_capture_intact(rig: &Rig) -> Result<()> {
    let (gpu, captured_pool, other_pool) = (
        rig.gpu()?,
        rig.pool(Class::Device, 8 * MIB)?,
        rig.pool(Class::Device, 8 * MIB)?,
    );
    let stream = gpu.create_stream()?;
    let mut output = on_stream(&captured_pool, &stream, MIB)?;
    let mut scope = captured_pool.begin_capture(&stream);
    let elsewhere = || {
        let (_, block) = start_copy(pattern(3, MIB), other_pool.alloc(MIB)?).wait(PATIENCE)?;
        assert_holds(&block, &pattern(3, MIB))
    };
    let graph = Graph::capture(rig, &stream, || {
        gpu.fill_on(&stream, &mut output, 5)?;
        // Its own work cannot be waited for, which must be an error and spoil nothing.
        assert!(output.read_at(0, &mut [0u8]).is_err());
        thread::scope(|scope| scope.spawn(elsewhere).join().expect("no panic"))
    })?;
    scope.end_capture();
    graph.launch();
    assert_holds(&output, &[5; MIB])
}
