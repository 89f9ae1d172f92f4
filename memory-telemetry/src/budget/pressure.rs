//! A thread that asks for memory back before the kernel has to take it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use memory_core_handles::internal::{ForkStamp, contain_panic};
use memory_core_handles::{Deadline, Error, ErrorKind, Result};
use memory_os::{Cgroup, CgroupLimit, CgroupVersion, sysfs};

use super::handle::Budget;
use super::reclaim;
use crate::rule::Percent;

/// Stalls are averaged over at least this many intervals, so that one slow fault is ignored.
const STALL_WINDOW: u32 = 10;
/// Reclaim goes this share of the limit below the threshold, so that it does not run at each poll.
const MARGIN: Percent = Percent::whole(5);

/// Watches the host on a thread of its own, and asks a budget's holders for memory back when it
/// runs short for reasons that the budget cannot see. It stops when dropped.
///
/// - When a cgroup above the process nears its limit, pools trim and tiers spill.
/// - When the kernel reports that tasks stall for memory, holders give up what is idle.
///
/// ```
/// use memory_telemetry::{Budget, MemoryBudget, MemoryResource, PressureWatcher};
///
/// let budget = Budget::new(&MemoryResource::host(), MemoryBudget::Auto)?;
/// match PressureWatcher::builder(&budget).start() {
///     Ok(watcher) => println!("watching until {watcher:?} is dropped"),
///     Err(reason) => println!("{reason}"),
/// }
/// # Ok::<(), memory_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "it stops when dropped"]
pub struct PressureWatcher {
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    started: ForkStamp,
}

/// The settings of a [`PressureWatcher`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PressureWatcherBuilder {
    budget: Budget,
    interval: Duration,
    usage_threshold: Percent,
    stall_threshold: Percent,
    root: PathBuf,
}

impl PressureWatcher {
    /// Settings for a watcher that asks the holders of `budget`, which is on host memory.
    pub fn builder(budget: &Budget) -> PressureWatcherBuilder {
        PressureWatcherBuilder {
            budget: budget.clone(),
            interval: Duration::from_millis(100),
            usage_threshold: Percent::whole(90),
            stall_threshold: Percent::whole(10),
            root: "/".into(),
        }
    }
}

impl PressureWatcherBuilder {
    /// How often to poll: every 100 ms by default, and at most every millisecond.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.interval = interval.max(Duration::from_millis(1));
        self
    }

    /// The share of a cgroup's limit above which to reclaim, leaving out what the kernel can drop.
    /// 90% by default.
    pub fn usage_threshold(mut self, share: Percent) -> Self {
        self.usage_threshold = share;
        self
    }

    /// The share of time that some task may be stalled for memory. 10% by default.
    pub fn stall_threshold(mut self, share: Percent) -> Self {
        self.stall_threshold = share;
        self
    }

    /// Where `proc` and `sys` are mounted, if not under `/`.
    pub fn root(mut self, root: impl Into<PathBuf>) -> Self {
        self.root = root.into();
        self
    }

    /// Starts the thread. Fails if the budget is not on host memory, or if there is neither a
    /// memory cgroup nor pressure information to watch.
    pub fn start(self) -> Result<PressureWatcher> {
        const OPERATION: &str = "watch memory pressure";
        self.budget.account().check(OPERATION)?;
        let resource = self.budget.resource();
        if !resource.is_host_memory() {
            let detail = "reclaiming this resource would free no host memory";
            let error = Error::invalid(OPERATION, detail);
            return Err(error.with_backend(resource.id));
        }
        let cgroup = Cgroup::find(&self.root, "memory").filter(|found| found.folder.is_dir());
        let stalls = StallCounter::find(&self.root, cgroup.as_ref());
        if cgroup.is_none() && stalls.is_none() {
            let detail = "there is no memory cgroup, and no /proc/pressure/memory";
            return Err(Error::new(ErrorKind::Unavailable, OPERATION, detail));
        }
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("memory-pressure".into())
            .spawn(move || self.watch(cgroup.as_ref(), stalls, &stopped))
            .map_err(|cause| Error::from_io(OPERATION, "start a thread", &cause))?;
        Ok(PressureWatcher {
            running: Some((stop, thread)),
            started: ForkStamp::now(),
        })
    }

    fn watch(
        &self,
        cgroup: Option<&Cgroup>,
        mut stalls: Option<StallCounter>,
        stop: &mpsc::Receiver<()>,
    ) {
        while stop.recv_timeout(self.interval) == Err(RecvTimeoutError::Timeout) {
            if catch_unwind(AssertUnwindSafe(|| self.poll(cgroup, stalls.as_mut()))).is_err() {
                let budget = self.budget.name();
                contain_panic(|| tracing::error!(budget, "a holder panicked in reclaim"));
            }
        }
    }

    fn poll(&self, cgroup: Option<&Cgroup>, stalls: Option<&mut StallCounter>) {
        let budget = self.budget.name();
        let limits = cgroup.map(Cgroup::limits).unwrap_or_default();
        if let Some(excess) = limits.iter().filter_map(|level| self.excess(level)).max() {
            let freed = self.budget.reclaim(excess, Deadline::NEVER);
            if freed > 0 {
                tracing::warn!(budget, excess, freed, "the cgroup neared its limit");
            }
        }
        let window = self.interval.saturating_mul(STALL_WINDOW);
        if stalls.is_some_and(|stalls| stalls.exceed(self.stall_threshold, window)) {
            // Spilling would add to the I/O that causes the stalls.
            contain_panic(|| {
                tracing::info!(budget, "tasks stall for memory; releasing what is idle")
            });
            reclaim::idle_memory(self.budget.account());
        }
    }

    fn excess(&self, level: &CgroupLimit) -> Option<u64> {
        let threshold = self.usage_threshold.of(level.limit);
        let over = level.used?.checked_sub(threshold)?;
        Some(over.saturating_add(MARGIN.of(level.limit)))
    }
}

impl Drop for PressureWatcher {
    fn drop(&mut self) {
        let running = self.running.take();
        if self.started.is_inherited() {
            // A forked child has the handles but not the thread.
            std::mem::forget(running);
        } else if let Some((stop, thread)) = running {
            drop(stop);
            // A holder that is being asked may be the watcher's last owner.
            if thread.thread().id() != thread::current().id() {
                drop(thread.join());
            }
        }
    }
}

/// The kernel's count of the time during which some task waited for memory. It is polled, because
/// a trigger needs write access to the file, which a container seldom has.
struct StallCounter {
    file: PathBuf,
    microseconds: u64,
    since: Instant,
}

impl StallCounter {
    fn find(root: &Path, cgroup: Option<&Cgroup>) -> Option<Self> {
        let own = cgroup.filter(|cgroup| cgroup.version == CgroupVersion::V2);
        let own = own.map(|cgroup| cgroup.folder.join("memory.pressure"));
        let mut files = own.into_iter().chain([root.join("proc/pressure/memory")]);
        files.find_map(|file| {
            Some(Self {
                microseconds: Self::read(&file)?,
                since: Instant::now(),
                file,
            })
        })
    }

    fn read(file: &Path) -> Option<u64> {
        let text = sysfs::text(file)?;
        let some = text.lines().find(|line| line.starts_with("some "))?;
        some.rsplit_once("total=")?.1.parse().ok()
    }

    /// Whether a window has just ended in which stalls took more than `share` of the time.
    fn exceed(&mut self, share: Percent, window: Duration) -> bool {
        let elapsed = self.since.elapsed();
        let Some(now) = (elapsed >= window)
            .then(|| Self::read(&self.file))
            .flatten()
        else {
            return false;
        };
        let stalled = now.saturating_sub(self.microseconds);
        (self.microseconds, self.since) = (now, Instant::now());
        stalled > share.of(elapsed.as_micros().try_into().unwrap_or(u64::MAX))
    }
}
