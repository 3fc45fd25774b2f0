//! A Lease as client-go reads and writes it. Fields that an election does not own pass through.

use std::time::Duration;

use davit_core::event::ObjectReference;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::ElectionOptions;

pub(crate) const API_VERSION: &str = "coordination.k8s.io/v1";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Lease {
    metadata: Map<String, Value>,
    #[serde(default)]
    pub(crate) spec: Spec,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    holder_identity: Option<String>,
    lease_duration_seconds: Option<u64>,
    acquire_time: Option<String>,
    renew_time: Option<String>,
    lease_transitions: Option<i32>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Spec {
    /// Empty if nobody holds the Lease.
    pub(crate) fn holder(&self) -> &str {
        self.holder_identity.as_deref().unwrap_or("")
    }

    pub(crate) fn renew_time(&self) -> &str {
        self.renew_time.as_deref().unwrap_or("")
    }

    pub(crate) fn duration(&self) -> Duration {
        Duration::from_secs(
            self.lease_duration_seconds
                .unwrap_or(0)
                .min(i32::MAX as u64),
        )
    }
}

impl Lease {
    /// The Lease to create where there is none.
    pub(crate) fn first(options: &ElectionOptions, now: Timestamp) -> Self {
        let strings = |pairs: [(&str, &str); 2]| {
            pairs
                .into_iter()
                .map(|(k, v)| (k.into(), v.into()))
                .collect()
        };
        let blank = Self {
            metadata: strings([("name", &options.name), ("namespace", &options.namespace)]),
            spec: Spec::default(),
            rest: strings([("apiVersion", API_VERSION), ("kind", "Lease")]),
        };
        let mut lease = blank.claimed(options, now);
        lease.spec.lease_transitions = Some(0);
        lease
    }

    /// Renewed if it is ours, and otherwise taken over.
    pub(crate) fn claimed(mut self, options: &ElectionOptions, now: Timestamp) -> Self {
        let spec = &mut self.spec;
        if spec.holder() != options.identity {
            spec.holder_identity = Some(options.identity.clone());
            spec.acquire_time = Some(micro_time(now));
            spec.lease_transitions = Some(spec.lease_transitions.unwrap_or(0).saturating_add(1));
        }
        spec.lease_duration_seconds = Some(options.lease_duration.as_secs());
        spec.renew_time = Some(micro_time(now));
        self
    }

    pub(crate) fn released(mut self, now: Timestamp) -> Self {
        self.spec.holder_identity = Some(String::new());
        self.spec.lease_duration_seconds = Some(1);
        self.spec.acquire_time = Some(micro_time(now));
        self.spec.renew_time = Some(micro_time(now));
        self
    }

    /// Whether it came from the API server, so that writing it is an update guarded by its version.
    pub(crate) fn is_stored(&self) -> bool {
        self.metadata.contains_key("resourceVersion")
    }

    pub(crate) fn metadata(&self) -> &Map<String, Value> {
        &self.metadata
    }

    pub(crate) fn metadata_mut(&mut self) -> &mut Map<String, Value> {
        &mut self.metadata
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        let field = |name| {
            self.metadata
                .get(name)
                .and_then(Value::as_str)
                .unwrap_or("")
                .to_owned()
        };
        ObjectReference {
            api_version: API_VERSION.into(),
            kind: "Lease".into(),
            namespace: field("namespace"),
            name: field("name"),
            uid: field("uid"),
        }
    }
}

/// The API server accepts exactly six fractional digits.
fn micro_time(time: Timestamp) -> String {
    format!("{time:.6}")
}
