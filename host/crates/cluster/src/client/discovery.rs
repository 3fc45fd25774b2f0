//! Whether the cluster serves a kind.

use std::{collections::HashMap, time::Duration};

use davit_core::{ResourceType, guest::imports::ApiError};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use super::{Client, path::group_path};

/// How long a kind counts as served. Its CRD may be deleted at any time.
const REMEMBER_FOR: Duration = Duration::from_secs(60);

/// When each kind was last seen to be served.
pub(super) type Served = Mutex<HashMap<ResourceType, Instant>>;

#[derive(Deserialize)]
struct GroupVersion {
    resources: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    kind: String,
    namespaced: bool,
}

impl Client {
    /// Whether the cluster serves `resource`. Only a served kind is remembered, for a minute.
    ///
    /// # Errors
    /// `InvalidArgument` if the plural is served, but with another kind or scope.
    pub async fn serves(&self, resource: &ResourceType) -> Result<bool, ApiError> {
        if self
            .0
            .served
            .lock()
            .get(resource)
            .is_some_and(|seen| seen.elapsed() < REMEMBER_FOR)
        {
            return Ok(true);
        }
        let entries = match self.get::<GroupVersion>(&group_path(resource)).await {
            Ok(group) => group.resources.unwrap_or_default(),
            Err(error) if error.is_not_found() => return Ok(false),
            Err(error) => return Err(error),
        };
        let Some(entry) = entries.iter().find(|entry| entry.name == resource.plural) else {
            return Ok(false);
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
        self.0
            .served
            .lock()
            .insert(resource.clone(), Instant::now());
        Ok(true)
    }

    /// Makes the next [`serves`](Self::serves) ask again.
    pub(crate) fn forget_served(&self, resource: &ResourceType) {
        self.0.served.lock().remove(resource);
    }
}
