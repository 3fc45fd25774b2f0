//! The layer of a guest's imports that reaches the cluster: caches and the API server.

mod api_call;
mod attribution;
pub mod dry_run;
mod secret_values;

use std::sync::Arc;

use davit_core::{
    Key, ResourceType,
    cache::{Cache, Object, Query, Started, Target},
    controller::SyncContext,
    guest::{
        imports::{ApiError, AsyncCall, Call, Imports, Invocation, PendingReply, Reply, Request},
        limits::Quota,
    },
    text::quoted,
};

pub use self::attribution::Author;
use crate::Client;

/// Serves one controller's cached reads and API calls, and passes other calls on. It checks no
/// grants: put [`Granted`](davit_core::guest::imports::Granted) above it.
pub struct ClusterImports<I> {
    inner: I,
    client: Option<Client>,
    caches: Vec<Cache>,
    quota: Arc<Quota>,
    author: Option<Author>,
    only_dry_runs: bool,
    /// Keeps the informers running for a sync that outlives its revision.
    _informers: Vec<Started>,
}

impl<I: Imports> ClusterImports<I> {
    /// Reads `caches` by their names, and keeps their informers running. Without a client, calls
    /// to the API server fail.
    pub fn new(inner: I, client: Option<Client>, caches: Vec<Cache>, quota: Arc<Quota>) -> Self {
        let informers = caches
            .iter()
            .flat_map(Cache::informers)
            .map(|informer| informer.start())
            .collect();
        Self {
            _informers: informers,
            ..Self::without_starting(inner, client, caches, quota)
        }
    }

    /// As [`Self::new`], for a caller that decides by itself when the informers run.
    pub fn without_starting(
        inner: I,
        client: Option<Client>,
        caches: Vec<Cache>,
        quota: Arc<Quota>,
    ) -> Self {
        Self {
            inner,
            client,
            caches,
            quota,
            author: None,
            only_dry_runs: false,
            _informers: Vec::new(),
        }
    }

    /// Names `author` with each write.
    #[must_use]
    pub fn written_by(self, author: Author) -> Self {
        Self {
            author: Some(author),
            ..self
        }
    }

    /// Turns every write into a dry run, and refuses those that a server might store regardless.
    #[must_use]
    pub fn only_dry_runs(self) -> Self {
        Self {
            only_dry_runs: true,
            ..self
        }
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

    /// The cache of a watch, if it can answer for `namespace`, or for all namespaces.
    fn readable_cache(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        namespace: Option<&str>,
    ) -> Result<&Cache, ApiError> {
        let cache = self.cache(watch)?;
        note_unavailable(sync, cache.check_readable(namespace))?;
        Ok(cache)
    }

    /// Reads from the API server what `cache` would hold if it were up to date. This lists even for
    /// one object, so that it needs no more RBAC than the watch does.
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
                namespace.filter(|namespace| target.resource.namespaced && !namespace.is_empty())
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

    async fn get(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        key: &Key,
        subscribe: bool,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        let cache = self.readable_cache(sync, watch, Some(key.namespace()))?;
        let check_miss = || note_unavailable(sync, cache.check_complete(Some(key.namespace())));
        // The sync must not record a miss in an incomplete cache as a deletion.
        if cache.get(key).is_none() {
            check_miss()?;
        }
        let cached = match sync {
            Some(sync) if subscribe => sync.get(cache, key),
            _ => cache.get(key),
        };
        // The cache may have become incomplete since the first check.
        if cached.is_none() {
            check_miss()?;
        }
        let Some(sync) = sync.filter(|sync| sync.must_read_live(cache)) else {
            return Ok(cached);
        };
        // If the watch selects one other name, a live list would find nothing. RBAC that allows
        // only that name might also refuse the list.
        let mut only_names = cache
            .informers()
            .iter()
            .filter_map(|informer| informer.target().fields.only_name());
        if only_names.any(|name| name != key.name()) {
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

    async fn list(
        &self,
        sync: Option<&SyncContext>,
        watch: &str,
        query: &Query,
        subscribe: bool,
    ) -> Result<Vec<Arc<Object>>, ApiError> {
        let cache = self.readable_cache(sync, watch, query.namespace.as_deref())?;
        let check = || note_unavailable(sync, cache.check_complete(query.namespace.as_deref()));
        check()?;
        let cached = match sync {
            Some(sync) if subscribe => sync.list(cache, query).await?,
            _ => cache.list(query).await?,
        };
        // The cache may have become incomplete during the read.
        check()?;
        let Some(sync) = sync.filter(|sync| sync.must_read_live(cache)) else {
            return Ok(cached);
        };
        self.quota.pace_api_call().await;
        let live = self.read_live(cache, query.namespace.as_deref(), |target| {
            if target.labels.is_empty() {
                target.labels = query.labels.clone();
            }
        });
        cache.select(query, sync.call_cluster(live).await?).await
    }

    async fn call_api(
        &self,
        invocation: &Invocation,
        mut request: Request,
    ) -> Result<Reply, ApiError> {
        if self.only_dry_runs && request.operation().is_write() {
            note_failure(invocation, dry_run::check(self.client()?, &request)).await?;
            request = request.into_dry_run();
        }
        // Wait before the call is timed, because our own rate limit is no failure of the cluster.
        self.quota.pace_api_call().await;
        let sent = api_call::send(self.client()?, self.author.as_ref(), invocation, &request);
        note_failure(invocation, sent).await.map(Reply::Bytes)
    }

    async fn serves(
        &self,
        invocation: &Invocation,
        resource: ResourceType,
    ) -> Result<Reply, ApiError> {
        let client = self.client()?;
        self.quota.pace_api_call().await;
        client.forget_served(&resource);
        let served = note_failure(invocation, client.serves(&resource)).await;
        served.map(Reply::Bool)
    }

    async fn discover(&self, invocation: &Invocation, path: String) -> Result<Reply, ApiError> {
        let client = self.client()?;
        self.quota.pace_api_call().await;
        let document = note_failure(invocation, client.get::<serde_json::Value>(&path)).await?;
        Ok(Reply::Bytes(document.to_string().into()))
    }
}

/// Passes on a cache's `check`. If the check failed, the running sync is told so.
fn note_unavailable(
    sync: Option<&SyncContext>,
    check: Result<(), ApiError>,
) -> Result<(), ApiError> {
    if let (Some(sync), Err(_)) = (sync, &check) {
        sync.note_unavailable_read();
    }
    check
}

/// Awaits `call`. If the cluster is at fault for a failure, the running sync is told so.
async fn note_failure<T>(
    invocation: &Invocation,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    match invocation.sync() {
        Some(sync) => sync.call_cluster(call).await,
        None => call.await,
    }
}

impl<I: Imports> Imports for ClusterImports<I> {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        self.inner.call(invocation, call)
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        let sync = invocation.sync();
        match call {
            AsyncCall::CacheGet {
                watch,
                key,
                subscribe,
            } => Box::pin(async move {
                let object = self.get(sync, &watch, &key, subscribe).await?;
                Ok(Reply::Object(object))
            }),
            AsyncCall::CacheList {
                watch,
                query,
                subscribe,
            } => Box::pin(async move {
                let objects = self.list(sync, &watch, &query, subscribe).await?;
                Ok(Reply::Objects(objects))
            }),
            AsyncCall::Api(request) => Box::pin(self.call_api(invocation, request)),
            AsyncCall::Serves(resource) => Box::pin(self.serves(invocation, resource)),
            AsyncCall::Discover(path) => Box::pin(self.discover(invocation, path)),
            other => self.inner.call_async(invocation, other),
        }
    }
}

#[cfg(test)]
mod tests;
