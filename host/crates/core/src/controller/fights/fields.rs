//! The fields that one sync changed. Values are kept as hashes, since they may be secret.

use std::{
    fmt::Write,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde_json::{Value, json};

use crate::{
    Key, ResourceType,
    cache::{Informer, Object},
    controller::WriteOutcome,
};

/// The most objects of one sync, and the most fields of one object, that are compared.
const MAX_OBJECTS: usize = 16;
const MAX_FIELDS: usize = 16;

pub(super) fn hash_of(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone, Hash)]
pub(super) enum Step {
    Member(String),
    Item(usize),
}

/// A place in an object. Without steps, it stands for whether the object exists.
#[derive(Hash)]
pub(super) struct Field {
    pub(super) resource: ResourceType,
    pub(super) object: Key,
    pub(super) steps: Vec<Step>,
}

impl Field {
    /// Such as `spec.containers[0].image`.
    pub(super) fn path(&self) -> String {
        let mut path = String::new();
        for step in &self.steps {
            let _ = match step {
                Step::Member(name) if path.is_empty() => write!(path, "{name}"),
                Step::Member(name) => write!(path, ".{name}"),
                Step::Item(position) => write!(path, "[{position}]"),
            };
        }
        path
    }
}

pub(super) struct FieldChange {
    pub(super) field: Field,
    /// The hash of the new value.
    pub(super) value: u64,
    /// The object's version after the sync, or `None` if the sync deleted the object.
    pub(super) version: Option<String>,
}

/// The state of each written object before a sync's first write, and after its last.
#[derive(Default)]
pub(in crate::controller) struct Edits(Vec<Edit>);

struct Edit {
    resource: ResourceType,
    object: Key,
    before: Option<Arc<Object>>,
    metadata_only: bool,
    /// The version and the JSON.
    after: Option<(String, Vec<u8>)>,
}

impl Edits {
    /// `cached` has each informer that could show the write, and the state that it held before.
    pub(in crate::controller) fn note(
        &mut self,
        key: &Key,
        cached: &[(Arc<Informer>, Option<Arc<Object>>)],
        outcome: &WriteOutcome,
    ) {
        let after = match outcome {
            WriteOutcome::Refused => return,
            WriteOutcome::Removed(_) => None,
            WriteOutcome::Stored(object) => Some(object).filter(|object| !object.is_finalized()),
        };
        let key = after.map_or(key, Object::key);
        let showing = cached.iter().filter(|(informer, before)| {
            before.is_some() || after.is_some_and(|after| informer.target().selects(after))
        });
        let most_complete = showing
            .min_by_key(|(informer, before)| (before.is_none(), informer.target().metadata_only));
        let after = after.map(|after| (after.resource_version().into(), after.to_json().into()));
        let is_same_object = |edit: &&mut Edit| {
            let mut resources = cached
                .iter()
                .map(|(informer, _)| &informer.target().resource);
            edit.object == *key && resources.any(|resource| *resource == edit.resource)
        };
        if let Some(earlier) = self.0.iter_mut().find(is_same_object) {
            earlier.after = after;
        } else if let Some((informer, before)) = most_complete
            && self.0.len() < MAX_OBJECTS
        {
            self.0.push(Edit {
                resource: informer.target().resource.clone(),
                object: key.clone(),
                before: before.clone(),
                metadata_only: informer.target().metadata_only,
                after,
            });
        }
    }

    pub(super) fn changes(&self) -> Vec<FieldChange> {
        self.0.iter().flat_map(Edit::changes).collect()
    }
}

impl Edit {
    fn changes(&self) -> Vec<FieldChange> {
        let mut changed = Vec::new();
        match (&self.before, &self.after) {
            (None, None) => {}
            (Some(before), Some((version, _))) if before.resource_version() == version => {}
            (Some(before), Some((_, after))) => {
                let [before, after] = [&*before.to_json(), after].map(|json| self.content(json));
                compare(&mut Vec::new(), &before, &after, &mut changed);
            }
            (_, after) => changed.push((Vec::new(), after.is_some().into())),
        }
        let change = |(steps, value)| FieldChange {
            field: Field {
                resource: self.resource.clone(),
                object: self.object.clone(),
                steps,
            },
            value,
            version: self.after.as_ref().map(|(version, _)| version.clone()),
        };
        changed.into_iter().map(change).collect()
    }

    /// The part of an object that both states show and that writers choose.
    fn content(&self, json: &[u8]) -> Value {
        let mut tree: Value = serde_json::from_slice(json).unwrap_or_default();
        if let Some(metadata) = tree.get_mut("metadata").and_then(Value::as_object_mut) {
            for name in ["resourceVersion", "generation", "managedFields"] {
                metadata.remove(name);
            }
        }
        if self.metadata_only {
            return json!({"metadata": tree["metadata"]});
        }
        if let Some(members) = tree.as_object_mut() {
            members.remove("apiVersion");
        }
        tree
    }
}

fn compare(
    steps: &mut Vec<Step>,
    before: &Value,
    after: &Value,
    changed: &mut Vec<(Vec<Step>, u64)>,
) {
    if before == after || changed.len() >= MAX_FIELDS {
        return;
    }
    let is_map = |value: &Value| value.is_object() || value.is_null();
    match (before, after) {
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (position, (old, new)) in old.iter().zip(new).enumerate() {
                steps.push(Step::Item(position));
                compare(steps, old, new, changed);
                steps.pop();
            }
        }
        // The server leaves out an empty map, so a missing one is compared member by member too.
        _ if is_map(before) && is_map(after) => {
            let [old, new] = [before, after]
                .map(|value| value.as_object().into_iter().flat_map(|map| map.keys()));
            for name in old.chain(new.filter(|name| before.get(name).is_none())) {
                steps.push(Step::Member(name.clone()));
                compare(steps, &before[name], &after[name], changed);
                steps.pop();
            }
        }
        _ => {
            let value = hash_of(&after.to_string());
            changed.push((steps.clone(), value));
        }
    }
}
