//! Every call works on its own device, whatever the thread's is, and leaves the thread as it was.

use std::thread;

use gpu_suite::Class;
use memory_core::Result;
use memory_core::prelude::*;
use memory_pool::Pool;

use crate::case::{Case, LATE, Need, case};
use crate::rig::{MIB, Rig, assert_holds, on_stream, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(g5_buffers_are_dropped_on_a_thread_with_no_device),
        case!(g5_buffers_are_dropped_on_a_thread_of_another_device).needs(&[Need::TwoDevices]),
        case!(g5_memory_comes_from_and_returns_to_its_own_device).only_on(&[LATE]),
    ]
}

/// Makes everything that can be dropped on the first device, and drops it on a new thread.
fn drop_elsewhere(rig: &Rig, current: Option<i32>) -> Result<()> {
    let (gpu, vendor) = (rig.gpu()?, rig.vendor);
    let (stream, source) = (
        gpu.create_stream()?,
        patterned(&rig.memory(Class::Device)?, 1, MIB)?,
    );
    let mut memories: Vec<_> = rig
        .every_memory()?
        .into_iter()
        .map(|(_, memory)| memory)
        .collect();
    memories.push(rig.pool(Class::Device, 64 * MIB)?.erased());
    let mut owned: Vec<Box<dyn Send>> = vec![
        Box::new(gpu.pin(vec![0u8; MIB])?),
        Box::new(stream.record()?),
    ];
    for memory in memories {
        let mut busy = on_stream(&memory, &stream, MIB)?;
        gpu.copy_on(&stream, &source, &mut busy)?;
        owned.push(Box::new((busy, memory.alloc(MIB)?)));
    }
    owned.push(Box::new(stream));
    let elsewhere = thread::spawn(move || {
        current
            .into_iter()
            .for_each(|ordinal| vendor.make_current(ordinal));
        let before = vendor.current();
        assert_holds(&source, &pattern(1, MIB))?;
        drop(source);
        for thing in owned {
            drop(thing);
            assert_eq!(vendor.current(), before);
        }
        Ok(())
    });
    elsewhere.join().expect("no panic")
}

fn g5_buffers_are_dropped_on_a_thread_with_no_device(rig: &Rig) -> Result<()> {
    drop_elsewhere(rig, None)
}

fn g5_buffers_are_dropped_on_a_thread_of_another_device(rig: &Rig) -> Result<()> {
    drop_elsewhere(rig, Some(1))
}

fn g5_memory_comes_from_and_returns_to_its_own_device(rig: &Rig) -> Result<()> {
    for (own, other) in [(0, 1), (1, 0)] {
        rig.vendor.make_current(other as i32);
        let before = rig.vendor.current();
        let plain = rig.vendor.memory(Class::Device, own)?;
        let blocks = (
            plain.alloc(4 * MIB)?,
            Memory::new(Pool::new(plain)?).alloc(4 * MIB)?,
        );
        assert_eq!((rig.used(own), rig.used(other)), (8 * MIB, 0));
        drop(blocks);
        assert_eq!((rig.used(own), rig.vendor.current()), (0, before));
    }
    Ok(())
}
