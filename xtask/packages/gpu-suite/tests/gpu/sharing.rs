//! Device memory in two processes.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::process::Stdio;

use gpu_suite::Class;
use memory_core::Result;
use memory_core::prelude::*;
use memory_cuda::IpcHandle;

use crate::case::{Case, LATE, OLDEST, RANDOM, case};
use crate::rig::{MIB, Rig, assert_holds, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(another_process_reads_and_writes_a_pooled_block).on(&[LATE, RANDOM, OLDEST]),
        case!(memory_that_cannot_be_shared_is_refused).on(&[LATE]),
    ]
}

const SIZE: usize = 100_003;

fn another_process_reads_and_writes_a_pooled_block(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    if rig.role().is_some() {
        let mut handle = Vec::new();
        io::stdin()
            .read_to_end(&mut handle)
            .expect("the parent sends the handle");
        // SAFETY: the parent keeps the block, untouched, until this process has ended.
        let mut shared = unsafe { gpu.open_shared(&IpcHandle::from_bytes(&handle)?) }?;
        assert_holds(&shared, &[7; SIZE])?;
        return shared.write_at(0, &pattern(2, SIZE));
    }
    let (pool, stream) = (rig.pool(Class::Shareable, 64 * MIB)?, gpu.create_stream()?);
    let (before, mut block, after) = (
        patterned(&pool, 1, SIZE)?,
        pool.alloc(SIZE)?,
        patterned(&pool, 3, SIZE)?,
    );
    rig.delay(&stream)?;
    gpu.fill_on(&stream, &mut block, 7)?;
    // SAFETY: the block is left alone until the child has ended.
    let handle = unsafe { gpu.share(&block) }?;
    let mut child = rig
        .again("importer")
        .stdin(Stdio::piped())
        .spawn()
        .expect("the suite starts again");
    child
        .stdin
        .take()
        .expect("a pipe")
        .write_all(&handle.to_bytes())
        .expect("the child reads");
    assert!(child.wait().expect("the child ends").success());
    [before, block, after]
        .iter()
        .zip(1..)
        .try_for_each(|(block, seed)| assert_holds(block, &pattern(seed, SIZE)))
}

fn memory_that_cannot_be_shared_is_refused(rig: &Rig) -> Result<()> {
    for class in [Class::Pinned, Class::Unified] {
        let block = rig.memory(class)?.alloc(SIZE)?;
        // SAFETY: no other process is given a handle.
        let refusal = unsafe { rig.gpu()?.share(&block) }.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    }
    Ok(())
}
