//! The objects of one informer.
//!
//! Handlers run under the store's lock. So every handler has been told of a state before anyone can
//! read it, and no handler misses a state.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::Instant};

use super::{Object, object::BaseBytes};
use crate::Key;

/// What happened to one object. An object that is replaced under its name is deleted, then added.
#[derive(Clone, Debug)]
pub enum Change {
    /// It entered the cache.
    Added(Arc<Object>),
    /// It changed, or was listed or resynced again unchanged.
    Updated {
        /// Its earlier state.
        old: Arc<Object>,
        /// Its present state.
        new: Arc<Object>,
    },
    /// It left the cache; this is its last known state.
    Deleted(Arc<Object>),
}

impl Change {
    /// The newest known state.
    pub fn object(&self) -> &Arc<Object> {
        match self {
            Self::Added(object) | Self::Updated { new: object, .. } | Self::Deleted(object) => {
                object
            }
        }
    }

    /// The newest known state, then the earlier one if there is one.
    pub fn states(&self) -> impl Iterator<Item = &Arc<Object>> {
        let old = if let Self::Updated { old, .. } = self {
            Some(old)
        } else {
            None
        };
        std::iter::once(self.object()).chain(old)
    }

    /// Whether this is an update that is known to have left the spec alone. After a restore of etcd, a list may bring
    /// another spec or an older status under the same generation.
    pub(crate) fn keeps_generation(&self) -> bool {
        let Self::Updated { old, new } = self else {
            return false;
        };
        new.generation().is_some()
            && old.generation() == new.generation()
            && (!new.is_listed || self.is_repeat())
    }

    /// Whether this is an update in which nothing changed.
    pub(crate) fn is_repeat(&self) -> bool {
        matches!(self, Self::Updated { old, new } if old.same_state(new))
    }
}

/// Is told of each change. A handler must be quick, and must not use the store.
pub trait Handler: Send + Sync {
    /// `routine` is true for the first list, and for an object that is delivered again unchanged.
    fn changed(&self, change: &Change, routine: bool);

    /// The informer has stopped, and its objects are forgotten without a change for each.
    fn emptied(&self) {}
}

/// Why an informer is not following the cluster.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// The API server does not serve the kind.
    #[error("the cluster does not serve this kind; install its CustomResourceDefinition")]
    NotServed,
    /// A list or watch fails.
    #[error("{0}")]
    Failing(String),
}

/// Whether an informer has listed, and what is wrong with it.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct SyncState {
    /// Whether the store has had a complete list, however old.
    pub synced: bool,
    /// What is wrong now.
    pub problem: Option<Problem>,
    /// Whether a list has been forbidden, and none has succeeded since.
    #[doc(hidden)]
    pub forbidden: bool,
    /// Whether objects were left out for lack of memory, and no list has been complete since.
    #[doc(hidden)]
    pub incomplete: bool,
}

/// Objects by key, with one writer.
#[derive(Default)]
pub struct Store {
    contents: RwLock<Contents>,
    /// Signals every change of the contents too.
    state: watch::Sender<SyncState>,
    last_contact: Mutex<Option<Instant>>,
    bases: BaseBytes,
}

#[derive(Default)]
struct Contents {
    objects: BTreeMap<Key, Arc<Object>>,
    version: u64,
    listed: bool,
    handlers: Vec<Arc<dyn Handler>>,
}

impl Contents {
    fn tell(&self, old: Option<Arc<Object>>, new: Option<Arc<Object>>, first_list: bool) {
        let tell = |change: Change| {
            let routine = first_list || change.is_repeat();
            self.handlers
                .iter()
                .for_each(|handler| handler.changed(&change, routine));
        };
        match (old, new) {
            (Some(old), Some(new)) if old.uid() == new.uid() => tell(Change::Updated { old, new }),
            (old, new) => old
                .map(Change::Deleted)
                .into_iter()
                .chain(new.map(Change::Added))
                .for_each(tell),
        }
    }
}

/// Keeps a handler subscribed until it is dropped.
pub struct Subscription {
    store: Weak<Store>,
    handler: Arc<dyn Handler>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(store) = self.store.upgrade() {
            let handlers = &mut store.contents.write().handlers;
            if let Some(position) = handlers
                .iter()
                .position(|handler| Arc::ptr_eq(handler, &self.handler))
            {
                handlers.remove(position);
            }
        }
    }
}

impl Store {
    /// One object.
    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.contents.read().objects.get(key).cloned()
    }

    /// How many objects it holds.
    pub fn len(&self) -> usize {
        self.contents.read().objects.len()
    }

    /// Whether it holds no object.
    pub fn is_empty(&self) -> bool {
        self.contents.read().objects.is_empty()
    }

    /// A snapshot of one namespace, or of all, in key order.
    pub fn list(&self, namespace: Option<&str>) -> Vec<Arc<Object>> {
        let contents = self.contents.read();
        let from_start = contents
            .objects
            .range(Key::new(namespace.unwrap_or(""), "")..);
        let within = from_start
            .take_while(|(key, _)| namespace.is_none_or(|namespace| key.namespace() == namespace));
        within.map(|(_, object)| object.clone()).collect()
    }

    /// Tells `handler` of every later change.
    pub fn subscribe(self: &Arc<Self>, handler: Arc<dyn Handler>) -> Subscription {
        self.contents.write().handlers.push(handler.clone());
        Subscription {
            store: Arc::downgrade(self),
            handler,
        }
    }

    /// Whether the informer has listed, and what is wrong with it.
    pub fn state(&self) -> SyncState {
        self.state.borrow().clone()
    }

    /// Notes that the API server has just answered.
    #[doc(hidden)]
    pub fn note_contact(&self) {
        *self.last_contact.lock() = Some(Instant::now());
    }

    /// When the API server last answered, if it has since the informer started.
    pub fn last_contact(&self) -> Option<Instant> {
        *self.last_contact.lock()
    }

    /// Waits until `condition` holds. It is tested again after each change of contents or state.
    pub async fn wait_until(&self, condition: impl Fn(&Self) -> bool) {
        let mut changes = self.state.subscribe();
        while !condition(self) {
            // Cannot fail: `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    /// Whether the store has seen everything up to a resource version.
    #[doc(hidden)]
    pub fn has_reached(&self, version: u64) -> bool {
        self.contents.read().version >= version
    }

    /// Shares the stored copy if `object` is unchanged, so that a relist does not double memory.
    /// Otherwise it is [packed](Self::pack). `previous` comes before it in its list.
    #[doc(hidden)]
    pub fn share(&self, mut object: Object, previous: Option<&Object>) -> Arc<Object> {
        match (self.get(object.key()), previous) {
            (Some(known), _) if known.same_state(&object) => return known,
            (Some(known), _) => object.pack_like(&known, None),
            (None, Some(previous)) => object.pack_like(previous, Some(&self.bases)),
            (None, None) => {}
        }
        object.is_listed = true;
        Arc::new(object)
    }

    /// Compresses `object` like its earlier state, or else like the object before it.
    #[doc(hidden)]
    pub fn pack(&self, object: &mut Object) {
        let similar = self
            .contents
            .read()
            .objects
            .range(..=object.key())
            .next_back()
            .map(|(_, similar)| similar.clone());
        if let Some(similar) = similar {
            // Its earlier state is always the most alike, so each object would end up as a base.
            let is_new = similar.key() != object.key();
            object.pack_like(&similar, is_new.then_some(&self.bases));
        }
    }

    /// What its compressed objects need beside their own [`Object::memory_bytes`].
    #[doc(hidden)]
    pub fn shared_bytes(&self) -> u64 {
        self.bases.get()
    }

    /// Swaps in a complete list, and reports what vanished.
    pub fn replace(&self, objects: Vec<Arc<Object>>, resource_version: &str) {
        self.swap(objects, resource_version);
        self.state.send_replace(SyncState {
            synced: true,
            problem: None,
            forbidden: false,
            incomplete: false,
        });
    }

    /// Swaps in a list that lacks some new objects and changes, and reports what vanished.
    #[doc(hidden)]
    pub fn replace_partly(&self, objects: Vec<Arc<Object>>) {
        // The mark comes first, because the swap starts syncs.
        self.mark_incomplete();
        self.swap(objects, "");
        self.state.send_modify(|state| state.forbidden = false);
    }

    /// Notes that the store may lack objects which exist, until the next complete list.
    #[doc(hidden)]
    pub fn mark_incomplete(&self) {
        self.state
            .send_if_modified(|state| !std::mem::replace(&mut state.incomplete, true));
    }

    /// Empties the store because its kind is not served.
    #[doc(hidden)]
    pub fn mark_not_served(&self) {
        if self.state().synced {
            self.swap(Vec::new(), "");
        }
        self.state.send_replace(SyncState {
            synced: false,
            problem: Some(Problem::NotServed),
            forbidden: false,
            incomplete: false,
        });
    }

    fn swap(&self, objects: Vec<Arc<Object>>, resource_version: &str) {
        let objects = objects
            .into_iter()
            .map(|object| (object.key().clone(), object))
            .collect();
        let mut contents = self.contents.write();
        let mut previous = std::mem::replace(&mut contents.objects, objects);
        let first_list = !std::mem::replace(&mut contents.listed, true);
        contents.version = resource_version.parse().unwrap_or(0);
        for (key, object) in &contents.objects {
            contents.tell(previous.remove(key), Some(object.clone()), first_list);
        }
        for vanished in previous.into_values() {
            contents.tell(Some(vanished), None, false);
        }
    }

    /// Adds or updates one object.
    pub fn apply(&self, object: Object) {
        let object = Arc::new(object);
        self.edit(object.resource_version(), |contents| {
            let old = contents
                .objects
                .insert(object.key().clone(), object.clone());
            contents.tell(old, Some(object.clone()), false);
        });
    }

    /// Removes one object, given its last state.
    pub fn remove(&self, last_state: Object) {
        let last_state = Arc::new(last_state);
        self.edit(last_state.resource_version(), |contents| {
            if let Some(known) = contents.objects.remove(last_state.key()) {
                // One write can both change and delete an object. Report the change too, for
                // handlers that knew the object by its old owner or labels.
                if known.owner() != last_state.owner() || !known.same_labels(&last_state) {
                    contents.tell(Some(known), Some(last_state.clone()), false);
                }
                contents.tell(Some(last_state.clone()), None, false);
            }
        });
    }

    /// Notes that nothing happened up to a resource version.
    #[doc(hidden)]
    pub fn bookmark(&self, resource_version: &str) {
        self.edit(resource_version, |_| {});
    }

    fn edit(&self, resource_version: &str, change: impl FnOnce(&mut Contents)) {
        let mut contents = self.contents.write();
        contents.version = contents.version.max(resource_version.parse().unwrap_or(0));
        change(&mut contents);
        drop(contents);
        self.state.send_modify(|_| {});
    }

    /// Sets or clears the failure of a list or watch. Returns whether the failure changed.
    #[doc(hidden)]
    pub fn set_failure(&self, failure: Option<String>) -> bool {
        let problem = failure.map(Problem::Failing);
        self.state.send_if_modified(|state| {
            std::mem::replace(&mut state.problem, problem.clone()) != problem
        })
    }

    /// Notes that the API server has forbidden a list. The objects stay, since none is known to be
    /// deleted.
    #[doc(hidden)]
    pub fn mark_forbidden(&self) {
        self.state
            .send_if_modified(|state| !std::mem::replace(&mut state.forbidden, true));
    }

    /// Forgets everything without reporting deletions, because the informer has stopped.
    pub(super) fn reset(&self) {
        let mut contents = self.contents.write();
        let had_objects = !contents.objects.is_empty();
        *contents = Contents {
            handlers: std::mem::take(&mut contents.handlers),
            ..Contents::default()
        };
        if had_objects {
            contents
                .handlers
                .iter()
                .for_each(|handler| handler.emptied());
        }
        drop(contents);
        *self.last_contact.lock() = None;
        self.state.send_replace(SyncState::default());
    }
}
