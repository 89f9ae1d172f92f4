//! Running the current test again, alone in a process of its own.

use std::process::Command;
use std::{env, thread};

const ROLE: &str = "MEMORY_DISK_TEST_CHILD";

/// In the child, the argument that [`command`] was given.
pub(crate) fn argument() -> Option<String> {
    env::var(ROLE).ok()
}

pub(crate) fn command(argument: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--nocapture"]);
    command.env(ROLE, argument);
    command
}

/// Runs `body` in a child, which must neither panic nor get a signal.
pub(crate) fn alone(body: impl FnOnce()) {
    if argument().is_some() {
        return body();
    }
    let output = command("alone").output().unwrap();
    let ran = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && ran,
        "{}: {errors}",
        output.status
    );
}
