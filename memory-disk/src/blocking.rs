//! Runs one operation on the calling thread. This also retries what io_uring left unfinished.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use crate::bounce::BounceBuffer;
use crate::file::DiskFile;
use crate::plan::{Direction, Operation, Route};
use crate::sys::retry_on_eintr;

/// Moves every byte of `operation`, or fails. `bounce` is working space that may be kept.
///
/// # Safety
///
/// The segments must be readable for a write to the file, and writable and unaliased for a read.
pub(crate) unsafe fn run(
    file: &DiskFile,
    direction: Direction,
    operation: &mut Operation,
    bounce: &mut BounceBuffer,
) -> io::Result<()> {
    let sector = file.geometry().alignment.sector;
    // SAFETY: each callee asks of the segments only what this function's caller promised.
    unsafe {
        match operation.route {
            Route::Tail => run_in_place(file.cached(), 1, direction, operation),
            Route::Bounced => run_bounced(file, direction, operation, bounce),
            Route::Aligned => match run_in_place(file.handle(), sector, direction, operation) {
                // The kernel cannot pin memory that a driver has mapped, but the CPU can copy it.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EINVAL)) => {
                    run_bounced(file, direction, operation, bounce)
                }
                outcome => outcome,
            },
        }
    }
}

/// # Safety
///
/// As for [`run`].
unsafe fn run_in_place(
    file: &File,
    sector: usize,
    direction: Direction,
    operation: &mut Operation,
) -> io::Result<()> {
    while operation.len > 0 {
        let vectors: Vec<_> = operation.io_vectors().collect();
        let call = match direction {
            Direction::Read => libc::preadv,
            Direction::Write => libc::pwritev,
        };
        let (count, offset) = (vectors.len() as _, operation.offset as _);
        let done = retry_on_eintr(|| {
            // SAFETY: `vectors` has `count` entries, which describe the caller's segments.
            let done = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), count, offset) };
            usize::try_from(done).map_err(|_| io::Error::last_os_error())
        })?;
        // Direct I/O can only resume at a sector.
        match (done - done % sector, direction) {
            (0, Direction::Read) => {
                let end = operation.offset + done;
                let message = format!("the file ends early, at or before byte {end}");
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
            (0, Direction::Write) => return Err(io::ErrorKind::WriteZero.into()),
            (done, _) => operation.advance(done),
        }
    }
    Ok(())
}

/// # Safety
///
/// As for [`run`].
unsafe fn run_bounced(
    file: &DiskFile,
    direction: Direction,
    operation: &Operation,
    bounce: &mut BounceBuffer,
) -> io::Result<()> {
    let sector = file.geometry().alignment.sector;
    let lead = operation.offset % sector;
    let start = operation.offset - lead;
    let sectors = bounce.get((lead + operation.len).next_multiple_of(sector), sector)?;
    let wanted = lead..lead + operation.len;

    if direction == Direction::Read {
        move_sectors(file, Direction::Read, start, sectors)?;
        let mut from = &sectors[wanted];
        for segment in &operation.segments {
            let (bytes, rest) = from.split_at(segment.len());
            let to = ptr::with_exposed_provenance_mut(segment.start);
            // SAFETY: the caller lets us write the segment, and the bounce buffer is ours alone.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
            from = rest;
        }
        return Ok(());
    }

    let mut partial: Vec<usize> = [operation.offset, operation.offset + operation.len]
        .into_iter()
        .filter(|edge| edge % sector != 0)
        .map(|edge| edge - edge % sector)
        .collect();
    partial.dedup();
    let _guard = file.sector_locks().lock(&partial);
    for &offset in &partial {
        let old = &mut sectors[offset - start..][..sector];
        move_sectors(file, Direction::Read, offset, old)?;
    }
    let mut to = &mut sectors[wanted];
    for segment in &operation.segments {
        let (bytes, rest) = to.split_at_mut(segment.len());
        let from = ptr::with_exposed_provenance(segment.start);
        // SAFETY: the caller lets us read the segment, and the bounce buffer is ours alone.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        to = rest;
    }
    move_sectors(file, Direction::Write, start, sectors)
}

/// Reads or writes `bytes`, which like `offset` must be aligned for the file.
pub(crate) fn move_sectors(
    file: &DiskFile,
    direction: Direction,
    offset: usize,
    bytes: &mut [u8],
) -> io::Result<()> {
    let start = bytes.as_mut_ptr().expose_provenance();
    let segment = start..start + bytes.len();
    let mut operation = Operation {
        route: Route::Aligned,
        offset,
        len: bytes.len(),
        segments: vec![segment],
    };
    let sector = file.geometry().alignment.sector;
    // SAFETY: the one segment is `bytes`, which is borrowed uniquely for the whole call.
    unsafe { run_in_place(file.handle(), sector, direction, &mut operation) }
}
