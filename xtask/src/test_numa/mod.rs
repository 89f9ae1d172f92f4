//! `cargo xtask test-numa`: the tests that need several nodes, a cgroup or a disk of their own.
//!
//! It runs every ignored test named `guest_...` in a test target named `guest...`, each as a
//! process of its own. `init.sh` sets up what they find there.

mod guest;
mod kv;
mod programs;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use crate::shell;
use guest::{Guest, Job};
use programs::Program;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose name contains this text
    #[arg(default_value = "")]
    filter: String,
    /// Build only this package's tests
    #[arg(short, long)]
    package: Option<String>,
    /// Run the placement tests on this machine, which must have two nodes with memory
    #[arg(long, conflicts_with = "package")]
    native: bool,
}

const NUMA: &str = "memory-numa";
const POOL: &str = "memory-pool";
/// The tests that hold on any machine with several nodes and change none of its settings.
const PORTABLE: &str = "placement::";
/// The tests that fill whole nodes. They do not depend on the route to the kernel, so run once.
const SLOW: &str = "shortage::";
const WITH_LIBNUMA: &str = "+libnuma";

pub fn run(args: &Args) -> Result<()> {
    let libnuma = programs::libnuma()?;
    let only = args.package.as_deref().or(args.native.then_some(NUMA));
    let wanted = |package: &str| only.is_none_or(|only| only == package);

    let mut selection = String::new();
    for (package, has_cli) in programs::packages_with_guest_tests()? {
        if wanted(&package) {
            selection += &format!(" --package {package}");
            if has_cli {
                selection += &format!(" --features {package}/cli");
            }
        }
    }
    ensure!(
        !selection.is_empty(),
        "{} has no guest tests",
        only.unwrap_or("the workspace")
    );
    let with_kv = wanted(POOL) && kv::NAME.contains(&args.filter);
    if with_kv {
        selection += &format!(" --package {POOL} --features {POOL}/cli --bin memory-replay");
    }
    let mut built = programs::build(&selection, "", &libnuma)?;
    if wanted(NUMA) {
        let selection = format!("--package {NUMA} --features libnuma");
        built.extend(programs::build(&selection, WITH_LIBNUMA, &libnuma)?);
    }

    if args.native {
        run_here(&built, &args.filter, &libnuma)
    } else {
        run_in_guest(&built, &args.filter, with_kv, &libnuma)
    }
}

fn run_in_guest(built: &[Program], filter: &str, with_kv: bool, libnuma: &Path) -> Result<()> {
    let guest = Guest::new()?;
    let mut jobs = Vec::new();
    for program in built.iter().filter(|program| program.is_test()) {
        let path = guest.add_program(&program.name, &program.path, libnuma)?;
        for test in program.guest_tests(libnuma)? {
            let name = format!("{} {test}", program.name);
            let repeats = program.name.ends_with(WITH_LIBNUMA) && test.starts_with(SLOW);
            if name.contains(filter) && !repeats {
                let command = [&path, "--ignored", "--exact", &test].map(str::to_owned);
                jobs.push(Job {
                    name,
                    command: command.into(),
                });
            }
        }
    }
    if with_kv {
        let replay = built.iter().find(|program| program.name == "memory-replay");
        let replay = replay.context("memory-replay was not built")?;
        jobs.push(kv::job(
            &guest,
            guest.add_program(&replay.name, &replay.path, libnuma)?,
        )?);
    }
    ensure!(!jobs.is_empty(), "no test matches {filter:?}");

    let mut failed = 0;
    for outcome in guest.run(&jobs)? {
        let checked = match outcome.result {
            Ok(output) if outcome.name == kv::NAME => kv::check(&output),
            Ok(output) if output.contains(" 1 passed;") => Ok(()),
            Ok(_) => Err(anyhow!("the test did not run to its end")),
            Err(failure) => Err(anyhow!(failure)),
        };
        if let Err(error) = checked {
            eprintln!("FAILED {}: {error:#}", outcome.name);
            failed += 1;
        }
    }
    println!(
        "test-numa, in a four-node QEMU guest: {} passed, {failed} failed",
        jobs.len() - failed
    );
    ensure!(failed == 0, "{failed} guest tests failed");
    Ok(())
}

fn run_here(built: &[Program], filter: &str, libnuma: &Path) -> Result<()> {
    let has_huge_pages = every_node_has_huge_pages();
    let (mut passed, mut skipped) = (0, 0);
    for program in built {
        for test in program
            .guest_tests(libnuma)?
            .iter()
            .filter(|test| test.contains(filter))
        {
            if !test.starts_with(PORTABLE) {
                println!("skipped {test}: it needs the guest");
                skipped += 1;
            } else if test.contains("huge") && !has_huge_pages {
                println!("skipped {test}: it needs 8 free 2 MiB pages on each node");
                skipped += 1;
            } else {
                shell::run(
                    program
                        .command(libnuma)?
                        .args(["--ignored", "--exact", test]),
                )?;
                passed += 1;
            }
        }
    }
    println!("test-numa, on this machine: {passed} passed, {skipped} skipped");
    ensure!(passed > 0, "no test ran");
    Ok(())
}

fn every_node_has_huge_pages() -> bool {
    let nodes = fs::read_dir("/sys/devices/system/node")
        .into_iter()
        .flatten()
        .flatten();
    let free_pages = nodes.filter_map(|node| {
        let pool = node
            .path()
            .join("hugepages/hugepages-2048kB/free_hugepages");
        fs::read_to_string(pool).ok()?.trim().parse::<u64>().ok()
    });
    free_pages.min() >= Some(8)
}
