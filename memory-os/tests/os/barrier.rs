use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use memory_os::asymmetric;

const ROUNDS: usize = 20_000;

/// Each side raises its own flag and then looks at the other's.
#[test]
fn of_a_light_and_a_heavy_side_at_least_one_sees_the_other() {
    asymmetric::prepare();
    let flags: Vec<[AtomicBool; 2]> = (0..ROUNDS).map(|_| Default::default()).collect();
    let start = Barrier::new(2);
    let side = |own: usize, barrier: fn()| {
        start.wait();
        let look = |round: &[AtomicBool; 2]| {
            // A short wait for the other side keeps the two racing on the same round.
            if own == 0 {
                (0..200).any(|_| round[1].load(Relaxed));
            }
            round[own].store(true, Relaxed);
            barrier();
            round[1 - own].load(Relaxed)
        };
        flags.iter().map(look).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let heavy = scope.spawn(|| side(1, asymmetric::heavy));
        let light = side(0, asymmetric::light);
        let mut rounds = light.into_iter().zip(heavy.join().unwrap());
        assert!(rounds.all(|(light_saw, heavy_saw)| light_saw || heavy_saw));
    });
}
