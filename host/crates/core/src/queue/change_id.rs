//! Telling the watch event of a sync's own write from other changes.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::cache::Change;

/// Identifies one change of one object. A write and its watch event have the same ID.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct ChangeId(u64);

impl ChangeId {
    /// `resource_version` is `None` for a deletion.
    pub(crate) fn new(uid: &str, resource_version: Option<&str>) -> Self {
        let mut hasher = DefaultHasher::new();
        (uid, resource_version).hash(&mut hasher);
        Self(hasher.finish())
    }

    pub(crate) fn of(change: &Change) -> Self {
        let object = change.object();
        let is_deletion = matches!(change, Change::Deleted(_));
        Self::new(
            object.uid(),
            (!is_deletion).then(|| object.resource_version()),
        )
    }
}
