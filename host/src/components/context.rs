//! What all components share, and what all revisions of one component share.

use std::sync::{Arc, OnceLock};

use davit_cluster::Client;

use davit_core::guest::{health_checks::GuestHealthChecks, metrics::GuestMetrics};
use davit_wasm::{Engine, Process, Settings};
use tokio::sync::{Notify, watch};

use super::{observer::SyncObserver, store::RecordStores};
use crate::{
    ComponentConfig, Error,
    environment::Environment,
    external::HttpClient,
    recording::Recorder,
    status::{ClusterCheck, ComponentState},
};

pub(crate) struct Services {
    pub(crate) environment: Arc<Environment>,
    pub(super) engine: Engine,
    pub(super) http_client: HttpClient,
    pub(super) records: RecordStores,
    pub(super) cluster_check: Option<Arc<ClusterCheck>>,
    /// Signalled when a component loads, fails to, starts to serve, or is removed.
    pub(super) progress: Notify,
    /// Signalled whenever a component's revisions may have changed.
    pub(crate) changes: watch::Sender<()>,
    shadow_client: OnceLock<Client>,
    webhook_client: OnceLock<Client>,
}

impl Services {
    pub(super) fn new(
        environment: Arc<Environment>,
        records: RecordStores,
        cluster_check: Option<Arc<ClusterCheck>>,
    ) -> Result<Arc<Self>, Error> {
        let options = &environment.options;
        let engine = Engine::within(
            &environment.memory,
            options.compile.clone(),
            &options.limits,
            &environment.metrics,
        );
        Ok(Arc::new(Self {
            engine: engine.map_err(|error| Error::Engine(error.to_string()))?,
            http_client: HttpClient::new(options.client.timeout),
            records,
            cluster_check,
            progress: Notify::new(),
            changes: Default::default(),
            shadow_client: OnceLock::new(),
            webhook_client: OnceLock::new(),
            environment,
        }))
    }

    /// A client with a throttle of its own, so that shadow runs never make a live call wait.
    pub(super) fn shadow_client(&self) -> Result<Client, String> {
        self.own_client(&self.shadow_client, "a shadow run")
    }

    /// A client with a throttle of its own, so that busy syncs never make a webhook wait.
    pub(super) fn webhook_client(&self) -> Result<Client, String> {
        self.own_client(&self.webhook_client, "a webhook")
    }

    fn own_client(&self, kept: &OnceLock<Client>, purpose: &str) -> Result<Client, String> {
        if let Some(client) = kept.get() {
            return Ok(client.clone());
        }
        let environment = &self.environment;
        let config = environment.cluster(purpose)?.config.clone();
        let client = Client::new(
            config,
            environment.options.client.clone(),
            &environment.metrics,
        );
        let client = client.map_err(|error| error.to_string())?;
        Ok(kept.get_or_init(|| client).clone())
    }
}

#[derive(Clone)]
pub(super) struct ComponentContext {
    pub(super) state: Arc<ComponentState>,
    pub(super) services: Arc<Services>,
    pub(super) health_checks: Arc<GuestHealthChecks>,
    pub(super) metrics: Arc<GuestMetrics>,
    pub(super) observer: Arc<SyncObserver>,
    pub(super) recorder: Option<Arc<Recorder>>,
}

impl ComponentContext {
    pub(super) fn new(name: &str, state: Arc<ComponentState>, services: Arc<Services>) -> Self {
        let environment = &services.environment;
        let (health, gate) = (state.health.clone(), state.syncing_gate().clone());
        // No guest can declare a name with a colon, so a tenant's metrics are its own.
        let prefix = state
            .tenant()
            .map(|namespace| format!("tenant:{}:", namespace.replace('-', "_")));
        Self {
            health_checks: GuestHealthChecks::new(name, health, gate),
            metrics: GuestMetrics::with_prefix(
                name,
                &prefix.unwrap_or_default(),
                &environment.metrics,
            ),
            observer: Arc::default(),
            recorder: (environment.options.recording.as_ref())
                .map(|options| Recorder::of_retries(name, options)),
            state,
            services,
        }
    }

    /// Whether this host keeps the caches of the component's controllers.
    pub(super) fn keeps_caches(&self) -> bool {
        (self.state.placement.as_ref()).is_none_or(|placement| *placement.keeps_caches().borrow())
    }

    pub(super) fn guest_settings(&self, config: &ComponentConfig) -> Result<Settings, String> {
        let environment = &self.services.environment;
        // A pod's root is often read-only, and its cache folder never is.
        let scratch = environment
            .options
            .compile
            .cache_dir
            .as_ref()
            .map_or_else(std::env::temp_dir, |cache| cache.join("files"));
        Ok(Settings {
            process: Arc::new(Process::new(
                config.process.clone(),
                config.folders.clone(),
                &scratch,
            )?),
            component: config.name.clone(),
            config: config.config.to_string().into(),
            // Guests take it for their home, and the host's is out of a tenant's reach.
            host_namespace: self.state.tenant().unwrap_or(&environment.namespace).into(),
            quota: environment.quota(config),
            log_level: config.log_level,
            health_checks: self.health_checks.clone(),
            metrics: self.metrics.clone(),
            usage: self.state.usage.clone(),
        })
    }
}
