//! Making pools, and looking at them.

use std::ffi::c_char;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::mem::MaybeUninit;

use memory_core::internal::ForkStamp;
use memory_core::{Error, ErrorKind, Memory, Result};
use memory_pool::{AddressAllocator, BackendName, Stack, StackConfig};
use memory_telemetry::Tracker;

use crate::arguments::{Handle, handle, invalid, optional_handle, optional_text, required, text};
use crate::budget::Budget;
use crate::status::{Status, guarded};

/// Serves blocks of any size from one backend, and keeps freed memory for reuse.
pub struct Pool {
    pub(crate) blocks: AddressAllocator,
    pub(crate) backend: BackendName,
    stack: Stack,
    made_in: ForkStamp,
}

/// A pool's figures at one moment.
#[repr(C)]
pub struct PoolStats {
    /// Bytes in blocks that are in use, as the pool has rounded them.
    pub live_bytes: u64,
    /// Bytes that are free, cached by a thread or waiting for a stream.
    pub idle_bytes: u64,
    /// Bytes held from the backend: the live ones and the idle ones.
    pub reserved_bytes: u64,
    /// The most bytes ever held from the backend.
    pub peak_reserved_bytes: u64,
}

impl Handle for Pool {
    const NAME: &str = "pool";

    fn made_in(&self) -> ForkStamp {
        self.made_in
    }
}

impl Pool {
    fn tracker(&self, operation: &'static str) -> Result<&Tracker<Memory<memory_pool::Pool>>> {
        let missing = || Error::new(ErrorKind::Unsupported, operation, "the pool has no tracker");
        self.stack.tracker().ok_or_else(missing)
    }
}

fn build(config: &StackConfig, budget: Option<&Budget>) -> Result<Box<Pool>> {
    let stack = match optional_handle(budget)? {
        Some(budget) => config.build_under(&budget.inner)?,
        None => config.build()?,
    };
    Ok(Box::new(Pool {
        blocks: AddressAllocator::new(stack.memory()),
        backend: config.backend,
        stack,
        made_in: ForkStamp::now(),
    }))
}

/// Makes a pool on `backend`: "host", "numa:N", "cuda:N", "rocm:N", "pinned:cuda:N",
/// "pinned:rocm:N" or "disk". `limit` is the most that it holds, written as for
/// `hetmem_budget_create`. `limit` and `budget` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_pool_create(
    backend: *const c_char,
    limit: *const c_char,
    budget: Option<&Budget>,
    out: Option<&mut MaybeUninit<Box<Pool>>>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller passes C strings or null.
        let (backend, limit) =
            unsafe { (text(backend, "backend")?, optional_text(limit, "limit")?) };
        let mut config = StackConfig::default();
        config.backend = backend.parse()?;
        config.pool.limit = limit.map(str::parse).transpose()?;
        required(out, "out")?.write(build(&config, budget)?);
        Ok(())
    })
}

/// Makes a pool from a configuration such as `{"backend": "disk", "dir": "/scratch"}`. The manual
/// lists the fields, and an error names the one that is wrong. `budget` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_pool_create_from_json(
    json: *const c_char,
    budget: Option<&Budget>,
    out: Option<&mut MaybeUninit<Box<Pool>>>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller passes a C string or null.
        let json = unsafe { text(json, "json") }?;
        let config: StackConfig = serde_json::from_str(json).map_err(|cause| {
            Error::new(
                ErrorKind::InvalidInput,
                "read a configuration",
                cause.to_string(),
            )
        })?;
        if !config.tiers.is_empty() {
            return Err(invalid("tiers", "cannot be used from C"));
        }
        required(out, "out")?.write(build(&config, budget)?);
        Ok(())
    })
}

/// Reads the pool's figures.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_pool_get_stats(
    pool: Option<&Pool>,
    out: Option<&mut MaybeUninit<PoolStats>>,
) -> Status {
    guarded(|| {
        let stats = handle(pool)?.stack.pool().stats();
        required(out, "out")?.write(PoolStats {
            live_bytes: stats.live_bytes as u64,
            idle_bytes: stats.idle_bytes as u64,
            reserved_bytes: stats.reserved_bytes as u64,
            peak_reserved_bytes: stats.peak_reserved_bytes as u64,
        });
        Ok(())
    })
}

/// Writes who holds the pool's memory, by label, to the JSON file `path`, which `memory-probe
/// report` turns into a page. The pool's configuration must have a "tracker".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_pool_write_snapshot(
    pool: Option<&Pool>,
    path: *const c_char,
) -> Status {
    const OPERATION: &str = "write a snapshot";
    guarded(|| {
        // SAFETY: the caller passes a C string or null.
        let path = unsafe { text(path, "path") }?;
        let tracker = handle(pool)?.tracker(OPERATION)?;
        let written = File::create(path).and_then(|file| {
            let mut writer = BufWriter::new(file);
            tracker.snapshot().write_json(&mut writer)?;
            writer.flush()
        });
        written.map_err(|cause| Error::from_io(OPERATION, path, &cause))
    })
}

/// Writes out what the pool's "tracker" has recorded for its "record_to" file, and fails if any write
/// to that has failed. Destroying the pool writes it out too, but reports no failure.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_pool_flush_trace(pool: Option<&Pool>) -> Status {
    guarded(|| handle(pool)?.tracker("flush a trace")?.flush())
}

/// Gives idle memory back to the backend, after waiting for the streams that may still use it.
/// `released_bytes` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_pool_trim(
    pool: Option<&Pool>,
    released_bytes: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guarded(|| {
        let bytes = handle(pool)?.stack.pool().trim();
        if let Some(out) = released_bytes {
            out.write(bytes);
        }
        Ok(())
    })
}

/// Frees the blocks that are still live, waits for their streams, and gives all memory back.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_pool_destroy(pool: Option<Box<Pool>>) -> Status {
    guarded(|| required(pool, "pool").map(drop))
}
