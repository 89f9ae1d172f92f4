//! Tiers and other processes: killed ones and neighbours.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::Retention::Kept;
use memory_pool::Tiers;

use crate::contents::{assert_intact, units};
use crate::{AMPLE, UNIT};

const CHILD: &str = "MEMORY_TIERS_CHILD";

/// A command that runs the calling test again, alone, with `value` for [`in_child`].
pub(crate) fn this_test(value: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let name = thread::current().name().unwrap().to_owned();
    command
        .args(["--exact", "--nocapture", &name])
        .env(CHILD, value);
    command
}

pub(crate) fn in_child() -> Option<String> {
    env::var(CHILD).ok()
}

/// Runs `test` in a process of its own.
pub(crate) fn alone(test: impl FnOnce()) {
    if in_child().is_some() {
        return test();
    }
    let output = this_test("alone").output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    print!("{out}");
    assert!(output.status.success() && out.contains("1 passed"), "{err}");
}

#[test]
fn d4_processes_share_a_folder_and_leave_no_file_when_killed_while_spilling() {
    let spilling_tiers = |folder: &std::path::Path| {
        let builder = Tiers::builder().tier(HostBackend::new(), 4 * UNIT);
        let below = DiskBackend::new(folder).unwrap();
        builder.tier(below, 64 * UNIT).build().unwrap()
    };
    if let Some(folder) = in_child() {
        let (tiers, end) = (spilling_tiers(folder.as_ref()), Deadline::from(AMPLE));
        while !end.has_passed() {
            assert_intact(&units(&tiers, 32, Kept));
            println!("went round");
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |()| this_test(folder.path()).stdout(Stdio::piped()).spawn();
    let children = [(); 2].map(start);
    let tiers = spilling_tiers(folder.path());
    let mut buffers = units(&tiers, 40, Kept);
    for child in children {
        let mut child = child.unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let is_spilling = lines.any(|line| line.unwrap().ends_with("went round"));
        child.kill().unwrap();
        assert!(is_spilling && child.wait().unwrap().code().is_none());
    }
    assert_intact(&buffers);
    buffers.clear();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
