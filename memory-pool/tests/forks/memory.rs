//! Backends, and the handles to their memory.
#![allow(unsafe_code)]

use std::env;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use memory_core::prelude::*;
use memory_core::{
    DType, Fence, Label, NixlDescriptor, Operation, Progress, Queue, Result, Signal, Tensor,
};
use memory_disk::{DiskBackend, DiskStorage, MappedFile, SafetensorsFile};
use memory_host::{HeapBackend, HostBackend, SystemStorage};
use memory_nixl::{NixlBackend, NixlRegistered, NixlRegistrar};
use memory_pool::{Allocator, DerefMemType, DlpackTensor, MemType};

use crate::busy_parent::{assert_out_of_reach, assert_refused, fork_during, in_child};
use crate::executor::{AGES, start};
use crate::{KIB, MIB, assert_intact, assert_own_copy, host, mapped, marked};

pub(crate) fn labels() -> Result<()> {
    let count = AtomicUsize::new(0);
    let work = || {
        let text = format!("label {}", count.fetch_add(1, SeqCst) % 1000);
        assert_eq!(Label::new(&text).as_str(), text);
        Ok(())
    };
    fork_during(work, Label::new("the parent's"), |old| {
        let new = Label::new("the child's");
        assert_eq!(
            [old.as_str(), new.as_str()],
            ["the parent's", "the child's"]
        );
        assert_eq!(Label::new("the parent's"), old);
        let grandchild = in_child(|| {
            assert_eq!(["the parent's", "the child's"].map(Label::new), [old, new]);
            Ok(())
        });
        assert_eq!(grandchild, Ok(()));
        Ok(())
    });
    Ok(())
}

pub(crate) fn host_blocks() -> Result<()> {
    let backends = [
        host(),
        Memory::new(HeapBackend::new()).erased(),
        Memory::new(HostBackend::new().populated()).erased(),
        #[cfg(feature = "numa")]
        Memory::new(memory_numa::NumaBackend::new(
            memory_numa::Placement::Node(0),
            Need::Preferred,
        )?)
        .erased(),
    ];
    for memory in backends {
        let (block, rest) = marked(memory.alloc(MIB)?)?.split_at(KIB)?;
        let tensor = Tensor::new(rest.freeze(), DType::U8, &[KIB])?;
        let work = || memory.alloc(KIB).map(drop);
        let (block, _) = fork_during(work, (block, tensor), |(mut block, tensor)| {
            assert_eq!(tensor.get::<u8>(&[5])?, 7);
            assert_own_copy(&mut block)?;
            assert_own_copy(&mut marked(memory.alloc(KIB)?)?)
        });
        assert_intact(&block)?;
    }
    Ok(())
}

pub(crate) fn host_storage() -> Result<()> {
    let allocator = Allocator::new(0);
    let inherited = (
        marked(SystemStorage::new(MIB)?)?,
        marked(allocator.alloc::<u8>(&MemType::SysMem, KIB)?)?,
        marked(allocator.alloc_deref::<u8>(&DerefMemType::SysMem, KIB)?)?,
    );
    let work = || allocator.alloc::<u8>(&MemType::SysMem, KIB).map(drop);
    let (storage, ..) = fork_during(work, inherited, |(mut storage, mut mem, values)| {
        assert_eq!([storage[5], values[5]], [7, 7]);
        assert_own_copy(&mut storage)?;
        assert_own_copy(&mut mem)?;
        work()
    });
    assert_intact(&storage)
}

/// A block has reserved huge pages only on a machine that has some, such as the NUMA guest.
pub(crate) fn huge_pages() -> Result<()> {
    let preferred = HostBackend::new().with_page_type(PageType::Huge2MB, Need::Preferred);
    let required = HostBackend::new().with_page_type(PageType::Huge2MB, Need::Required);
    let (preferred, required) = (Memory::new(preferred), Memory::new(required));
    let work = || preferred.alloc(KIB).map(drop);
    let block = fork_during(work, marked(preferred.alloc(KIB)?)?, |mut block| {
        match block.granted().page_type() {
            PageType::Huge2MB => assert_out_of_reach(&mut block),
            _ => assert_own_copy(&mut block)?,
        }
        assert_refused(required.alloc(KIB));
        assert_own_copy(&mut marked(preferred.alloc(KIB)?)?)
    });
    assert_intact(&block)
}

#[derive(Debug)]
struct Idle;

// SAFETY: it has no work.
unsafe impl Queue for Idle {
    fn record(&self) -> Result<Fence> {
        Ok(Fence::done())
    }
}

pub(crate) fn streams() -> Result<()> {
    let block = marked(host().alloc(KIB)?)?.freeze();
    let streams = [(); 8].map(|()| Stream::new(Idle));
    let work = || streams.iter().try_for_each(|stream| block.use_on(stream));
    work()?;
    fork_during(work, block.clone(), |block| {
        block.use_on(&Stream::new(Idle))?;
        assert_intact(&block)
    });
    Ok(())
}

/// Work that has ended once it has been polled a few times, which takes the background threads.
#[derive(Debug, Default)]
struct Brief(AtomicUsize);

// SAFETY: it touches no memory, and stays done.
unsafe impl Signal for Brief {
    fn poll(&self) -> Progress {
        match self.0.fetch_add(1, SeqCst) {
            0..4 => Progress::Running,
            _ => Progress::Done,
        }
    }
}

pub(crate) fn operations() -> Result<()> {
    let brief = |buffers| Operation::start(buffers, |_| Fence::new(Arc::new(Brief::default())));
    let work = || {
        let (buffers, freed) = mpsc::channel::<()>();
        drop((0..16).map(|_| brief(buffers.clone())).collect::<Vec<_>>());
        start(brief(buffers)).finish()?;
        assert_eq!(
            freed.recv_timeout(AGES),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
        Ok(())
    };
    work()?;
    fork_during(work, start(brief(mpsc::channel().0)), |awaited| {
        drop(awaited);
        work()
    });
    Ok(())
}

fn round_trip(memory: &Memory<DiskBackend>) -> Result<()> {
    assert_intact(&marked(memory.alloc(4 * KIB)?)?)
}

pub(crate) fn disk_backend() -> Result<()> {
    let open = || DiskBackend::new(env::temp_dir()).map(Memory::new);
    let disk = open()?;
    round_trip(&disk)?;
    let running = start_copy(vec![7u8; MIB], disk.alloc(MIB)?);
    let inherited = (marked(disk.alloc(MIB)?)?, running);
    let work = || {
        (0..1000).for_each(|_| drop(disk.io_mode()));
        round_trip(&disk)
    };
    let (block, running) = fork_during(work, inherited, |(mut block, running)| {
        assert_out_of_reach(&mut block);
        assert_refused(disk.alloc(1));
        assert_refused(running.wait(Deadline::NEVER));
        assert_eq!(disk.io_mode().fallbacks(), []);
        round_trip(&open()?)
    });
    assert_intact(&block)?;
    assert_intact(&running.wait(Deadline::NEVER)?.1)
}

pub(crate) fn files() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let busy = marked(DiskStorage::scratch(&folder, 4 * KIB)?)?;
    let inherited = (
        marked(DiskStorage::named(folder.path().join("named"), MIB)?)?,
        marked(MappedFile::scratch(&folder, MIB)?)?,
    );
    let work = || assert_intact(&busy);
    let (named, scratch) = fork_during(work, inherited, |(mut named, mut scratch)| {
        assert_out_of_reach(&mut named);
        assert_out_of_reach(&mut scratch);
        assert_refused(scratch.sync());
        assert_intact(&DiskStorage::open(named.path().unwrap())?)?;
        assert_refused(named.remove());
        assert_own_copy(&mut marked(MappedFile::scratch(&folder, KIB)?)?)
    });
    assert_intact(&named)?;
    assert_intact(&scratch)
}

pub(crate) fn safetensors() -> Result<()> {
    let header = br#"{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let length = (header.len() as u64).to_le_bytes();
    let model = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&model, [&length[..], header, &[7]].concat()).unwrap();
    let read = |file: &SafetensorsFile| {
        let mut byte = [0u8];
        copy(&file.tensors()[0], &mut byte).map(|()| assert_eq!(byte, [7]))
    };
    let work = || read(&SafetensorsFile::open(&model)?);
    read(&fork_during(work, SafetensorsFile::open(&model)?, |file| {
        assert_refused(read(&file));
        work()
    }))
}

/// Panics if it is called in another process than the one that made it.
#[derive(Debug)]
struct Registrar(u32);

// SAFETY: it touches no memory.
unsafe impl NixlRegistrar for Registrar {
    unsafe fn register(&self, _: &NixlDescriptor) -> Result<()> {
        assert_eq!(self.0, std::process::id());
        Ok(())
    }

    unsafe fn deregister(&self, _: &NixlDescriptor) -> Result<()> {
        assert_eq!(self.0, std::process::id());
        Ok(())
    }
}

pub(crate) fn registered() -> Result<()> {
    let registrar = || Registrar(std::process::id());
    let memory = Memory::new(NixlBackend::new(HeapBackend::new(), registrar()));
    let inherited = (
        memory.alloc(KIB)?,
        NixlRegistered::new(vec![7u8; KIB], registrar())?,
        mapped()?.alloc(KIB)?,
    );
    let work = || memory.alloc(KIB).map(drop);
    fork_during(work, inherited, |(mut block, mut bytes, shared)| {
        assert_out_of_reach(&mut block);
        assert_out_of_reach(&mut bytes);
        assert_eq!(block.nixl_descriptor(), None);
        assert_refused(memory.alloc(KIB));
        assert_refused(bytes.into_inner());
        assert_refused(NixlRegistered::new(shared, registrar()));
        assert_intact(&NixlRegistered::new(vec![7u8; KIB], registrar())?)
    });
    Ok(())
}

pub(crate) fn dlpack() -> Result<()> {
    let tensor = |memory: &Memory| -> Result<_> {
        Ok(Tensor::new(marked(memory.alloc(KIB)?)?, DType::U8, &[KIB])?)
    };
    let export =
        |memory: &Memory| -> Result<_> { Ok(DlpackTensor::export(tensor(memory)?, None)?) };
    let shared = mapped()?;
    let imported = export(&shared)?.import_mut(None)?.into_region();
    let inherited = (tensor(&shared)?, export(&shared)?, imported);
    let work = || export(&shared).map(drop);
    let (.., imported) = fork_during(work, inherited, |(tensor, exported, mut imported)| {
        assert_refused(tensor.get::<u8>(&[0]));
        assert_refused(DlpackTensor::export(tensor, None));
        assert_refused(exported.import(None));
        assert_out_of_reach(&mut imported);
        assert_intact(export(&host())?.import(None)?.region())
    });
    assert_intact(&imported)
}
