//! The GPU suite. Every case runs for each vendor in a process of its own: on simulated machines,
//! or with `GPU_SUITE_HARDWARE` set on the real one, where what cannot run is listed as ignored.

mod backends;
mod binaries;
mod blocks;
mod cache;
mod capacity;
mod capture;
mod capture_races;
mod captured_memory;
mod case;
mod contexts;
mod copies;
mod descriptors;
mod driver_pool;
mod events;
mod faults;
mod foreign_memory;
mod forks;
mod hints;
mod hip_pages;
mod kernels;
mod lifecycle;
mod mem_types;
mod pages;
mod pool;
mod pool_calls;
mod pool_model;
mod pool_streams;
mod process;
mod queues;
mod rig;
mod runner;
mod sharing;
mod simulator;
mod sleep;
mod staging;
mod streams;

use std::env;
use std::process::{Command, ExitCode};

use gpu_suite::Vendor;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use sim_harness::Machine;

use crate::case::{Case, Pose};
use crate::rig::Rig;

/// In a child, the case that it is there to run.
const CASE: &str = "GPU_SUITE_CASE";
const HARDWARE: &str = "GPU_SUITE_HARDWARE";
/// The exit code of a child whose device cannot run the case. Its last line says why.
const SKIPPED: u8 = 77;

fn cases() -> impl Iterator<Item = (String, Vendor, Case)> {
    let modules = [
        ("backends", backends::cases()),
        ("binaries", binaries::cases()),
        ("blocks", blocks::cases()),
        ("cache", cache::cases()),
        ("capacity", capacity::cases()),
        ("capture", capture::cases()),
        ("capture_races", capture_races::cases()),
        ("captured_memory", captured_memory::cases()),
        ("contexts", contexts::cases()),
        ("copies", copies::cases()),
        ("descriptors", descriptors::cases()),
        ("driver_pool", driver_pool::cases()),
        ("events", events::cases()),
        ("faults", faults::cases()),
        ("foreign_memory", foreign_memory::cases()),
        ("forks", forks::cases()),
        ("hints", hints::cases()),
        ("hip_pages", hip_pages::cases()),
        ("kernels", kernels::cases()),
        ("lifecycle", lifecycle::cases()),
        ("mem_types", mem_types::cases()),
        ("pages", pages::cases()),
        ("pool", pool::cases()),
        ("pool_calls", pool_calls::cases()),
        ("pool_model", pool_model::cases()),
        ("pool_streams", pool_streams::cases()),
        ("queues", queues::cases()),
        ("runner", runner::cases()),
        ("sharing", sharing::cases()),
        ("simulator", simulator::cases()),
        ("sleep", sleep::cases()),
        ("staging", staging::cases()),
        ("streams", streams::cases()),
    ];
    modules.into_iter().flat_map(|(module, cases)| {
        cases.into_iter().flat_map(move |case| {
            let vendors = Vendor::ALL
                .into_iter()
                .filter(move |vendor| case.vendor.is_none_or(|only| only == *vendor));
            vendors.map(move |vendor| (format!("{vendor}::{module}::{}", case.name), vendor, case))
        })
    })
}

fn run_in_child(name: &str, machine: Option<Machine>) -> Result<Completion, Failed> {
    let mut command = Command::new(env::current_exe()?);
    command.env(CASE, name);
    let installation = machine.map(|machine| machine.install()).transpose()?;
    if let Some(installation) = &installation {
        installation.apply(
            command
                .env_remove("CUDA_VISIBLE_DEVICES")
                .env_remove("HIP_VISIBLE_DEVICES"),
        );
    }
    let (status, said) = process::run(&mut command)?;
    if status.code() == Some(SKIPPED.into()) {
        return Ok(Completion::ignored_with(
            said.lines().last().unwrap_or_default(),
        ));
    }
    let report = installation
        .map(|installation| installation.take_report())
        .transpose()?
        .unwrap_or_default();
    let complaints: Vec<_> = report
        .violations
        .iter()
        .chain(&report.leaks)
        .take(10)
        .collect();
    if status.success() && complaints.is_empty() {
        return Ok(Completion::Completed);
    }
    let mut message = format!("{status}\n{said}");
    if !complaints.is_empty() {
        message += &format!("the simulated driver reports {complaints:#?}");
    }
    Err(message.into())
}

fn run_here(case: Case, rig: &Rig) -> memory_core::Result<ExitCode> {
    if let Some(need) = case.device_lacks(rig)? {
        eprintln!("needs {need}");
        return Ok(SKIPPED.into());
    }
    (case.run)(rig).map(|()| ExitCode::SUCCESS)
}

fn trial(title: String, name: String, machine: Option<Machine>, lacks: Option<String>) -> Trial {
    match lacks {
        None => Trial::ignorable_test(title, move || run_in_child(&name, machine)),
        Some(need) => {
            let unmet = format!("needs {need}");
            Trial::test(title, {
                let unmet = unmet.clone();
                move || Err(unmet.into())
            })
            .with_kind(unmet)
            .with_ignored_flag(true)
        }
    }
}

fn main() -> ExitCode {
    if let Ok(wanted) = env::var(CASE) {
        let (_, vendor, case) = cases()
            .find(|(name, ..)| *name == wanted)
            .expect("the parent names a case");
        process::die_with_parent();
        return run_here(case, &Rig::new(vendor)).unwrap_or_else(|error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        });
    }
    let mut arguments = Arguments::from_args();
    let mut trials = Vec::new();
    if env::var_os(HARDWARE).is_some() {
        // Cases would otherwise compete for the device's memory.
        arguments.test_threads = Some(1);
        let counts = Vendor::ALL.map(|vendor| vendor.devices().map_or(0, |devices| devices.len()));
        for (name, vendor, case) in cases() {
            trials.push(trial(
                name.clone(),
                name,
                None,
                case.lacks(vendor, Some(counts)),
            ));
        }
    } else {
        for (name, vendor, case) in cases() {
            for Pose(label, pose) in case.poses {
                let machine = Some(pose(Machine::new()));
                trials.push(trial(
                    format!("{name}::{label}"),
                    name.clone(),
                    machine,
                    case.lacks(vendor, None),
                ));
            }
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
