//! Many copies in one driver call.
#![allow(unsafe_code)]

use std::env;

use memory_core_handles::{Error, Result};
use memory_gpu::{CallResult, CopyRange};

use super::table::*;

const MAX_BATCH_VARIABLE: &str = "MEMORY_CUDA_MAX_BATCH";
/// Far below the 51,828 that crashed driver 580.159 (github.com/vllm-project/vllm/issues/49276).
const DEFAULT_MAX_BATCH: usize = 1024;

/// The most copies that may go into one call. Below 2, the batched call is not used.
pub(super) fn max_batch() -> Result<usize> {
    let Some(text) = env::var_os(MAX_BATCH_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_MAX_BATCH);
    };
    (text.to_str().and_then(|text| text.parse().ok())).ok_or_else(|| {
        let detail = format!("{MAX_BATCH_VARIABLE} is {text:?}, which is not a number of copies");
        Error::invalid("start the driver", detail)
    })
}

impl Table {
    /// One call for all the copies, in the form of CUDA 13 or else of 12.8.
    ///
    /// # Safety
    ///
    /// As for `Driver::copy_batch`.
    pub(super) unsafe fn copy_batched(&self, pieces: &[CopyRange], stream: usize) -> CallResult {
        let mut to: Vec<CUdeviceptr> = pieces.iter().map(|piece| piece.to as _).collect();
        let mut from: Vec<CUdeviceptr> = pieces.iter().map(|piece| piece.from as _).collect();
        let mut sizes: Vec<usize> = pieces.iter().map(|piece| piece.size).collect();
        let (to, from, sizes) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr());
        let (n, stream) = (pieces.len(), stream as _);
        let mut order = CUmemcpyAttributes {
            srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        let order = &raw mut order;
        // SAFETY: the arrays have `n` entries, and one set of attributes covers them all.
        unsafe {
            if self.cuMemcpyBatchAsync_v2.is_some() {
                self.cuMemcpyBatchAsync_v2(to, from, sizes, n, order, &mut 0, 1, stream)
            } else {
                self.cuMemcpyBatchAsync(to, from, sizes, n, order, &mut 0, 1, &mut 0, stream)
            }
        }
    }
}
