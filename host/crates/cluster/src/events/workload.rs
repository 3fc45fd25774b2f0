//! Finds the workload that this process belongs to.

use davit_core::{event::ObjectReference, guest::imports::ApiError};
use serde::Deserialize;

use crate::{
    Client,
    deadline::is_transient,
    names::{host_name, is_dns_subdomain},
};

#[derive(Deserialize)]
struct Owned {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: String,
    #[serde(default)]
    owner_references: Vec<Owner>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Owner {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
    controller: Option<bool>,
}

/// The controller of our pod or, if that is a ReplicaSet, its controller; failing that, the
/// namespace. Only transient errors are returned, so that the caller tries again after an outage.
pub(super) async fn resolve(
    client: &Client,
    namespace: &str,
    pod: Option<&str>,
) -> Result<ObjectReference, ApiError> {
    let pod = pod
        .map(str::to_owned)
        .or_else(|| std::env::var("POD_NAME").ok())
        .filter(|name| !name.is_empty());
    let own = |kind: &str, name| ObjectReference {
        api_version: "v1".into(),
        kind: kind.into(),
        namespace: namespace.into(),
        name,
        uid: String::new(),
    };
    let climb = async {
        let owner = controller(
            client,
            "/api/v1",
            "pods",
            own("Pod", pod.unwrap_or_else(host_name)),
        )
        .await?;
        match (owner.api_version.as_str(), owner.kind.as_str()) {
            ("apps/v1", "ReplicaSet") => {
                controller(client, "/apis/apps/v1", "replicasets", owner).await
            }
            _ => Ok(owner),
        }
    };
    match climb.await {
        Err(error) if !is_transient(&error) => {
            tracing::debug!(
                %error,
                "no workload found for this process; its events are about its namespace"
            );
            Ok(own("Namespace", namespace.into()))
        }
        found => found,
    }
}

/// The controller of `object`, or the object itself if it has none.
async fn controller(
    client: &Client,
    api: &str,
    plural: &str,
    object: ObjectReference,
) -> Result<ObjectReference, ApiError> {
    if !is_dns_subdomain(&object.namespace) || !is_dns_subdomain(&object.name) {
        return Err(ApiError::invalid(format!(
            "no {} can be named {:?}",
            object.kind, object.name
        )));
    }
    let path = format!(
        "{api}/namespaces/{}/{plural}/{}",
        object.namespace, object.name
    );
    let Owned { metadata } = client.get(&path).await?;
    Ok(
        match metadata
            .owner_references
            .into_iter()
            .find(|owner| owner.controller == Some(true))
        {
            Some(Owner {
                api_version,
                kind,
                name,
                uid,
                ..
            }) => ObjectReference {
                api_version,
                kind,
                name,
                uid,
                ..object
            },
            None => ObjectReference {
                uid: metadata.uid,
                ..object
            },
        },
    )
}
