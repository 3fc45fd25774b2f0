//! A look at a running controller, for `/status`.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use serde::Serialize;

use super::{Controller, Shared, key_history::KeyStatus};
pub use crate::queue::KeyQuery;
use crate::queue::QueueActivity;

/// Reads a controller's [`Activity`] without keeping the controller alive.
#[derive(Clone)]
#[doc(hidden)]
pub struct ActivityReader(Weak<Shared>);

/// A controller's queue, syncs in flight, failing keys and recent past. It serializes as an entry
/// of `controllers` in `/status`.
#[derive(Clone, Debug, Serialize)]
#[doc(hidden)]
pub struct Activity {
    name: String,
    workers: usize,
    #[serde(flatten)]
    queue: QueueActivity,
    /// Set if the query names a key that this controller knows.
    #[serde(rename = "keyHistory", skip_serializing_if = "Option::is_none")]
    key_history: Option<KeyStatus>,
}

impl Activity {
    /// The controller's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many keys' last syncs ended in an error.
    pub fn keys_with_errors(&self) -> usize {
        self.queue.failing_total - self.queue.failing_requeued
    }

    /// How many keys' last syncs asked to be requeued.
    pub fn requeued_keys(&self) -> usize {
        self.queue.failing_requeued
    }

    /// The keys whose syncs have run for at least `time`, oldest first.
    pub fn keys_in_flight_for(&self, time: Duration) -> Vec<&str> {
        let syncs = self.queue.in_flight.iter();
        let long = syncs.filter(|sync| sync.seconds >= time.as_secs_f64());
        long.map(|sync| sync.key.as_str()).collect()
    }
}

impl Controller {
    /// A handle for reading what the controller is doing.
    #[doc(hidden)]
    pub fn activity_reader(&self) -> ActivityReader {
        ActivityReader(Arc::downgrade(&self.0))
    }
}

impl ActivityReader {
    /// Whether the controller is gone for good.
    pub fn is_dropped(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// What the controller is doing now, or `None` if it has finished running.
    pub fn read(&self) -> Option<Activity> {
        self.search(&KeyQuery::default())
    }

    /// As [`Self::read`], with the failing keys that `query` selects.
    pub fn search(&self, query: &KeyQuery) -> Option<Activity> {
        let controller = self.0.upgrade()?;
        if controller.has_run.load(Ordering::SeqCst) && controller.watch_set.lock().is_none() {
            return None;
        }
        let workers = controller.spec.borrow().workers;
        let key_history = query.key.as_ref().and_then(|key| {
            let next = controller.queue.next_sync(key);
            controller.histories.lock().status(key, next)
        });
        Some(Activity {
            key_history,
            name: controller.name.clone(),
            workers,
            queue: controller.queue.activity(&controller.name, query),
        })
    }
}
