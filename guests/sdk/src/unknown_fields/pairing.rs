//! Finds out which item of an old list each item of a new list came from.
//!
//! A guest has no schema with merge keys, so the items' content decides.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
};

use serde_json::Value;

/// The fields by which Kubernetes usually names the items of a list. The first that an item has
/// counts.
const ID_FIELDS: [&str; 6] = ["uid", "mountPath", "name", "type", "key", "id"];

fn id(item: &Value) -> Option<(&'static str, &Value)> {
    ID_FIELDS
        .into_iter()
        .find_map(|field| Some((field, item.get(field).filter(|value| !value.is_null())?)))
}

fn ids_differ(old: &Value, new: &Value) -> bool {
    id(new).is_some_and(|(field, value)| {
        old.get(field)
            .is_some_and(|old| !old.is_null() && old != value)
    })
}

/// Whether the items have several fields, and only one of them differs.
fn is_renamed(old: &Value, new: &Value) -> bool {
    let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else {
        return false;
    };
    let changed = new
        .iter()
        .filter(|(name, value)| old.get(*name) != Some(value));
    old.len() > 1 && old.len() == new.len() && changed.count() == 1
}

/// Each value within `value`, as `PATH=VALUE`.
fn leaves(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, value)| leaves(value, &format!("{path}.{name}")))
            .collect(),
        _ => vec![format!("{path}={value}")],
    }
}

/// Like [`pair`], for a list and its decoded form. Most types keep the order.
pub(super) fn pair_decoded(stored: &[Value], typed: &[Value]) -> Vec<Option<usize>> {
    let mut items = stored.iter().zip(typed);
    if stored.len() == typed.len() && items.all(|(stored, typed)| !ids_differ(stored, typed)) {
        (0..typed.len()).map(Some).collect()
    } else {
        pair(stored, typed)
    }
}

/// For each item of `new`, its place in `old`, or `None` if the item was added.
pub(super) fn pair(old: &[Value], new: &[Value]) -> Vec<Option<usize>> {
    let mut places_of_item = BTreeMap::<_, VecDeque<_>>::new();
    // `None` for a leaf that several items have, since such a leaf tells nothing.
    let mut place_of_leaf = BTreeMap::new();
    for (place, item) in old.iter().enumerate() {
        let places = places_of_item.entry(item.to_string()).or_default();
        places.push_back(place);
        for leaf in leaves(item, "") {
            let entry = place_of_leaf.entry(leaf);
            entry.and_modify(|only| *only = None).or_insert(Some(place));
        }
    }
    let mut pairs: Vec<_> = new
        .iter()
        .map(|item| places_of_item.get_mut(&item.to_string())?.pop_front())
        .collect();

    let mut candidates = vec![];
    for (new_place, item) in new.iter().enumerate() {
        if pairs[new_place].is_some() {
            continue;
        }
        let mut shared_leaves = BTreeMap::new();
        if old.len() == new.len() {
            shared_leaves.insert(new_place, 0);
        }
        for leaf in leaves(item, "") {
            if let Some(Some(old_place)) = place_of_leaf.get(&leaf) {
                *shared_leaves.entry(*old_place).or_insert(0) += 1;
            }
        }
        for (old_place, shared) in shared_leaves {
            let same_id = !ids_differ(&old[old_place], item);
            let same_place = old_place == new_place;
            if same_id || (same_place && is_renamed(&old[old_place], item)) {
                candidates.push((Reverse((same_id, shared, same_place)), new_place, old_place));
            }
        }
    }

    let mut taken = vec![false; old.len()];
    for old_place in pairs.iter().flatten() {
        taken[*old_place] = true;
    }
    candidates.sort_unstable();
    for (_, new_place, old_place) in candidates {
        if pairs[new_place].is_none() && !taken[old_place] {
            (pairs[new_place], taken[old_place]) = (Some(old_place), true);
        }
    }
    pairs
}
