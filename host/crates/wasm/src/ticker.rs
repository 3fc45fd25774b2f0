//! Advances the epoch from a thread of its own, and only while a guest is on a CPU.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

/// A running guest is checked for its deadline, and yields its thread, this often.
const TICK: Duration = Duration::from_millis(10);

pub(crate) struct Ticker {
    shared: Arc<Shared>,
    thread: Thread,
}

#[derive(Default)]
struct Shared {
    running_guests: AtomicUsize,
    parked: AtomicBool,
    ended: AtomicBool,
}

impl Ticker {
    pub(crate) fn start(engine: wasmtime::Engine) -> std::io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let state = shared.clone();
        let thread = thread::Builder::new()
            .name("davit-epoch".into())
            .spawn(move || {
                while !state.ended.load(SeqCst) {
                    // Set `parked` before reading the count. A guest that starts in between then
                    // sees the flag and unparks this thread.
                    state.parked.store(true, SeqCst);
                    if state.running_guests.load(SeqCst) == 0 {
                        thread::park();
                    }
                    state.parked.store(false, SeqCst);
                    thread::sleep(TICK);
                    engine.increment_epoch();
                }
            })?;
        Ok(Self {
            shared,
            thread: thread.thread().clone(),
        })
    }

    /// Keeps the epoch ticking during each poll of `future`, but not while the future waits.
    pub(crate) async fn during<T>(&self, future: impl Future<Output = T>) -> T {
        struct Running<'a>(&'a AtomicUsize);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }

        let mut future = pin!(future);
        std::future::poll_fn(|cx| {
            self.shared.running_guests.fetch_add(1, SeqCst);
            let _running = Running(&self.shared.running_guests);
            if self.shared.parked.load(SeqCst) {
                self.thread.unpark();
            }
            future.as_mut().poll(cx)
        })
        .await
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.shared.ended.store(true, SeqCst);
        self.thread.unpark();
    }
}
