//! The keys that the host would queue for a change.

use std::collections::BTreeMap;

use serde_json::Value;

use super::selector;
use crate::{
    Change, Context, Key, Kind, Result,
    context::Options,
    declare::{Trigger, WatchSpec},
    json,
};

/// One read of a cache.
#[derive(Clone)]
pub(super) enum Read {
    Get(Key),
    List(Options),
}

/// What each key of one controller read in its last sync, with the name of the watch.
pub(super) type Reads = BTreeMap<Key, Vec<(String, Read)>>;

impl Read {
    pub(super) fn covers(&self, watch: &WatchSpec, object: &Value) -> Result<bool> {
        let options = match self {
            Self::Get(key) => return Ok(json::key_of(object) == *key),
            Self::List(options) => options,
        };
        let option = |name| options.get(name).unwrap_or_default();
        let bytes = json::encode(object)?;
        let is_indexed = |(index, value)| {
            watch
                .index(index, &bytes)
                .is_ok_and(|all| all.iter().any(|found| found == value))
        };
        let index = options.get("index").zip(options.get("indexValue"));
        Ok(is_within(option("namespace"), object)
            && selector::matches_labels(option("labelSelector"), object)?
            && index.is_none_or(is_indexed))
    }
}

fn is_within(namespace: &str, object: &Value) -> bool {
    namespace.is_empty() || object["metadata"]["namespace"] == namespace
}

/// The change as the watch sees it. An object that starts or stops matching is added or deleted.
fn selected(watch: &WatchSpec, change: Change<Value>) -> Result<Option<Change<Value>>> {
    let select = |object: Value| -> Result<_> {
        let matches = is_within(watch.namespace.as_deref().unwrap_or_default(), &object)
            && selector::matches_labels(&watch.label_selector, &object)?
            && selector::matches_fields(&watch.field_selector, &object)?;
        Ok(matches.then_some(object))
    };
    Ok(match change {
        Change::Added(new) => select(new)?.map(Change::Added),
        Change::Deleted(old) => select(old)?.map(Change::Deleted),
        Change::Updated(old, new) => match (select(old)?, select(new)?) {
            (Some(old), Some(new)) => Some(Change::Updated(old, new)),
            (old, new) => old.map(Change::Deleted).or(new.map(Change::Added)),
        },
    })
}

fn owner_of(object: &Value, kind: &Kind) -> Option<Key> {
    let references = object["metadata"]["ownerReferences"].as_array()?;
    let owner = references
        .iter()
        .find(|owner| owner["controller"] == true)?;
    let (group, _) = owner["apiVersion"]
        .as_str()?
        .split_once('/')
        .unwrap_or_default();
    let mut key = Key::cluster(owner["name"].as_str()?);
    if kind.namespaced {
        key.namespace = json::key_of(object).namespace;
    }
    (group == kind.group && owner["kind"] == kind.kind).then_some(key)
}

pub(super) fn queued(
    cx: &Context,
    watch: &WatchSpec,
    change: Change<Value>,
    reads: &Reads,
) -> Result<Vec<Key>> {
    let Some(change) = selected(watch, change)? else {
        return Ok(vec![]);
    };
    let (states, is_ignored) = match &change {
        Change::Updated(old, new) => {
            let generation = |object: &Value| object["metadata"]["generation"].as_i64();
            let is_same = generation(new).is_some() && generation(old) == generation(new);
            (vec![old, new], watch.only_generation_changes && is_same)
        }
        _ => (vec![change.object()], false),
    };
    let (mut keys, mut others) = (vec![], vec![]);
    for trigger in &watch.triggers {
        match trigger {
            Trigger::Readers => {
                for (key, reads) in reads {
                    for (_, read) in reads.iter().filter(|(name, _)| *name == watch.name) {
                        for state in &states {
                            others.extend(read.covers(watch, state)?.then(|| key.clone()));
                        }
                    }
                }
            }
            _ if is_ignored => {}
            Trigger::OwnKey => others.push(json::key_of(change.object())),
            Trigger::Singleton => others.push(Key::SINGLETON),
            Trigger::Owner(kind) => {
                others.extend(states.iter().filter_map(|state| owner_of(state, kind)))
            }
            Trigger::Filter => {
                keys = watch.filter(cx, change.clone().try_map(|state| json::encode(&state))?)?
            }
        }
    }
    for key in others {
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    Ok(keys)
}
