//! Loading a safetensors file tensor by tensor, beside fio's reads of the same file.

use std::cell::RefCell;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use memory_core::prelude::*;
use memory_core::{Access, Fence, Move, Span, StorageKind, Transfer};
use memory_disk::SafetensorsFile;
use memory_host::HostBackend;
use memory_pool::Copier;
use serde_json::{Map, json};

use crate::Report;
use crate::disk::{best_depth, fio};
use crate::measure::{Row, Target, alternate};

const LAYERS: usize = 4;
/// One layer of Llama 3.2 1B, in the order of its file. The elements have two bytes.
const LAYER: [(&str, &[usize]); 9] = [
    ("input_layernorm", &[2048]),
    ("mlp.down_proj", &[2048, 8192]),
    ("mlp.gate_proj", &[8192, 2048]),
    ("mlp.up_proj", &[8192, 2048]),
    ("post_attention_layernorm", &[2048]),
    ("self_attn.k_proj", &[512, 2048]),
    ("self_attn.o_proj", &[2048, 2048]),
    ("self_attn.q_proj", &[2048, 2048]),
    ("self_attn.v_proj", &[512, 2048]),
];
const FIO_BLOCK: usize = 1 << 20;

/// Returns the tensors' bytes, all of which lie 8 bytes past a multiple of 16.
fn write_model(path: &Path) -> Result<Vec<u8>> {
    let (mut header, mut end) = (Map::new(), 0);
    for layer in 0..LAYERS {
        for (name, shape) in LAYER {
            let offsets = [end, end + 2 * shape.iter().product::<usize>()];
            let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets});
            header.insert(format!("model.layers.{layer}.{name}.weight"), entry);
            end = offsets[1];
        }
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(16), b' ');
    let mut data = vec![0; end];
    fastrand::Rng::with_seed(0).fill(&mut data);
    let mut file = File::create(path)?;
    for part in [&(header.len() as u64).to_le_bytes(), &header[..], &data] {
        file.write_all(part)?;
    }
    file.sync_all()?;
    Ok(data)
}

/// A host block that no file can reach, as if it were a GPU's.
struct OnDevice<'a>(&'a mut Block, &'a StubUpload);

// SAFETY: the span is the block's, which is borrowed uniquely, and the transfer serves it.
unsafe impl Region for OnDevice<'_> {
    fn span(&self) -> Span<'_> {
        Span::new(self.0.addr(), self.0.size(), self.1.kind, Access::Opaque)
            .with_transfer(Some(self.1))
    }
}

// SAFETY: as above.
unsafe impl RegionMut for OnDevice<'_> {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

/// A GPU's DMA takes no CPU time but is not instant, so it lies between the two settings.
struct StubUpload {
    kind: StorageKind,
    cpu_copies: bool,
}

// SAFETY: both sides of a supported move are really host memory, and it is done before the return.
// A move that is left out leaves initialised bytes.
unsafe impl Transfer for StubUpload {
    fn supports(&self, step: &Move<'_>) -> bool {
        step.src.access().is_addressable() || step.dst.access().is_addressable()
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence, Error> {
        Fence::all(after.iter().cloned()).wait(Deadline::NEVER)?;
        for Move { src, dst, .. } in moves.iter().filter(|_| self.cpu_copies) {
            // SAFETY: the caller holds both sides, which are equally long and disjoint.
            unsafe { std::ptr::copy_nonoverlapping(src.as_ptr(), dst.as_ptr(), src.size()) };
        }
        Ok(Fence::done())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Load {
    FreeUpload,
    CpuUpload,
    Host,
    OneBatch,
}

/// Microseconds for each MiB, from opening the file to the end of its last tensor.
fn ours(path: &Path, copier: &Copier, blocks: &mut [Block], load: Load) -> Result<f64> {
    let upload = StubUpload {
        kind: StorageKind::unique(),
        cpu_copies: load != Load::FreeUpload,
    };
    let bytes: usize = blocks.iter().map(Block::size).sum();
    let start = Instant::now();
    let file = SafetensorsFile::open(path)?;
    let mut batch = Vec::new();
    for (tensor, block) in file.tensors().iter().zip(blocks) {
        match load {
            Load::Host => copier.copy(tensor, block)?,
            Load::OneBatch => batch.push((tensor, OnDevice(block, &upload))),
            _ => copier.copy(tensor, &mut OnDevice(block, &upload))?,
        }
    }
    copier.copy_batch(&mut batch)?;
    Ok(start.elapsed().as_secs_f64() * 1e6 * f64::from(1 << 20) / bytes as f64)
}

pub fn run(report: &mut Report) -> Result<()> {
    if !crate::disk::has_fio(report, "load") {
        return Ok(());
    }
    let folder = tempfile::tempdir_in(&report.scratch)?;
    let path = &folder.path().join("model.safetensors");
    let data = write_model(path)?;
    let file = SafetensorsFile::open(path)?;
    report.note(format!("The loading rows used {}.", file.io_mode()));
    let host = Memory::new(HostBackend::new());
    let mut blocks = (file.tensors().iter())
        .map(|tensor| host.alloc(tensor.size()))
        .collect::<Result<Vec<_>, _>>()?;
    let staging = || HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred);

    let peer = |in_flight| fio(path, "read", FIO_BLOCK, data.len(), in_flight, true);
    let depth = best_depth(peer)?;
    for (load, work) in [
        (Load::FreeUpload, "tensor by tensor, with free uploads"),
        (Load::CpuUpload, "tensor by tensor, with uploads by the CPU"),
        (Load::Host, "tensor by tensor to host memory"),
        (Load::OneBatch, "in one batch, with uploads by the CPU"),
    ] {
        // Half of a copier's memory is in flight.
        let copier_for = |in_flight: usize| Copier::with_capacity(staging(), 2 * in_flight);
        let cell = RefCell::new(&mut blocks);
        let our_depth = match load {
            Load::Host => FIO_BLOCK,
            _ => best_depth(|bytes| ours(path, &copier_for(bytes)?, &mut cell.borrow_mut(), load))?,
        };
        let copier = copier_for(our_depth)?;
        let work = match load {
            Load::Host => format!("Loading {work}"),
            _ => format!("Loading {work}, depth {}", our_depth / FIO_BLOCK),
        };
        (blocks.iter_mut()).try_for_each(|block| block.fill_bytes(0))?;
        let timed = || ours(path, &copier, &mut blocks, load);
        let rounds = alternate(15, timed, || peer(depth))?;
        let mut rest = &data[..];
        for block in blocks.iter().filter(|_| load != Load::FreeUpload) {
            let expected = rest.split_off(..block.size());
            ensure!(Some(block.as_bytes()?) == expected, "a tensor is wrong");
        }
        let peer = format!("fio, depth {}", depth / FIO_BLOCK);
        report.add(Row::new(&work, &peer, "µs/MiB", Target::Speed(0.9), rounds));
    }
    Ok(())
}
