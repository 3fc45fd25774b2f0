//! Which keys depend on which cached objects.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use crate::{
    Key,
    cache::{Change, LabelSelector, Query},
    guest::limits::{Limit, Quota},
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

type KeysBy<T> = HashMap<T, HashSet<Key>>;

#[derive(Default)]
struct WatchReaders {
    objects: KeysBy<Key>,
    sets: HashMap<Option<String>, KeysBy<LabelSelector>>,
    indexed: KeysBy<(String, String)>,
}

#[derive(Default)]
pub(super) struct Readers {
    reads: HashMap<Key, HashSet<Read>>,
    watches: HashMap<Arc<str>, WatchReaders>,
    /// Keys that a filter has queued for the object of that very key, as the own-key trigger would.
    tied_to_object: HashSet<Key>,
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
            let watch = self.watches.entry(read.watch.clone()).or_default();
            let keys = match read.subject.clone() {
                Subject::Object(key) => watch.objects.entry(key).or_default(),
                Subject::Set(namespace, labels) => watch
                    .sets
                    .entry(namespace)
                    .or_default()
                    .entry(labels)
                    .or_default(),
                Subject::Indexed(index, value) => watch.indexed.entry((index, value)).or_default(),
            };
            keys.insert(reader.clone());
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
            let Some(watch) = self.watches.get_mut(&read.watch) else {
                continue;
            };
            match read.subject {
                Subject::Object(key) => unsubscribe(&mut watch.objects, &key, reader),
                Subject::Indexed(index, value) => {
                    unsubscribe(&mut watch.indexed, &(index, value), reader)
                }
                Subject::Set(namespace, labels) => {
                    let sets = watch.sets.entry(namespace.clone()).or_default();
                    unsubscribe(sets, &labels, reader);
                    if sets.is_empty() {
                        watch.sets.remove(&namespace);
                    }
                }
            }
        }
        if reads.is_empty() {
            self.reads.remove(reader);
        }
    }

    /// Notes that the read set of `key` lasts only as long as its object.
    pub(super) fn tie_to_object(&mut self, key: &Key) {
        self.tied_to_object.insert(key.clone());
    }

    pub(super) fn is_tied_to_object(&self, key: &Key) -> bool {
        self.tied_to_object.contains(key)
    }

    /// Drops all that is known of a key whose object is gone.
    pub(super) fn forget(&mut self, key: &Key) {
        self.tied_to_object.remove(key);
        self.retain(key, &HashSet::new());
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.reads
            .keys()
            .chain(
                self.tied_to_object
                    .iter()
                    .filter(|key| !self.reads.contains_key(*key)),
            )
            .cloned()
            .collect()
    }

    /// The keys that read the changed object, or a set that holds its old or its new state.
    pub(super) fn of_change(&self, watch: &str, change: &Change) -> Vec<Key> {
        let Some(watch) = self.watches.get(watch) else {
            return Vec::new();
        };
        let key = change.object().key();
        let sets = [None, Some(key.namespace().to_owned())]
            .into_iter()
            .filter_map(|namespace| watch.sets.get(&namespace))
            .flatten();
        let touched = sets
            .filter(|(labels, _)| change.states().any(|state| labels.matches(state)))
            .map(|(_, keys)| keys);
        touched
            .chain(watch.objects.get(key))
            .flatten()
            .cloned()
            .collect()
    }

    pub(super) fn of_index(&self, watch: &str, index: &str, value: &str) -> Vec<Key> {
        let keys = self
            .watches
            .get(watch)
            .and_then(|watch| watch.indexed.get(&(index.into(), value.into())));
        keys.into_iter().flatten().cloned().collect()
    }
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

fn unsubscribe<T: Eq + Hash>(map: &mut KeysBy<T>, subject: &T, reader: &Key) {
    if let Some(keys) = map.get_mut(subject) {
        keys.remove(reader);
        if keys.is_empty() {
            map.remove(subject);
        }
    }
}
