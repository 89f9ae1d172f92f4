//! Environments with PyTorch in its CUDA build.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::python::Environment;
use crate::{fetch, shell};

const TORCH: &str = "torch==2.16.0";
/// What PyTorch needs beside NVIDIA's packages.
const NEEDS: [&str; 8] = [
    "filelock",
    "fsspec",
    "jinja2",
    "networkx",
    "numpy==2.4.6",
    "setuptools",
    "sympy",
    "typing-extensions",
];
/// Of the CUDA release that PyTorch was built with.
const HEADERS: [&str; 2] = ["nvidia-cuda-runtime==13.2.86", "nvidia-cuda-crt==13.2.86"];

const RUNTIME: &str = "libcudart.so.13";
/// The libraries that PyTorch links, each with a part of the names or the version of its symbols.
const LIBRARIES: [(&str, &str); 12] = [
    (RUNTIME, "@libcudart."),
    ("libcublas.so.13", "@libcublas."),
    ("libcublasLt.so.13", "@libcublasLt."),
    ("libcudnn.so.9", "@libcudnn."),
    ("libcufft.so.12", "@libcufft."),
    ("libcufile.so.0", " cuFile"),
    ("libcupti.so.13", "@libcupti."),
    ("libcusparse.so.12", "@libcusparse."),
    ("libcusparseLt.so.0", " cusparseLt"),
    ("libnccl.so.2", " nccl"),
    ("libnvrtc.so.13", "@libnvrtc."),
    ("libnvshmem_host.so.3", "@NVSHMEM"),
];

/// An environment with PyTorch as its users install it, and `packages`.
pub fn with_nvidias_libraries(packages: &[&str]) -> Result<Environment> {
    Environment::with("torch-gpu", &[&[TORCH], &NEEDS[..], packages].concat())
}

/// An environment with PyTorch and `packages`, in which stand-ins take the place of NVIDIA's
/// gigabytes of libraries. The CPU's kernels work as usual. On the simulated driver, so do
/// allocations, copies, streams and graphs, and the GPU's kernels do nothing.
pub fn with_stand_ins(name: &str, packages: &[&str]) -> Result<Environment> {
    let environment = Environment::with(name, &[&NEEDS, packages].concat())?;
    shell::run(environment.pip_install().args(["--no-deps", TORCH]))?;
    let ask = "import sysconfig; print(sysconfig.get_path('platlib'), end='')";
    let site = PathBuf::from(shell::output(environment.python().args(["-c", ask]))?);

    let mut list = Command::new("nm");
    list.args(["--dynamic", "--undefined-only"]);
    for entry in fs::read_dir(site.join("torch/lib"))? {
        let path = entry?.path();
        list.args(
            path.extension()
                .is_some_and(|it| it == "so")
                .then_some(&path),
        );
    }
    let undefined = shell::output(&mut list)?;
    // PyTorch's libraries look in this folder before any other.
    let folder = site.join("nvidia/cu13/lib");
    fs::create_dir_all(&folder)?;
    for (library, mark) in LIBRARIES {
        let lines = undefined.lines().filter(|line| line.contains(mark));
        let symbols = lines.filter_map(|line| line.split_whitespace().last());
        build_stand_in(&folder, library, &symbols.collect())?;
    }
    Ok(environment)
}

/// Each of `symbols` is `NAME` or `NAME@VERSION`.
fn build_stand_in(folder: &Path, library: &str, symbols: &BTreeSet<&str>) -> Result<()> {
    let (mut source, mut version) = (String::from("#include <stdio.h>\n"), "");
    for symbol in symbols {
        let name;
        (name, version) = symbol.split_once('@').unwrap_or((symbol, ""));
        // Like a kernel, a matrix product succeeds and does nothing. 801 is "not supported".
        let body = match library.starts_with("libcublas") {
            true => "return 0;".to_owned(),
            false => format!(r#"fputs("{name} has no stand-in\n", stderr); return 801;"#),
        };
        source += &format!("__attribute__((weak)) int {name}() {{ {body} }}\n");
    }
    let scratch = tempfile::tempdir()?;
    fs::write(scratch.path().join("stubs.c"), source)?;
    let versions = format!("{version} {{ global: *; }};");
    fs::write(scratch.path().join("versions"), versions)?;

    let mut compile = Command::new("cc");
    compile
        .current_dir(&scratch)
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "stubs.c", "-o"])
        .arg(folder.join(library))
        .arg(format!("-Wl,-soname,{library},--version-script,versions"));
    if library == RUNTIME {
        compile.arg(shell::root().join("xtask/src/test_torch/runtime.c"));
        for wheel in HEADERS {
            let headers = fetch::wheel(wheel)?.join("nvidia/cu13/include");
            compile.arg("-isystem").arg(headers);
        }
    }
    shell::run(&mut compile)
}
