//! Our blocks in cudarc's copies and launches.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaGraph, CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result,
};
use cudarc::nvrtc::Ptx;
use memory_cuda::{CudaBackend, CudarcHostSlice, CudarcStream, prelude::*};
use memory_pool_alloc::Pool;
use sim_harness::Machine;

const ADD_ONE: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry add_one(.param .u64 data, .param .u32 count) {
    .reg .pred %p;
    .reg .b32 %r<3>;
    .reg .b64 %d<2>;
    ld.param.u64 %d0, [data];
    ld.param.u32 %r0, [count];
    mov.u32 %r1, %tid.x;
    setp.ge.u32 %p, %r1, %r0;
    @%p ret;
    mad.wide.u32 %d1, %r1, 4, %d0;
    ld.u32 %r2, [%d1];
    add.u32 %r2, %r2, 1;
    st.u32 [%d1], %r2;
    ret;
}";

fn stream_and_block(
    backend: fn(u32) -> Result<CudaBackend, Error>,
) -> (Arc<CudaStream>, CudarcStream, Block) {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let both = CudarcStream::new(theirs.clone()).unwrap();
    let mut block = Memory::new(backend(0).unwrap())
        .alloc_array::<u32>(4)
        .unwrap();
    block.write_at(0, &[1u32, 2, 3, 4]).unwrap();
    (theirs, both, block)
}

fn contents(block: &Block) -> [u32; 4] {
    let mut values = [0; 4];
    block.read_at(0, &mut values).unwrap();
    values
}

#[test]
fn a_kernel_takes_a_view_and_our_next_read_waits_for_it() {
    for backend in [
        CudaBackend::device,
        CudaBackend::driver_pool,
        CudaBackend::unified,
    ] {
        Machine::new().run(|sim| {
            let (theirs, both, mut block) = stream_and_block(backend);
            let module = theirs
                .context()
                .load_module(Ptx::from_src(ADD_ONE))
                .unwrap();
            let kernel = module.load_function("add_one").unwrap();
            let mut view = both.view_mut::<u32>(&mut block).unwrap();
            let mut launch = theirs.launch_builder(&kernel);
            // SAFETY: the kernel takes a pointer and a count, and the view has that many values.
            unsafe {
                launch
                    .arg(&mut view)
                    .arg(&4u32)
                    .launch(LaunchConfig::for_num_elems(4))
            }
            .unwrap();
            assert!(sim.pending() > 0);
            assert_eq!(contents(&block), [2, 3, 4, 5]);
        });
    }
}

#[test]
fn a_block_dropped_under_a_copy_of_cudarcs_outlasts_it() {
    Machine::new().run(|sim| {
        let (theirs, both, block) = stream_and_block(CudaBackend::device);
        let copied = theirs
            .clone_dtod(&both.view::<u32>(&block).unwrap())
            .unwrap();
        assert!(sim.pending() > 0);
        drop(block);
        assert_eq!(theirs.clone_dtoh(&copied).unwrap(), [1, 2, 3, 4]);
    });
}

#[test]
fn a_view_waits_for_the_blocks_other_streams() {
    Machine::new().run(|_| {
        let (theirs, both, mut block) = stream_and_block(CudaBackend::device);
        let gpu = memory_cuda::open(0).unwrap();
        gpu.fill_on(&gpu.create_stream().unwrap(), &mut block, 0)
            .unwrap();
        assert_eq!(
            theirs
                .clone_dtoh(&both.view::<u32>(&block).unwrap())
                .unwrap(),
            [0; 4]
        );
    });
}

#[test]
fn a_copy_on_another_stream_is_ordered_on_both_sides() {
    Machine::new().run(|_| {
        let (theirs, both, mut block) = stream_and_block(CudaBackend::device);
        let other = theirs.context().new_stream().unwrap();
        let mut view = both.view_mut::<u32>(&mut block).unwrap();
        theirs.memset_zeros(&mut view).unwrap();
        other.memcpy_htod(&[7u32, 8], &mut view).unwrap();
        assert_eq!(contents(&block), [7, 8, 0, 0]);
    });
}

#[test]
fn the_default_stream_works_and_the_per_thread_stream_is_refused() {
    Machine::new().run(|_| {
        let (theirs, _, mut block) = stream_and_block(CudaBackend::device);
        let default = theirs.context().default_stream();
        let both = CudarcStream::new(default.clone()).unwrap();
        default
            .memset_zeros(&mut both.view_mut::<u32>(&mut block).unwrap())
            .unwrap();
        assert_eq!(contents(&block), [0; 4]);

        let refused = CudarcStream::new(theirs.context().per_thread_stream()).unwrap_err();
        assert!(refused.to_string().contains("per-thread"), "{refused}");
    });
}

#[test]
fn a_view_needs_whole_values_in_this_devices_memory() {
    Machine::new().run(|_| {
        let (_, both, block) = stream_and_block(CudaBackend::device);
        let elsewhere = Memory::new(CudaBackend::device(1).unwrap())
            .alloc(16)
            .unwrap();
        for refused in [
            both.view::<u32>(&block.part(0, 6).unwrap()).map(drop),
            both.view::<u32>(&block.part(2, 4).unwrap()).map(drop),
            both.view::<()>(&block).map(drop),
            both.view::<u32>(&elsewhere).map(drop),
            both.view::<u32>(&[0u32; 4]).map(drop),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    });
}

#[test]
fn g5_dropping_the_last_hold_on_cudarcs_objects_leaves_the_threads_context_alone() {
    Machine::new().run(|_| {
        let (theirs, both, block) = stream_and_block(CudaBackend::device);
        block.use_on(both.stream()).unwrap();
        let slice = theirs.alloc_zeros::<u8>(64).unwrap();
        theirs.synchronize().unwrap();
        let address = slice.device_ptr(&theirs).0 as usize;
        // SAFETY: the slice keeps the range, and nothing else can reach it.
        let lent = unsafe { memory_cuda::open(0).unwrap().external(address, 64, slice) }.unwrap();
        drop((theirs, both));

        let other = CudaContext::new(1).unwrap();
        drop((block, lent));
        assert_eq!(result::ctx::get_current().unwrap(), Some(other.cu_ctx()));
    });
}

#[test]
fn a_read_by_another_devices_stream_is_waited_for() {
    type Next = fn(&CudarcStream, Block);
    let nexts: [Next; 3] = [
        |_, block| drop(block),
        |_, mut block| block.fill_bytes(0).unwrap(),
        |both, mut block| {
            let gpu = memory_cuda::open(0).unwrap();
            gpu.fill_on(both.stream(), &mut block, 0).unwrap();
        },
    ];
    for next in nexts {
        Machine::new().run(|_| {
            let (_, both, block) = stream_and_block(CudaBackend::device);
            let far = CudaContext::new(1).unwrap().new_stream().unwrap();
            let copied = far.clone_dtod(&both.view::<u32>(&block).unwrap()).unwrap();
            next(&both, block);
            assert_eq!(far.clone_dtoh(&copied).unwrap(), [1, 2, 3, 4]);
        });
    }
}

#[test]
fn a_write_through_the_same_view_waits_for_another_devices_read() {
    Machine::new().run(|_| {
        let (theirs, both, mut block) = stream_and_block(CudaBackend::device);
        let far = CudaContext::new(1).unwrap().new_stream().unwrap();
        let mut view = both.view_mut::<u32>(&mut block).unwrap();
        let copied = far.clone_dtod(&view).unwrap();
        theirs.memset_zeros(&mut view).unwrap();
        theirs.synchronize().unwrap();
        assert_eq!(far.clone_dtoh(&copied).unwrap(), [1, 2, 3, 4]);
    });
}

fn begin_capture(stream: &CudaStream) {
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    stream.begin_capture(mode).unwrap();
}

fn end_capture(stream: &Arc<CudaStream>) -> Option<CudaGraph> {
    // A refusal is also left in cudarc's context, for the next call to report.
    let _ = stream.context().check_err();
    stream
        .end_capture(CUgraphInstantiate_flags(0))
        .ok()
        .flatten()
}

#[test]
fn cudarc_cannot_copy_a_view_into_a_graph_that_has_no_scope() {
    Machine::new().run(|sim| {
        let (theirs, both, mut block) = stream_and_block(CudaBackend::device);
        // The view is older than the capture.
        let mut view = both.view_mut::<u32>(&mut block).unwrap();
        begin_capture(&theirs);
        assert!(theirs.memset_zeros(&mut view).is_err());
        end_capture(&theirs).unwrap().launch().unwrap();
        assert_eq!(contents(&block), [1, 2, 3, 4]);
        // The refusal takes the form of a null pointer.
        assert!(sim.take_violations().iter().all(|it| it.contains("0x0")));
    });
}

#[test]
fn a_scope_holds_what_cudarc_copies_and_launches_in_a_capture() {
    Machine::new().run(|sim| {
        let (theirs, both, mut source) = stream_and_block(CudaBackend::device);
        let memory = Memory::new(CudaBackend::device(0).unwrap());
        let (mut counter, mut target) = (memory.alloc(16).unwrap(), memory.alloc(16).unwrap());
        let module = theirs.context().load_module(Ptx::from_src(ADD_ONE));
        let kernel = module.unwrap().load_function("add_one").unwrap();
        source.detach_streams(Deadline::NEVER).unwrap();
        let live = sim.live_memory().len();

        let pool = Pool::new(memory).unwrap();
        let mut scope = pool.begin_capture(both.stream());
        begin_capture(&theirs);
        let from = both.view::<u32>(&source).unwrap();
        (theirs.memcpy_dtod(&from, &mut both.view_mut(&mut target).unwrap())).unwrap();
        let mut view = both.view_mut::<u32>(&mut counter).unwrap();
        let mut launch = theirs.launch_builder(&kernel);
        // SAFETY: the kernel takes a pointer and a count, and the view has that many values.
        unsafe {
            launch
                .arg(&mut view)
                .arg(&4u32)
                .launch(LaunchConfig::for_num_elems(4))
        }
        .unwrap();
        let graph = end_capture(&theirs).unwrap();
        scope.end_capture();

        drop((source, counter));
        graph.launch().unwrap();
        assert_eq!(contents(&target), [1, 2, 3, 4]);
        drop((scope, pool));
        assert_eq!(sim.live_memory().len(), live - 2);
    });
}

#[test]
fn a_copy_of_a_host_slice_has_ended_when_its_borrow_does() {
    for backend in [CudaBackend::pinned, CudaBackend::unified] {
        Machine::new().run(|sim| {
            let (theirs, both, mut block) = stream_and_block(CudaBackend::device);
            let mut host = Memory::new(backend(0).unwrap()).alloc(16).unwrap();
            let mut view = both.view_mut::<u32>(&mut block).unwrap();
            let values = host.as_typed_mut::<u32>().unwrap();
            theirs
                .memcpy_dtoh(&view, CudarcHostSlice::new_mut(values))
                .unwrap();
            assert_eq!((&*values, sim.pending()), (&[1, 2, 3, 4][..], 0));
            values.fill(7);
            theirs
                .memcpy_htod(CudarcHostSlice::new(values), &mut view)
                .unwrap();
            values.fill(0);
            assert_eq!(contents(&block), [7; 4]);
        });
    }
}

#[test]
fn a_host_slice_never_ends_up_in_a_graph() {
    Machine::new().run(|sim| {
        let (theirs, _, mut pinned) = stream_and_block(CudaBackend::pinned);
        // SAFETY: the slice is used on one stream only.
        unsafe { theirs.context().disable_event_tracking() };
        let source = theirs.alloc_zeros::<u32>(4).unwrap();
        begin_capture(&theirs);
        let target = CudarcHostSlice::new_mut(pinned.as_typed_mut().unwrap());
        let _ = theirs.memcpy_dtoh(&source, target);
        assert!(end_capture(&theirs).is_none());
        // That is the wait which invalidated the capture.
        assert_eq!(sim.take_violations().len(), 1);
    });
}
