//! Shares the guest threads fairly between components, however many calls each one makes at once.
//!
//! A call starts at once, unless other calls of its component are waiting. A call that is still
//! running at an epoch tick has used up its time slice, and must wait for a turn to continue. There
//! are as many turns as threads, and a free turn goes to the component that has used the least CPU
//! time. So the runtime's queue never holds more long calls than there are threads, and a short
//! call waits for about one tick however many guests are busy.

mod accounts;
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

use self::accounts::CpuAccounts;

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

/// Runs one poll, and also returns whether the poll used up its time slice.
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

pub(crate) struct FairScheduler(Mutex<CpuAccounts<oneshot::Sender<Turn>>>);

/// The right to one more poll. Dropping a turn passes it to the next waiting call.
struct Turn(Option<Arc<FairScheduler>>);

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(scheduler) = self.0.take() {
            scheduler.0.lock().release_turn();
            scheduler.assign_turns();
        }
    }
}

impl FairScheduler {
    pub(crate) fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(CpuAccounts::new(threads))))
    }

    /// Runs `call` within the fair share of `component`. The caller must keep polling the future or
    /// drop it, because the future may hold a turn.
    pub(crate) async fn share<T>(
        self: Arc<Self>,
        component: String,
        call: impl Future<Output = T>,
    ) -> T {
        let mut call = pin!(call);
        let (mut awaited, mut turn) = (None, None);
        std::future::poll_fn(|cx| {
            // A nested call uses the outer call's turn. Otherwise the two could deadlock.
            if SLICE.get() != Slice::None {
                return call.as_mut().poll(cx);
            }
            if turn.is_none() && awaited.is_none() && self.0.lock().has_waiters(&component) {
                awaited = Some(self.enqueue(&component));
            }
            if let Some(receiver) = &mut awaited {
                turn = ready!(receiver.poll_unpin(cx)).ok();
                awaited = None;
                // Tokio runs a task that was just woken first. Yield, to go behind the other tasks.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let started = Instant::now();
            let (outcome, used_up) = in_a_slice(|| call.as_mut().poll(cx));
            if used_up || turn.is_some() {
                self.0.lock().charge(&component, started.elapsed());
            }
            // Queue up before releasing the turn, so that this call can get the next one.
            if used_up && outcome.is_pending() {
                awaited = Some(self.enqueue(&component));
                cx.waker().wake_by_ref();
            }
            turn = None;
            outcome
        })
        .await
    }

    fn enqueue(self: &Arc<Self>, component: &str) -> oneshot::Receiver<Turn> {
        let (sender, receiver) = oneshot::channel();
        self.0.lock().enqueue(component, sender);
        self.assign_turns();
        receiver
    }

    fn assign_turns(self: &Arc<Self>) {
        loop {
            let Some(waiter) = self.0.lock().next() else {
                return;
            };
            // The waiting call has been dropped. Release its turn here, because `Turn::drop` would
            // recurse once for each dropped call.
            if let Err(mut turn) = waiter.send(Turn(Some(self.clone()))) {
                turn.0 = None;
                self.0.lock().release_turn();
            }
        }
    }
}
