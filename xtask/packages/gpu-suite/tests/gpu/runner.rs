//! The suite's own runner and `run.sh`: what they do when a case hangs, cannot run or fails.

use std::os::unix::fs::PermissionsExt;
use std::process::{self, Command};
use std::{env, fs, thread};

use gpu_suite::Vendor;
use memory_core::Result;

use crate::case::{Case, LATE, Need, Pose, UNIFIED, case};
use crate::process::TIMEOUT;
use crate::rig::{PATIENCE, Rig};
use crate::{CASE, HARDWARE};

const BENCH: &str = "GPU_SUITE_BENCH";
const TINY: Pose = Pose("256_mib", |machine| machine.capacities(&[256 << 20]));

pub(crate) fn cases() -> Vec<Case> {
    [
        case!(a_case_that_hangs_is_killed_with_its_children).only_on(&[LATE]),
        case!(a_case_that_the_device_cannot_run_is_reported_as_ignored).only_on(&[UNIFIED]),
        case!(the_benchmarks_run_after_a_failure_and_it_still_counts).only_on(&[LATE]),
        case!(a_benchmark_that_fails_does_not_stop_the_others)
            .on(&[TINY])
            .needs(&[Need::Simulator, Need::Variables(&[BENCH])]),
    ]
    .map(|case| case.only_for(Vendor::Cuda))
    .into()
}

/// Whether the command succeeded, and what it printed.
fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().expect("the command starts");
    let text = String::from_utf8_lossy(&output.stdout);
    (output.status.success(), text.into_owned())
}

fn a_case_that_hangs_is_killed_with_its_children(rig: &Rig) -> Result<()> {
    if rig.role().is_some() {
        eprintln!("the last words");
        // It inherits the pipe, so the words arrive only if it is killed too.
        let mut child = Command::new("sleep").arg("60").spawn().expect("it starts");
        thread::sleep(PATIENCE);
        child.wait().expect("it ends");
        return Ok(());
    }
    let mut suite = rig.again("hanging");
    let (passed, text) = outcome(suite.env_remove(CASE).env(TIMEOUT, "2").arg("that_hangs"));
    assert!(
        !passed && text.contains("timed out after 2 s") && text.contains("the last words"),
        "{text}"
    );
    Ok(())
}

fn a_case_that_the_device_cannot_run_is_reported_as_ignored(rig: &Rig) -> Result<()> {
    let mut suite = rig.again("runner");
    suite.env_remove(CASE).env(HARDWARE, "1");
    let (passed, text) = outcome(suite.arg("cuda::capacity::a_pool_fills"));
    assert!(
        passed && text.contains("0 passed; 0 failed; 1 ignored") && text.contains("of its own"),
        "{text}"
    );
    Ok(())
}

fn a_benchmark_that_fails_does_not_stop_the_others(_: &Rig) -> Result<()> {
    let (passed, text) = outcome(&mut Command::new(env::var_os(BENCH).expect("it is needed")));
    let ran =
        ["cold 1 x 8 MiB", "cold 1 x 512 MiB", "pin and free"].map(|work| text.contains(work));
    assert_eq!((passed, ran), (false, [true, false, true]), "{text}");
    Ok(())
}

fn the_benchmarks_run_after_a_failure_and_it_still_counts(_: &Rig) -> Result<()> {
    let folder = env::temp_dir().join(format!("gpu-bundle-{}", process::id()));
    fs::create_dir_all(folder.join("pytorch")).expect("the folder is writable");
    let write = |name: &str, text: &str| {
        let path = folder.join(name);
        fs::write(&path, text).expect("the folder is writable");
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).expect("the file is ours");
    };
    write("run.sh", include_str!("../../run.sh"));
    write("gpu-list", "#!/bin/sh\necho cuda:0 A card");
    let statuses = [(0, 0, 0), (101, 0, 0), (0, 1, 0), (0, 0, 1)];
    let outcomes = statuses.map(|(suite, pytorch, bench)| {
        write("pytorch/run.sh", &format!("exit {pytorch}"));
        write("gpu-suite", &format!("#!/bin/sh\nexit {suite}"));
        write("gpu-bench", &format!("#!/bin/sh\necho timed\nexit {bench}"));
        let (passed, text) = outcome(&mut Command::new(folder.join("run.sh")));
        (passed, text.contains("timed"))
    });
    fs::remove_dir_all(&folder).expect("the folder is ours");
    assert_eq!(outcomes, statuses.map(|it| (it == (0, 0, 0), true)));
    Ok(())
}
