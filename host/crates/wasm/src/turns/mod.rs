//! Shares the guest threads between components, whatever number of calls each one makes at once.
//!
//! A call runs at once, unless calls of its component are waiting. One that is still running at an
//! epoch tick must wait for a turn to go on. There are as many turns as threads, and the next goes
//! to the component that has had the least. So the runtime's queue never holds more long calls
//! than there are threads, and a short call waits for about one tick however many guests spin.

mod ledger;
#[cfg(test)]
mod tests;

use std::{
    cell::Cell,
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
    time::Instant,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::ledger::Ledger;

#[derive(Clone, Copy, Eq, PartialEq)]
enum Slice {
    None,
    Running,
    UsedUp,
}

thread_local! {
    static SLICE: Cell<Slice> = const { Cell::new(Slice::None) };
}

/// Says that the guest on this thread is about to yield because its time is up.
pub(crate) fn slice_is_used_up() {
    if SLICE.get() == Slice::Running {
        SLICE.set(Slice::UsedUp);
    }
}

/// Runs one poll, and tells whether it used up its time.
fn in_a_slice<T>(poll: impl FnOnce() -> T) -> (T, bool) {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            SLICE.set(Slice::None);
        }
    }

    SLICE.set(Slice::Running);
    let _reset = Reset;
    (poll(), SLICE.get() == Slice::UsedUp)
}

pub(crate) struct Turns(Mutex<Ledger<oneshot::Sender<Turn>>>);

/// The right to one more poll. It is passed on when it is dropped.
struct Turn(Option<Arc<Turns>>);

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(turns) = self.0.take() {
            turns.0.lock().give_back();
            turns.hand_out();
        }
    }
}

impl Turns {
    pub(crate) fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Ledger::new(threads))))
    }

    /// Runs `call` on the share of `component`. Whoever starts this must go on polling it or drop
    /// it, since it may hold a turn.
    pub(crate) async fn share<T>(
        self: Arc<Self>,
        component: String,
        call: impl Future<Output = T>,
    ) -> T {
        let mut call = pin!(call);
        let (mut awaited, mut turn) = (None, None);
        std::future::poll_fn(|cx| {
            // A call within a call runs on the outer one's turn; each would wait for the other's.
            if SLICE.get() != Slice::None {
                return call.as_mut().poll(cx);
            }
            if turn.is_none() && awaited.is_none() && self.0.lock().has_waiters(&component) {
                awaited = Some(self.line_up(&component));
            }
            if let Some(receiver) = &mut awaited {
                turn = ready!(receiver.poll_unpin(cx)).ok();
                awaited = None;
                // To the back of the runtime's queue, which puts a task that was just woken first.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let started = Instant::now();
            let (outcome, used_up) = in_a_slice(|| call.as_mut().poll(cx));
            if used_up || turn.is_some() {
                self.0.lock().charge(&component, started.elapsed());
            }
            // Before the turn is passed on, so that this call can be the next.
            if used_up && outcome.is_pending() {
                awaited = Some(self.line_up(&component));
                cx.waker().wake_by_ref();
            }
            turn = None;
            outcome
        })
        .await
    }

    fn line_up(self: &Arc<Self>, component: &str) -> oneshot::Receiver<Turn> {
        let (sender, receiver) = oneshot::channel();
        self.0.lock().line_up(component, sender);
        self.hand_out();
        receiver
    }

    fn hand_out(self: &Arc<Self>) {
        loop {
            let Some(waiter) = self.0.lock().next() else {
                return;
            };
            // The call has been dropped. Dropping its turn as it is would recurse, once for each such call.
            if let Err(mut turn) = waiter.send(Turn(Some(self.clone()))) {
                turn.0 = None;
                self.0.lock().give_back();
            }
        }
    }
}
