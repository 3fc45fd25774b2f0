//! The request of an `AdmissionReview`.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{parse, request_of};
use crate::{
    BoxError,
    cache::LabelSelector,
    guest::declaration::{AdmissionOperation, WebhookDeclaration},
};

pub(super) const API_VERSION: &str = "admission.k8s.io/v1";
const MAX_UID_BYTES: usize = 256;

/// What the API server asks an admission webhook. Clones share it.
#[derive(Clone, Debug)]
pub struct AdmissionRequest(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    json: Bytes,
    uid: String,
    resource: Resource,
    subresource: String,
    namespace: String,
    name: String,
    operation: AdmissionOperation,
    object: Option<Bytes>,
    old_object: Option<Bytes>,
}

#[derive(Debug, Deserialize)]
struct Resource {
    #[serde(default)]
    group: String,
    version: String,
    resource: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields<'a> {
    uid: String,
    resource: Resource,
    sub_resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    operation: AdmissionOperation,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

impl AdmissionRequest {
    /// Reads the body of an `AdmissionReview`. The objects stay as bytes.
    #[doc(hidden)]
    pub fn of_review(body: &Bytes) -> Result<Self, String> {
        Self::parse(body.slice_ref(request_of(body, API_VERSION, "AdmissionReview")?.as_bytes()))
    }

    /// Reads the `request` of an `AdmissionReview`.
    #[doc(hidden)]
    pub fn parse(json: Bytes) -> Result<Self, String> {
        let fields: Fields =
            parse(&json).map_err(|error| format!("the request is malformed: {error}"))?;
        if !(1..=MAX_UID_BYTES).contains(&fields.uid.len()) {
            return Err(format!(
                "the request's uid must have 1 to {MAX_UID_BYTES} bytes"
            ));
        }
        let slice =
            |value: Option<&RawValue>| value.map(|value| json.slice_ref(value.get().as_bytes()));
        let (object, old_object) = (slice(fields.object), slice(fields.old_object));
        let needed = match fields.operation {
            AdmissionOperation::Create | AdmissionOperation::Connect => &[&object][..],
            AdmissionOperation::Update => &[&object, &old_object],
            AdmissionOperation::Delete => &[&old_object],
        };
        if !needed
            .iter()
            .all(|object| object.as_ref().is_some_and(|json| json.starts_with(b"{")))
        {
            return Err("the request lacks the object or the old object of its operation".into());
        }
        // The API server puts a Namespace's own name there.
        let is_namespace =
            fields.resource.group.is_empty() && fields.resource.resource == "namespaces";
        Ok(Self(Arc::new(Parts {
            uid: fields.uid,
            resource: fields.resource,
            subresource: fields.sub_resource.unwrap_or_default(),
            namespace: fields
                .namespace
                .filter(|_| !is_namespace)
                .unwrap_or_default(),
            name: fields.name.unwrap_or_default(),
            operation: fields.operation,
            object,
            old_object,
            json,
        })))
    }

    /// The whole request, with fields such as `userInfo` and `dryRun`.
    pub fn json(&self) -> &[u8] {
        &self.0.json
    }

    /// What the request does.
    pub fn operation(&self) -> AdmissionOperation {
        self.0.operation
    }

    /// The API group of the resource; empty for the core group.
    pub fn group(&self) -> &str {
        &self.0.resource.group
    }

    /// The plural name of the resource.
    pub fn plural(&self) -> &str {
        &self.0.resource.resource
    }

    /// Such as `status`; empty for the object itself.
    pub fn subresource(&self) -> &str {
        &self.0.subresource
    }

    /// Empty for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// Empty while the API server has yet to generate the name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The object as the request would leave it. A delete has none.
    pub fn object<T: DeserializeOwned>(&self) -> Result<Option<T>, BoxError> {
        Ok(self
            .0
            .object
            .as_deref()
            .map(serde_json::from_slice)
            .transpose()?)
    }

    /// The object as it is stored. A create has none.
    pub fn old_object<T: DeserializeOwned>(&self) -> Result<Option<T>, BoxError> {
        Ok(self
            .0
            .old_object
            .as_deref()
            .map(serde_json::from_slice)
            .transpose()?)
    }

    pub(super) fn uid(&self) -> &str {
        &self.0.uid
    }

    /// Whether the rules and the object selector of `webhook` select this request. The API server
    /// has checked that, but perhaps against the registration of another revision.
    #[doc(hidden)]
    pub fn is_for(&self, webhook: &WebhookDeclaration) -> bool {
        let Resource {
            group,
            version,
            resource,
        } = &self.0.resource;
        let has_rule = webhook.rules.iter().any(|rule| {
            let kind = &rule.resource;
            [&kind.group, &kind.version, &kind.plural, &rule.subresource]
                == [group, version, resource, &self.0.subresource]
                && rule.operations.contains(&self.0.operation)
                && !(kind.namespaced && self.namespace().is_empty())
        });
        let selector = &webhook.object_selector;
        let mut objects = self.0.object.iter().chain(&self.0.old_object);
        has_rule && (selector.is_empty() || objects.any(|object| is_selected(selector, object)))
    }
}

fn is_selected(selector: &LabelSelector, object: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Labelled {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        labels: Option<HashMap<String, String>>,
    }

    serde_json::from_slice(object).is_ok_and(|Labelled { metadata }| {
        selector.matches_labels(|label| Some(metadata.labels.as_ref()?.get(label)?))
    })
}
