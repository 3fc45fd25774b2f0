//! Makes a replica's calls, and turns their contents into Leases and back.

use std::{
    io::{Read, Write},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use davit_core::{
    ResourceType,
    cache::{FieldSelector, Target},
    guest::imports::ApiError,
};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use http::Method;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    calls::{Answer, Claim, Content, LeaseName, Operation, Stored},
    replica_lease_prefix,
    table::{Report, Table},
    table_lease_name,
};
use crate::{
    Client, ElectionOptions,
    election::lease::{API_VERSION, Lease},
};

const REPLICA_LABEL: &str = "davit.example/replica-of";
const REPORT_ANNOTATION: &str = "davit.example/replica";
/// Gzipped JSON in base64, since an object's annotations must fit 256 KiB.
const TABLE_ANNOTATION: &str = "davit.example/shards";
const MAX_TABLE_BYTES: u64 = 16 << 20;

#[derive(Deserialize, Serialize)]
struct StoredReport {
    #[serde(flatten)]
    report: Arc<Report>,
    renewals: u64,
}

pub(super) struct Leases {
    client: Client,
    options: ElectionOptions,
    /// As last returned, so that a renewal keeps the fields of other writers.
    election: Mutex<Option<Lease>>,
}

impl Leases {
    pub(super) fn new(client: Client, options: ElectionOptions) -> Self {
        Self {
            client,
            options,
            election: Mutex::default(),
        }
    }

    fn target(&self) -> Target {
        Target::new(ResourceType::namespaced(API_VERSION, "Lease", "leases"))
            .in_namespace(&self.options.namespace)
    }

    pub(super) fn table_target(&self) -> Target {
        let mut target = self.target();
        target.fields = FieldSelector::default().and_name(&self.name_of(&LeaseName::Table));
        target
    }

    pub(super) fn replicas_target(&self) -> Target {
        let selector = format!("{REPLICA_LABEL}={}", self.options.name);
        self.target().with_labels(
            selector
                .parse()
                .expect("the ID was checked to be a label value"),
        )
    }

    pub(super) fn name_of(&self, lease: &LeaseName) -> String {
        match lease {
            LeaseName::Election => self.options.name.clone(),
            LeaseName::Table => table_lease_name(&self.options.name),
            LeaseName::Replica(name) => {
                format!("{}{name}", replica_lease_prefix(&self.options.name))
            }
        }
    }

    pub(super) async fn call(
        &self,
        name: &LeaseName,
        operation: Operation,
    ) -> Result<Answer, ApiError> {
        let collection = format!(
            "/apis/{API_VERSION}/namespaces/{}/leases",
            self.options.namespace
        );
        let path = format!("{collection}/{}", self.name_of(name));
        let answer = match operation {
            Operation::Read => match self.client.get(&path).await {
                Err(error) if error.is_not_found() => Ok(Answer::Read(None)),
                lease => lease.map(|lease| Answer::Read(Some(self.received(name, lease)))),
            },
            Operation::Write(version, content) => {
                let (method, path) = if version.is_some() {
                    (Method::PUT, path)
                } else {
                    (Method::POST, collection)
                };
                let lease = self.encode(name, version.as_deref(), content);
                let written = self.client.json(method, &path, Some(&lease)).await;
                written.map(|lease| Answer::Written(self.received(name, lease)))
            }
            Operation::Delete(version) => {
                let options = json!({"preconditions": preconditions(&version)});
                match self
                    .client
                    .json::<Value>(Method::DELETE, &path, Some(&options))
                    .await
                {
                    Err(error) if error.is_not_found() => Ok(Answer::Deleted),
                    deleted => deleted.map(|_| Answer::Deleted),
                }
            }
        };
        answer.or_else(|error| {
            if error.code == 409 {
                Ok(Answer::Conflict)
            } else {
                Err(error)
            }
        })
    }

    fn received(&self, name: &LeaseName, lease: Lease) -> Stored {
        let stored = decode(name, &lease);
        if *name == LeaseName::Election {
            *self.election.lock() = Some(lease);
        }
        stored
    }

    fn encode(&self, name: &LeaseName, version: Option<&str>, content: Content) -> Lease {
        let (mut options, now) = (self.options.clone(), Timestamp::now());
        options.name = self.name_of(name);
        let (mut lease, metadata) = match content {
            Content::Election(claim) => {
                (options.identity, options.lease_duration) = (claim.holder, claim.duration);
                let lease = match self.election.lock().clone().filter(|_| version.is_some()) {
                    Some(lease) if options.identity.is_empty() => lease.released(now),
                    Some(lease) => lease.claimed(&options, now),
                    None => Lease::first(&options, now),
                };
                (lease, json!({}))
            }
            Content::Table(table) => (
                Lease::first(&options, now),
                json!({"annotations": {TABLE_ANNOTATION: pack(&table)}}),
            ),
            Content::Replica { report, renewals } => {
                options.identity = if report.gone {
                    String::new()
                } else {
                    report.identity.clone()
                };
                options.lease_duration =
                    Duration::from_secs(report.expiry_ms.div_ceil(1000).max(1));
                let report = json!(StoredReport { report, renewals }).to_string();
                let metadata = json!({"labels": {REPLICA_LABEL: self.options.name}, "annotations": {REPORT_ANNOTATION: report}});
                (Lease::first(&options, now), metadata)
            }
            Content::Damaged => (Lease::first(&options, now), json!({})),
        };
        for fields in [Some(metadata), version.map(preconditions)] {
            if let Some(Value::Object(fields)) = fields {
                lease.metadata_mut().extend(fields);
            }
        }
        lease
    }
}

/// With the UID, since an update of a Lease that was deleted would otherwise create it.
fn preconditions(version: &str) -> Value {
    let (uid, version) = version.split_once('/').unwrap_or_default();
    json!({"uid": uid, "resourceVersion": version})
}

pub(super) fn version_of(uid: &str, resource_version: &str) -> String {
    format!("{uid}/{resource_version}")
}

pub(super) fn decode(name: &LeaseName, lease: &Lease) -> Stored {
    let field = |name| {
        lease
            .metadata()
            .get(name)
            .and_then(Value::as_str)
            .unwrap_or_default()
    };
    let annotation = |name| lease.metadata().get("annotations")?.get(name)?.as_str();
    let content = match name {
        LeaseName::Election => Some(Content::Election(Claim {
            holder: lease.spec.holder().into(),
            duration: lease.spec.duration(),
            stamp: lease.spec.renew_time().into(),
        })),
        LeaseName::Table => annotation(TABLE_ANNOTATION)
            .and_then(unpack)
            .map(|table| Content::Table(Arc::new(table))),
        LeaseName::Replica(_) => annotation(REPORT_ANNOTATION)
            .and_then(|json| serde_json::from_str(json).ok())
            .map(|StoredReport { report, renewals }| Content::Replica { report, renewals }),
    };
    Stored {
        version: version_of(field("uid"), field("resourceVersion")),
        content: content.unwrap_or(Content::Damaged),
    }
}

pub(super) fn pack(table: &Table) -> String {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    let json = serde_json::to_vec(table).expect("a table has only string keys");
    let packed = packed.write_all(&json).and_then(|()| packed.finish());
    BASE64_STANDARD.encode(packed.expect("a vector takes every write"))
}

pub(super) fn unpack(text: &str) -> Option<Table> {
    let (packed, mut json) = (BASE64_STANDARD.decode(text).ok()?, Vec::new());
    GzDecoder::new(&packed[..])
        .take(MAX_TABLE_BYTES)
        .read_to_end(&mut json)
        .ok()?;
    serde_json::from_slice(&json)
        .ok()
        .filter(|table: &Table| !table.id.is_empty() && table.is_consistent())
}
