//! Which keys depend on which cached objects.
//!
//! A key that is queued anyway is unsubscribed until its sync begins. So a burst of changes costs
//! the number of changes plus the number of keys woken, and not their product.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::subscriptions::Subscriptions;
use crate::{
    Key,
    cache::{Change, LabelSelector, Query},
    guest::limits::{Limit, Quota},
    queue::{ChangeId, Priority, Queue},
};

/// The reads of one key of a controller that has no quota.
pub(super) const MAX_READS: usize = Limit::ReadsPerKey.default_value().unwrap() as usize;
/// A list whose namespace, index or value is longer than this subscribes to the whole watch, so
/// that the long text need not be stored.
const MAX_NAME_BYTES: usize = 1024;
/// A selector with more labels and values than this is left out of a read, for the same reason.
const MAX_SELECTOR_WORDS: usize = 16;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct Read {
    pub(super) watch: Arc<str>,
    pub(super) subject: Subject,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Subject {
    Object(Key),
    Set(Option<String>, LabelSelector),
    /// An index and a value. A namespace or selector beside them is ignored, which can cause extra
    /// syncs but never misses one.
    Indexed(String, String),
}

impl Subject {
    pub(super) fn of(query: &Query) -> Self {
        let index_names = query.index.iter().flat_map(|(index, value)| [index, value]);
        if index_names
            .chain(&query.namespace)
            .any(|name| name.len() > MAX_NAME_BYTES)
        {
            return Self::of(&Query::default());
        }
        match query.index.clone() {
            Some((index, value)) => Self::Indexed(index, value),
            None if query.labels.words() > MAX_SELECTOR_WORDS => {
                Self::Set(query.namespace.clone(), LabelSelector::default())
            }
            None => Self::Set(query.namespace.clone(), query.labels.clone()),
        }
    }
}

/// Which trigger has shown that a key stands for an object.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Tie {
    /// The object belongs to a watch with the own-key trigger.
    OwnKey,
    /// A filter has queued the key for the object of that very key.
    Filter,
}

#[derive(Default)]
pub(super) struct Readers {
    reads: HashMap<Key, HashSet<Read>>,
    /// Keys that any change must reach.
    idle: Subscriptions,
    /// Keys that wait in a slow lane, from which only an urgent change moves them.
    in_slow_lane: Subscriptions,
    /// Keys with a read that is not in `idle`.
    woken: HashSet<Key>,
    /// Keys whose read sets last only as long as their objects.
    ties: HashMap<Key, Tie>,
    total: usize,
    quota: Option<Arc<Quota>>,
}

impl Readers {
    pub(super) fn within(quota: Option<Arc<Quota>>) -> Self {
        Self {
            quota,
            ..Self::default()
        }
    }

    pub(super) fn set_quota(&mut self, quota: Option<Arc<Quota>>) {
        self.quota = quota;
    }

    /// Whether adding `key` would make more than `most` readers.
    pub(super) fn is_too_full_for(&self, key: &Key, most: usize) -> bool {
        self.reads.len() >= most && !self.reads.contains_key(key)
    }

    /// Subscribes `reader`, and returns the read as it was stored. Past a limit, that is the whole
    /// watch.
    pub(super) fn add(&mut self, reader: &Key, mut read: Read) -> Read {
        let reads = self.reads.entry(reader.clone()).or_default();
        if !reads.contains(&read) && !has_room(self.quota.as_deref(), reads.len(), self.total) {
            read.subject = Subject::of(&Query::default());
        }
        if reads.insert(read.clone()) {
            self.total += 1;
            self.idle.insert(&read, reader.clone());
        }
        read
    }

    /// Drops every read of `reader` but those in `keep`.
    pub(super) fn retain(&mut self, reader: &Key, keep: &HashSet<Read>) {
        let Some(reads) = self.reads.get_mut(reader) else {
            return;
        };
        for read in reads.extract_if(|read| !keep.contains(read)) {
            self.total -= 1;
            self.idle.remove(&read, reader);
            self.in_slow_lane.remove(&read, reader);
        }
        if reads.is_empty() {
            self.reads.remove(reader);
            self.woken.remove(reader);
        }
    }

    /// Subscribes a woken key again. Call this before the key's sync reads anything.
    pub(super) fn begin_sync(&mut self, reader: &Key) {
        if self.woken.remove(reader) {
            for read in self.reads.get(reader).into_iter().flatten() {
                self.in_slow_lane.remove(read, reader);
                self.idle.insert(read, reader.clone());
            }
        }
    }

    /// Notes that the read set of `key` lasts only as long as its object. Queue the key before
    /// releasing the lock, or a sync that is just ending could drop the tie.
    pub(super) fn tie_to_object(&mut self, key: &Key, tie: Tie) {
        let known = self.ties.entry(key.clone()).or_insert(tie);
        *known = tie.max(*known);
    }

    pub(super) fn tie_of(&self, key: &Key) -> Option<Tie> {
        self.ties.get(key).copied()
    }

    /// Drops the read set of a key whose object is gone. A key that will be synced again keeps its
    /// tie, so that the reads of that sync are dropped too.
    pub(super) fn forget(&mut self, key: &Key, will_sync_again: bool) {
        if !will_sync_again {
            self.ties.remove(key);
        }
        self.retain(key, &HashSet::new());
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        let only_tied = (self.ties.keys()).filter(|key| !self.reads.contains_key(*key));
        self.reads.keys().chain(only_tied).cloned().collect()
    }

    /// Queues the keys that read the changed object, or a set that holds its old or its new state.
    pub(super) fn wake_for_change(&mut self, watch: &Arc<str>, change: &Change, wake: &Wake) {
        let mut touched = self.idle.touched_by(watch, change);
        if wake.priority == Priority::Normal {
            touched.extend(self.in_slow_lane.touched_by(watch, change));
        }
        for subject in touched {
            let watch = watch.clone();
            self.wake(&Read { watch, subject }, wake);
        }
    }

    /// Queues the keys that are subscribed to `read`.
    pub(super) fn wake(&mut self, read: &Read, wake: &Wake) {
        let in_slow_lane = match wake.priority {
            Priority::Normal => self.in_slow_lane.take(read),
            Priority::Repeat | Priority::Low => HashSet::new(),
        };
        for key in self.idle.take(read).into_iter().chain(in_slow_lane) {
            let (queue, priority) = (wake.queue, wake.priority);
            let Some(lane) = queue.add_for_changes(key.clone(), "read", priority, wake.change_ids)
            else {
                // The key is claimed, and the queue must tell its own writes from other changes.
                self.idle.insert(read, key);
                continue;
            };
            if lane != Priority::Normal {
                self.in_slow_lane.insert(read, key.clone());
            }
            self.woken.insert(key);
        }
    }
}

/// How the readers of a change are queued.
pub(super) struct Wake<'a> {
    pub(super) queue: &'a Queue,
    pub(super) priority: Priority,
    pub(super) change_ids: &'a [ChangeId],
}

/// Whether one more read is within the limits. If not, the key subscribes to the whole watch.
fn has_room(quota: Option<&Quota>, of_key: usize, total: usize) -> bool {
    let Some(quota) = quota else {
        return of_key < MAX_READS;
    };
    let mut held = [(Limit::ReadsPerKey, of_key), (Limit::Reads, total)].into_iter();
    let reached = held.find(|(limit, held)| *held >= quota.limits().count(*limit));
    reached
        .map(|(limit, _)| quota.report(limit, "the key now depends on a whole watch"))
        .is_none()
}
