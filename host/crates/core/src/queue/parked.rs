//! The latest keys that were queued for shards which other replicas hold.
//!
//! A replica that gains a shard finds most of its keys in the caches. It does not find those of
//! objects that were deleted during the hand-over, so it queues these too.

use std::collections::HashMap;

use super::Cause;
use crate::Key;

/// At least this many bytes of the latest keys are kept, and at most twice as many.
const GENERATION_BYTES: usize = 1 << 20;
/// About what a key's allocations and its entry in the table take.
const BYTES_PER_KEY: usize = 100;

#[derive(Default)]
pub(super) struct ParkedKeys {
    newer: HashMap<Key, Cause>,
    newer_bytes: usize,
    older: HashMap<Key, Cause>,
}

impl ParkedKeys {
    pub(super) fn add(&mut self, key: Key, cause: Cause) {
        if self.newer_bytes >= GENERATION_BYTES {
            (self.older, self.newer_bytes) = (std::mem::take(&mut self.newer), 0);
        }
        let bytes = BYTES_PER_KEY + key.namespace().len() + key.name().len();
        if self.newer.insert(key, cause).is_none() {
            self.newer_bytes += bytes;
        }
    }

    /// Removes and returns the keys that `is_wanted` accepts.
    pub(super) fn take(&mut self, is_wanted: impl Fn(&Key) -> bool) -> Vec<(Key, Cause)> {
        let older = self.older.extract_if(|key, _| is_wanted(key));
        older
            .chain(self.newer.extract_if(|key, _| is_wanted(key)))
            .collect()
    }
}
