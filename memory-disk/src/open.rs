//! Opening a named file, and making one that has no name, which no end of the process leaves behind.

use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

const PREFIX: &str = ".memory-disk-scratch-";

pub(crate) fn existing(path: &Path, write: bool) -> io::Result<File> {
    if write {
        return OpenOptions::new().read(true).write(true).open(path);
    }
    // If the path names a pipe, opening it only for reading would wait for a writer.
    let mut options = OpenOptions::new();
    let file = options
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(file)
}

/// Opens a scratch file in `folder`, and says whether it never had a name.
pub(crate) fn scratch(folder: &Path) -> io::Result<(File, bool)> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    // With `O_EXCL` the file cannot be given a name later.
    let unnamed = libc::O_TMPFILE | libc::O_EXCL;
    if let Ok(file) = options.clone().custom_flags(unnamed).open(folder) {
        return Ok((file, true));
    }
    // File systems refuse `O_TMPFILE` with several codes. If the folder itself is at fault, the
    // calls below meet the same error.
    remove_stale_files(folder);
    let random = RandomState::new().hash_one(std::process::id());
    let path = folder.join(format!("{PREFIX}{random:016x}"));
    let file = options.create_new(true).open(&path)?;
    match fs::remove_file(&path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok((file, false)),
    }
}

/// Removes the empty file of any process that was killed between creating and unlinking it. To a
/// live process this makes no difference: it has the file open and is about to do the same.
fn remove_stale_files(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| found.len() == 0)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
