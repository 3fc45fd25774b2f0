//! The [`Effects`] that really happen: caches, the API server, events, outbound HTTP and secrets.

mod api_call;
mod outbound;
mod secret_values;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use davit_core::{
    Key, ResourceType,
    cache::{Cache, Object, Query, Started, Target},
    controller::SyncContext,
    event::Event,
    gate::Permit,
    guest::imports::{ApiError, Effects, Request},
    guest::limits::Quota,
    text::quoted,
};
pub use outbound::Outbound;
use tokio::io::AsyncReadExt;

use crate::Client;

const MAX_SECRET_BYTES: u64 = 1 << 20;

/// The effects of one controller. It checks no grants: wrap it in
/// [`Granted`](davit_core::guest::imports::Granted) for code that is not trusted.
pub struct LiveEffects {
    client: Option<Client>,
    caches: Vec<Cache>,
    outbound: Outbound,
    secrets: BTreeMap<String, PathBuf>,
    quota: Arc<Quota>,
    /// A sync that outlives its revision still reads these.
    _informers: Vec<Started>,
}

impl LiveEffects {
    /// Effects that read `caches` by their names, and keep their informers running. Without a
    /// client, calls to the cluster fail.
    pub fn new(
        client: Option<Client>,
        caches: Vec<Cache>,
        outbound: Outbound,
        quota: Arc<Quota>,
    ) -> Self {
        let informers = caches
            .iter()
            .flat_map(Cache::informers)
            .map(|informer| informer.start())
            .collect();
        Self {
            client,
            caches,
            outbound,
            secrets: BTreeMap::new(),
            quota,
            _informers: informers,
        }
    }

    /// Names files as secrets.
    #[must_use]
    pub fn with_secrets(self, secrets: BTreeMap<String, PathBuf>) -> Self {
        Self { secrets, ..self }
    }

    fn client(&self) -> Result<&Client, ApiError> {
        self.client
            .as_ref()
            .ok_or_else(|| ApiError::host(ApiError::UNAVAILABLE, "the host has no cluster"))
    }

    fn cache(&self, name: &str) -> Result<&Cache, ApiError> {
        match self.caches.iter().find(|cache| cache.name() == name) {
            Some(cache) if cache.is_synced() => Ok(cache),
            // An empty answer would say that the objects are gone.
            Some(cache) => Err(ApiError::host(
                ApiError::UNAVAILABLE,
                format!(
                    "the watch {name} has not synced: {}",
                    davit_core::startup::unsynced([cache]).join("; ")
                ),
            )),
            None => Err(ApiError::invalid(format!(
                "there is no watch {}",
                quoted(name)
            ))),
        }
    }

    /// What `cache` would hold if it were up to date. It lists, so it needs no more RBAC than the watch.
    async fn read_live(
        &self,
        cache: &Cache,
        namespace: Option<&str>,
        narrow: impl Fn(&mut Target),
    ) -> Result<Vec<Arc<Object>>, ApiError> {
        let mut objects = Vec::new();
        for informer in cache
            .informers()
            .iter()
            .filter(|informer| informer.store().state().synced)
        {
            let mut target = informer.target().clone();
            if let Some(namespace) =
                namespace.filter(|it| target.resource.namespaced && !it.is_empty())
            {
                if !target.covers_namespace(namespace) {
                    continue;
                }
                target.namespace = Some(namespace.into());
            }
            narrow(&mut target);
            objects.extend(self.client()?.list_live(&target).await?);
        }
        Ok(objects)
    }
}

/// Every write passes here. Outside a sync there is no permit, so there are no writes.
fn write_permit(sync: Option<&SyncContext>) -> Result<&Permit, ApiError> {
    let permit = sync
        .ok_or_else(|| ApiError::host(ApiError::INTERRUPTED, "writes are possible only in a sync"))?
        .permit();
    permit.check()?;
    Ok(permit)
}

/// Lets the sync know of a failure that is the cluster's.
async fn on_behalf_of<T>(
    sync: Option<&SyncContext>,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    match sync {
        Some(sync) => sync.call_cluster(call).await,
        None => call.await,
    }
}

#[async_trait]
impl Effects for LiveEffects {
    async fn cached_get(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        key: &Key,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        let cache = self.cache(watch)?;
        let Some(sync) = sync else {
            return Ok(cache.get(key));
        };
        let cached = sync.get(cache, key);
        // Such a list would find nothing, and RBAC that is held to the watch's name may refuse it.
        let is_of_another = |target: &Target| {
            target
                .fields
                .only_name()
                .is_some_and(|name| name != key.name())
        };
        if !sync.must_read_live(cache)
            || cache
                .informers()
                .iter()
                .any(|it| is_of_another(it.target()))
        {
            return Ok(cached);
        }
        self.quota.pace_api_call().await;
        let live = self.read_live(cache, Some(key.namespace()), |target| {
            target.fields = target.fields.clone().and_name(key.name())
        });
        Ok(sync
            .call_cluster(live)
            .await?
            .into_iter()
            .find(|object| object.key() == key))
    }

    async fn cached_list(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        query: &Query,
    ) -> Result<Vec<Arc<Object>>, ApiError> {
        let cache = self.cache(watch)?;
        let Some(sync) = sync else {
            return cache.list(query).await;
        };
        let cached = sync.list(cache, query).await?;
        if !sync.must_read_live(cache) {
            return Ok(cached);
        }
        self.quota.pace_api_call().await;
        let live = self.read_live(cache, query.namespace.as_deref(), |target| {
            if target.labels.is_empty() {
                target.labels = query.labels.clone();
            }
        });
        cache.select(query, sync.call_cluster(live).await?).await
    }

    async fn call(&self, sync: Option<&SyncContext>, request: Request) -> Result<Bytes, ApiError> {
        // Not within `call_cluster`: this wait is no failure of the cluster.
        self.quota.pace_api_call().await;
        on_behalf_of(sync, api_call::send(self.client()?, sync, &request)).await
    }

    async fn serves(
        &self,
        sync: Option<&SyncContext>,
        resource: &ResourceType,
    ) -> Result<bool, ApiError> {
        let client = self.client()?;
        self.quota.pace_api_call().await;
        client.forget_served(resource);
        on_behalf_of(sync, client.serves(resource)).await
    }

    fn record(&self, sync: &SyncContext, event: Event) -> Result<(), ApiError> {
        write_permit(Some(sync))?;
        sync.recorder().record(event);
        Ok(())
    }

    async fn http(
        &self,
        sync: Option<&SyncContext>,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, ApiError> {
        let only_reads = matches!(*request.method(), http::Method::GET | http::Method::HEAD);
        let permit = if only_reads {
            sync.map(SyncContext::permit)
        } else {
            Some(write_permit(sync)?)
        };
        self.outbound
            .send(request, permit.cloned(), self.quota.clone())
            .await
    }

    async fn secret(&self, name: &str) -> Result<Vec<u8>, ApiError> {
        let unavailable = |why: String| {
            ApiError::host(
                ApiError::UNAVAILABLE,
                format!("secret {}: {why}", quoted(name)),
            )
        };
        let path = self.secrets.get(name).ok_or_else(|| {
            unavailable("add it to the component's `secrets` in the configuration file".into())
        })?;
        let mut content = Vec::new();
        let read = async {
            tokio::fs::File::open(path)
                .await?
                .take(MAX_SECRET_BYTES + 1)
                .read_to_end(&mut content)
                .await
        };
        match read.await {
            Ok(length) if length as u64 > MAX_SECRET_BYTES => Err(ApiError::limit(format!(
                "secret {} has more than 1 MiB",
                quoted(name)
            ))),
            Ok(_) => Ok(content),
            Err(error) => Err(unavailable(format!(
                "cannot read {}: {error}",
                path.display()
            ))),
        }
    }
}
