//! Whether the version that a patch returned was caused by that patch.
//!
//! A patch that changes nothing is answered with the object as it is. If somebody else has just
//! edited it, and the cache does not show that yet, their version looks like ours. Only the
//! content can tell: the patch must account for everything that differs from the state before.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::cache::Object;

/// A sync keeps this many updates. If a patch is dropped, its result counts as somebody else's.
const MAX_UPDATES: usize = 32;

/// One write to an object that was cached.
pub(super) struct Update {
    pub(super) before: Arc<Object>,
    pub(super) after: Arc<Object>,
    /// Whether `before` holds nothing but metadata.
    pub(super) metadata_only: bool,
    pub(super) patch: Option<Bytes>,
}

/// The updates of one sync. They are only decoded if it fails.
#[derive(Default)]
pub(super) struct Updates {
    kept: Vec<Update>,
    lost_a_patch: bool,
}

impl Updates {
    pub(super) fn push(&mut self, update: Update) {
        if self.kept.len() >= MAX_UPDATES {
            self.lost_a_patch |= self.kept.remove(0).patch.is_some();
        }
        self.kept.push(update);
    }

    pub(super) fn last(&self) -> Option<&Update> {
        self.kept.last()
    }

    /// Whether one of the returned versions may be somebody else's.
    pub(super) fn may_be_foreign(&self) -> bool {
        self.lost_a_patch
            || self.kept.iter().enumerate().any(|(position, update)| {
                // The cache may not have shown this sync's earlier write to the same object.
                let earlier = self.kept[..position]
                    .iter()
                    .rfind(|earlier| earlier.after.uid() == update.after.uid());
                !update.follows_from(earlier.map_or(&update.before, |earlier| &earlier.after))
            })
    }
}

impl Update {
    fn follows_from(&self, before: &Object) -> bool {
        let Some(patch) = &self.patch else {
            return true;
        };
        let patch = match serde_json::from_slice(patch) {
            Ok(Value::Array(operations)) => as_merge_patch(&operations),
            Ok(patch) => patch,
            Err(_) => return false,
        };
        // The server has checked that the sync knew the state before.
        if patch["metadata"]["resourceVersion"].is_string() {
            return true;
        }
        let [before, after] = [before, &*self.after].map(|object| {
            let mut tree: Value = object.decode().unwrap_or_default();
            if let Some(metadata) = tree.get_mut("metadata").and_then(Value::as_object_mut) {
                metadata.retain(|name, _| {
                    !["resourceVersion", "generation", "managedFields"].contains(&&**name)
                });
            }
            if self.metadata_only {
                json!({"metadata": tree["metadata"]})
            } else {
                tree
            }
        });
        explains(&patch, &before, &after)
    }
}

/// The fields that a JSON patch sets or removes.
fn as_merge_patch(operations: &[Value]) -> Value {
    /// Deeper parts of a path are ignored, as a tree that deep could not be dropped safely.
    const MAX_DEPTH: usize = 64;
    let mut patch = json!({});
    for operation in operations.iter().filter(|operation| {
        operation["op"] != "test" || operation["path"] == "/metadata/resourceVersion"
    }) {
        let names = operation["path"]
            .as_str()
            .unwrap_or_default()
            .split('/')
            .skip(1)
            .take(MAX_DEPTH);
        let place = names.fold(&mut patch, |place, name| {
            if !place.is_object() {
                *place = json!({});
            }
            &mut place[name.replace("~1", "/").replace("~0", "~")]
        });
        *place = operation["value"].clone();
    }
    patch
}

/// Whether `patch` asks for a change wherever the two states differ.
fn explains(patch: &Value, before: &Value, after: &Value) -> bool {
    if before == after {
        return true;
    }
    let is_map = |value: &Value| value.is_object() || value.is_null();
    if !(patch.is_object() && is_map(before) && is_map(after)) {
        return !holds(before, patch);
    }
    let mut names = [before, after]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|fields| fields.keys());
    names.all(|name| {
        before[name] == after[name]
            || patch
                .get(name)
                .is_some_and(|part| explains(part, &before[name], &after[name]))
    })
}

/// Whether `state` has all that `wanted` asks for, perhaps beside defaults and other people's
/// items.
fn holds(state: &Value, wanted: &Value) -> bool {
    match (state, wanted) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .all(|(name, field)| holds(&state[name], field)),
        (Value::Array(items), Value::Array(wanted)) => wanted
            .iter()
            .all(|wanted| items.iter().any(|item| holds(item, wanted))),
        _ => state == wanted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::fixtures::config_maps;

    fn update(before: &Value, patch: &Value, after: &Value) -> Update {
        let [before, after] = [("1", before), ("2", after)].map(|(version, spec)| {
            let object =
                json!({"metadata": {"uid": "u", "resourceVersion": version}, "spec": spec});
            Arc::new(Object::parse(object.to_string().as_bytes(), &config_maps(), false).unwrap())
        });
        Update {
            before,
            after,
            metadata_only: false,
            patch: Some(patch.to_string().into()),
        }
    }

    fn may_be_foreign(updates: impl IntoIterator<Item = Update>) -> bool {
        let mut all = Updates::default();
        updates.into_iter().for_each(|update| all.push(update));
        all.may_be_foreign()
    }

    #[test]
    fn a_version_is_a_patchs_own_only_if_the_patch_accounts_for_every_change() {
        let before = json!({"a": 1, "b": 1, "list": [{"name": "x", "default": 1}]});
        let set_a = |value: Value| json!({"spec": {"a": value}});
        let list = |name: &str| json!({"spec": {"list": [{"name": name}]}});
        let longer = json!([{"name": "x", "default": 1}, {"name": "y"}]);
        for (patch, changes, foreign) in [
            (set_a(json!(2)), json!({"a": 2}), false),
            (set_a(json!(null)), json!({"a": null}), false),
            (set_a(json!(1)), json!({"b": 2}), true),
            (set_a(json!(2)), json!({"a": 2, "b": 2}), true),
            (list("y"), json!({"list": longer}), false),
            (list("x"), json!({"list": longer}), true),
            (
                json!([{"op": "replace", "path": "/spec/a", "value": 2}]),
                json!({"a": 2}),
                false,
            ),
            (
                json!([{"op": "add", "path": "/spec/list/-", "value": {}}]),
                json!({"list": longer}),
                false,
            ),
            (
                json!([{"op": "replace", "path": "/spec/a", "value": 1}]),
                json!({"b": 2}),
                true,
            ),
            (
                json!({"metadata": {"resourceVersion": "2"}}),
                json!({"b": 2}),
                false,
            ),
            (
                json!([7, {"path": "/".repeat(1 << 20)}]),
                json!({"b": 2}),
                true,
            ),
        ] {
            let mut after = before.clone();
            after
                .as_object_mut()
                .unwrap()
                .extend(changes.as_object().unwrap().clone());
            assert_eq!(
                may_be_foreign([update(&before, &patch, &after)]),
                foreign,
                "{:.200}",
                patch.to_string()
            );
        }
    }

    #[test]
    fn a_second_patch_counts_from_the_first_and_too_many_may_be_foreign() {
        let first = || update(&json!({}), &json!({"spec": {"a": 1}}), &json!({"a": 1}));
        assert!(!may_be_foreign([
            first(),
            update(
                &json!({}),
                &json!({"spec": {"b": 1}}),
                &json!({"a": 1, "b": 1})
            )
        ]));
        assert!(!may_be_foreign((0..MAX_UPDATES).map(|_| first())));
        assert!(may_be_foreign((0..=MAX_UPDATES).map(|_| first())));
    }
}
