//! A folder in which the simulated driver goes by the real libraries' names.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, fs, io};

use crate::Machine;

pub(crate) const REPORT: &str = "MEMORY_SIM_REPORT";
pub(crate) const FOLDER: &str = "MEMORY_SIM_FOLDER";
pub(crate) const DRIVER: &str = "libsim_driver.so";
const NAMES: [&str; 5] = [
    "libcuda.so",
    "libcuda.so.1",
    "libnvidia-ml.so",
    "libnvidia-ml.so.1",
    "libamdhip64.so",
];

/// The built driver: beside this executable, or in cargo's `deps` folder near it.
pub fn library() -> io::Result<PathBuf> {
    let executable = env::current_exe()?;
    let places =
        ["", "deps", "../deps"].map(|folder| executable.with_file_name(folder).join(DRIVER));
    // Cargo does not refresh the copy beside a binary unless the driver itself was asked for.
    let newest = places
        .into_iter()
        .filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)))
        .max();
    newest
        .map(|(_, path)| path)
        .ok_or_else(|| io::Error::other(format!("no {DRIVER} near {}", executable.display())))
}

/// What the simulated driver has complained of.
#[derive(Debug, Default)]
pub struct Report {
    /// Broken rules, each as `entry point: what happened`.
    pub violations: Vec<String>,
    /// Memory that was still allocated when a process ended.
    pub leaks: Vec<String>,
}

impl Report {
    pub(crate) fn take(file: &Path) -> io::Result<Self> {
        let text = fs::read_to_string(file)?;
        fs::write(file, "")?;
        let lines = |prefix| {
            text.lines()
                .filter_map(|line| line.strip_prefix(prefix))
                .map(String::from)
                .collect()
        };
        Ok(Self {
            violations: lines("violation: "),
            leaks: lines("leak: "),
        })
    }
}

/// A [`Machine`] that commands can be run on. Its folder is removed on drop.
#[derive(Debug)]
pub struct Installation {
    machine: Machine,
    folder: PathBuf,
}

impl Machine {
    /// Lays the libraries out in a temporary folder.
    pub fn install(&self) -> io::Result<Installation> {
        let installation = Installation {
            machine: self.clone(),
            folder: new_folder()?,
        };
        let driver = installation.folder.join(DRIVER);
        if self.hidden.is_empty() {
            symlink(library()?, &driver)?;
        } else {
            fs::write(
                &driver,
                without_symbols(fs::read(library()?)?, &self.hidden)?,
            )?;
        }
        let majors = [7, 6, 5].map(|major| {
            (
                format!("libamdhip64.so.{major}"),
                major == self.hip_major.unwrap_or(7),
            )
        });
        for (name, present) in NAMES
            .map(|name| (name.to_owned(), true))
            .into_iter()
            .chain(majors)
        {
            let path = installation.folder.join(name);
            if self.stub_name.is_some_and(|stub| path.ends_with(stub)) {
                // A file of its own is a library of its own.
                fs::copy(&driver, path)?;
            } else if present && !self.no_drivers {
                // The loader sees that all the names are one file, so they share one state.
                symlink(&driver, path)?;
            } else {
                // An empty file fails to load, and so hides a real library of that name.
                fs::write(path, "")?;
            }
        }
        fs::write(installation.folder.join("report"), "")?;
        Ok(installation)
    }
}

fn new_folder() -> io::Result<PathBuf> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    loop {
        let name = format!(
            "simulated-gpus-{}-{}",
            process::id(),
            COUNT.fetch_add(1, Relaxed)
        );
        let folder = env::temp_dir().join(name);
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return made.map(|()| folder),
        }
    }
}

/// Misspells each name in the table of dynamic symbols, which is the first place that has it.
fn without_symbols(mut library: Vec<u8>, symbols: &[String]) -> io::Result<Vec<u8>> {
    let mut starts = Vec::new();
    for symbol in symbols {
        let entry = format!("\0{symbol}\0");
        let start = library
            .windows(entry.len())
            .position(|window| window == entry.as_bytes());
        starts.push(start.ok_or_else(|| {
            io::Error::other(format!("the simulated driver has no symbol {symbol}"))
        })?);
    }
    starts
        .into_iter()
        .for_each(|start| library[start + 1] = b'-');
    Ok(library)
}

impl Installation {
    /// Makes `command`, and whatever it starts, find this machine and nothing of an outer one.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let outer = env::var_os(FOLDER).map(PathBuf::from);
        let search = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let mut folders = self.folder.clone().into_os_string();
        for folder in env::split_paths(&search) {
            if !folder.as_os_str().is_empty() && Some(&folder) != outer.as_ref() {
                folders.extend([":".as_ref(), folder.as_os_str()]);
            }
        }
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("MEMORY_SIM_") {
                command.env_remove(name);
            }
        }
        command
            .env("LD_LIBRARY_PATH", folders)
            .env(FOLDER, &self.folder)
            .env(REPORT, self.folder.join("report"))
            .envs(&self.machine.variables)
    }

    /// What the driver has complained of since this was last called.
    pub fn take_report(&self) -> io::Result<Report> {
        Report::take(&self.folder.join("report"))
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
