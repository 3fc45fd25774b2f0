//! Which keys a revision has synced cleanly.
//!
//! Only those keys count against the next revision, so an object that would break any code never
//! causes a rollback.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use davit_core::Key;

/// A deletion that no trigger reports leaves its key behind, so old generations are dropped.
const KEYS_PER_GENERATION: usize = 250_000;

/// A hashed key, and whether an object had that key when it was synced.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct KeyId(u64);

impl KeyId {
    pub(crate) fn new(key: &Key, has_object: bool) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(HASHER.hash_one(key) << 1 | u64::from(has_object))
    }

    pub(super) fn has_object(self) -> bool {
        self.0 & 1 == 1
    }

    /// The same key with an object, and without one.
    pub(super) fn variants(self) -> [Self; 2] {
        [Self(self.0 | 1), Self(self.0 & !1)]
    }
}

/// How a sync ended, as far as that says something about the code.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SyncResult {
    Clean,
    /// The guest asked to be requeued, so its work is not done yet.
    Unfinished,
    /// The cluster failed the sync, or a cache was stale.
    ClusterFailed,
    /// The term ended, the host is stopping, or a watchdog stopped the sync.
    Interrupted,
    /// The key's object has been deleted.
    Deleted,
    Failed {
        kind: FailureKind,
        /// The controller, the key and the first line of the error.
        example: String,
    },
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum FailureKind {
    /// A trap or a missed deadline.
    Crash,
    Error,
    /// An error that is not retried.
    Terminal,
}

/// The latest result for each key of one controller.
#[derive(Default)]
pub(crate) struct KeyHistory {
    clean: KeySet,
    failing: KeySet,
}

impl KeyHistory {
    pub(crate) fn note(&mut self, key: KeyId, result: &SyncResult) {
        match result {
            SyncResult::ClusterFailed | SyncResult::Interrupted => self.presume_clean(key),
            SyncResult::Deleted => self.forget(key),
            SyncResult::Clean => {
                self.forget(key);
                self.clean.insert(key);
            }
            // The next revision cannot be expected to finish what this one is waiting for.
            SyncResult::Unfinished | SyncResult::Failed { .. } => {
                self.forget(key);
                self.failing.insert(key);
            }
        }
    }

    fn forget(&mut self, key: KeyId) {
        for variant in key.variants() {
            self.clean.remove(variant);
            self.failing.remove(variant);
        }
    }

    /// Counts a key as clean that the revision had no chance to sync.
    pub(crate) fn presume_clean(&mut self, key: KeyId) {
        if !self.is_failing(key) {
            self.clean.insert(key);
        }
    }

    pub(crate) fn is_clean(&self, key: KeyId) -> bool {
        self.clean.contains(key)
    }

    pub(crate) fn is_failing(&self, key: KeyId) -> bool {
        self.failing.contains(key)
    }

    /// Whether the key had an object at its last sync.
    pub(crate) fn had_object(&self, key: KeyId) -> bool {
        let [with_object, _] = key.variants();
        self.is_clean(with_object) || self.is_failing(with_object)
    }
}

#[derive(Default)]
struct KeySet {
    recent: HashSet<KeyId>,
    older: HashSet<KeyId>,
}

impl KeySet {
    fn insert(&mut self, key: KeyId) {
        if self.recent.len() >= KEYS_PER_GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(key);
    }

    fn remove(&mut self, key: KeyId) {
        self.recent.remove(&key);
        self.older.remove(&key);
    }

    fn contains(&self, key: KeyId) -> bool {
        self.recent.contains(&key) || self.older.contains(&key)
    }
}
