//! The work queue.
//!
//! A key is queued at most once and claimed by at most one worker. A key that is added while it
//! is claimed goes to the tail when the claim ends. Each key has at most one timer, the earliest,
//! which an add does not cancel.

mod activity;
mod failures;
mod limiter;
#[cfg(test)]
mod properties;
mod state;
#[cfg(test)]
mod tests;
mod timeline;

use std::{sync::Arc, time::Duration};

pub(crate) use activity::QueueActivity;
pub(crate) use failures::{FailureKind, Setback};
pub use limiter::{DefaultLimiter, Exponential, RateLimiter, TokenBucket};
use parking_lot::Mutex;
pub(crate) use state::{Priority, Stamp};
use tokio::{sync::Notify, time::Instant};

use self::state::State;
use crate::{
    Key,
    metrics::{Metrics, QueueMetrics, Refresh},
};

/// Why a key was queued, for logs and for guests. The set is open.
pub type Cause = &'static str;

/// The keys of one controller. Clones share one queue.
#[derive(Clone)]
pub struct Queue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    limiter: Mutex<Arc<dyn RateLimiter>>,
    wake: Notify,
}

impl Refresh for Shared {
    fn refresh(&self) {
        self.state.lock().refresh_gauges(Instant::now());
    }
}

impl Queue {
    pub(crate) fn new(name: &str, limiter: Arc<dyn RateLimiter>, metrics: &Metrics) -> Self {
        let state = Mutex::new(State::new(QueueMetrics::new(metrics, name)));
        let shared = Arc::new(Shared {
            state,
            limiter: Mutex::new(limiter),
            wake: Notify::new(),
        });
        metrics.refresh_on_scrape(Arc::<Shared>::downgrade(&shared));
        Self(shared)
    }

    /// Queues `key`, unless it is queued already.
    pub fn add(&self, key: Key) {
        self.add_because(key, "queued", Priority::Normal, None);
    }

    /// Queues `key` after `delay`, or when its earlier timer fires.
    pub fn add_after(&self, key: Key, delay: Duration) {
        self.add_after_because(key, delay, "timer");
    }

    /// Queues `key` after the rate limiter's delay, and counts that as a retry.
    pub fn add_rate_limited(&self, key: Key) {
        let earlier_retries = self.0.state.lock().count_retry(&key);
        let limiter = self.0.limiter.lock().clone();
        let delay = limiter.delay(&key, earlier_retries);
        self.add_after_because(key, delay, "retry");
    }

    /// How often `key` has been retried since it last succeeded.
    pub fn requeues(&self, key: &Key) -> u32 {
        self.0.state.lock().retries(key)
    }

    /// How many keys are queued, delayed or being synced.
    pub fn known_len(&self) -> usize {
        self.0.state.lock().known_len()
    }

    /// Whether `key` is queued, delayed or being synced.
    #[doc(hidden)]
    pub fn knows(&self, key: &Key) -> bool {
        self.0.state.lock().knows(key)
    }

    /// Every key that is queued, delayed or being synced, in no order.
    pub(crate) fn known_keys(&self) -> Vec<Key> {
        self.0.state.lock().known_keys()
    }

    /// How many other keys are delayed; none, if `key` is delayed already.
    pub(crate) fn timers_beside(&self, key: &Key) -> usize {
        self.0.state.lock().timers_beside(key)
    }

    /// The keys that wait for a worker, in the order in which they would get one.
    pub fn ready_keys(&self) -> Vec<Key> {
        self.edit(|state, _| state.ready_keys())
    }

    pub(crate) fn add_because(
        &self,
        key: Key,
        cause: Cause,
        priority: Priority,
        stamp: Option<Stamp>,
    ) {
        self.edit(|state, now| state.add(key, cause, priority, stamp, now));
    }

    /// Queues `key` for changes that were merged. Without a stamp, they are nobody's echo.
    pub(crate) fn add_for_changes(
        &self,
        key: Key,
        cause: Cause,
        priority: Priority,
        stamps: &[Stamp],
    ) {
        self.edit(|state, now| match stamps {
            [] => state.add(key, cause, priority, None, now),
            _ => stamps
                .iter()
                .for_each(|stamp| state.add(key.clone(), cause, priority, Some(*stamp), now)),
        });
    }

    pub(crate) fn add_after_because(&self, key: Key, delay: Duration, cause: Cause) {
        self.edit(|state, now| state.add_after(key, delay, cause, now));
    }

    /// Queues every delayed or claimed key now. Their timers go on.
    pub(crate) fn add_all_known(&self, cause: Cause) {
        self.edit(|state, now| state.add_all_known(cause, now));
    }

    pub(crate) fn forget(&self, key: &Key) {
        self.0.state.lock().forget(key);
    }

    pub(crate) fn succeeded(&self, key: &Key) {
        self.0.state.lock().succeeded(key);
    }

    pub(crate) fn note_setback(&self, key: &Key, setback: &Setback) {
        self.0
            .state
            .lock()
            .note_setback(key, setback, Instant::now());
    }

    pub(crate) fn activity(&self) -> QueueActivity {
        self.0.state.lock().activity(Instant::now())
    }

    pub(crate) fn set_limiter(&self, limiter: Arc<dyn RateLimiter>) {
        *self.0.limiter.lock() = limiter;
    }

    /// Waits for a key. Dropping the future loses nothing.
    pub(crate) async fn claim(&self) -> Claim {
        loop {
            let woken = self.0.wake.notified();
            let (taken, next_timer, more_ready) = {
                let mut state = self.0.state.lock();
                (
                    state.take(Instant::now()),
                    state.next_timer(),
                    state.has_ready(),
                )
            };
            if let Some((key, cause)) = taken {
                // This worker may have been the only one to know of the rest.
                if more_ready || next_timer.is_some() {
                    self.0.wake.notify_one();
                }
                return Claim {
                    queue: self.clone(),
                    key,
                    cause,
                    released: false,
                };
            }
            match next_timer {
                Some(due) => drop(tokio::time::timeout_at(due, woken).await),
                None => woken.await,
            }
        }
    }

    /// Wakes a worker so that it takes over the timers from one that has left.
    pub(crate) fn wake_another(&self) {
        self.0.wake.notify_one();
    }

    fn edit<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.0.state.lock();
        let timer_before = state.next_timer();
        // No worker may have been free to fire them, and they were due before this change.
        let now = Instant::now();
        state.fire_timers(now);
        let result = change(&mut state, now);
        if state.has_ready() || state.next_timer() != timer_before {
            self.0.wake.notify_one();
        }
        result
    }
}

/// One worker's hold on a key. If it is dropped without a release, the key is queued again.
pub(crate) struct Claim {
    queue: Queue,
    pub(crate) key: Key,
    pub(crate) cause: Cause,
    released: bool,
}

/// What asked for a key again while it was claimed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Again {
    Nothing,
    /// Only the sync's own writes did. The key has not been queued for them.
    Echo,
    /// Something else did, and the key has been queued.
    Queued,
}

impl Claim {
    /// Notes that the worker is free, although the key stays claimed.
    pub(crate) fn work_done(&self) {
        self.queue
            .0
            .state
            .lock()
            .sync_ended(&self.key, Instant::now());
    }

    /// Keeps `own_writes` from cutting the key's backoff short if they come back after the release.
    pub(crate) fn expect_late_echoes(&self, own_writes: &[Stamp]) {
        self.queue
            .0
            .state
            .lock()
            .expect_late_echoes(&self.key, own_writes);
    }

    pub(crate) fn release(mut self, own_writes: &[Stamp]) -> Again {
        self.released = true;
        self.queue
            .edit(|state, now| state.release(&self.key, own_writes, now))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.released {
            self.queue.edit(|state, now| {
                state.add(self.key.clone(), self.cause, Priority::Normal, None, now);
                state.release(&self.key, &[], now);
            });
        }
    }
}
