//! Running part of a test in a process of its own, since a process loads its driver only once.

use std::cell::Cell;
use std::process::{self, Command, Output};
use std::{env, thread};

use crate::{Machine, Sim};

/// In a child, which of the test's calls to `isolate` it is there to run.
const PART: &str = "MEMORY_TEST_PART";
const FINISHED: &str = "[the isolated part finished]";

/// Runs `body` in a new copy of the calling test, which `prepare` may give an environment.
///
/// The copy runs the test from its start, passes over earlier calls and exits after this one.
/// There, those earlier calls give `None`.
pub fn isolate(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) -> Option<Output> {
    thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
    let part = CALLS.replace(CALLS.get() + 1).to_string();
    if let Ok(wanted) = env::var(PART) {
        if wanted == part {
            body();
            println!("{FINISHED}");
            process::exit(0);
        }
        return None;
    }
    let thread = thread::current();
    let test = thread
        .name()
        .expect("called on a test's own thread, which bears its name");
    let mut command = Command::new(env::current_exe().expect("the test has an executable"));
    command
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(PART, part);
    prepare(&mut command);
    let output = command.output().expect("the test can be started again");
    let stdout = String::from_utf8_lossy(&output.stdout);
    print!("{}", stdout.replace(FINISHED, ""));
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(
        !output.status.success() || stdout.contains(FINISHED),
        "the copy of {test} never reached this part"
    );
    Some(output)
}

impl Machine {
    /// Runs `body` on this machine, in a new copy of the calling test (see [`isolate`]).
    ///
    /// # Panics
    ///
    /// If `body` does, if the driver saw a violation, or if memory is left allocated.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce(&Sim)) {
        let mut installation = None;
        let prepare = |command: &mut Command| {
            command
                .env_remove("CUDA_VISIBLE_DEVICES")
                .env_remove("HIP_VISIBLE_DEVICES");
            installation
                .insert(self.install().expect("the simulated driver is built"))
                .apply(command);
        };
        let output = isolate(prepare, || {
            body(&Sim::attach().expect("the simulated driver loads"))
        });
        let Some((output, installation)) = output.zip(installation) else {
            return;
        };
        let report = installation.take_report().expect("the report is readable");
        assert!(
            report.violations.is_empty(),
            "on {self:?}: {:#?}",
            report.violations
        );
        assert!(output.status.success(), "on {self:?}: {}", output.status);
        assert!(
            self.allow_leaks || report.leaks.is_empty(),
            "on {self:?}: leaked {:#?}",
            report.leaks
        );
    }
}
