//! Finding the process's cgroup, and reading the memory limits above it.

use std::path::{Component, Path, PathBuf};

use crate::sysfs;

/// Version 1 writes "no limit" as the largest multiple of the page size below 2^63.
const NO_LIMIT: u64 = 1 << 62;

/// Which cgroup interface a hierarchy has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupVersion {
    /// One hierarchy for each set of controllers.
    V1,
    /// The unified hierarchy.
    V2,
}

/// The process's place in the hierarchy that has a given controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup {
    /// The hierarchy's interface.
    pub version: CgroupVersion,
    /// The process's own folder, under the root that was searched.
    pub folder: PathBuf,
    /// The highest folder of the hierarchy that the process can see.
    pub mount: PathBuf,
}

/// One cgroup that limits memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupLimit {
    /// The cgroup's folder.
    pub folder: PathBuf,
    /// The lesser of its hard and its throttling limit, in bytes.
    pub limit: u64,
    /// The bytes charged to it that cannot be reclaimed: its usage less its page cache and the
    /// kernel's reclaimable objects, such as directory entries.
    pub used: Option<u64>,
}

impl CgroupLimit {
    /// The bytes that can still be charged.
    pub fn headroom(&self) -> u64 {
        self.limit.saturating_sub(self.used.unwrap_or(0))
    }
}

impl Cgroup {
    /// Finds the process's cgroup for `controller` (`memory`, `cpuset`) in the tree under `root`.
    pub fn find(root: &Path, controller: &str) -> Option<Self> {
        let (version, path) = match sysfs::text(root.join("proc/self/cgroup")) {
            Some(memberships) => membership(&memberships, controller)?,
            // A capture may have only the older file, which covers this one controller.
            None if controller == "cpuset" => {
                let version = match mounts(root, CgroupVersion::V1, controller)[..] {
                    [] => CgroupVersion::V2,
                    _ => CgroupVersion::V1,
                };
                (version, sysfs::text(root.join("proc/self/cpuset"))?)
            }
            None => return None,
        };
        let path = Path::new(&path);
        let mounts = mounts(root, version, controller);
        let place = |mount: &Mount, inside: &Path| {
            let mount = under(root, &mount.point)?;
            let folder = under(&mount, inside)?;
            Some(Self {
                version,
                folder,
                mount,
            })
        };
        // Of several mounts, the one that shows most ancestors shows most limits.
        let containing = mounts
            .iter()
            .filter_map(|mount| place(mount, path.strip_prefix(&mount.source).ok()?))
            .max_by_key(|found| (found.folder.is_dir(), found.levels().count()));
        // A cgroup namespace can hide how the two paths relate; the mount is then its root.
        containing.or_else(|| place(mounts.last()?, path))
    }

    /// The process's folder, then each one above it.
    pub fn levels(&self) -> impl Iterator<Item = &Path> {
        let visible = |folder: &&Path| folder.starts_with(&self.mount);
        self.folder.ancestors().take_while(visible)
    }

    /// The bytes charged to the process's own memory cgroup, page cache included.
    pub fn usage(&self) -> Option<u64> {
        self.usage_of(&self.folder)
    }

    /// Every level of a memory cgroup that has a limit, the process's own first.
    pub fn limits(&self) -> Vec<CgroupLimit> {
        let limits = self.levels().filter_map(|folder| {
            Some(CgroupLimit {
                limit: self.limit_of(folder)?,
                used: self.unreclaimable(folder),
                folder: folder.to_owned(),
            })
        });
        limits.collect()
    }

    fn limit_of(&self, folder: &Path) -> Option<u64> {
        let read = |file| sysfs::value::<u64>(folder.join(file));
        let limits = match self.version {
            CgroupVersion::V2 => [read("memory.max"), read("memory.high")],
            CgroupVersion::V1 => [read("memory.limit_in_bytes"), self.hidden_limit(folder)],
        };
        let limits = limits.into_iter().flatten();
        limits.filter(|&limit| limit < NO_LIMIT).min()
    }

    /// Version 1 reports the least limit of the ancestors, even of those above the mount.
    fn hidden_limit(&self, folder: &Path) -> Option<u64> {
        if folder != self.mount || folder.join("release_agent").exists() {
            return None;
        }
        let stat = sysfs::text(folder.join("memory.stat"))?;
        sysfs::figure(&stat, "hierarchical_memory_limit")
    }

    fn usage_of(&self, folder: &Path) -> Option<u64> {
        sysfs::value(folder.join(match self.version {
            CgroupVersion::V1 => "memory.usage_in_bytes",
            CgroupVersion::V2 => "memory.current",
        }))
    }

    fn unreclaimable(&self, folder: &Path) -> Option<u64> {
        let usage = self.usage_of(folder)?;
        let stat = sysfs::text(folder.join("memory.stat")).unwrap_or_default();
        // In version 1 only the `total_` figures include the descendants, as the usage does.
        // It has no figure for the kernel's objects.
        let cache = ["active_file", "inactive_file", "slab_reclaimable"].map(|name| {
            sysfs::figure(&stat, &format!("total_{name}")).or_else(|| sysfs::figure(&stat, name))
        });
        Some(cache.into_iter().flatten().fold(usage, u64::saturating_sub))
    }
}

/// A controller that is attached to a version 1 hierarchy is absent from the unified one.
fn membership(text: &str, controller: &str) -> Option<(CgroupVersion, String)> {
    let mut unified = None;
    for line in text.lines() {
        match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => unified = Some((CgroupVersion::V2, path.to_owned())),
            [_, names, path] if lists(names, controller) => {
                return Some((CgroupVersion::V1, path.to_owned()));
            }
            _ => {}
        }
    }
    unified
}

struct Mount {
    /// The cgroup that appears at `point`.
    source: PathBuf,
    point: PathBuf,
}

/// The visible mounts of a hierarchy, oldest first.
fn mounts(root: &Path, version: CgroupVersion, controller: &str) -> Vec<Mount> {
    let mut found: Vec<Mount> = Vec::new();
    let mut consider = |source: &str, point: &str, kind: &str, options: &str| {
        let wanted = match version {
            CgroupVersion::V1 => kind == "cgroup" && lists(options, controller),
            CgroupVersion::V2 => kind == "cgroup2",
        };
        if wanted {
            let (source, point) = (unescape(source), unescape(point));
            found.retain(|covered| covered.point != point);
            found.push(Mount { source, point });
        }
    };
    if let Some(table) = sysfs::text(root.join("proc/self/mountinfo")) {
        for line in table.lines().filter(|line| line.contains(" - cgroup")) {
            if let [_, _, _, source, point, .., "-", kind, _, options] = fields(line)[..] {
                consider(source, point, kind, options);
            }
        }
    } else if let Some(table) = sysfs::text(root.join("proc/mounts")) {
        for line in table.lines() {
            if let [_, point, kind, options, ..] = fields(line)[..] {
                consider("/", point, kind, options);
            }
        }
    } else {
        consider("/", "/sys/fs/cgroup", "cgroup2", "");
        consider(
            "/",
            &format!("/sys/fs/cgroup/{controller}"),
            "cgroup",
            controller,
        );
    }
    found
}

fn fields(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn lists(names: &str, name: &str) -> bool {
    names.split(',').any(|listed| listed == name)
}

/// The mount tables write these four characters in octal.
fn unescape(path: &str) -> PathBuf {
    let escapes = [
        (r"\040", " "),
        (r"\011", "\t"),
        (r"\012", "\n"),
        (r"\134", r"\"),
    ];
    let undo = |path: String, (code, plain)| path.replace::<&str>(code, plain);
    escapes.into_iter().fold(path.to_owned(), undo).into()
}

/// `path` placed under `base`, unless it climbs out of it.
fn under(base: &Path, path: &Path) -> Option<PathBuf> {
    path.components()
        .try_fold(base.to_owned(), |joined, part| match part {
            Component::Normal(name) => Some(joined.join(name)),
            Component::ParentDir => None,
            _ => Some(joined),
        })
}
