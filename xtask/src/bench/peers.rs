//! Building RMM and UMF, from their makers' wheels, and our C library, into libraries that the benchmark loads.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{fetch, install_c, shell};

pub struct Peer {
    /// The name of its source file and of its option in the benchmark.
    pub name: &'static str,
    wheels: &'static [Wheel],
}

struct Wheel {
    requirement: &'static str,
    includes: &'static [&'static str],
    library: Option<&'static str>,
}

pub const RMM: Peer = Peer {
    name: "rmm",
    wheels: &[
        Wheel {
            requirement: "librmm-cu12==26.10.0",
            includes: &["librmm/include", "librmm/include/rapids"],
            library: Some("librmm/lib64/librmm.so"),
        },
        Wheel {
            requirement: "rapids-logger==0.3.0",
            includes: &["rapids_logger/include"],
            library: Some("rapids_logger/lib64/librapids_logger.so"),
        },
        Wheel {
            requirement: "nvidia-cuda-runtime-cu12==12.9.79",
            includes: &["nvidia/cuda_runtime/include"],
            library: None,
        },
        Wheel {
            requirement: "nvidia-cuda-nvcc-cu12==12.9.86",
            includes: &["nvidia/cuda_nvcc/include"],
            library: None,
        },
    ],
};

pub const UMF: Peer = Peer {
    name: "umf",
    wheels: &[
        Wheel {
            requirement: "umf==1.2.0",
            includes: &["umf-1.2.0.data/data/include"],
            library: Some("umf-1.2.0.data/data/lib/libumf.so.1"),
        },
        Wheel {
            requirement: "tcmlib==1.6.0",
            includes: &[],
            library: Some("tcmlib-1.6.0.data/data/lib/libhwloc.so.15"),
        },
    ],
};

/// Our own C library, called in the same way as the peers.
pub const HETMEM: Peer = Peer {
    name: "hetmem",
    wheels: &[],
};

impl Peer {
    /// The folders of its wheels. The error names what this machine lacks.
    pub fn fetch(&self) -> Result<Vec<PathBuf>> {
        shell::output(Command::new("g++").arg("--version")).context("g++ is not installed")?;
        let fetch = |Wheel { requirement, .. }: &Wheel| {
            fetch::wheel(requirement)
                .with_context(|| format!("`python3 -m pip` could not fetch {requirement}"))
        };
        self.wheels.iter().map(fetch).collect()
    }

    /// Compiles it against the `folders` from [`fetch`](Self::fetch), and returns the library.
    pub fn build(&self, folders: &[PathBuf], out: &Path) -> Result<PathBuf> {
        fs::create_dir_all(out)?;
        let library = out.join(format!("{}-peer.so", self.name));
        let mut compile = Command::new("g++");
        compile
            .current_dir(shell::root().join("xtask/standalone/bench/peers"))
            .args([
                "-std=c++20",
                "-O3",
                "-DNDEBUG",
                "-pthread",
                "-shared",
                "-fPIC",
            ])
            // With these two its code is as fast as it would be in a program.
            .args(["-fno-semantic-interposition", "-ftls-model=initial-exec"])
            // A wheel's library cannot find those of other wheels, so ours loads them all.
            .arg("-Wl,--no-as-needed")
            .arg(format!("{}.cpp", self.name))
            .arg("-o")
            .arg(&library);
        for (wheel, folder) in self.wheels.iter().zip(folders) {
            for include in wheel.includes {
                compile.arg("-isystem").arg(folder.join(include));
            }
            if let Some(library) = wheel.library.map(|path| folder.join(path)) {
                compile
                    .arg(&library)
                    .args(["-Xlinker", "-rpath", "-Xlinker"]);
                compile.args(library.parent());
            }
        }
        if self.name == HETMEM.name {
            let prefix = out.join("hetmem");
            install_c::install(&prefix, "release")?;
            compile.arg("-isystem").arg(prefix.join("include"));
            compile.arg(prefix.join("lib/libhetmem.so"));
            compile
                .args(["-Xlinker", "-rpath", "-Xlinker"])
                .arg(prefix.join("lib"));
        }
        eprintln!("building {}", self.name);
        shell::run(&mut compile)?;
        Ok(library)
    }
}
