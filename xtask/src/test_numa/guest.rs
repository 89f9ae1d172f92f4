//! A four-node Linux machine under QEMU's software emulation.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{fetch, shell};

/// Nodes 0 and 1 have a CPU and memory, node 2 only a CPU, node 3 only memory.
const MACHINE: &str = "\
    -machine q35 -accel tcg,thread=single -cpu qemu64,+pdpe1gb
    -nodefaults -nic none -display none -no-reboot
    -smp 3,sockets=3,cores=1,threads=1 -m 1280M
    -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0,memdev=m0
    -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=1,memdev=m1
    -numa node,nodeid=2,cpus=2
    -object memory-backend-ram,id=m3,size=256M -numa node,nodeid=3,memdev=m3
    -numa dist,src=0,dst=1,val=21 -numa dist,src=0,dst=2,val=25 -numa dist,src=0,dst=3,val=30
    -numa dist,src=1,dst=2,val=12 -numa dist,src=1,dst=3,val=40 -numa dist,src=2,dst=3,val=45
    -initrd initrd -serial stdio -serial file:results";
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=1 panic=-1 mitigations=off nokaslr";
const TIME_LIMIT_SECONDS: &str = "1200";
const LIBRARY_FOLDERS: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];

/// One command to run in the guest.
pub struct Job {
    pub name: String,
    pub command: Vec<String>,
}

/// How a job ended.
pub struct Outcome {
    pub name: String,
    /// Its standard output on one line, or what went wrong.
    pub result: Result<String, String>,
}

/// A guest that is being put together.
pub struct Guest {
    /// QEMU, busybox and the kernel.
    tools: PathBuf,
    work: PathBuf,
}

impl Guest {
    pub fn new() -> Result<Self> {
        let fetched = fetch::once("numa-guest", |folder| {
            let script = shell::root().join("xtask/src/test_numa/fetch.sh");
            shell::run(Command::new("bash").arg(script).arg(folder))
                .context("this task needs Debian's apt-get on x86-64, after `apt-get update`")
        })?;
        let work = shell::target().join("numa-guest");
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        fs::create_dir_all(work.join("programs"))?;
        fs::create_dir_all(work.join("root/bin"))?;
        Ok(Self {
            tools: fetched.join("root"),
            work,
        })
    }

    /// Adds a file, and returns its path in the guest. Files go on a disk, not in the initial file
    /// system, which would take memory from the nodes for good.
    pub fn add_file(&self, name: &str, contents: &[u8]) -> Result<String> {
        write_executable(&self.work.join("programs").join(name), contents)?;
        Ok(format!("/programs/{name}"))
    }

    /// Adds a program and its libraries, some of which may be under the root `unpacked`.
    pub fn add_program(&self, name: &str, program: &Path, unpacked: &Path) -> Result<String> {
        let mut ldd = Command::new("ldd");
        let listing = shell::output(
            ldd.arg(program)
                .env("LD_LIBRARY_PATH", libraries(unpacked)?),
        )?;
        for library in listing
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            let library = Path::new(library);
            let inside = library
                .strip_prefix(unpacked)
                .or(library.strip_prefix("/"))?;
            let copy = self.work.join("root").join(inside);
            fs::create_dir_all(copy.parent().context("a library has no folder")?)?;
            fs::copy(library, copy)?;
        }
        self.add_file(name, &fs::read(program)?)
    }

    /// Boots the guest and runs the jobs in turn.
    pub fn run(&self, jobs: &[Job]) -> Result<Vec<Outcome>> {
        self.pack_root(jobs)?;
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", TIME_LIMIT_SECONDS])
            .arg(self.tools.join("usr/bin/qemu-system-x86_64"))
            .env("LD_LIBRARY_PATH", libraries(&self.tools)?)
            .env(
                "QEMU_MODULE_DIR",
                self.tools.join(LIBRARY_FOLDERS[0]).join("qemu"),
            )
            .current_dir(&self.work)
            .stdin(Stdio::null())
            .args(MACHINE.split_whitespace())
            .args(["-append", KERNEL_OPTIONS, "-kernel"])
            .arg(self.kernel()?);
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(self.tools.join(firmware));
        }
        for (name, size) in [("programs", "2G"), ("small", "16M"), ("large", "2G")] {
            self.format_disk(name, size)?;
            let drive = format!("file={name}.img,if=none,id={name},format=raw,cache=unsafe");
            qemu.args([
                "-drive",
                &drive,
                "-device",
                &format!("nvme,drive={name},serial={name}"),
            ]);
        }
        shell::run(&mut qemu)?;

        let results = fs::read(self.work.join("results"))?;
        let outcomes: Vec<_> = String::from_utf8_lossy(&results)
            .lines()
            .filter_map(outcome)
            .collect();
        ensure!(
            outcomes.len() == jobs.len(),
            "the guest stopped after {} of {} jobs",
            outcomes.len(),
            jobs.len()
        );
        Ok(outcomes)
    }

    fn pack_root(&self, jobs: &[Job]) -> Result<()> {
        let root = self.work.join("root");
        let line = |job: &Job| format!("job '{}' '{}'\n", job.name, job.command.join("' '"));
        fs::write(
            root.join("jobs.sh"),
            jobs.iter().map(line).collect::<String>(),
        )?;
        write_executable(&root.join("init"), include_bytes!("init.sh"))?;
        fs::copy(self.tools.join("bin/busybox"), root.join("bin/busybox"))?;
        shell::run(
            Command::new("sh")
                .args(["-c", "find . | bin/busybox cpio -o -H newc 2>/dev/null"])
                .current_dir(root)
                .stdout(File::create(self.work.join("initrd"))?),
        )
    }

    /// Makes a sparse ext4 image that holds the folder `name`.
    fn format_disk(&self, name: &str, size: &str) -> Result<()> {
        let image = format!("{name}.img");
        fs::create_dir_all(self.work.join(name))?;
        File::create(self.work.join(&image))?;
        // The system folders are not on an ordinary user's path.
        let path = format!(
            "{}:/usr/sbin:/sbin",
            std::env::var("PATH").unwrap_or_default()
        );
        shell::run(
            Command::new("mkfs.ext4")
                .env("PATH", path)
                .args("-q -b 4096 -m 0 -O ^has_journal -d".split(' '))
                .args([name, &image, size])
                .current_dir(&self.work),
        )
        .context("this task needs mkfs.ext4, from e2fsprogs")
    }

    fn kernel(&self) -> Result<PathBuf> {
        let files = fs::read_dir(self.tools.join("boot"))?.flatten();
        let kernels =
            files.filter(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
        kernels
            .map(|file| file.path())
            .max()
            .context("no kernel was fetched")
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // The disk images can hold gigabytes. The next run clears whatever is left.
        let _ = fs::remove_dir_all(&self.work);
    }
}

/// The search path for the libraries of Debian packages that were unpacked into `root`.
pub fn libraries(root: &Path) -> Result<OsString> {
    Ok(std::env::join_paths(
        LIBRARY_FOLDERS.map(|folder| root.join(folder)),
    )?)
}

fn write_executable(path: &Path, contents: &[u8]) -> Result<()> {
    fs::write(path, contents)?;
    Ok(fs::set_permissions(
        path,
        fs::Permissions::from_mode(0o755),
    )?)
}

fn outcome(line: &str) -> Option<Outcome> {
    let (name, rest) = line.split_once('\t')?;
    let result = match rest.split_once('\t')? {
        ("ok", output) => Ok(output.to_owned()),
        (failure, _) => Err(failure.to_owned()),
    };
    Some(Outcome {
        name: name.to_owned(),
        result,
    })
}
