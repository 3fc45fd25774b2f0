//! Whether a guest may add one more key to its controller. The built-in triggers have no limit.
//!
//! A filter waits for room in the queue. A sync or a filter that was refused a key runs again.

use std::time::Duration;

use parking_lot::Mutex;

use super::readers::Readers;
use crate::{
    Key,
    guest::limits::{Exceeded, Limit, Quota},
    queue::Queue,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct KeyAdmission<'a> {
    pub(super) quota: &'a Quota,
    pub(super) queue: &'a Queue,
    pub(super) readers: &'a Mutex<Readers>,
}

impl KeyAdmission<'_> {
    /// Keys with a read set count too, since they are kept after their sync.
    fn is_too_full_for(&self, key: &Key) -> bool {
        let most = self.quota.limits().count(Limit::QueuedKeys);
        !self.queue.knows(key)
            && (self.queue.known_len() >= most || self.readers.lock().is_too_full_for(key, most))
    }

    pub(super) fn admit(&self, key: &Key, delayed: bool) -> Result<(), Exceeded> {
        if self.is_too_full_for(key) {
            Err(self.quota.hit(Limit::QueuedKeys))
        } else if delayed
            && self.queue.other_timers(key) >= self.quota.limits().count(Limit::Timers)
        {
            Err(self.quota.hit(Limit::Timers))
        } else {
            Ok(())
        }
    }

    /// Waits until the queue has room for `key`. Returns false at once if read sets use up the
    /// limit, since a waiting filter would block the deletions that free those read sets.
    pub(super) async fn wait_for(&self, key: &Key) -> bool {
        while self.is_too_full_for(key) {
            if self
                .readers
                .lock()
                .is_too_full_for(key, self.quota.limits().count(Limit::QueuedKeys))
            {
                self.quota.report(
                    Limit::QueuedKeys,
                    "a filter's key is refused until others lose their read sets",
                );
                return false;
            }
            self.quota
                .report(Limit::QueuedKeys, "a filter waits for room in the queue");
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        true
    }
}

/// Waits until `queue` holds as many keys as `quota` allows.
pub(super) async fn queue_filled(quota: &Quota, queue: &Queue) {
    while queue.known_len() < quota.limits().count(Limit::QueuedKeys) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
