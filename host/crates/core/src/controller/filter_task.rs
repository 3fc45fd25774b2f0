//! Runs one filter. A filter may be slow, so it has a mailbox and a task of its own.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    ControllerSpec, Filter, Watch,
    admission::KeyAdmission,
    readers::{Readers, Tie},
    triggers::{cached_objects, priority},
    watch_set::WatchSet,
};
use crate::{
    cache::{
        Change,
        mailbox::{Mail, Mailbox},
    },
    queue::{ChangeId, Priority, Queue},
    task, text,
};

/// How soon a filter that was refused a key goes through its cache again.
const REPLAY_AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub(super) struct FilterTask {
    pub(super) watch: Watch,
    pub(super) filter: Arc<dyn Filter>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) spec: Arc<ControllerSpec>,
    pub(super) queue: Queue,
    pub(super) readers: Arc<Mutex<Readers>>,
    pub(super) watch_set: Weak<WatchSet>,
    /// Asks for a replay after a key was refused.
    pub(super) retry: Mutex<Option<task::Task>>,
}

impl FilterTask {
    pub(super) async fn run(self) {
        // A filter may read any of the controller's caches.
        for cache in self.spec.awaited_caches() {
            cache.synced().await;
        }
        // The next replay queues every known key, so a run of failures costs only one pass.
        let mut keys_were_lost = false;
        loop {
            match self.mailbox.next().await {
                Mail::Change {
                    change,
                    routine,
                    change_ids,
                } => {
                    keys_were_lost |= !self
                        .run_filter(&change, priority(routine), &change_ids)
                        .await;
                }
                // A failure during a replay asks for no further replay, which would fail in the
                // same way.
                Mail::Replay { as_updates } => {
                    self.retry.lock().take();
                    if !as_updates
                        && std::mem::take(&mut keys_were_lost)
                        && let Some(watch_set) = self.watch_set.upgrade()
                    {
                        watch_set.queue_all_known_except("filter", Some(&self.mailbox));
                    }
                    for new in cached_objects(&self.watch) {
                        let change = if as_updates {
                            Change::Updated {
                                old: new.clone(),
                                new,
                            }
                        } else {
                            Change::Added(new)
                        };
                        self.run_filter(&change, Priority::Low, &[]).await;
                    }
                }
                Mail::Overflow => {
                    tracing::warn!(
                        watch = self.watch.cache.name(),
                        "the filter fell too far behind; queueing every known key"
                    );
                    keys_were_lost = true;
                }
            }
            if keys_were_lost {
                self.mailbox.request_replay(false);
            }
        }
    }

    /// Drops the read set of an object's own key when the object is deleted, even if the filter
    /// ignores deletions.
    fn drop_read_set_if_deleted(&self, change: &Change) {
        let key = change.object().key();
        if matches!(change, Change::Deleted(_))
            && !self.spec.initial_keys.contains(key)
            && self.spec.lacks_object(key)
        {
            let mut readers = self.readers.lock();
            if readers.tie_of(key) == Some(Tie::Filter) {
                readers.forget(key, self.queue.knows(key));
            }
        }
    }

    fn replay_later(&self) {
        self.retry.lock().get_or_insert_with(|| {
            let mailbox = self.mailbox.clone();
            task::spawn(async move {
                tokio::time::sleep(REPLAY_AFTER_REFUSAL).await;
                mailbox.request_replay(false);
            })
        });
    }

    /// Returns whether the filter gave an answer.
    async fn run_filter(
        &self,
        change: &Change,
        priority: Priority,
        change_ids: &[ChangeId],
    ) -> bool {
        tokio::task::consume_budget().await;
        match task::catch_panic(self.filter.keys(change))
            .await
            .unwrap_or_else(|panic| Err(panic.into()))
        {
            Ok(keys) => {
                let own_key = change.object().key();
                if !keys.contains(own_key) {
                    self.drop_read_set_if_deleted(change);
                }
                for key in keys {
                    let is_foreign = self.queue.is_foreign(&key);
                    if let Some(quota) = self.spec.quota.as_ref().filter(|_| !is_foreign)
                        && !(KeyAdmission {
                            quota,
                            queue: &self.queue,
                            readers: &self.readers,
                        })
                        .wait_for(&key)
                        .await
                    {
                        self.replay_later();
                        continue;
                    }
                    let is_tied = key == *own_key && self.spec.has_readers() && !is_foreign;
                    let mut readers = is_tied.then(|| self.readers.lock());
                    if let Some(readers) = &mut readers {
                        readers.tie_to_object(&key, Tie::Filter);
                    }
                    self.queue
                        .add_for_changes(key, "filter", priority, change_ids);
                }
                true
            }
            Err(error) => {
                const MESSAGE: &str = "the filter failed";
                let error = text::chain(&*error);
                if self.spec.allows_log_line(MESSAGE, &error) {
                    let (watch, object) = (self.watch.cache.name(), change.object().key());
                    tracing::error!(watch, %object, error, "{MESSAGE}");
                }
                false
            }
        }
    }
}
