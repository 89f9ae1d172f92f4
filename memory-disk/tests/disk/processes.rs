//! Killed processes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions};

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
