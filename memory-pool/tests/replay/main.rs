//! `memory-replay alloc` and `cache`, run as a user runs them.
#![cfg(feature = "cli")]

mod cache;
mod figures;
mod files;
mod recordings;
mod refusals;
mod shared;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

/// At most 40 MiB and 100 bytes are live, after its third event. Two blocks are never freed.
const TRACE: &str = "event,id,bytes
alloc,a,8388608
alloc,b,33554432
alloc,c,100
free,b,33554432
alloc,empty,0
alloc,b,1048577
free,a,8388608
free,empty,0
";

/// A folder with `trace.csv` in it, in which the command runs.
struct Folder(TempDir);

impl Folder {
    fn with_trace(trace: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.path("trace.csv"), trace).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_memory-replay"));
        command.current_dir(&self.0).arg("alloc").args(args);
        command
    }

    /// Standard output and standard error of a run that must end with `status`.
    #[track_caller]
    fn run(&self, status: i32, args: &[&str]) -> (String, String) {
        let Output {
            status: found,
            stdout,
            stderr,
        } = self.command(args).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!(found.code(), Some(status), "{args:?}: {stdout}{stderr}");
        (stdout, stderr)
    }

    /// The JSON of a run that must succeed, and say nothing else.
    #[track_caller]
    fn figures(&self, args: &[&str]) -> Value {
        let (stdout, stderr) = self.run(0, &[args, &["--json", "--repeat", "1"]].concat());
        assert_eq!(stderr, "");
        serde_json::from_str(&stdout).unwrap()
    }
}
