//! Loads components as a run does, but starts no controller.

use std::{sync::Arc, time::Duration};

use davit_core::{
    cache::{Cache, Problem},
    startup::unsynced,
};
use davit_wasm::{Engine, Guest};
use futures::future::join_all;
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};

use super::{
    context::{ComponentContext, Services},
    revision::Revision,
    store::RecordStores,
};
use crate::{
    ComponentConfig, Error,
    environment::Environment,
    recording::Recorder,
    shadow::{imports::Forbidden, objects::ObjectRun, run::ShadowController},
    sources::Content,
    status::StatusRegistry,
};

pub(crate) struct SetupRunner {
    registry: Arc<StatusRegistry>,
    services: Arc<Services>,
}

impl SetupRunner {
    pub(crate) fn new(environment: Arc<Environment>) -> Result<Self, Error> {
        Ok(Self {
            registry: StatusRegistry::new(environment.clone()),
            services: Services::new(environment, RecordStores::default(), None)?,
        })
    }

    pub(crate) async fn set_up(
        &self,
        config: &ComponentConfig,
        content: Content,
    ) -> Result<Guest, String> {
        self.set_up_in(&self.context(config)?, config, content)
            .await
    }

    /// Loads a component, and waits for its caches. Its controllers capture their writes, and
    /// estimate those that RBAC forbids. If it has webhooks, there is also a run for those.
    pub(crate) async fn shadow_controllers(
        &self,
        config: &ComponentConfig,
        content: Content,
        recorder: Option<Arc<Recorder>>,
    ) -> Result<(Vec<ShadowController>, Option<ObjectRun>), String> {
        let context = self.context(config)?;
        let guest = self.set_up_in(&context, config, content).await?;
        let revision = Revision::build(guest, Arc::new(config.clone()), Arc::default(), &context)?;
        let caches = revision.awaited();
        let deadline = self.services.environment.options.cache_sync_timeout;
        let has_synced = async {
            tokio::select! {
                _ = join_all(caches.iter().map(Cache::synced)) => true,
                () = wait_until_refused(caches) => false,
            }
        };
        if timeout(deadline, has_synced).await != Ok(true) {
            return Err(format!(
                "its watches have not synced: {}",
                unsynced(caches).join("; ")
            ));
        }
        // The keys there are unknown, so a diff without them would look complete and not be.
        if let Some(namespace) = caches.iter().flat_map(Cache::forbidden_namespaces).next() {
            return Err(format!(
                "RBAC forbids listing what it watches in the namespace {namespace}"
            ));
        }
        let controllers =
            revision.shadow_controllers(&self.services, Forbidden::IsEstimated, recorder)?;
        Ok((controllers, revision.object_run(None, &self.services)?))
    }

    pub(crate) fn guest_threads(&self) -> &Handle {
        self.services.engine.threads()
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.services.engine
    }

    fn context(&self, config: &ComponentConfig) -> Result<ComponentContext, String> {
        let state = self.registry.add(config);
        let state = state.map_err(|error| error.to_string())?;
        Ok(ComponentContext::new(
            &config.name,
            state,
            self.services.clone(),
        ))
    }

    async fn set_up_in(
        &self,
        context: &ComponentContext,
        config: &ComponentConfig,
        content: Content,
    ) -> Result<Guest, String> {
        let settings = Arc::new(context.guest_settings(config)?);
        let code = self.services.engine.load(content.wasm, &content.digest);
        let guest = async { Guest::set_up(code.await?, settings).await }.await;
        let guest = guest.map_err(|error| format!("{}: {error}", config.source))?;
        guest.check_instances(|declared| config.workers_of(declared))?;
        Ok(guest)
    }
}

/// Waits until the server has said that a cache cannot sync: its kind is forbidden, or not served.
async fn wait_until_refused(caches: &[Cache]) {
    let is_refused = |cache: &Cache| {
        let mut states = cache
            .informers()
            .iter()
            .map(|informer| informer.store().state());
        states.any(|state| {
            state.forbidden || (state.problem == Some(Problem::NotServed) && !cache.accepts(&state))
        })
    };
    while !caches.iter().any(is_refused) {
        sleep(Duration::from_millis(100)).await;
    }
}
