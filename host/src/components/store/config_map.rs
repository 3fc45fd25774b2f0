//! The ConfigMap that holds the rollout records of hosts with leader election, one under each key.

use std::collections::BTreeMap;

use axum::http::{Method, Request, header::CONTENT_TYPE};
use davit_cluster::{Client, Informers};
use davit_core::{gate::Permit, guest::imports::ApiError};
use serde::Deserialize;
use serde_json::{Value, json};

use super::format::{FormatError, RecordOwner, StoredRecord};
use crate::components::rollout::record::Record;

/// Replicas in a rolling update have different sources, so a new one does not replace the old.
const SOURCES_PER_COMPONENT: usize = 4;
const MAX_CONFLICTS: usize = 8;

/// The name of the ConfigMap of hosts with this `--leader-election-id`.
pub(crate) fn config_map_name(election_id: &str) -> String {
    format!("{election_id}-rollouts")
}

/// Each tenant's namespace has a ConfigMap of its own, so that none can fill another's.
pub(crate) fn tenant_config_map_name(election_id: &str, namespace: &str) -> String {
    [
        &config_map_name(election_id),
        Informers::TENANT_INFIX,
        namespace,
    ]
    .concat()
}

#[derive(Clone)]
pub(crate) struct RecordMap {
    client: Client,
    namespace: String,
    name: String,
}

/// The ConfigMap's content at one version.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct RecordMapContent {
    metadata: Metadata,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: String,
}

impl RecordMapContent {
    pub(crate) fn get(&self, owner: &RecordOwner) -> Option<Result<StoredRecord, FormatError>> {
        let json = self.data.get(&data_key(owner))?;
        Some(StoredRecord::parse(json.as_bytes()))
    }

    /// All keys and values, also those that are no records.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&String, &String)> {
        self.data.iter()
    }

    /// Every record, with its key.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&String, Result<StoredRecord, FormatError>)> {
        let records = self.data.iter().filter(|(key, _)| key.ends_with(".json"));
        records.map(|(key, json)| (key, StoredRecord::parse(json.as_bytes())))
    }

    /// The keys to set or remove so that `record` is the newest of its component.
    fn changes(&self, owner: &RecordOwner, record: &Record) -> BTreeMap<String, Option<String>> {
        let (key, mut changes) = (data_key(owner), BTreeMap::new());
        let mut others: Vec<_> = (self.all())
            .filter_map(|(key, stored)| Some((key, stored.ok()?)))
            .filter(|(other, stored)| **other != key && stored.owner.component == owner.component)
            .collect();
        others.sort_by(|(_, a), (_, b)| b.updated.cmp(&a.updated));
        match self.get(owner) {
            Some(Ok(stored)) => {
                let is_newest = others
                    .iter()
                    .all(|(_, other)| other.updated <= stored.updated);
                if stored.record == *record && is_newest {
                    return changes;
                }
            }
            Some(Err(_)) => {
                changes.insert(format!("{key}.damaged"), self.data.get(&key).cloned());
            }
            None => {}
        }
        let oldest = others.iter().skip(SOURCES_PER_COMPONENT - 1);
        changes.extend(oldest.map(|(key, _)| (key.to_string(), None)));
        let stored = StoredRecord::new(owner.clone(), record.clone());
        changes.insert(key, Some(stored.to_json()));
        changes
    }
}

fn data_key(owner: &RecordOwner) -> String {
    format!("{}.json", owner.key())
}

impl RecordMap {
    pub(crate) fn new(client: Client, namespace: &str, election_id: &str) -> Self {
        Self {
            client,
            namespace: namespace.into(),
            name: config_map_name(election_id),
        }
    }

    /// The ConfigMap of the Components of a namespace.
    pub(crate) fn of_tenant(&self, namespace: &str) -> Self {
        Self {
            name: [&self.name, Informers::TENANT_INFIX, namespace].concat(),
            ..self.clone()
        }
    }

    fn path(&self) -> String {
        let Self {
            namespace, name, ..
        } = self;
        format!("/api/v1/namespaces/{namespace}/configmaps/{name}")
    }

    pub(crate) async fn read(&self) -> Result<Option<RecordMapContent>, ApiError> {
        match self.client.get(&self.path()).await {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Replaces one record with what `change` makes of it, unless another writer comes between.
    /// Returns the record, and the ConfigMap that holds it.
    pub(crate) async fn update<E: From<ApiError>>(
        &self,
        owner: &RecordOwner,
        permit: Option<&Permit>,
        mut change: impl FnMut(Option<Result<StoredRecord, FormatError>>) -> Result<Record, E>,
    ) -> Result<(Record, RecordMapContent), E> {
        let mut conflicts = 0;
        loop {
            let content = match self.read().await? {
                Some(content) => content,
                None => self.create(permit).await?,
            };
            let record = change(content.get(owner))?;
            let data = content.changes(owner, &record);
            if data.is_empty() {
                return Ok((record, content));
            }
            let metadata = json!({"resourceVersion": content.metadata.resource_version});
            let patch = json!({"metadata": metadata, "data": data});
            match self.patch("merge-patch+json", &patch, permit).await {
                Err(error) if error.code == 409 && conflicts < MAX_CONFLICTS => conflicts += 1,
                result => return Ok((record, result?)),
            }
        }
    }

    /// Sets or removes keys that no other host writes, and returns the ConfigMap.
    pub(crate) async fn set(
        &self,
        data: &BTreeMap<String, Option<String>>,
    ) -> Result<RecordMapContent, ApiError> {
        let patch = json!({"data": data});
        match self.patch("merge-patch+json", &patch, None).await {
            Err(error) if error.is_not_found() => {
                self.create(None).await?;
                self.patch("merge-patch+json", &patch, None).await
            }
            result => result,
        }
    }

    /// Uses server-side apply, because RBAC can limit an apply to one name, but not a POST.
    async fn create(&self, permit: Option<&Permit>) -> Result<RecordMapContent, ApiError> {
        let labels = json!({"app.kubernetes.io/managed-by": "davit"});
        let metadata = json!({"name": self.name, "labels": labels});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        self.patch("apply-patch+yaml", &object, permit).await
    }

    async fn patch(
        &self,
        media_type: &str,
        body: &Value,
        permit: Option<&Permit>,
    ) -> Result<RecordMapContent, ApiError> {
        let invalid = |error: &dyn std::error::Error| ApiError::invalid(format!("{self}: {error}"));
        let request = Request::builder()
            .method(Method::PATCH)
            .uri(format!("{}?fieldManager=davit", self.path()))
            .header(CONTENT_TYPE, format!("application/{media_type}"))
            .body(body.to_string().into());
        let request = request.map_err(|error| invalid(&error))?;
        let answer = self.client.send(request, permit).await?;
        serde_json::from_slice(&answer).map_err(|error| invalid(&error))
    }
}

impl std::fmt::Display for RecordMap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the ConfigMap {}/{}", self.namespace, self.name)
    }
}
