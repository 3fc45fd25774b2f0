//! One cached object: its JSON bytes beside the few fields that the host acts on.

mod packing;

use std::{borrow::Cow, collections::BTreeMap, ops::Range, sync::Arc};

use serde::{Deserialize, de::DeserializeOwned, de::IgnoredAny};
use serde_json::value::RawValue;

pub(super) use self::packing::BaseBytes;
use self::packing::Json;
use crate::{Key, ResourceType};

/// An API object that has not been decoded.
#[derive(Debug)]
pub struct Object {
    key: Key,
    uid: Box<str>,
    resource_version: Box<str>,
    generation: Option<i64>,
    labels: Arc<[(Box<str>, Box<str>)]>,
    owner: Option<Arc<Owner>>,
    finalized: bool,
    is_secret: bool,
    /// It came in a list, so the states before it may have been missed or undone.
    pub(super) is_listed: bool,
    json: Json,
}

/// The owner reference that has `controller: true`.
#[derive(Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Owner {
    /// The owner's API group.
    pub group: String,
    /// The owner's kind.
    pub kind: String,
    /// The owner's name.
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head<'a> {
    api_version: Option<IgnoredAny>,
    kind: Option<IgnoredAny>,
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    uid: Box<str>,
    resource_version: Box<str>,
    generation: Option<i64>,
    labels: Option<BTreeMap<Box<str>, Box<str>>>,
    owner_references: Option<Vec<OwnerReference>>,
    deletion_timestamp: Option<IgnoredAny>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Option<Vec<IgnoredAny>>,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerReference {
    api_version: String,
    kind: String,
    name: String,
    controller: Option<bool>,
}

impl Object {
    /// Reads an object of `resource` without building a tree. It gains `apiVersion` and `kind` if
    /// it lacks them, as list items do, and loses `managedFields` unless they are to be kept.
    pub fn parse(
        json: &[u8],
        resource: &ResourceType,
        keep_managed_fields: bool,
    ) -> serde_json::Result<Self> {
        let json = json.trim_ascii();
        let Head {
            api_version,
            kind,
            metadata,
        } = serde_json::from_slice(json)?;
        let Some(members) = json.strip_prefix(b"{") else {
            return Err(serde::de::Error::custom("expected a JSON object"));
        };
        let mut opening = Cow::Borrowed("{");
        if api_version.is_none() {
            opening
                .to_mut()
                .extend([r#""apiVersion":""#, &resource.api_version(), r#"","#]);
        }
        if kind.is_none() {
            opening
                .to_mut()
                .extend([r#""kind":""#, &resource.kind, r#"","#]);
        }
        let unwanted = metadata.managed_fields.filter(|_| !keep_managed_fields);
        let cut = unwanted
            .and_then(|value| managed_fields_span(members, value))
            .unwrap_or(0..0);
        let json = [
            opening.as_bytes(),
            &members[..cut.start],
            &members[cut.end..],
        ]
        .concat();

        let owner = metadata
            .owner_references
            .into_iter()
            .flatten()
            .find(|reference| reference.controller == Some(true));
        Ok(Self {
            key: Key::new(&metadata.namespace, &metadata.name),
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            generation: metadata.generation,
            labels: metadata.labels.into_iter().flatten().collect(),
            owner: owner.map(|reference| {
                let group = reference
                    .api_version
                    .split_once('/')
                    .map_or("", |(group, _)| group)
                    .to_owned();
                Arc::new(Owner {
                    group,
                    kind: reference.kind,
                    name: reference.name,
                })
            }),
            finalized: metadata.deletion_timestamp.is_some()
                && metadata.deletion_grace_period_seconds == Some(0)
                && metadata
                    .finalizers
                    .is_none_or(|finalizers| finalizers.is_empty()),
            is_secret: resource.group.is_empty() && resource.plural == "secrets",
            is_listed: false,
            json: Json::Plain(json.into()),
        })
    }

    /// Shares with `similar` what it can. It may get a base of its own only if `bases` is given.
    pub(super) fn pack_like(&mut self, similar: &Self, bases: Option<&BaseBytes>) {
        // The size of the cache would tell how alike two Secrets are, and a base outlives its object.
        if !self.is_secret {
            self.json.pack_like(&similar.json, bases);
        }
        self.key.share_text(&similar.key);
        if self.labels == similar.labels {
            self.labels = similar.labels.clone();
        }
        if self.owner == similar.owner {
            self.owner.clone_from(&similar.owner);
        }
    }

    /// About how much memory it takes in a cache.
    #[doc(hidden)]
    pub fn memory_bytes(&self) -> u64 {
        /// The allocations of the fields, the key and the entry in the store.
        const PER_OBJECT: usize = 400;
        const PER_LABEL: usize = 64;
        let labels = self.labels.iter();
        let labels = labels.map(|(name, value)| PER_LABEL + name.len() + value.len());
        (PER_OBJECT + self.json.stored_len() + labels.sum::<usize>()) as u64
    }

    /// Its namespace and name.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// `metadata.uid`.
    pub fn uid(&self) -> &str {
        &self.uid
    }

    /// `metadata.resourceVersion`.
    pub fn resource_version(&self) -> &str {
        &self.resource_version
    }

    /// `metadata.generation`, which not every kind has.
    pub fn generation(&self) -> Option<i64> {
        self.generation
    }

    pub(crate) fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(name, value)| (&**name, &**value))
    }

    /// The value of one label.
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels
            .iter()
            .find(|(key, _)| &**key == name)
            .map(|(_, value)| &**value)
    }

    pub(super) fn same_labels(&self, other: &Self) -> bool {
        self.labels == other.labels
    }

    /// Its controlling owner.
    pub fn owner(&self) -> Option<&Owner> {
        self.owner.as_deref()
    }

    /// Whether the object is being deleted and nothing delays that, so this state is its last.
    pub fn is_finalized(&self) -> bool {
        self.finalized
    }

    /// The whole object. If it is cached in compressed form, it then keeps an unpacked copy too, so
    /// prefer [`Self::to_json`] or [`Self::decode`].
    pub fn json(&self) -> &[u8] {
        self.json.borrow()
    }

    /// The whole object, unpacked for this caller alone.
    pub fn to_json(&self) -> Cow<'_, [u8]> {
        self.json.bytes()
    }

    /// Decodes the object. The error names the field that does not fit.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, crate::BoxError> {
        Ok(serde_path_to_error::deserialize(
            &mut serde_json::Deserializer::from_slice(&self.to_json()),
        )?)
    }

    /// Whether both have the same version and the same content. The version alone does not tell:
    /// some APIs give none, and a restored etcd gives out the same versions again.
    pub(crate) fn same_state(&self, other: &Self) -> bool {
        let same_content = || {
            let tree = |object: &Self| object.decode::<serde_json::Value>().ok();
            without_type(&self.to_json()) == without_type(&other.to_json())
                || tree(self) == tree(other)
        };
        std::ptr::eq(self, other) || (self.same_version(other) && same_content())
    }

    /// Whether both have the same UID and resource version.
    pub(crate) fn same_version(&self, other: &Self) -> bool {
        self.uid == other.uid && self.resource_version == other.resource_version
    }
}

/// Skips a leading `apiVersion` and `kind`, which a list and a watch give in different orders.
fn without_type(json: &[u8]) -> &[u8] {
    let mut members = json.strip_prefix(b"{").unwrap_or(json);
    while (members.starts_with(br#""apiVersion":""#) || members.starts_with(br#""kind":""#))
        && let Some(comma) = members.iter().position(|byte| *byte == b',')
    {
        members = &members[comma + 1..];
    }
    members
}

/// Where the member that holds `value` lies in `json`, with the comma that joins it to the rest.
fn managed_fields_span(json: &[u8], value: &RawValue) -> Option<Range<usize>> {
    let value_start = value
        .get()
        .as_ptr()
        .addr()
        .checked_sub(json.as_ptr().addr())?;
    let value_end = value_start + value.get().len();
    let before_colon = json
        .get(..value_start)?
        .trim_ascii_end()
        .strip_suffix(b":")?;
    let before = before_colon
        .trim_ascii_end()
        .strip_suffix(br#""managedFields""#)?
        .trim_ascii_end();
    if let Some(before_comma) = before.strip_suffix(b",") {
        return Some(before_comma.len()..value_end);
    }
    let after = json.get(value_end..)?.trim_ascii_start();
    Some(before.len()..json.len() - after.strip_prefix(b",").unwrap_or(after).len())
}

#[cfg(test)]
mod properties;
