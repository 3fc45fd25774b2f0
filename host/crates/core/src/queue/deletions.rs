//! The queued deletions that a shard waits for before it is handed over.

use std::collections::HashMap;

use super::Cause;
use crate::{
    Key,
    shards::{DeletionGuard, Shards},
};

pub(crate) const DELETED: Cause = "deleted";

#[derive(Default)]
pub(super) struct Deletions(HashMap<Key, Deletion>);

struct Deletion {
    _guard: DeletionGuard,
    /// Whether a sync has begun since the latest deletion.
    has_begun: bool,
}

impl Deletions {
    pub(super) fn add(&mut self, key: &Key, shards: &Shards) {
        if let Some(_guard) = shards.await_deletion(key) {
            let has_begun = false;
            self.0.insert(key.clone(), Deletion { _guard, has_begun });
        }
    }

    pub(super) fn sync_began(&mut self, key: &Key) {
        if let Some(deletion) = self.0.get_mut(key) {
            deletion.has_begun = true;
        }
    }

    /// `is_queued` says whether the key gets another sync at once.
    pub(super) fn sync_succeeded(&mut self, key: &Key, is_queued: bool) {
        if self
            .0
            .get(key)
            .is_some_and(|deletion| deletion.has_begun || !is_queued)
        {
            self.0.remove(key);
        }
    }

    /// Forgets the keys of lost shards, and says so.
    pub(super) fn retain(&mut self, is_held: impl Fn(&Key) -> bool) {
        let lost: Vec<_> = self.0.extract_if(|key, _| !is_held(key)).collect();
        if let Some((key, _)) = lost.first() {
            tracing::warn!(
                keys = lost.len(),
                such_as = %key,
                "shards have moved with deletions that were not synced; their next owner syncs only those that it saw too"
            );
        }
    }
}
