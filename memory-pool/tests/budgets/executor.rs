//! Futures driven by hand. One is polled again only after its waker has been called, so a lost
//! wake-up fails the test.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

/// Long enough that only a hang reaches it.
pub(crate) const AGES: Duration = Duration::from_secs(60);

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// A future that has been polled once.
pub(crate) struct Task<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + Send + 'a>>,
    waker: Waker,
    wake_ups: mpsc::Receiver<()>,
    latest: Poll<T>,
}

pub(crate) fn start<'a, T>(future: impl Future<Output = T> + Send + 'a) -> Task<'a, T> {
    let (signal, wake_ups) = mpsc::channel();
    let mut task = Task {
        future: Box::pin(future),
        waker: Arc::new(Signal(signal)).into(),
        wake_ups,
        latest: Poll::Pending,
    };
    task.poll();
    task
}

impl<T> Task<'_, T> {
    fn poll(&mut self) {
        self.latest = (self.future.as_mut()).poll(&mut Context::from_waker(&self.waker));
    }

    pub(crate) fn ends_within(&mut self, time: Duration) -> bool {
        while self.latest.is_pending() && self.wake_ups.recv_timeout(time).is_ok() {
            self.poll();
        }
        self.latest.is_ready()
    }

    /// Whether it is still waiting after the background threads have had a moment.
    pub(crate) fn waits(&mut self) -> bool {
        !self.ends_within(Duration::from_millis(10))
    }

    #[track_caller]
    pub(crate) fn finish(mut self) -> T {
        self.ends_within(AGES);
        match self.latest {
            Poll::Ready(output) => output,
            Poll::Pending => panic!("the future was never woken"),
        }
    }
}

#[track_caller]
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < AGES, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
