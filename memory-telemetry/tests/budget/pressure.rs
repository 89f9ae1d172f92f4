//! The pressure watcher, on a tree whose figures the test moves.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use memory_core::ErrorKind;
use memory_telemetry::{Budget, MemoryBudget, MemoryResource, PressureWatcher};

use crate::rig::{GIB, Holder, Tree, budget, eventually};

const USAGE: &str = "sys/fs/cgroup/pod/memory.current";

fn host_budget() -> Budget {
    let host = MemoryResource::host().with_capacity(u64::MAX, None);
    Budget::new(&host, MemoryBudget::Bytes(1000)).unwrap()
}

fn pod(usage: u64) -> Tree {
    let tree = Tree::with_memory(GIB, GIB);
    tree.join("/pod/app")
        .put("sys/fs/cgroup/pod/app/memory.max", "max")
        .put("sys/fs/cgroup/pod/memory.max", 1000)
        .put(USAGE, usage);
    tree
}

fn watch(budget: &Budget, tree: &Tree) -> memory_core::Result<PressureWatcher> {
    let builder = PressureWatcher::builder(budget).root(tree.root());
    builder.interval(Duration::from_millis(1)).start()
}

#[test]
fn a_cgroup_near_its_limit_makes_holders_give_back_the_excess() {
    let (budget, tree) = (host_budget(), Arc::new(pod(990)));
    tree.put("sys/fs/cgroup/pod/memory.stat", "inactive_file 100");
    let cgroup = tree.clone();
    let tiers = Holder::new(&budget, "tiers", 500, move |tiers, wanted| {
        cgroup.put(USAGE, 1050 - wanted);
        tiers.give(wanted)
    });
    let watcher = watch(&budget, &tree).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(tiers.asked(), 0, "page cache is no pressure");

    tree.put(USAGE, 1050);
    eventually("the tiers spill", || tiers.asked() > 0);
    drop(watcher);
    assert_eq!(
        tiers.lease.bytes(),
        400,
        "from 95% of the limit down to 85%"
    );
}

#[test]
fn stalls_take_what_is_idle_and_spill_nothing() {
    let stalls = |total: u64| format!("some avg10=0.00 avg60=0.00 total={total}\nfull total=0");
    for file in [
        "proc/pressure/memory",
        "sys/fs/cgroup/pod/app/memory.pressure",
    ] {
        let (budget, tree) = (host_budget(), pod(0));
        let pool = Holder::pool(&budget, "pool", 300, 200);
        let tiers = Holder::new(&budget, "tiers", 500, Holder::give);
        let watcher = watch(&budget, tree.put(file, stalls(1 << 40))).unwrap();
        std::thread::sleep(Duration::from_millis(30));
        assert_eq!(pool.asked(), 0, "old stalls are no pressure");

        tree.put(file, stalls(2 << 40));
        eventually("the pool trims", || pool.asked() > 0);
        drop(watcher);
        assert_eq!((pool.lease.bytes(), tiers.asked()), (100, 0));
    }
}

#[test]
fn the_watcher_outlives_a_holders_panic_and_may_be_dropped_by_a_holder() {
    let (budget, tree) = (host_budget(), pod(1000));
    let slot = Arc::new(Mutex::new(None));
    let owner = slot.clone();
    let holder = Holder::new(&budget, "owner", 500, move |holder, _| {
        assert_ne!(holder.idle.fetch_add(1, SeqCst), 0, "a holder's bug");
        let watcher: Option<PressureWatcher> = owner.lock().unwrap().take();
        watcher.map(drop).map_or(0, |()| holder.give(500))
    });
    *slot.lock().unwrap() = watch(&budget, &tree).ok();
    eventually("the holder is asked again", || holder.lease.bytes() == 0);
}

#[test]
fn it_refuses_to_start_when_it_could_do_nothing() {
    let kind = |budget, tree| watch(&budget, &tree).unwrap_err().kind();
    assert_eq!(kind(budget(1), pod(0)), ErrorKind::InvalidInput);
    assert_eq!(kind(host_budget(), Tree::empty()), ErrorKind::Unavailable);
}
