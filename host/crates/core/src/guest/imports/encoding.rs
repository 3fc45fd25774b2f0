//! How the parts of calls and replies are serialised. JSON brings back every value exactly.

use std::sync::Arc;

use ::bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::{
    ResourceType,
    cache::{LabelSelector, Object, Query},
    event::{Event, EventType, ObjectReference},
    guest::metrics::Sample,
};

/// As the text of `Display` and `FromStr`.
pub(super) mod text {
    use std::{fmt::Display, str::FromStr};

    use super::*;

    pub(crate) fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub(crate) fn deserialize<'de, D, T>(from: D) -> Result<T, D::Error>
    where
        D: Deserializer<'de>,
        T: FromStr<Err: Display>,
    {
        String::deserialize(from)?.parse().map_err(Error::custom)
    }
}

/// As a string if the bytes are UTF-8, so that people can read them; otherwise as base64.
pub(super) mod bytes {
    use std::borrow::Cow;

    use base64::{Engine, engine::general_purpose::STANDARD};

    use super::*;

    #[derive(Deserialize, Serialize)]
    #[serde(untagged)]
    enum Encoded<'a> {
        Text(Cow<'a, str>),
        Binary { base64: String },
    }

    pub(crate) fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        let encoded = match str::from_utf8(bytes) {
            Ok(text) => Encoded::Text(text.into()),
            Err(_) => Encoded::Binary {
                base64: STANDARD.encode(bytes),
            },
        };
        encoded.serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
        Ok(match Encoded::deserialize(from)? {
            Encoded::Text(text) => text.into_owned().into(),
            Encoded::Binary { base64 } => STANDARD.decode(base64).map_err(Error::custom)?.into(),
        })
    }
}

#[derive(Serialize)]
#[serde(transparent)]
struct BorrowedBytes<'a>(#[serde(with = "bytes")] &'a [u8]);

#[derive(Deserialize)]
#[serde(transparent)]
struct OwnedBytes(#[serde(with = "bytes")] Bytes);

pub(super) mod optional_bytes {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(
        bytes: &Option<Bytes>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        bytes.as_deref().map(BorrowedBytes).serialize(to)
    }

    pub(crate) fn deserialize<'de, D>(from: D) -> Result<Option<Bytes>, D::Error>
    where
        D: Deserializer<'de>,
    {
        Ok(Option::deserialize(from)?.map(|OwnedBytes(bytes)| bytes))
    }
}

fn parse_object<E: Error>(OwnedBytes(json): OwnedBytes) -> Result<Arc<Object>, E> {
    // The resource only supplies a missing `apiVersion` or `kind`, and a cached object has both.
    let unused = ResourceType::namespaced("", "", "");
    let object = Object::parse(&json, &unused, true).map_err(E::custom)?;
    Ok(Arc::new(object))
}

pub(super) mod optional_object {
    use super::*;

    pub(crate) fn serialize<S>(object: &Option<Arc<Object>>, to: S) -> Result<S::Ok, S::Error>
    where
        S: Serializer,
    {
        let json = object.as_ref().map(|object| object.to_json());
        json.as_deref().map(BorrowedBytes).serialize(to)
    }

    pub(crate) fn deserialize<'de, D>(from: D) -> Result<Option<Arc<Object>>, D::Error>
    where
        D: Deserializer<'de>,
    {
        Option::deserialize(from)?.map(parse_object).transpose()
    }
}

pub(super) mod objects {
    use serde::ser::SerializeSeq;

    use super::*;

    pub(crate) fn serialize<S>(objects: &[Arc<Object>], to: S) -> Result<S::Ok, S::Error>
    where
        S: Serializer,
    {
        let mut list = to.serialize_seq(Some(objects.len()))?;
        for object in objects {
            list.serialize_element(&BorrowedBytes(&object.to_json()))?;
        }
        list.end()
    }

    pub(crate) fn deserialize<'de, D>(from: D) -> Result<Vec<Arc<Object>>, D::Error>
    where
        D: Deserializer<'de>,
    {
        let objects = Vec::deserialize(from)?;
        objects.into_iter().map(parse_object).collect()
    }
}

/// As a pair of namespace and name.
pub(super) mod key {
    use super::*;
    use crate::Key;

    pub(crate) fn serialize<S: Serializer>(key: &Key, to: S) -> Result<S::Ok, S::Error> {
        (key.namespace(), key.name()).serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Key, D::Error> {
        let (namespace, name) = <(String, String)>::deserialize(from)?;
        Key::checked(&namespace, &name).map_err(Error::custom)
    }
}

/// As a list of pairs, since a name can be repeated.
pub(super) mod headers {
    use http::{HeaderMap, HeaderName, HeaderValue};

    use super::*;

    pub(crate) fn serialize<S: Serializer>(headers: &HeaderMap, to: S) -> Result<S::Ok, S::Error> {
        let pairs = headers.iter();
        to.collect_seq(pairs.map(|(name, value)| (name.as_str(), BorrowedBytes(value.as_bytes()))))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<HeaderMap, D::Error> {
        let mut headers = HeaderMap::new();
        for (name, OwnedBytes(value)) in Vec::<(String, OwnedBytes)>::deserialize(from)? {
            let name = HeaderName::try_from(name).map_err(Error::custom)?;
            let value = HeaderValue::from_maybe_shared(value).map_err(Error::custom)?;
            headers.try_append(name, value).map_err(Error::custom)?;
        }
        Ok(headers)
    }
}

pub(super) mod status {
    use http::StatusCode;

    use super::*;

    pub(crate) fn serialize<S: Serializer>(status: &StatusCode, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u16(status.as_u16())
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<StatusCode, D::Error> {
        StatusCode::from_u16(u16::deserialize(from)?).map_err(Error::custom)
    }
}

// The types below mirror types of the public API, which should not promise a serialised form.

#[derive(Deserialize, Serialize)]
#[serde(remote = "ResourceType")]
pub(super) struct ResourceFields {
    group: String,
    version: String,
    kind: String,
    plural: String,
    namespaced: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Query")]
pub(super) struct QueryFields {
    namespace: Option<String>,
    #[serde(with = "text")]
    labels: LabelSelector,
    index: Option<(String, String)>,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Event", rename_all = "camelCase")]
pub(super) struct EventFields {
    #[serde(with = "optional_subject")]
    subject: Option<ObjectReference>,
    #[serde(with = "EventTypeFields")]
    event_type: EventType,
    reason: String,
    message: String,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "EventType")]
enum EventTypeFields {
    Normal,
    Warning,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "ObjectReference", rename_all = "camelCase")]
struct SubjectFields {
    api_version: String,
    kind: String,
    namespace: String,
    name: String,
    uid: String,
}

mod optional_subject {
    use super::*;

    #[derive(Deserialize, Serialize)]
    #[serde(transparent)]
    struct Subject(#[serde(with = "SubjectFields")] ObjectReference);

    pub(super) fn serialize<S>(subject: &Option<ObjectReference>, to: S) -> Result<S::Ok, S::Error>
    where
        S: Serializer,
    {
        subject.clone().map(Subject).serialize(to)
    }

    pub(super) fn deserialize<'de, D>(from: D) -> Result<Option<ObjectReference>, D::Error>
    where
        D: Deserializer<'de>,
    {
        Ok(Option::deserialize(from)?.map(|Subject(subject)| subject))
    }
}

/// The values are text, because JSON has no number for NaN or infinity.
#[derive(Deserialize, Serialize)]
#[serde(remote = "Sample", rename_all = "camelCase")]
pub(super) enum SampleFields {
    Add(#[serde(with = "text")] f64),
    Set(#[serde(with = "text")] f64),
    Observe(#[serde(with = "text")] f64),
    Remove,
}

#[cfg(test)]
mod tests;
