//! C entry points through which `with_numpy.py` exchanges tensors with this library.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};

use memory_core::prelude::*;
use memory_core::{DType, Result, Tensor};
use memory_host::HostBackend;
use memory_pool::{DlpackTensor, ForeignMemoryMut, SharedPoolBlock, TensorBlockPool};

type Raw = Option<NonNull<c_void>>;

static POOL: LazyLock<TensorBlockPool> =
    LazyLock::new(|| TensorBlockPool::new(HostBackend::new(), 96, 4).expect("a small pool"));
/// This side's own hold on the block that it last shared.
static KEPT: Mutex<Option<SharedPoolBlock>> = Mutex::new(None);
static IMPORTED: Mutex<Option<Tensor<ForeignMemoryMut>>> = Mutex::new(None);

fn reported<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| eprintln!("({error})")).ok()
}

fn give(tensor: DlpackTensor, legacy: bool) -> Result<NonNull<c_void>> {
    if legacy {
        Ok(tensor.into_raw_legacy()?)
    } else {
        Ok(tensor.into_raw())
    }
}

/// Columns 1 and 2 of `arange(24).reshape(2, 3, 4)`, with the first two dimensions swapped.
fn view_of<R: Region>(region: R) -> Result<Tensor<R>> {
    let whole = Tensor::new(region, DType::F32, &[2, 3, 4])?;
    Ok(whole.narrow(2, 1, 2)?.transpose(0, 1)?)
}

/// Exports that view of a pool block, and gives the block's address. If it is `shared` this side
/// keeps a hold on it until `let_go`.
#[unsafe(no_mangle)]
pub extern "C" fn export_view(shared: bool, legacy: bool, addr: &mut usize) -> Raw {
    let mut export = || {
        let mut block = POOL.alloc("probe")?;
        block.write_at(0, &std::array::from_fn::<_, 24, _>(|at| at as f32))?;
        *addr = block.addr();
        let exported = if shared {
            let block = block.freeze();
            *KEPT.lock().unwrap() = Some(block.clone());
            DlpackTensor::export_read_only(view_of(block)?, None)?
        } else {
            DlpackTensor::export(view_of(block)?, None)?
        };
        give(exported, legacy)
    };
    reported(export())
}

/// Drops whatever this side holds.
#[unsafe(no_mangle)]
pub extern "C" fn let_go() {
    KEPT.lock().unwrap().take();
    IMPORTED.lock().unwrap().take();
}

/// How many pool blocks have been freed.
#[unsafe(no_mangle)]
pub extern "C" fn frees() -> u64 {
    POOL.stats().deallocations
}

/// Imports a tensor for writing and holds it. Returns its address, or 1 if it is refused.
///
/// # Safety
///
/// As for `DlpackTensor::from_raw`, or `from_raw_legacy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn import_tensor(managed: NonNull<c_void>, legacy: bool) -> usize {
    // SAFETY: the caller's duties are the same.
    let received = unsafe {
        if legacy {
            DlpackTensor::from_raw_legacy(managed)
        } else {
            DlpackTensor::from_raw(managed)
        }
    };
    let imported = reported(received.import_mut(None).map_err(Error::from));
    let addr = imported.as_ref().map_or(1, MemoryDescriptor::addr);
    *IMPORTED.lock().unwrap() = imported;
    addr
}

/// Negates the element of the imported `float64` matrix at `row` and `column`.
#[unsafe(no_mangle)]
pub extern "C" fn negate(row: usize, column: usize) -> bool {
    let negate = |tensor: &mut Tensor<_>| {
        let value: f64 = tensor.get(&[row, column])?;
        tensor.set(&[row, column], -value)
    };
    let outcome = IMPORTED.lock().unwrap().as_mut().map(negate);
    outcome.and_then(reported).is_some()
}

/// Exports a row-major copy of the imported tensor.
#[unsafe(no_mangle)]
pub extern "C" fn export_copy(legacy: bool) -> Raw {
    let source = IMPORTED.lock().unwrap().take()?;
    let copy = || {
        let size = source.numel() * source.dtype().size();
        let block = Memory::new(HostBackend::new()).alloc(size)?;
        let mut copy = Tensor::new(block, source.dtype(), source.shape())?;
        copy.copy_from(&source)?;
        give(DlpackTensor::export(copy, None)?, legacy)
    };
    reported(copy())
}
