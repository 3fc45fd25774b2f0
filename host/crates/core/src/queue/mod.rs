//! The work queue.
//!
//! A key is queued at most once and claimed by at most one worker. A key that is added while it
//! is claimed is queued when the claim ends. Each key has at most one timer, the earliest, which
//! an add does not cancel. Timers count the time that the machine sleeps.
//!
//! Changes go ahead of timers, retries, first lists and swaps, but take at most three claims in a
//! row while one of those waits. So a queued key is claimed within eight claims for each key that
//! the queue held when the key entered, whatever is added later.

mod activity;
mod change_id;
pub(crate) mod deletions;
mod limiter;
mod parked;
#[cfg(test)]
mod properties;
mod ready;
mod state;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

#[doc(hidden)]
pub use activity::KeyQuery;
pub(crate) use activity::{FailureKind, NextSync, QueueActivity, SyncFailure};
pub(crate) use change_id::ChangeId;
pub use limiter::{DefaultLimiter, Exponential, RateLimiter, TokenBucket};
use parking_lot::Mutex;
pub(crate) use ready::Priority;
use tokio::{sync::Notify, time::Instant};

use self::{activity::ActivityLog, state::State};
use crate::{
    Key, clock,
    metrics::{Metrics, QueueMetrics, Refresh},
    shards::Shards,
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
    activity: ActivityLog,
    shards: OnceLock<Shards>,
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
            activity: ActivityLog::new(Instant::now()),
            shards: OnceLock::new(),
        });
        metrics.refresh_on_scrape(Arc::<Shared>::downgrade(&shared));
        Self(shared)
    }

    /// From now on, only the keys of `shards` are queued.
    pub(crate) fn set_shards(&self, shards: Shards) {
        self.0
            .state
            .lock()
            .set_shards(self.0.shards.get_or_init(|| shards).clone());
    }

    pub(crate) fn shards(&self) -> Option<&Shards> {
        self.0.shards.get()
    }

    /// Whether `key` is in a shard that this process does not hold.
    pub(crate) fn is_foreign(&self, key: &Key) -> bool {
        self.shards().is_some_and(|shards| !shards.holds(key))
    }

    /// Forgets the keys of lost shards, and queues the parked keys of gained ones.
    pub(crate) fn follow_shards(&self) {
        self.edit(State::follow_shards);
        self.0.activity.forget_failures(|key| self.is_foreign(key));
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
        let delay = self.next_retry_delay(&key);
        self.add_after_because(key, delay, "retry");
    }

    /// As [`Self::add_rate_limited`], for a sync that failed because the API server is down.
    pub(crate) fn add_rate_limited_in_outage(&self, key: Key) {
        let longest = self.limiter().longest_delay_in_outage();
        let delay = self.next_retry_delay(&key).min(longest);
        self.add_after_because(key, delay, "retry");
    }

    fn next_retry_delay(&self, key: &Key) -> Duration {
        let earlier_retries = self.0.state.lock().count_retry(key);
        self.limiter().delay(key, earlier_retries)
    }

    /// A clone, so that the embedder's limiter never runs under a lock.
    fn limiter(&self) -> Arc<dyn RateLimiter> {
        self.0.limiter.lock().clone()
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
    #[doc(hidden)]
    pub fn known_keys(&self) -> Vec<Key> {
        self.0.state.lock().known_keys()
    }

    /// How many timers a timer for `key` would come on top of. Zero if `key` has one already.
    pub(crate) fn other_timers(&self, key: &Key) -> usize {
        self.0.state.lock().other_timers(key)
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
        change_id: Option<ChangeId>,
    ) {
        self.edit(|state, now| state.add(key, cause, priority, change_id, now));
    }

    /// Queues `key` for changes that were merged. Without IDs, none counts as an own write.
    /// Returns the priority of the key's next sync, if that sync is certain now.
    pub(crate) fn add_for_changes(
        &self,
        key: Key,
        cause: Cause,
        priority: Priority,
        change_ids: &[ChangeId],
    ) -> Option<Priority> {
        self.edit(|state, now| {
            match change_ids {
                [] => state.add(key.clone(), cause, priority, None, now),
                _ => change_ids.iter().for_each(|change_id| {
                    state.add(key.clone(), cause, priority, Some(*change_id), now)
                }),
            }
            state.next_priority(&key)
        })
    }

    pub(crate) fn add_after_because(&self, key: Key, delay: Duration, cause: Cause) {
        self.edit(|state, now| state.add_after(key, delay, cause, now));
    }

    /// Queues every delayed, claimed or failing key now. Their timers go on.
    pub(crate) fn add_all_known(&self, cause: Cause) {
        self.edit(|state, now| state.add_all_known(cause, now));
        for key in self.0.activity.not_retried() {
            self.add_because(key, cause, Priority::Low, None);
        }
    }

    pub(crate) fn forget(&self, key: &Key) {
        self.0.state.lock().forget(key);
    }

    pub(crate) fn succeeded(&self, key: &Key) {
        self.forget(key);
        self.0.activity.note_success(key);
    }

    pub(crate) fn note_failure(&self, key: &Key, failure: &SyncFailure) {
        self.0.activity.note_failure(key, failure, Instant::now());
    }

    pub(crate) fn set_limiter(&self, limiter: Arc<dyn RateLimiter>) {
        *self.0.limiter.lock() = limiter;
    }

    /// Waits for a key. Dropping the future loses nothing.
    pub(crate) async fn claim(&self) -> Claim {
        loop {
            let woken = self.0.wake.notified();
            let (taken, next_timer, more_ready) = self.with_state(|state, now| {
                let taken = state.take(now);
                let next_timer = state.next_timer().map(|due| (due, state.time_asleep()));
                (taken, next_timer, state.ready_len() > 0)
            });
            if let Some((key, cause)) = taken {
                // Other workers may be asleep, unaware of the remaining keys and timers.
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
                Some((due, asleep)) => tokio::select! {
                    biased;
                    () = woken => {}
                    () = clock::sleep_until_or_wake(due, asleep) => {}
                },
                None => woken.await,
            }
        }
    }

    /// Wakes a worker so that it takes over the timers from one that has left.
    pub(crate) fn wake_another(&self) {
        self.0.wake.notify_one();
    }

    /// Applies `change`, and wakes a worker if a key is ready or the next timer has moved.
    fn edit<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        self.with_state(|state, now| {
            let timer_before = state.next_timer();
            let result = change(state, now);
            if state.ready_len() > 0 || state.next_timer() != timer_before {
                self.0.wake.notify_one();
            }
            result
        })
    }

    /// Runs `change` under the queue's lock, and plots the depth after releasing the lock.
    fn with_state<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.0.state.lock();
        let now = Instant::now();
        state.set_time_asleep(clock::time_asleep());
        // Timers that came due while every worker was busy go ahead of this change.
        state.fire_timers(now);
        let depth_before = state.ready_len();
        let result = change(&mut state, now);
        let (depth, plotted) = (state.ready_len(), self.0.activity.swap_depth(&state));
        drop(state);
        if [depth_before, depth] != [plotted; 2] {
            self.0.activity.plot_depth(depth_before.max(depth), now);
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

/// What became of a key when its claim ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum AfterRelease {
    /// Nothing asked for the key during the claim.
    Idle,
    /// Only the watch events of the sync's own writes asked for the key. It was not queued.
    OwnWritesOnly,
    /// Something else asked for the key, and it was queued.
    Queued,
}

impl Claim {
    /// Notes that the worker is free, although the key stays claimed.
    pub(crate) fn work_done(&self) {
        let (queue, now) = (&self.queue.0, Instant::now());
        let took = queue.state.lock().work_done(&self.key, now);
        if let Some(took) = took {
            queue.activity.note_sync(took, now);
        }
    }

    /// Notes that the sync wrote only `own_writes`, so any other change is somebody else's.
    pub(crate) fn set_own_writes(&self, own_writes: &[ChangeId]) {
        let mut state = self.queue.0.state.lock();
        state.set_own_writes(&self.key, own_writes);
    }

    /// Whether the key has a timer, or has been asked for during the claim.
    pub(crate) fn is_wanted_again(&self) -> bool {
        self.queue.0.state.lock().is_wanted_again(&self.key)
    }

    /// Ignores the watch events of `own_writes` if they arrive after the release. They would
    /// otherwise queue a failing key and skip its backoff.
    pub(crate) fn ignore_late_events(&self, own_writes: &[ChangeId]) {
        let mut state = self.queue.0.state.lock();
        state.ignore_late_events(&self.key, own_writes);
    }

    pub(crate) fn release(mut self, own_writes: &[ChangeId]) -> AfterRelease {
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
