//! A pool in a shared library, behind the interface of `peers/peer.h`.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libloading::Library;

use crate::allocators::Contestant;

type Create = unsafe extern "C" fn(usize) -> Option<NonNull<c_void>>;
type Allocate = unsafe extern "C" fn(NonNull<c_void>, usize) -> Option<NonNull<c_void>>;
type Free = unsafe extern "C" fn(NonNull<c_void>, NonNull<c_void>, usize);

pub struct ForeignPool {
    pool: NonNull<c_void>,
    allocate: Allocate,
    free: Free,
}

// SAFETY: RMM's pool, UMF's and ours are all thread-safe.
unsafe impl Sync for ForeignPool {}

pub struct ForeignBlock<'a>(&'a ForeignPool, NonNull<c_void>, usize);

impl ForeignPool {
    pub fn new(library: &Path, peak_live_bytes: usize) -> Result<Self> {
        // SAFETY: `cargo xtask bench` built the library from `peers/`, whose header declares these
        // functions with these types. It is never unloaded.
        unsafe {
            let code = Box::leak(Box::new(Library::new(library)?));
            let pool = code.get::<Create>("peer_create")?(peak_live_bytes);
            Ok(Self {
                pool: pool.with_context(|| format!("{} made no pool", library.display()))?,
                allocate: *code.get("peer_allocate")?,
                free: *code.get("peer_free")?,
            })
        }
    }
}

impl Contestant for ForeignPool {
    type Handle<'a> = ForeignBlock<'a>;

    #[inline(always)]
    fn take(&self, size: usize) -> ForeignBlock<'_> {
        let size = size.max(1);
        // SAFETY: the pool lasts as long as the process, and the size is not zero.
        let block = unsafe { (self.allocate)(self.pool, size) };
        ForeignBlock(self, block.expect("the peer ran out of memory"), size)
    }
}

impl ForeignBlock<'_> {
    pub fn addresses(&self) -> std::ops::Range<usize> {
        let start = self.1.addr().get();
        start..start + self.2
    }
}

impl Drop for ForeignBlock<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block came from this pool with this size, and is freed once.
        unsafe { (self.0.free)(self.0.pool, self.1, self.2) }
    }
}
