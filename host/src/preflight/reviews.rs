//! Asks a cluster which kinds it serves and what it allows. An access review stores nothing.

use std::collections::{BTreeMap, BTreeSet};

use axum::http::Method;
use davit_cluster::Client;
use davit_core::guest::imports::ApiError;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{GroupResource, needs::Access};

const CONCURRENT_REVIEWS: usize = 8;

/// The resources and subresources that the cluster serves in any version of `group`, and whether
/// each is namespaced.
pub(super) async fn served(
    client: &Client,
    group: &str,
) -> Result<BTreeMap<GroupResource, bool>, ApiError> {
    let list = async |path: &str, field: &str| match client.get::<Value>(path).await {
        Ok(answer) => Ok(answer[field].as_array().cloned().unwrap_or_default()),
        Err(error) if error.is_not_found() => Ok(Vec::new()),
        Err(error) => Err(error),
    };
    let mut paths = BTreeSet::new();
    if group.is_empty() {
        paths.insert("/api/v1".to_owned());
    } else {
        let versions = list(&format!("/apis/{group}"), "versions").await?;
        paths.extend(
            versions.iter().filter_map(|version| {
                Some(format!("/apis/{group}/{}", version["version"].as_str()?))
            }),
        );
    }
    let mut resources = BTreeMap::new();
    for path in paths {
        for entry in list(&path, "resources").await? {
            let resource = GroupResource::new(group, entry["name"].as_str().unwrap_or_default());
            resources.insert(resource, entry["namespaced"] == true);
        }
    }
    Ok(resources)
}

/// Those of `needs` that the client's user lacks, in their order.
pub(super) async fn denied<'a>(
    client: &Client,
    needs: impl Iterator<Item = &'a Access>,
) -> Result<Vec<&'a Access>, ApiError> {
    let review = |access: &'a Access| async move {
        let attributes = json!({
            "namespace": access.namespace,
            "group": access.resource.group,
            "resource": access.resource.plural,
            "subresource": access.subresource,
            "name": access.name,
            "verb": access.verb,
        });
        let question = json!({"spec": {"resourceAttributes": attributes}});
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let answer: Value = client.json(Method::POST, path, Some(&question)).await?;
        Ok::<_, ApiError>((answer["status"]["allowed"] != true).then_some(access))
    };
    let verdicts: Vec<_> = stream::iter(needs)
        .map(review)
        .buffered(CONCURRENT_REVIEWS)
        .try_collect()
        .await?;
    Ok(verdicts.into_iter().flatten().collect())
}
