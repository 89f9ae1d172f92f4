//! Killed and forked processes.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions, DiskStorage, MappedFile};

use crate::child;
use crate::exercise::*;

#[test]
fn d4_processes_share_a_folder_and_leave_nothing_when_killed() {
    if let Some(folder) = child::argument() {
        let disk = Memory::new(DiskBackend::new(folder).unwrap());
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(120) {
            round_trip(&disk).unwrap();
            println!("spilling");
        }
        return;
    }
    let folder = folder();
    let ours = disk(&folder, DiskOptions::new());
    let mut block = ours.alloc(MIB).unwrap();
    block.write_at(0, &pattern(5, MIB)).unwrap();

    let mut command = child::command(folder.path().to_str().unwrap());
    let mut other = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(other.stdout.take().unwrap()).lines();
    let spilling = lines.any(|line| line.unwrap().ends_with("spilling"));
    other.kill().unwrap();
    other.wait().unwrap();
    assert!(spilling);
    assert_eq!(entries(&folder), 0);
    assert!(contents(&block).unwrap() == pattern(5, MIB));
}

#[test]
fn g4_a_forked_child_leaves_the_parents_files_alone() {
    child::alone(|| {
        let (folder, bytes) = (folder(), pattern(6, MIB));
        let disk = disk(&folder, DiskOptions::new());
        let mut block = disk.alloc(MIB).unwrap();
        let mut named = DiskStorage::named(folder.path().join("named"), MIB).unwrap();
        let mut mapped = MappedFile::scratch(&folder, MIB).unwrap();
        block.write_at(0, &bytes).unwrap();
        named.write_at(0, &bytes).unwrap();
        mapped.write_at(0, &bytes).unwrap();
        let running = start_copy(aligned(&vec![1; 2 * MIB]), disk.alloc(2 * MIB).unwrap());

        // SAFETY: the other threads are this library's, whose fitness for a fork is the subject.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let refusals = [
                block.write_at(0, b"child").err(),
                disk.alloc(1).err(),
                named.remove().err(),
                running.wait(Deadline::NEVER).err().map(Error::from),
            ];
            let unavailable = |error: Error| error.kind() == ErrorKind::Unavailable;
            let refused = refusals.into_iter().all(|e| e.is_some_and(unavailable));
            drop((block, mapped, disk));
            let own = DiskBackend::new(&folder).and_then(|own| round_trip(&Memory::new(own)));
            // SAFETY: it ends the process at once, without the harness or the folder's destructor.
            unsafe { libc::_exit(i32::from(!(refused && own.is_ok()))) };
        }
        let mut status = -1;
        // SAFETY: `status` is there to be written.
        assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, 0) }, pid);
        assert_eq!(status, 0);

        let (_, written) = running.wait(Deadline::NEVER).unwrap();
        assert!(contents(&written).unwrap() == vec![1; 2 * MIB]);
        assert!(contents(&block).unwrap() == bytes);
        assert!(contents(&mapped).unwrap() == bytes);
        assert!(std::fs::read(named.path().unwrap()).unwrap() == bytes);
        round_trip(&disk).unwrap();
    });
}
