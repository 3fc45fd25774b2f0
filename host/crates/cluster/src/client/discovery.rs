//! Whether the cluster serves a kind.

use std::{collections::HashMap, sync::Arc, time::Duration};

use davit_core::{ResourceType, guest::imports::ApiError};
use futures::{
    FutureExt,
    future::{BoxFuture, WeakShared},
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use super::{Client, path::group_path};

/// How long a kind counts as served. Its CRD may be deleted at any time.
const REMEMBER_FOR: Duration = Duration::from_secs(60);

type Answer = Result<Arc<Vec<Entry>>, ApiError>;

#[derive(Default)]
pub(super) struct Discovery {
    /// When each kind was last seen to be served, and whether it had a storage version.
    served: Mutex<HashMap<ResourceType, (Instant, bool)>>,
    /// By path. A call is abandoned when its last caller is.
    in_flight: Mutex<HashMap<String, WeakShared<BoxFuture<'static, Answer>>>>,
}

#[derive(Deserialize)]
struct GroupVersion {
    resources: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    kind: String,
    namespaced: bool,
    #[serde(default, rename = "storageVersionHash")]
    storage_version: String,
}

impl Client {
    /// Whether the cluster serves `resource`. Only a served kind is remembered, for a minute.
    ///
    /// # Errors
    /// `InvalidArgument` if the plural is served, but with another kind or scope.
    pub async fn serves(&self, resource: &ResourceType) -> Result<bool, ApiError> {
        Ok(self.has_storage_version(resource).await?.is_some())
    }

    /// Only Kubernetes's own storage code reports a storage version, and that code honours dry
    /// runs. A kind that is not served stores nothing either.
    pub(crate) async fn honours_dry_runs(&self, resource: &ResourceType) -> Result<bool, ApiError> {
        Ok(self.has_storage_version(resource).await? != Some(false))
    }

    /// `None` if the kind is not served.
    async fn has_storage_version(&self, resource: &ResourceType) -> Result<Option<bool>, ApiError> {
        let known = self.0.discovery.served.lock().get(resource).copied();
        if let Some((_, has_version)) = known.filter(|(seen, _)| seen.elapsed() < REMEMBER_FOR) {
            return Ok(Some(has_version));
        }
        let entries = self.discover(group_path(resource)).await?;
        let Some(entry) = entries.iter().find(|entry| entry.name == resource.plural) else {
            return Ok(None);
        };
        if entry.kind != resource.kind {
            return Err(ApiError::invalid(format!(
                "the cluster serves {resource} as kind {}, not {}; correct the kind or the plural",
                entry.kind, resource.kind
            )));
        }
        if entry.namespaced != resource.namespaced {
            let scope = if entry.namespaced {
                "namespaced"
            } else {
                "cluster-scoped"
            };
            return Err(ApiError::invalid(format!(
                "the cluster serves {resource} as {scope}; declare it with namespaced: {}",
                entry.namespaced
            )));
        }
        let has_version = !entry.storage_version.is_empty();
        let mut served = self.0.discovery.served.lock();
        served.insert(resource.clone(), (Instant::now(), has_version));
        Ok(Some(has_version))
    }

    /// The resources of one group and version. Callers that ask at the same time share one call.
    async fn discover(&self, path: String) -> Answer {
        let call = {
            let mut in_flight = self.0.discovery.in_flight.lock();
            let running = in_flight.get(&path).and_then(WeakShared::upgrade);
            let running = running.filter(|call| call.peek().is_none());
            running.unwrap_or_else(|| {
                let call = self
                    .clone()
                    .ask_for_resources(path.clone())
                    .boxed()
                    .shared();
                in_flight.retain(|_, earlier| earlier.upgrade().is_some());
                in_flight.extend(call.downgrade().map(|weak| (path, weak)));
                call
            })
        };
        call.await
    }

    async fn ask_for_resources(self, path: String) -> Answer {
        match self.get::<GroupVersion>(&path).await {
            Ok(group) => Ok(Arc::new(group.resources.unwrap_or_default())),
            Err(error) if error.is_not_found() => Ok(Arc::default()),
            Err(error) => Err(error),
        }
    }

    /// Makes the next [`serves`](Self::serves) ask again.
    pub(crate) fn forget_served(&self, resource: &ResourceType) {
        self.0.discovery.served.lock().remove(resource);
    }
}
