//! Objects to and from bytes.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Error, Key, Result};

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(value)?)
}

/// Goes through bytes, so that a guest carries one serializer for each type instead of two.
pub(crate) fn tree(value: &impl Serialize) -> Result<Value> {
    Ok(serde_json::from_slice(&encode(value)?)?)
}

/// Decodes JSON. An error names the field that could not be decoded.
pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    // Tracking the path allocates for every field, so track only in a second attempt, after a
    // failure.
    serde_json::from_slice(json).map_err(|plain| {
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(
            json,
        )) {
            Err(error) => explain(&error.path().to_string(), &plain),
            Ok(_) => plain.into(),
        }
    })
}

fn explain(path: &str, error: &serde_json::Error) -> Error {
    // Leave out the line and column, because the user never sees the JSON text.
    let message = error.to_string();
    let message = message
        .rsplit_once(" at line ")
        .map_or(message.as_str(), |(message, _)| message);
    Error::new(if path == "." {
        message.into()
    } else {
        format!("at `{path}`: {message}")
    })
}

/// Like [`decode`], but an error also names the object.
pub(crate) fn decode_object<T: DeserializeOwned>(kind: &str, json: &[u8]) -> Result<T> {
    decode(json).map_err(|error| name_object(error, kind, json))
}

fn name_object(error: Error, kind: &str, json: &[u8]) -> Error {
    let key = key_of(&serde_json::from_slice(json).unwrap_or_default());
    error.context(format_args!("{kind} {key} does not fit its Rust type"))
}

pub(crate) fn key_of(object: &Value) -> Key {
    let text = |field| object["metadata"][field].as_str().unwrap_or_default();
    Key::new(text("namespace"), text("name"))
}

/// The merge patch that turns `old` into `new`; none if they are equal.
pub(crate) fn diff(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let mut patch = Map::new();
    for name in new
        .keys()
        .chain(old.keys().filter(|name| !new.contains_key(*name)))
    {
        let [old, new] = [old, new].map(|fields| fields.get(name).unwrap_or(&Value::Null));
        if let Some(change) = diff(old, new) {
            patch.insert(name.clone(), change);
        }
    }
    (!patch.is_empty()).then(|| patch.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_diff_holds_only_what_changed() {
        let old = json!({"same": 1, "gone": 2, "map": {"a": 1, "b": 2}, "list": [1]});
        let new = json!({"same": 1, "added": {"c": 3}, "map": {"a": 1, "b": 3}, "list": [1, 2]});
        assert_eq!(
            diff(&old, &new),
            Some(json!({"gone": null, "added": {"c": 3}, "map": {"b": 3}, "list": [1, 2]}))
        );
        assert_eq!(diff(&old, &old), None);
        assert_eq!(diff(&json!({}), &json!({"unset": null})), None);
    }
}
