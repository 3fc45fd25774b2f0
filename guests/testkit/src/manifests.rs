//! YAML manifests, applied server-side.

use kube::{
    Api, Client,
    api::{DynamicObject, GroupVersionKind, Patch, PatchParams},
    discovery::{Scope, pinned_kind},
};
use serde_json::Value;

use crate::{BoxError, Error, cannot, wait::retry};

/// Applies each document of `yaml` in order, with a forced server-side apply. An object without a
/// namespace goes into the client's default namespace.
///
/// Waits for a kind that is not served yet, so a CRD and its objects may share a file.
pub async fn apply_yaml(client: &Client, yaml: &str) -> Result<(), Error> {
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(yaml).map_err(cannot("parse the YAML"))?;
    for (position, document) in documents
        .into_iter()
        .filter(|document| !document.is_null())
        .enumerate()
    {
        apply(client, document)
            .await
            .map_err(cannot(format!("apply document {}", position + 1)))?;
    }
    Ok(())
}

async fn apply(client: &Client, document: Value) -> Result<(), BoxError> {
    let object: DynamicObject = serde_json::from_value(document)?;
    let kind = GroupVersionKind::try_from(
        object
            .types
            .as_ref()
            .ok_or("it needs an apiVersion and a kind")?,
    )?;
    let name = object
        .metadata
        .name
        .as_deref()
        .ok_or("it needs a metadata.name")?;
    let found = retry(async || {
        pinned_kind(client, &kind)
            .await
            .map_err(|error| error.to_string())
    })
    .await;
    let (resource, capabilities) =
        found.map_err(|why| format!("the cluster does not serve {}: {why}", kind.kind))?;
    let namespace = object
        .metadata
        .namespace
        .as_deref()
        .unwrap_or(client.default_namespace());
    let api: Api<DynamicObject> = match capabilities.scope {
        Scope::Namespaced => Api::namespaced_with(client.clone(), namespace, &resource),
        Scope::Cluster => Api::all_with(client.clone(), &resource),
    };
    api.patch(
        name,
        &PatchParams::apply("davit-testkit").force(),
        &Patch::Apply(&object),
    )
    .await?;
    Ok(())
}
