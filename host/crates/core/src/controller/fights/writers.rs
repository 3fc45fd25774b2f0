//! Finds the name of the other writer in a fight.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{
    WINDOW,
    fields::{Field, FieldChange, Step, hash_of},
};
use crate::{Key, ResourceType, text::quoted};

const MAX_RECENT_CHANGES: usize = 4096;
/// The time that the other writer gets to revert the field again, and so become its manager.
const REVERT_DELAY: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_secs(3);

type ReadMetadata = dyn Fn(ResourceType, Key) -> BoxFuture<'static, Option<Value>> + Send + Sync;

/// Knows who writes which fields. The controllers of one host share this.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct Writers {
    /// The controllers of one host often have the same field manager, so their names are kept here.
    recent: Arc<Mutex<VecDeque<RecentChange>>>,
    read_metadata: Option<Arc<ReadMetadata>>,
}

struct RecentChange {
    field: u64,
    controller: String,
    key: Key,
    at: Instant,
}

impl Writers {
    /// `read_metadata` returns an object's `metadata` from the API server. Caches will not do, as
    /// they drop `managedFields`.
    pub fn new<F>(read_metadata: impl Fn(ResourceType, Key) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Option<Value>> + Send + 'static,
    {
        Self {
            recent: Arc::default(),
            read_metadata: Some(Arc::new(move |resource, key| {
                read_metadata(resource, key).boxed()
            })),
        }
    }

    pub(super) fn note<'a>(
        &self,
        controller: &str,
        key: &Key,
        fields: impl Iterator<Item = &'a Field>,
    ) {
        let (mut recent, now) = (self.recent.lock(), Instant::now());
        recent.extend(fields.map(|field| RecentChange {
            field: hash_of(field),
            controller: controller.into(),
            key: key.clone(),
            at: now,
        }));
        while recent.len() > MAX_RECENT_CHANGES
            || (recent.front()).is_some_and(|oldest| now - oldest.at > WINDOW)
        {
            recent.pop_front();
        }
    }

    /// Describes who else writes the field that `key` of `controller` has just changed.
    pub(super) async fn other_than(
        &self,
        controller: &str,
        key: &Key,
        change: &FieldChange,
    ) -> String {
        if let Some(neighbour) = self.in_this_host(controller, key, &change.field) {
            return neighbour;
        }
        let managers = self.field_managers(change).await.unwrap_or_default();
        match managers.as_slice() {
            [] => "another writer".into(),
            [manager] => format!("the field manager {manager}"),
            _ => format!("one of the field managers {}", managers.join(", ")),
        }
    }

    fn in_this_host(&self, controller: &str, key: &Key, field: &Field) -> Option<String> {
        let (recent, field) = (self.recent.lock(), hash_of(field));
        let mut same_field = recent.iter().rev().filter(|change| change.field == field);
        let other = same_field.find(|other| other.controller != controller || other.key != *key)?;
        Some(if other.controller == controller {
            format!("its own sync of {}", other.key)
        } else {
            format!("the controller {}", other.controller)
        })
    }

    async fn field_managers(&self, change: &FieldChange) -> Option<Vec<String>> {
        let (read, field) = (self.read_metadata.as_ref()?, &change.field);
        sleep(REVERT_DELAY).await;
        let metadata = read(field.resource.clone(), field.object.clone());
        let metadata = timeout(READ_TIMEOUT, metadata).await.ok()??;
        if metadata["resourceVersion"].as_str() == change.version.as_deref() {
            return None;
        }
        let entries = metadata["managedFields"].as_array()?.iter();
        let depths: Vec<_> = entries
            .filter_map(|entry| {
                let depth = managed_depth(&entry["fieldsV1"], &field.steps)?;
                Some((depth, entry["manager"].as_str()?))
            })
            .collect();
        // Whoever made a map stays its manager after others have taken over all its members.
        let deepest = depths.iter().map(|(depth, _)| depth).max()?;
        let managers = depths.iter().filter(|(depth, _)| depth == deepest);
        Some(managers.map(|(_, name)| quoted(name)).collect())
    }
}

/// The number of steps to the field, or to a list or map around it that is managed as a whole, if
/// a manager's `fieldsV1` hold either. Items are not told apart, as `fieldsV1` name them by their
/// keys and not by position.
fn managed_depth(fields: &Value, steps: &[Step]) -> Option<usize> {
    let members = fields.as_object()?;
    let below = match steps {
        [] => return Some(0),
        _ if members.is_empty() => return Some(0),
        [Step::Member(name), rest @ ..] => managed_depth(&fields[format!("f:{name}")], rest),
        [Step::Item(_), rest @ ..] => (members.iter())
            .filter(|(name, _)| *name != ".")
            .filter_map(|(_, item)| managed_depth(item, rest))
            .max(),
    };
    Some(below? + 1)
}
