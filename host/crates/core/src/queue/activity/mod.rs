//! What a queue is doing, for `/status`.
//!
//! The plots and error texts have locks of their own, which are never taken under the queue's.

mod failures;
mod query;
mod timeline;

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

pub(crate) use failures::{FailureKind, SyncFailure};
use parking_lot::Mutex;
pub use query::KeyQuery;
use serde::Serialize;
use tokio::time::Instant;

use self::{
    failures::FailingKeys,
    timeline::{Recent, Series, Timeline},
};
use super::{Cause, Queue, state::State};
use crate::Key;

/// A queue's recent past and failing keys.
pub(super) struct ActivityLog {
    timeline: Mutex<Timeline>,
    failing: Mutex<FailingKeys>,
    /// Written under the queue's lock, so it is right in whichever order threads reach the
    /// timeline.
    depth: AtomicUsize,
}

impl ActivityLog {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            timeline: Mutex::new(Timeline::new(now)),
            failing: Mutex::default(),
            depth: AtomicUsize::new(0),
        }
    }

    /// Stores the depth of the locked queue, and returns the depth that was stored before.
    pub(super) fn swap_depth(&self, state: &State) -> usize {
        self.depth.swap(state.ready_len(), Ordering::Relaxed)
    }

    /// Plots the stored depth, and the `peak` that the queue reached on its way there.
    pub(super) fn plot_depth(&self, peak: usize, now: Instant) {
        let mut timeline = self.timeline.lock();
        timeline.note_depth(peak, now);
        timeline.note_depth(self.depth.load(Ordering::Relaxed), now);
    }

    pub(super) fn note_sync(&self, took: Duration, now: Instant) {
        self.timeline.lock().note_sync(took, now);
    }

    /// The failing keys that have left the queue.
    pub(super) fn not_retried(&self) -> Vec<Key> {
        self.failing.lock().not_retried()
    }

    pub(super) fn forget_failures(&self, applies: impl Fn(&Key) -> bool) {
        self.failing.lock().clear_where(applies);
    }

    pub(super) fn note_success(&self, key: &Key) {
        self.failing.lock().clear(key);
    }

    pub(super) fn note_failure(&self, key: &Key, failure: &SyncFailure, now: Instant) {
        self.failing.lock().note(key, failure, now);
        if failure.kind != FailureKind::Requeue {
            self.timeline.lock().note_error(now);
        }
    }
}

/// When a key is synced next.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(
    tag = "state",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
pub(crate) enum NextSync {
    Running { cause: Cause },
    Queued,
    Delayed { cause: Cause, in_seconds: f64 },
    AwaitingOwnWrites,
}

impl Queue {
    pub(crate) fn next_sync(&self, key: &Key) -> Option<NextSync> {
        self.edit(|state, now| state.next_sync(key, now))
    }

    pub(crate) fn activity(&self, controller: &str, query: &KeyQuery) -> QueueActivity {
        let log = &self.0.activity;
        let listing = log.failing.lock().list(controller, query);
        let failures = listing.keys;
        let (counts, running, next_attempts) = self.edit(|state, now| {
            let next_attempts: Vec<_> = failures
                .iter()
                .map(|(key, failure)| state.next_attempt(key, failure.retried, now))
                .collect();
            (state.counts(), state.running().to_vec(), next_attempts)
        });
        let now = Instant::now();
        let (recent, timeline) = log.timeline.lock().read(now);

        let mut in_flight: Vec<_> = running
            .into_iter()
            .map(|sync| InFlight {
                key: sync.key.to_string(),
                cause: sync.cause,
                seconds: seconds(now - sync.since),
            })
            .collect();
        in_flight.sort_by(|a, b| {
            b.seconds
                .total_cmp(&a.seconds)
                .then_with(|| a.key.cmp(&b.key))
        });
        let failing = failures
            .into_iter()
            .zip(next_attempts)
            .map(|((key, failure), next_attempt)| {
                let (last_error, error_cut) = failure.listed_error(query.names(&key));
                FailingKey {
                    key: key.to_string(),
                    kind: failure.kind,
                    last_error,
                    error_cut,
                    last_failure_seconds: seconds(now - failure.latest),
                    attempts: failure.attempts,
                    failing_seconds: seconds(now - failure.since),
                    retry_in_seconds: next_attempt.map(seconds),
                    cause: failure.cause,
                }
            })
            .collect();
        QueueActivity {
            queue_depth: counts.ready,
            delayed: counts.delayed,
            awaiting_own_writes: counts.awaiting_own_writes,
            in_flight,
            failing_total: listing.total,
            failing_requeued: listing.requeued,
            failing_matched: listing.matched,
            failing,
            recent,
            timeline,
        }
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

/// A queue at one moment. Times are in seconds from that moment.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct QueueActivity {
    queue_depth: usize,
    delayed: usize,
    awaiting_own_writes: usize,
    pub(crate) in_flight: Vec<InFlight>,
    pub(crate) failing_total: usize,
    pub(crate) failing_requeued: usize,
    failing_matched: usize,
    failing: Vec<FailingKey>,
    #[serde(flatten)]
    recent: Recent,
    timeline: Series,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct InFlight {
    pub(crate) key: String,
    cause: Cause,
    pub(crate) seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct FailingKey {
    key: String,
    kind: FailureKind,
    last_error: Option<String>,
    error_cut: bool,
    last_failure_seconds: f64,
    attempts: u32,
    failing_seconds: f64,
    retry_in_seconds: Option<f64>,
    cause: Cause,
}
