//! The custom resource in `v2`, which gathers the container's settings, and its conversion.

use std::collections::BTreeMap;

use davit_guest::{Context, Result};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{self as v1, WebAppStatus};

/// One container, and how many pods run it.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "davit.example",
    version = "v2",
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
#[kube(printcolumn = r#"{"name":"Image","type":"string","jsonPath":".spec.container.image"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
pub(crate) struct WebAppSpec {
    container: Container,
    /// How many pods to run.
    #[serde(default = "v1::one")]
    #[schemars(range(min = 0))]
    replicas: i32,
}

/// What each pod runs.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
struct Container {
    /// The container image.
    #[schemars(length(min = 1))]
    image: String,
    /// The port of the container and of the Service.
    #[serde(default = "v1::http_port")]
    #[schemars(range(min = 1, max = 65535))]
    port: i32,
    /// The container's environment.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    env: BTreeMap<String, String>,
}

pub(crate) fn to_hub(_: &Context, app: WebApp) -> Result<v1::WebApp> {
    let WebAppSpec {
        container: Container { image, port, env },
        replicas,
    } = app.spec;
    Ok(v1::WebApp {
        metadata: app.metadata,
        spec: v1::WebAppSpec {
            image,
            replicas,
            port,
            env,
        },
        status: app.status,
    })
}

pub(crate) fn from_hub(_: &Context, app: v1::WebApp) -> Result<WebApp> {
    let v1::WebAppSpec {
        image,
        replicas,
        port,
        env,
    } = app.spec;
    Ok(WebApp {
        metadata: app.metadata,
        spec: WebAppSpec {
            container: Container { image, port, env },
            replicas,
        },
        status: app.status,
    })
}
