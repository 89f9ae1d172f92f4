//! Sharing device memory with another process, through an anonymous file.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process;

use super::{Driver, Kind};
use crate::error::{Error, Result};
use crate::os;

const MAGIC: u64 = u64::from_le_bytes(*b"sim-ipc1");

fn file_name(id: u64) -> String {
    format!("simulated-gpu-{id:x}.")
}

impl Driver {
    /// The handle of the whole allocation, even if `address` points into the middle of it.
    pub(crate) fn export(&mut self, address: usize) -> Result<[u8; 64]> {
        self.current()?;
        let found = self
            .find(address)
            .filter(|found| found.kind == Kind::Device)
            .ok_or(Error::InvalidValue)?;
        let mut bytes = found.store.lock();
        if bytes.file.is_none() {
            bytes.move_to(os::anonymous_file(&file_name(found.id as u64))?, found.len);
        }
        let fd = bytes
            .file
            .as_ref()
            .map_or(0, |file| file.as_raw_fd() as u64);
        let words = [
            MAGIC + self.vendor as u64,
            process::id().into(),
            fd,
            found.id as u64,
        ];
        let mut handle = [0; 64];
        handle[..32].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        Ok(handle)
    }

    pub(crate) fn import(&mut self, handle: [u8; 64]) -> Result<usize> {
        let device = self.current_device()?;
        let [magic, pid, fd, id] =
            [0, 1, 2, 3].map(|at| u64::from_le_bytes(handle.as_chunks().0[at]));
        if magic != MAGIC + self.vendor as u64 {
            return Err(Error::InvalidValue);
        }
        if pid == u64::from(process::id()) {
            return Err(Error::InvalidContext);
        }
        for found in self
            .allocations
            .values_mut()
            .filter(|found| found.device == device)
        {
            if let Some((_, opened)) = found
                .import
                .as_mut()
                .filter(|(origin, _)| *origin == (pid, id))
            {
                *opened += 1;
                return Ok(found.start);
            }
        }
        // The name proves that the descriptor is still this allocation's, before it is opened.
        let path = format!("/proc/{pid}/fd/{fd}");
        let name = format!("/memfd:{}", file_name(id));
        if !fs::read_link(&path).is_ok_and(|target| target.to_string_lossy().starts_with(&name)) {
            return Err(Error::InvalidHandle);
        }
        let file = File::options()
            .read(true)
            .write(true)
            .open(path)
            .map_err(|_| Error::MapFailed)?;
        let len = file.metadata().map_err(|_| Error::MapFailed)?.len() as usize;
        let allocation = self.add(Kind::Imported, device, len, 0)?;
        allocation.store.lock().file = Some(file);
        allocation.import = Some(((pid, id), 1));
        Ok(allocation.start)
    }

    pub(crate) fn close_import(&mut self, start: usize) -> Result {
        self.current()?;
        let range = self.to_free(start, |kind| kind == Kind::Imported)?.range();
        match self
            .allocations
            .get_mut(&start)
            .and_then(|found| found.import.as_mut())
        {
            Some((_, opened)) if *opened > 1 => *opened -= 1,
            _ => {
                self.cancel_uses(range);
                self.remove(start);
            }
        }
        Ok(())
    }
}
