//! The one seam between a guest and the world.
//!
//! A guest's every read, write and event goes through an [`Effects`]. [`Granted`] wraps one and
//! refuses what is not allowed; a dry run or a replay would wrap it in the same way.

mod error;
mod granted;
mod grants;
#[cfg(test)]
mod properties;
mod request;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
pub use error::ApiError;
pub use granted::Granted;
pub use grants::{Grant, Grants, HostPattern, Namespaces, Refusal, Rule};
pub use request::{MAX_BODY_BYTES, Operation, Options, PatchType, Request};

use crate::{
    Key, ResourceType,
    cache::{Object, Query},
    controller::SyncContext,
    event::Event,
};

/// What one controller can do. `sync` is the sync on whose behalf a call is made; a call without
/// one cannot write.
#[async_trait]
pub trait Effects: Send + Sync {
    /// One object from the cache named `watch`.
    async fn cached_get(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        key: &Key,
    ) -> Result<Option<Arc<Object>>, ApiError>;

    /// A snapshot from the cache named `watch`.
    async fn cached_list(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        query: &Query,
    ) -> Result<Vec<Arc<Object>>, ApiError>;

    /// Calls the API server, and returns the body of its answer.
    async fn call(&self, sync: Option<&SyncContext>, request: Request) -> Result<Bytes, ApiError>;

    /// Whether the cluster serves a kind now.
    async fn serves(
        &self,
        sync: Option<&SyncContext>,
        resource: &ResourceType,
    ) -> Result<bool, ApiError>;

    /// Notes an event.
    fn record(&self, sync: &SyncContext, event: Event) -> Result<(), ApiError>;

    /// Sends one request outside the cluster. Redirects are returned, not followed.
    async fn http(
        &self,
        sync: Option<&SyncContext>,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, ApiError>;

    /// The content of a secret that the operator named.
    async fn secret(&self, name: &str) -> Result<Vec<u8>, ApiError>;
}
