//! Limits on a run's memory and CPU time. libFuzzer's own go by the clock, which on a busy machine
//! shortens a run and reports hangs that are none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{process, thread};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, raise};
use nix::time::{ClockId, clock_gettime};

/// An allocation beyond it aborts, even if its pages would never be touched.
const ADDRESS_SPACE: u64 = 1 << 30;
const LONGEST_INPUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Limits {
    inputs: Arc<AtomicU64>,
}

impl Limits {
    pub(crate) fn enforce(cpu_seconds: Option<u64>) -> Self {
        setrlimit(Resource::RLIMIT_AS, ADDRESS_SPACE, ADDRESS_SPACE).expect("a lower limit");
        let inputs = Arc::new(AtomicU64::new(0));
        let counted = Arc::clone(&inputs);
        let total = cpu_seconds.map_or(Duration::MAX, Duration::from_secs);
        thread::spawn(move || watch(&counted, total));
        Self { inputs }
    }

    pub(crate) fn count_input(&self) {
        self.inputs.fetch_add(1, Relaxed);
    }
}

fn watch(inputs: &AtomicU64, total: Duration) {
    let (mut input, mut began) = (0, Duration::ZERO);
    loop {
        thread::sleep(Duration::from_secs(1));
        let used = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).expect("a CPU clock");
        let (used, current) = (Duration::from(used), inputs.load(Relaxed));
        if current != input {
            (input, began) = (current, used);
        } else if used - began > LONGEST_INPUT {
            eprintln!("one input has taken over {LONGEST_INPUT:?} of CPU time");
            // libFuzzer catches the signal and saves the input.
            process::abort();
        }
        if used >= total {
            // This asks libFuzzer to print its figures and exit after the current input.
            raise(Signal::SIGUSR1).expect("a valid signal");
        }
    }
}
