//! The project's tasks: `cargo xtask --help` lists them.

mod bench;
mod demo;
mod features;
mod fetch;
mod fuzz;
mod install_c;
mod packages;
mod python;
mod shell;
mod sim;
mod test;
mod test_abi;
mod test_c;
mod test_datafusion;
mod test_dlpack;
mod test_gpu;
mod test_install;
mod test_nixl;
mod test_numa;
mod test_python;
mod test_release;
mod test_torch;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and measures the workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Replay built-in input on the host, on a GPU's stream and through tiers, in release mode
    Demo,
    /// Run every test that needs only Rust and a C linker
    Test,
    /// Check the dependency edges, the imports between files and the feature matrix
    Features(features::Args),
    /// Run the GPU suite, on real GPUs if there are any and otherwise on the simulated driver
    TestGpu(test_gpu::Args),
    /// Run a command against the simulated driver
    Sim(sim::Args),
    /// Check our FFI and the simulated driver against the vendors' headers and libraries
    TestAbi,
    /// Run the NUMA, huge-page, cgroup and full-disk tests in a QEMU guest
    TestNuma(test_numa::Args),
    /// Transfer between two processes through real NIXL
    TestNixl,
    /// Exchange tensors with NumPy through DLPack, and check our layouts against dlpack.h
    TestDlpack,
    /// Build C and C++ programs on the installed library, and run them under AddressSanitizer
    TestC(test_c::Args),
    /// Build the Python package in an environment of its own, check it and run its tests
    TestPython(test_python::Args),
    /// Run a DataFusion sort under a budget that it shares with a cache
    TestDatafusion,
    /// Run real PyTorch on our allocator, on real GPUs if there are any and otherwise on the simulated driver
    TestTorch(test_torch::Args),
    /// Install the C library, its header and its pkg-config file
    InstallC(install_c::Args),
    /// Use the crates from outside the checkout
    TestInstall,
    /// Check that today's crates keep the API, the commands and the files of every release
    TestRelease(test_release::Args),
    /// Fuzz the parsers of traces, sizes, snapshots and the files of /proc and /sys
    Fuzz(fuzz::Args),
    /// Measure this library beside its peers
    Bench(bench::Args),
    /// Measure allocating from Python beside NumPy's own allocator
    BenchPython,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test => test::run(),
        Task::Features(args) => features::run(&args),
        Task::TestGpu(args) => test_gpu::run(&args),
        Task::Sim(args) => sim::run(&args),
        Task::TestAbi => test_abi::run(),
        Task::TestNuma(args) => test_numa::run(&args),
        Task::TestNixl => test_nixl::run(),
        Task::TestDlpack => test_dlpack::run(),
        Task::TestC(args) => test_c::run(&args),
        Task::TestPython(args) => test_python::run(&args),
        Task::TestDatafusion => test_datafusion::run(),
        Task::TestTorch(args) => test_torch::run(&args),
        Task::InstallC(args) => install_c::run(&args),
        Task::TestInstall => test_install::run(),
        Task::TestRelease(args) => test_release::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::BenchPython => bench::python::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
