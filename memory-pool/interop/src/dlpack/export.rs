//! Our tensors, described in DLPack's terms.
#![allow(unsafe_code)]
// A failure carries the tensor back.
#![allow(clippy::result_large_err)]

use std::ptr;

use memory_core_handles::internal::join_streams;
use memory_core_handles::{
    Access, Deadline, Error, ErrorKind, Failed, Region, RegionMut, Result, Span, StorageKind,
    Stream,
};
use memory_core_tensor::Tensor;

use super::DlpackTensor;
use super::abi::{self, DLDataType, DLDevice, DLTensor};

impl DlpackTensor {
    /// Gives `tensor` to a consumer, which may write it. It is dropped when the deleter is called.
    ///
    /// `stream` is where the consumer will queue work on it: that stream is made to wait for the
    /// region's others, and the memory is reused only behind it. With `None` this waits for those
    /// streams itself, and the consumer must have finished when it calls the deleter.
    ///
    /// Pinned memory is described as the CPU's. Memory in a file cannot be exported.
    pub fn export<R: RegionMut + 'static>(
        tensor: Tensor<R>,
        stream: Option<&Stream>,
    ) -> Result<Self, Failed<Tensor<R>>> {
        Self::export_with(tensor, stream, 0, |tensor| {
            R::span_mut(tensor.view_mut().into_region())
        })
    }

    /// As [`export`](Self::export), but marked read-only, so that the region can be a shared one
    /// of which other clones stay in use.
    pub fn export_read_only<R: Region + 'static>(
        tensor: Tensor<R>,
        stream: Option<&Stream>,
    ) -> Result<Self, Failed<Tensor<R>>> {
        Self::export_with(tensor, stream, abi::FLAG_READ_ONLY, |tensor| {
            tensor.region().span()
        })
    }

    fn export_with<R: Region + 'static>(
        tensor: Tensor<R>,
        stream: Option<&Stream>,
        flags: u64,
        span_of: impl FnOnce(&mut Tensor<R>) -> Span<'_>,
    ) -> Result<Self, Failed<Tensor<R>>> {
        // On the heap first, since a region may hold its bytes inline. A vector, unlike a box,
        // lets pointers into it survive a move.
        let mut kept = vec![tensor];
        let described = describe(&mut kept[0], stream, span_of);
        let (dl_tensor, numbers) = match described {
            Ok(described) => described,
            Err(error) => return Err(Failed::new(error, kept.pop())),
        };
        let access = kept[0].region().span().access();
        // SAFETY: the vectors hold the region, the shape and the strides in place, and are `Send`.
        // The region vouches for its bytes, and its work has finished or is ahead of `stream`.
        let mut exported =
            unsafe { Self::assemble(abi::VERSION, flags, dl_tensor, (kept, numbers)) };
        if access == Access::Opaque {
            exported.host_access = access;
        }
        stream.inspect(|stream| exported.streams.insert(stream));
        Ok(exported)
    }
}

/// The description, and the vector into which its shape and strides point.
fn describe<R: Region>(
    tensor: &mut Tensor<R>,
    stream: Option<&Stream>,
    span_of: impl FnOnce(&mut Tensor<R>) -> Span<'_>,
) -> Result<(DLTensor, Vec<i64>)> {
    let too_large = |_| unsupported("its shape or strides do not fit DLPack's integers");
    let (rank, empty) = (tensor.shape().len(), tensor.numel() == 0);
    let ndim = i32::try_from(rank).map_err(too_large)?;
    let numbers = tensor.shape().iter().chain(tensor.stride());
    let numbers: Result<Vec<i64>, _> = numbers.map(|&number| number.try_into()).collect();
    let mut numbers = numbers.map_err(too_large)?;
    let dtype = DLDataType::of(tensor.dtype())
        .ok_or_else(|| unsupported(format!("DLPack has no {:?}", tensor.dtype())))?;
    let bytes = tensor.byte_range();
    let span = span_of(tensor).narrow(bytes.start, bytes.len())?;
    span.check_process("export a DLPack tensor")?;
    let device = device_of(&span)?;
    order_streams(&span, stream)?;
    let shape = numbers.as_mut_ptr();
    let dl_tensor = DLTensor {
        // Consumers are known to ignore `byte_offset`, so it is folded into the pointer.
        data: if empty {
            ptr::null_mut()
        } else {
            span.as_ptr().cast()
        },
        device,
        ndim,
        dtype,
        shape,
        strides: shape.wrapping_add(rank),
        byte_offset: 0,
    };
    Ok((dl_tensor, numbers))
}

fn device_of(span: &Span<'_>) -> Result<DLDevice> {
    let (device_type, ordinal) = match span.kind() {
        StorageKind::Device(ordinal) => (abi::CUDA, ordinal),
        StorageKind::Unified(_) => (abi::CUDA_MANAGED, 0),
        StorageKind::RocmDevice(ordinal) | StorageKind::RocmManaged(ordinal) => {
            (abi::ROCM, ordinal)
        }
        _ if span.access().is_addressable() => (abi::CPU, 0),
        kind => return Err(unsupported(format!("DLPack has no device for {kind:?}"))),
    };
    Ok(DLDevice {
        device_type,
        device_id: ordinal.cast_signed(),
    })
}

/// Orders the consumer behind the work on the span, and the span's reuse behind the consumer.
fn order_streams(span: &Span<'_>, consumer: Option<&Stream>) -> Result<()> {
    // A consumer of memory that the CPU can address may use the CPU, whatever stream it names.
    if consumer.is_none() || span.access().is_addressable() {
        span.settle(Deadline::NEVER)?;
    }
    consumer.map_or(Ok(()), |consumer| join_streams(consumer, &[*span]))
}

fn unsupported(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, "export a DLPack tensor", detail)
}
