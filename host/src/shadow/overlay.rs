//! What one sync has written so far. Dry runs do not see each other, so the sync's later calls are
//! answered from here.

use std::{collections::BTreeMap, sync::Arc};

use davit_core::{ResourceType, guest::imports::Request};
use serde_json::Value;

use super::{change::comparable, estimate};

/// An object, in whichever version.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct ObjectId {
    /// As `plural.group`.
    pub(super) resource: String,
    pub(super) namespace: String,
    pub(super) name: String,
    /// An object's Scale has a shape of its own, so it is kept apart.
    pub(super) is_scale: bool,
}

impl ObjectId {
    pub(super) fn of(request: &Request) -> Self {
        Self::named(request, request.object_name())
    }

    pub(super) fn named(request: &Request, name: &str) -> Self {
        Self {
            resource: request.resource().to_string(),
            namespace: request.namespace().into(),
            name: name.into(),
            is_scale: request.subresource() == "scale",
        }
    }
}

/// An object that a sync has changed.
#[derive(Clone)]
pub(super) struct Written {
    pub(super) resource: ResourceType,
    /// As the cluster has it.
    pub(super) before: Option<Arc<Value>>,
    /// What a read would return now.
    pub(super) current: Option<Arc<Value>>,
    /// Whether `before` was deleted, even if finalizers keep it or the name is in use again.
    pub(super) is_deleted: bool,
    pub(super) is_estimate: bool,
}

impl Written {
    /// The object that is meant to stay.
    pub(super) fn after(&self) -> Option<&Value> {
        let is_going = |object: &&Value| self.is_deleted && estimate::is_being_deleted(object);
        self.current.as_deref().filter(|object| !is_going(object))
    }
}

#[derive(Default)]
pub(super) struct Overlay(BTreeMap<ObjectId, Written>);

impl Overlay {
    pub(super) fn get(&self, id: &ObjectId) -> Option<&Written> {
        self.0.get(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&ObjectId, &Written)> {
        self.0.iter()
    }

    /// The objects that the sync has created.
    pub(super) fn created(&self) -> impl Iterator<Item = &ObjectId> {
        let is_new = |written: &Written| written.before.is_none() && written.current.is_some();
        self.iter()
            .filter(move |(_, written)| is_new(written))
            .map(|(id, _)| id)
    }

    /// Notes that a write has made `to` of `from`, and gives `to` a new version if they differ.
    pub(super) fn note(
        &mut self,
        id: ObjectId,
        resource: &ResourceType,
        from: Option<Arc<Value>>,
        to: &mut Option<Value>,
        is_estimate: bool,
    ) {
        if from.as_deref().map(comparable) == to.as_ref().map(comparable) {
            return;
        }
        let is_live = |object: &Value| !estimate::is_being_deleted(object);
        let deletes = from.as_deref().is_some_and(is_live) && !to.as_ref().is_some_and(is_live);
        if let Some(object) = to {
            let version = from.as_deref().and_then(version_of);
            let next = version.and_then(|text| text.parse::<u64>().ok()?.checked_add(1));
            estimate::set_metadata(
                object,
                "resourceVersion",
                next.unwrap_or(1).to_string().into(),
            );
        }
        let written = self.0.entry(id).or_insert_with(|| Written {
            resource: resource.clone(),
            before: from,
            current: None,
            is_deleted: false,
            is_estimate: false,
        });
        written.current = to.clone().map(Arc::new);
        written.is_deleted |= deletes && written.before.is_some();
        written.is_estimate |= is_estimate;
    }
}

pub(super) fn version_of(object: &Value) -> Option<&str> {
    let version = object["metadata"]["resourceVersion"].as_str();
    version.filter(|version| !version.is_empty())
}
