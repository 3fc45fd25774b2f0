//! The custom resource. After a change, `UPDATE_CRD=1 cargo test` rewrites `crd.yaml`.

use davit_guest::Conditions;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the user wants.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "@group@", version = "v1", namespaced)]
#[kube(kind = "@Kind@")]
#[kube(plural = "@plural@")]
#[kube(status = "@Kind@Status")]
#[kube(doc = "Asks for a greeting.")]
#[kube(printcolumn = r#"{"name":"Greeting","type":"string","jsonPath":".status.greeting"}"#)]
#[serde(rename_all = "camelCase")]
pub struct @Kind@Spec {
    /// Whom to greet.
    pub name: String,
}

/// What the controller has done.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct @Kind@Status {
    /// The greeting.
    pub greeting: String,
    /// Whether it is ready.
    pub conditions: Conditions,
}
