//! Finds the reads that a change touches, without going through the other reads.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::readers::{Read, Subject};
use crate::{
    Key,
    cache::{Change, LabelSelector},
};

/// The keys that are subscribed to each read.
#[derive(Default)]
pub(super) struct Subscriptions(HashMap<Arc<str>, WatchSubscriptions>);

#[derive(Default)]
struct WatchSubscriptions {
    objects: HashMap<Key, HashSet<Key>>,
    /// By namespace.
    sets: HashMap<Option<String>, Sets>,
    indexed: HashMap<(String, String), HashSet<Key>>,
}

impl Subscriptions {
    pub(super) fn insert(&mut self, read: &Read, reader: Key) {
        let watch = self.0.entry(read.watch.clone()).or_default();
        let readers = match read.subject.clone() {
            Subject::Object(key) => watch.objects.entry(key).or_default(),
            Subject::Set(namespace, labels) => {
                watch.sets.entry(namespace).or_default().readers_of(labels)
            }
            Subject::Indexed(index, value) => watch.indexed.entry((index, value)).or_default(),
        };
        readers.insert(reader);
    }

    pub(super) fn remove(&mut self, read: &Read, reader: &Key) {
        self.edit(read, |readers| {
            readers.remove(reader);
        });
    }

    /// Removes every subscription to `read`, and returns the keys.
    pub(super) fn take(&mut self, read: &Read) -> HashSet<Key> {
        let mut taken = HashSet::new();
        self.edit(read, |readers| taken = std::mem::take(readers));
        taken
    }

    /// Changes the keys of `read`, and drops the read if none is left.
    fn edit(&mut self, read: &Read, change: impl FnOnce(&mut HashSet<Key>)) {
        let Some(watch) = self.0.get_mut(&read.watch) else {
            return;
        };
        match &read.subject {
            Subject::Object(key) => edit_entry(&mut watch.objects, key, change),
            Subject::Indexed(index, value) => {
                edit_entry(&mut watch.indexed, &(index.clone(), value.clone()), change)
            }
            Subject::Set(namespace, labels) => {
                if let Some(sets) = watch.sets.get_mut(namespace) {
                    sets.edit(labels, change);
                    if sets.by_selector.is_empty() {
                        watch.sets.remove(namespace);
                    }
                }
            }
        }
    }

    /// The changed object, and each set that holds its old or its new state, if they have readers.
    pub(super) fn touched_by(&self, watch: &str, change: &Change) -> Vec<Subject> {
        let Some(watch) = self.0.get(watch) else {
            return Vec::new();
        };
        let key = change.object().key();
        let mut touched = Vec::new();
        if watch.objects.contains_key(key) {
            touched.push(Subject::Object(key.clone()));
        }
        for namespace in [None, Some(key.namespace().to_owned())] {
            let sets = watch.sets.get(&namespace).into_iter();
            let selectors = sets.flat_map(|sets| sets.matching(change));
            touched.extend(selectors.map(|labels| Subject::Set(namespace.clone(), labels.clone())));
        }
        touched
    }
}

fn edit_entry<T: Eq + Hash, V>(
    map: &mut HashMap<T, HashSet<V>>,
    name: &T,
    change: impl FnOnce(&mut HashSet<V>),
) {
    if let Some(members) = map.get_mut(name) {
        change(members);
        if members.is_empty() {
            map.remove(name);
        }
    }
}

/// The hash of a label's name, or of its name and value. A collision only costs one more match.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct LabelHash(u64);

impl LabelHash {
    /// For selectors that an object without labels can match.
    const NO_LABEL: Self = Self(0);

    fn new(name: &str, value: Option<&str>) -> Self {
        let mut hasher = DefaultHasher::new();
        (name, value).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// The listed sets of one namespace. Each key often has a selector of its own, so selectors are
/// indexed by one of the labels that they require.
#[derive(Default)]
struct Sets {
    by_selector: HashMap<Arc<LabelSelector>, SetReaders>,
    by_label: HashMap<LabelHash, HashSet<Arc<LabelSelector>>>,
}

struct SetReaders {
    keys: HashSet<Key>,
    indexed_under: Vec<LabelHash>,
}

impl Sets {
    fn readers_of(&mut self, selector: LabelSelector) -> &mut HashSet<Key> {
        let by_label = &mut self.by_label;
        let entry = self.by_selector.entry(Arc::new(selector));
        let readers = entry.or_insert_with_key(|selector| {
            let indexed_under = rarest_requirement(selector, by_label);
            for label in &indexed_under {
                by_label.entry(*label).or_default().insert(selector.clone());
            }
            SetReaders {
                keys: HashSet::new(),
                indexed_under,
            }
        });
        &mut readers.keys
    }

    fn edit(&mut self, selector: &LabelSelector, change: impl FnOnce(&mut HashSet<Key>)) {
        let Some(readers) = self.by_selector.get_mut(selector) else {
            return;
        };
        change(&mut readers.keys);
        if readers.keys.is_empty() {
            for label in &readers.indexed_under {
                edit_entry(&mut self.by_label, label, |selectors| {
                    selectors.remove(selector);
                });
            }
            self.by_selector.remove(selector);
        }
    }

    fn matching(&self, change: &Change) -> HashSet<&LabelSelector> {
        let labels = change.states().flat_map(|state| state.labels());
        let hashes = labels
            .flat_map(|(name, value)| [None, Some(value)].map(|value| LabelHash::new(name, value)))
            .chain([LabelHash::NO_LABEL]);
        let candidates = hashes.filter_map(|hash| self.by_label.get(&hash)).flatten();
        candidates
            .map(|selector| &**selector)
            .filter(|selector| change.states().any(|state| selector.matches(state)))
            .collect()
    }
}

/// The labels of which a selected object must have one. Of the selector's requirements, this takes
/// the one that the fewest other selectors are indexed under.
fn rarest_requirement(
    selector: &LabelSelector,
    by_label: &HashMap<LabelHash, HashSet<Arc<LabelSelector>>>,
) -> Vec<LabelHash> {
    let hashes_of = |(name, values): (&str, &[String])| match values {
        [] => vec![LabelHash::new(name, None)],
        _ => (values.iter())
            .map(|value| LabelHash::new(name, Some(value)))
            .collect(),
    };
    let others_under = |hashes: &Vec<LabelHash>| -> usize {
        let selectors = hashes.iter().filter_map(|hash| by_label.get(hash));
        selectors.map(HashSet::len).sum()
    };
    let requirements = selector.required_labels().map(hashes_of);
    requirements
        .min_by_key(others_under)
        .unwrap_or_else(|| vec![LabelHash::NO_LABEL])
}
