//! Keeps the fields that a Rust type lacks, in writes that replace a list or a whole object.
//!
//! Decoding drops such fields. Before the write, the object's original JSON is looked up again, and
//! what the type dropped is put back.

mod pairing;
#[cfg(test)]
mod tests;

use std::{any::TypeId, collections::VecDeque};

use serde::Deserialize;
use serde_json::Value;

use crate::{Api, Object, ObjectExt, Result, json};

const MAX_RESPONSE_BYTES: usize = 4 << 20;

/// The objects that the API server most recently returned to one call, with their Rust types.
#[derive(Default)]
pub(crate) struct Responses {
    objects: VecDeque<(TypeId, Vec<u8>)>,
    bytes: usize,
}

impl Responses {
    pub(crate) fn remember<T: Object>(&mut self, json: Vec<u8>) {
        self.bytes += json.len();
        self.objects.push_back((TypeId::of::<T>(), json));
        while self.bytes > MAX_RESPONSE_BYTES
            && let Some((_, oldest)) = self.objects.pop_front()
        {
            self.bytes -= oldest.len();
        }
    }

    fn find<T: Object>(&self, object: &T) -> Option<Vec<u8>> {
        self.objects
            .iter()
            .rev()
            .find(|(type_, json)| *type_ == TypeId::of::<T>() && is_version_of(json, object))
            .map(|(_, json)| json.clone())
    }
}

/// Whether `json` has the UID and the version of `object`.
fn is_version_of(json: &[u8], object: &impl Object) -> bool {
    #[derive(Deserialize)]
    struct Head {
        metadata: Version,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Version {
        uid: Option<String>,
        resource_version: Option<String>,
    }
    let wanted = object.meta();
    serde_json::from_slice(json).is_ok_and(|Head { metadata }| {
        metadata.uid == wanted.uid && metadata.resource_version == wanted.resource_version
    })
}

/// One version of an object.
pub(crate) struct Original {
    /// As the API server stores it.
    stored: Value,
    /// After a round trip through its Rust type.
    typed: Value,
}

impl Original {
    pub(crate) fn new<T: Object>(json: &[u8]) -> Result<Self> {
        Ok(Self {
            stored: serde_json::from_slice(json)?,
            typed: json::tree(&json::decode::<T>(json)?)?,
        })
    }

    pub(crate) fn of_both(stored: &[u8], typed: &[u8]) -> Result<Self> {
        Ok(Self {
            stored: serde_json::from_slice(stored)?,
            typed: serde_json::from_slice(typed)?,
        })
    }

    /// The stored object, with only the changes that lead from the typed object to `edited`.
    pub(crate) fn rebase(self, edited: Value) -> Value {
        rebase(self.stored, &self.typed, edited)
    }

    /// Adds what the Rust type dropped to `edited`, a later state of the typed object.
    pub(crate) fn restore(&self, edited: &mut Value) {
        restore(&self.stored, &self.typed, edited);
    }
}

impl<T: Object> Api<'_, T> {
    /// Looks for the version of `object` among this call's responses, and then in the caches.
    pub(crate) fn find_original(&self, object: &T) -> Result<Option<Original>> {
        if object.meta().resource_version.is_none() {
            return Ok(None);
        }
        let cached = || {
            let watches = self.cx.controller.watches.iter();
            watches
                .filter(|_| matches!(self.subresource.as_str(), "" | "status"))
                .filter(|watch| watch.resource == self.kind)
                .filter(|watch| !watch.metadata_only || T::metadata_api())
                // A watch that cannot be read is not where the object came from.
                .filter_map(|watch| self.cx.host.cache_get(&watch.name, &object.key()).ok()?)
                .find(|json| is_version_of(json, object))
        };
        let found = self.cx.responses.borrow().find(object).or_else(cached);
        found.map(|json| Original::new::<T>(&json)).transpose()
    }
}

/// Whether the merge patch replaces a list of `old` that could hold unknown fields.
pub(crate) fn replaces_objects_in_list(old: &Value, patch: &Value) -> bool {
    match (old, patch) {
        (Value::Object(old), Value::Object(patch)) => patch.iter().any(|(name, patch)| {
            old.get(name)
                .is_some_and(|old| replaces_objects_in_list(old, patch))
        }),
        (Value::Array(old), Value::Array(_)) => {
            old.iter().any(|item| item.is_object() || item.is_array())
        }
        _ => false,
    }
}

/// Unlike [`restore`], this leaves out what decoding has added, such as defaults and nulls.
fn rebase(stored: Value, typed: &Value, edited: Value) -> Value {
    if *typed == edited {
        return stored;
    }
    match (stored, edited) {
        (Value::Object(mut stored), Value::Object(edited)) => {
            stored.retain(|name, _| {
                typed[name].is_null() || !edited.get(name).is_none_or(Value::is_null)
            });
            for (name, edited) in edited {
                if typed[&name] != edited && !edited.is_null() {
                    let field = stored.entry(&name).or_insert(Value::Null);
                    *field = rebase(field.take(), &typed[&name], edited);
                }
            }
            stored.into()
        }
        (Value::Array(stored), Value::Array(edited)) => {
            let typed = typed.as_array().map_or(&[][..], Vec::as_slice);
            let (stored_places, typed_places) = (
                pairing::pair_decoded(&stored, typed),
                pairing::pair(typed, &edited),
            );
            let item = |(edited, typed_place): (Value, Option<usize>)| match typed_place
                .and_then(|place| Some((stored_places[place]?, place)))
            {
                Some((stored_place, place)) => {
                    rebase(stored[stored_place].clone(), &typed[place], edited)
                }
                None => edited,
            };
            edited.into_iter().zip(typed_places).map(item).collect()
        }
        (_, edited) => edited,
    }
}

fn restore(stored: &Value, typed: &Value, edited: &mut Value) {
    if stored == typed {
        return;
    }
    match (stored, edited) {
        (Value::Object(stored), Value::Object(edited)) => {
            for (name, stored) in stored {
                match (typed.get(name), edited.get_mut(name)) {
                    (None, None) => _ = edited.insert(name.clone(), stored.clone()),
                    // The edit removed the field.
                    (Some(_), None) => {}
                    (Some(typed), Some(edited)) => restore(stored, typed, edited),
                    // A type may leave out a map of which it knows no field.
                    (None, Some(edited)) if edited.is_object() => {
                        restore(stored, &Value::Null, edited)
                    }
                    (None, Some(_)) => {}
                }
            }
        }
        (Value::Array(stored), Value::Array(edited)) => {
            let typed = typed.as_array().map_or(&[][..], Vec::as_slice);
            let stored_places = pairing::pair_decoded(stored, typed);
            let typed_places = pairing::pair(typed, edited);
            for (edited, typed_place) in edited.iter_mut().zip(typed_places) {
                if let Some(typed_place) = typed_place
                    && let Some(stored_place) = stored_places[typed_place]
                {
                    restore(&stored[stored_place], &typed[typed_place], edited);
                }
            }
        }
        // The type changed a value that the edit left alone, such as an unknown case of an enum.
        (stored, edited) if typed == edited && !stored.is_null() => *edited = stored.clone(),
        _ => {}
    }
}
