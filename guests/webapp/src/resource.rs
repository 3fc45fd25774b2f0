//! The custom resource in `v1`, which the controller works on. `crd.yaml` is generated from these types.

use std::collections::BTreeMap;

use davit_guest::Conditions;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One container image, served on one port.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "davit.example",
    version = "v1",
    kind = "WebApp",
    namespaced,
    status = "WebAppStatus"
)]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(doc = "A web application: a Deployment and a Service of the same name.")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(printcolumn = r#"{"name":"Image","type":"string","jsonPath":".spec.image"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
pub(crate) struct WebAppSpec {
    /// The container image.
    #[schemars(length(min = 1))]
    pub(crate) image: String,
    /// How many pods to run.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub(crate) replicas: i32,
    /// The port of the container and of the Service.
    #[serde(default = "http_port")]
    #[schemars(range(min = 1, max = 65535))]
    pub(crate) port: i32,
    /// The container's environment.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) env: BTreeMap<String, String>,
}

pub(crate) fn one() -> i32 {
    1
}

pub(crate) fn http_port() -> i32 {
    80
}

/// What the controller last saw.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WebAppStatus {
    /// The generation that this status describes.
    pub(crate) observed_generation: Option<i64>,
    /// How many pods exist.
    pub(crate) replicas: Option<i32>,
    /// The pods' label selector, for autoscalers.
    pub(crate) selector: Option<String>,
    /// How many pods are ready.
    pub(crate) ready_replicas: Option<i32>,
    /// `Reconciled` and `Ready`.
    #[serde(default)]
    pub(crate) conditions: Conditions,
}
