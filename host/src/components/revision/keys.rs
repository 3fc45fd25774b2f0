//! Tells whether a controller's key stands for an object, and whether that object still exists.

use std::collections::HashSet;

use davit_core::{
    Key,
    cache::Cache,
    guest::declaration::{ControllerDeclaration, TriggerDeclaration, WatchDeclaration},
};

use crate::components::rollout::history::KeyId;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    Exists,
    /// The key need not stand for an object: it is an initial key, the singleton, or a filter's.
    NoObject,
    /// No object has the key. It is that of a deleted object, or one that a filter made up.
    PerhapsDeleted,
    Deleted,
    /// The key's namespace may not be listed, or its object may be missing for lack of memory.
    Unknown,
}

impl Presence {
    pub(crate) fn id_of(self, key: &Key) -> KeyId {
        KeyId::new(key, self == Self::Exists)
    }
}

pub(crate) struct ControllerKeys {
    /// How often the controller retries a key, if it has a limit.
    pub(crate) max_retries: Option<u32>,
    /// Of the declared watches, in order.
    pub(super) caches: Vec<Cache>,
    /// The caches whose objects can have the controller's keys.
    object_caches: Vec<Cache>,
    fixed_keys: HashSet<Key>,
    /// What it means that no object has a key.
    absence: Presence,
}

impl ControllerKeys {
    /// `caches` are those of the declared watches, in order.
    pub(super) fn new(declared: &ControllerDeclaration, caches: &[Cache]) -> Self {
        let has_own_key = |watch: &WatchDeclaration| {
            let mut triggers = watch.triggers.iter();
            triggers.any(|trigger| matches!(trigger, TriggerDeclaration::OwnKey))
        };
        let mut triggers = declared.watches.iter().flat_map(|watch| &watch.triggers);
        let has_filter = triggers.any(|trigger| matches!(trigger, TriggerDeclaration::Filter));
        let absence = match (declared.watches.iter().any(has_own_key), has_filter) {
            (true, false) => Presence::Deleted,
            (true, true) => Presence::PerhapsDeleted,
            (false, _) => Presence::NoObject,
        };
        // A child with its owner's name may outlive the owner.
        let watches = declared.watches.iter().zip(caches);
        let own = watches.filter(|(watch, _)| absence == Presence::NoObject || has_own_key(watch));
        let initial_keys = declared.initial_keys.iter();
        let initial_keys = initial_keys.map(|key| Key::new(&key.namespace, &key.name));
        Self {
            max_retries: declared.max_retries,
            caches: caches.to_vec(),
            object_caches: own.map(|(_, cache)| cache.clone()).collect(),
            fixed_keys: initial_keys.chain([Key::singleton()]).collect(),
            absence,
        }
    }

    pub(crate) fn presence(&self, key: &Key) -> Presence {
        let is_forbidden = |cache: &Cache| cache.check_readable(Some(key.namespace())).is_err();
        let is_incomplete = |cache: &Cache| cache.check_complete(Some(key.namespace())).is_err();
        if self.object_caches.iter().any(is_forbidden) {
            Presence::Unknown
        } else if self
            .object_caches
            .iter()
            .any(|cache| cache.get(key).is_some())
        {
            Presence::Exists
        } else if self.fixed_keys.contains(key) || self.absence == Presence::NoObject {
            Presence::NoObject
        } else if self.object_caches.iter().any(is_incomplete) {
            Presence::Unknown
        } else {
            self.absence
        }
    }

    pub(crate) fn has_stale_cache(&self) -> bool {
        self.caches.iter().any(Cache::is_stale)
    }
}

#[cfg(test)]
mod tests {
    use davit_core::cache::{Informer, Target};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_key_that_an_incomplete_cache_lacks_is_not_taken_for_deleted() {
        let nodes =
            json!({"version": "v1", "kind": "Node", "plural": "nodes", "namespaced": false});
        let watch = json!({"name": "nodes", "resource": nodes, "triggers": ["ownKey"]});
        let declared: ControllerDeclaration =
            serde_json::from_value(json!({"name": "main", "watches": [watch]})).unwrap();
        let target = Target::new(declared.watches[0].resource.clone());
        let informer = Informer::new(target, tokio::runtime::Handle::current(), |_| async {});
        let keys = ControllerKeys::new(&declared, &[Cache::from(informer.clone())]);
        let key = Key::new("", "a");

        informer.store().replace_partly(Vec::new());
        assert!(keys.presence(&key) == Presence::Unknown);
        informer.store().replace(Vec::new(), "1");
        assert!(keys.presence(&key) == Presence::Deleted);
    }
}
