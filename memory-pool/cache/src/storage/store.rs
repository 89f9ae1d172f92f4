//! The folder of a disk tier that outlives the process.
//!
//! Being right never depends on the order in which writes reach the disk. A record names a key
//! and the checksum of its bytes, and is itself checked, so whatever mixture of old and new a crash
//! leaves, a block is either that key's or is refused when it is read.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memory_core_handles::{Error, ErrorKind, Need, Result};
use memory_disk::{DiskOptions, DiskStorage};

use super::format::{HEADER, Header, RECORD, Record};
use crate::layout::Shape;
use crate::state::{BlockCopy, MAX_BLOCKS, Recovered};

const OPEN: &str = "open a cache's store";
const LOCK_FILE: &str = "cache.lock";
const HEADER_FILE: &str = "cache.header";
const INDEX_FILE: &str = "cache.index";
const BLOCKS_FILE: &str = "cache.blocks";
/// Smaller or odd blocks would each need a sector to be read and written back.
const DIRECT_IO_UNIT: usize = 4096;

/// Unlocks on drop, since closing would not while a forked child has the descriptor.
struct FolderLock(File);

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub(crate) struct Store {
    folder: PathBuf,
    header: Header,
    index: File,
    sequence: AtomicU64,
    /// Linux reports a lost write only once.
    failed_sync: OnceLock<Error>,
    lock: FolderLock,
}

fn io_error(operation: &'static str, path: &Path, cause: &io::Error) -> Error {
    Error::from_io(operation, path.display(), cause)
}

fn refusal(folder: &Path, kind: ErrorKind, detail: &str) -> Error {
    Error::new(kind, OPEN, format!("{} {detail}", folder.display()))
}

/// Makes the folder if it is missing, so that it survives a power failure.
fn make_folder(folder: &Path) -> Result<()> {
    if folder.as_os_str().is_empty() || folder.metadata().is_ok_and(|it| !it.is_dir()) {
        return Err(Error::invalid(OPEN, format!("{folder:?} is not a folder")));
    }
    let make = || {
        let folder = path::absolute(folder)?;
        let missing = folder.ancestors().take_while(|it| !it.exists()).count();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)?;
        // A folder that can be written but not read cannot be synced.
        let mut parents = folder
            .ancestors()
            .skip(1)
            .take(missing)
            .flat_map(File::open);
        parents.try_for_each(|parent| parent.sync_all())
    };
    make().map_err(|cause| io_error(OPEN, folder, &cause))
}

/// A new file is its owner's alone, because blocks give their prompts away.
fn open_file(path: &Path) -> Result<File> {
    let mut options = File::options();
    let opened = options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path);
    opened.map_err(|cause| io_error(OPEN, path, &cause))
}

impl Store {
    /// Returns the store and what it holds, newest first.
    pub(crate) fn open(
        folder: &Path,
        fingerprint: &[u8],
        shape: Shape,
    ) -> Result<(Self, Vec<Recovered>)> {
        make_folder(folder)?;
        let lock = open_file(&folder.join(LOCK_FILE))?;
        let lock = match lock.try_lock() {
            Ok(()) => FolderLock(lock),
            Err(TryLockError::WouldBlock) => {
                let detail = "is in use by another cache, in this process or another";
                return Err(refusal(folder, ErrorKind::Unavailable, detail));
            }
            Err(TryLockError::Error(cause)) => return Err(io_error(OPEN, folder, &cause)),
        };
        let header = Header::new(shape, fingerprint);
        check_or_write(folder, &header)?;
        let store = Self {
            folder: folder.to_owned(),
            header,
            index: open_file(&folder.join(INDEX_FILE))?,
            sequence: AtomicU64::new(0),
            failed_sync: OnceLock::new(),
            lock,
        };

        let (path, size) = (folder.join(BLOCKS_FILE), shape.block_size());
        let found = open_file(&path)?.metadata();
        let whole_blocks =
            found.map_err(|cause| io_error(OPEN, &path, &cause))?.len() / size as u64;
        let recovered = store.read_index(whole_blocks);
        let recovered = recovered.map_err(|cause| store.index_error(OPEN, &cause))?;
        Ok((store, recovered))
    }

    /// The file of blocks, with room reserved for `slots` of `size` bytes. It never shrinks.
    pub(crate) fn reserve_blocks(&self, slots: usize, size: usize) -> Result<DiskStorage> {
        let direct_io = size
            .is_multiple_of(DIRECT_IO_UNIT)
            .then_some(Need::Preferred);
        let options = DiskOptions::new().with_direct_io(direct_io);
        DiskStorage::named_with(self.folder.join(BLOCKS_FILE), slots * size, options)
    }

    fn read_index(&self, whole_blocks: u64) -> io::Result<Vec<Recovered>> {
        let mut listed = self.index.metadata()?.len() / RECORD as u64;
        if listed > whole_blocks {
            // Their blocks have been cut off, and the file is about to be padded again.
            listed = whole_blocks;
            self.index.set_len(listed * RECORD as u64)?;
        }
        let mut reader = BufReader::with_capacity(1 << 20, &self.index);
        let (mut found, mut bytes) = (Vec::new(), [0; RECORD]);
        for slot in 0..listed.min(MAX_BLOCKS as u64) as u32 {
            reader.read_exact(&mut bytes)?;
            if let Some(record) = Record::decode(&bytes, self.header.seed(slot)) {
                found.push((slot, record));
            }
        }
        found.sort_by_cached_key(|(_, record)| Reverse(record.sequence));
        let newest = found.first().map_or(0, |(_, record)| record.sequence);
        self.sequence.store(newest.wrapping_add(1), Relaxed);
        let recovered = |(slot, record): (u32, Record)| Recovered {
            link: record.link,
            slot,
            checksum: record.checksum,
        };
        Ok(found.into_iter().map(recovered).collect())
    }

    /// Clears the records of `slots`, so that a restart does not count on bytes that are gone.
    pub(super) fn erase(&self, slots: impl Iterator<Item = u32>) -> Result<()> {
        self.write(&slots.map(|slot| (slot, [0; RECORD])).collect::<Vec<_>>())
    }

    /// Lists the blocks that `copies` have written.
    pub(super) fn record(&self, copies: &[BlockCopy]) -> Result<()> {
        let encode = |copy: &BlockCopy| {
            let record = Record {
                link: copy.link,
                sequence: self.sequence.fetch_add(1, Relaxed),
                checksum: copy.checksum,
            };
            (copy.to.slot, record.encode(self.header.seed(copy.to.slot)))
        };
        let intact = copies.iter().filter(|copy| copy.outcome.is_ok());
        self.write(&intact.map(encode).collect::<Vec<_>>())
    }

    fn write(&self, records: &[(u32, [u8; RECORD])]) -> Result<()> {
        for run in records.chunk_by(|a, b| a.0 + 1 == b.0) {
            let bytes: Vec<_> = run.iter().map(|(_, record)| *record).collect();
            let offset = u64::from(run[0].0) * RECORD as u64;
            let written = self.index.write_all_at(bytes.as_flattened(), offset);
            written.map_err(|cause| self.index_error("write a cache's index", &cause))?;
        }
        Ok(())
    }

    pub(super) fn sync(&self) -> Result<()> {
        if let Err(cause) = self.index.sync_all() {
            let _ = self
                .failed_sync
                .set(self.index_error("sync a cache's index", &cause));
        }
        self.failed_sync.get().cloned().map_or(Ok(()), Err)
    }

    /// Lets another cache have the folder. Nothing is written after this.
    pub(super) fn unlock(&self) {
        let _ = self.lock.0.unlock();
    }

    fn index_error(&self, operation: &'static str, cause: &io::Error) -> Error {
        io_error(operation, &self.folder.join(INDEX_FILE), cause)
    }
}

/// The header is complete and durable before the other files exist, and never changes.
fn check_or_write(folder: &Path, header: &Header) -> Result<()> {
    let path = folder.join(HEADER_FILE);
    let mut found = Vec::new();
    match File::open(&path).and_then(|it| it.take(HEADER as u64 + 1).read_to_end(&mut found)) {
        Ok(_) => (header.check(&found)).map_err(|(kind, detail)| refusal(folder, kind, &detail)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            if [INDEX_FILE, BLOCKS_FILE]
                .iter()
                .any(|name| folder.join(name).exists())
            {
                let detail = "has lost its header; delete the folder to start again";
                return Err(refusal(folder, ErrorKind::Corrupt, detail));
            }
            let write = || {
                let draft = path.with_added_extension("new");
                let mut file = File::create(&draft)?;
                file.write_all(&header.0)?;
                file.sync_all()?;
                fs::rename(draft, &path)?;
                File::open(folder)?.sync_all()
            };
            write().map_err(|cause| io_error(OPEN, &path, &cause))
        }
        Err(cause) => Err(io_error(OPEN, &path, &cause)),
    }
}
