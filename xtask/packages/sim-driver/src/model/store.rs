//! The bytes of device memory. They live apart from its addresses, and only once written.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

pub(super) const CHUNK: usize = 64 << 10;

/// What fresh memory holds: no zeros, and no short period.
pub(super) static JUNK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..CHUNK as u32)
        .map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8 | 1)
        .collect()
});

#[derive(Clone, Default)]
pub(super) struct Store(Arc<Mutex<Bytes>>);

#[derive(Default)]
pub(super) struct Bytes {
    chunks: BTreeMap<usize, Box<[u8]>>,
    /// Takes the place of the chunks once another process may see the memory.
    pub(super) file: Option<File>,
}

impl Store {
    pub(super) fn lock(&self) -> MutexGuard<'_, Bytes> {
        self.0.lock().expect("a panic in the driver aborts")
    }
}

/// Cuts a range at chunk borders, into (chunk, offset in it, offset in the range, length).
fn cut(offset: usize, len: usize) -> impl Iterator<Item = (usize, usize, usize, usize)> {
    (offset / CHUNK..(offset + len).div_ceil(CHUNK)).map(move |chunk| {
        let start = offset.max(chunk * CHUNK);
        let end = (offset + len).min((chunk + 1) * CHUNK);
        (chunk, start % CHUNK, start - offset, end - start)
    })
}

impl Bytes {
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) {
        if let Some(file) = &self.file {
            return file
                .read_exact_at(into, offset as u64)
                .expect("shared memory is readable");
        }
        for (chunk, within, at, len) in cut(offset, into.len()) {
            let bytes = self.chunks.get(&chunk).map_or(&JUNK[..], |bytes| bytes);
            into[at..at + len].copy_from_slice(&bytes[within..within + len]);
        }
    }

    pub(super) fn write(&mut self, offset: usize, from: &[u8]) {
        if let Some(file) = &self.file {
            return file
                .write_all_at(from, offset as u64)
                .expect("shared memory is writable");
        }
        for (chunk, within, at, len) in cut(offset, from.len()) {
            let bytes = self.chunks.entry(chunk).or_insert_with(|| JUNK[..].into());
            bytes[within..within + len].copy_from_slice(&from[at..at + len]);
        }
    }

    /// Moves the first `len` bytes into `file`.
    pub(super) fn move_to(&mut self, file: File, len: usize) {
        let chunks = std::mem::take(&mut self.chunks);
        self.file = Some(file);
        for (chunk, _, at, len) in cut(0, len) {
            self.write(
                at,
                &chunks.get(&chunk).map_or(&JUNK[..], |bytes| bytes)[..len],
            );
        }
    }
}
