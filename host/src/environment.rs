//! What the parts of a host share.

use std::sync::{Arc, OnceLock};

use davit_cluster::{Client, ClientOptions, EventSink, Events, Informers, sharding::Fleet};
use davit_core::{
    Key,
    controller::{Controller, ControllerError, ControllerSpec, Syncer, Writers},
    event::{LogRecorder, Recorder},
    gate::Gate,
    guest::limits::{Limit, Quota},
    health::Health,
    memory::Budget,
    metrics::Metrics,
};
use tokio_util::task::TaskTracker;

use crate::{
    ComponentConfig, Error, Options,
    components::store::config_map::config_map_name,
    status::ControllerRegistry,
    webhooks::{SharedRoutes, own_objects::OwnObjects},
};

/// Asks for a list with only the metadata of each object.
pub(crate) const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

pub(crate) struct Environment {
    pub(crate) options: Options,
    pub(crate) namespace: String,
    pub(crate) identity: String,
    pub(crate) gate: Gate,
    pub(crate) cluster: Option<Cluster>,
    /// For the host's own events.
    pub(crate) recorder: Arc<dyn Recorder>,
    pub(crate) metrics: Metrics,
    pub(crate) memory: Budget,
    pub(crate) health: Health,
    pub(crate) controllers: ControllerRegistry,
    pub(crate) writers: Writers,
    pub(crate) routes: SharedRoutes,
    pub(crate) own_objects: Arc<OwnObjects>,
    /// Set with sharding.
    pub(crate) fleet: Option<Arc<Fleet>>,
    /// Set if there is an election.
    pub(crate) election_failure: OnceLock<tokio::sync::watch::Receiver<Option<String>>>,
    /// The campaign for leadership begins once nobody holds a token of this.
    pub(crate) warming_up: TaskTracker,
}

pub(crate) struct Cluster {
    pub(crate) config: kube::Config,
    pub(crate) client: Client,
    pub(crate) informers: Informers,
    pub(crate) events: Events,
    /// See [`Environment::host_client`].
    pub(crate) host_client: OnceLock<Client>,
}

impl Cluster {
    /// No event is sent unless the sink is run.
    pub(crate) async fn connect(
        config: kube::Config,
        options: &Options,
        (namespace, identity): (&str, &str),
        memory: &Budget,
        metrics: &Metrics,
    ) -> Result<(Self, EventSink), Error> {
        let client = Client::authenticated(config.clone(), options.client.clone(), metrics).await?;
        let (events, sink) = Events::new(
            client.clone(),
            options.events.clone(),
            namespace,
            identity,
            metrics,
        );
        let informers = Informers::within(memory, client.clone(), metrics);
        if let Some(election) = &options.election {
            // A controller of all ConfigMaps could never write this one, and would fail on it for
            // ever.
            informers.hide_config_map(Key::new(namespace, &config_map_name(&election.id)));
        }
        let cluster = Self {
            config,
            informers,
            host_client: OnceLock::new(),
            client,
            events,
        };
        Ok((cluster, sink))
    }

    /// Reads field managers with a list, since a controller that watches a kind may list it, but
    /// may lack the right to get.
    pub(crate) fn writers(&self) -> Writers {
        let client = self.client.clone();
        Writers::new(move |resource, key| {
            let path = davit_cluster::resource_path(&resource, key.namespace(), "", "");
            let query = form_urlencoded::Serializer::new(String::new())
                .append_pair("fieldSelector", &format!("metadata.name={}", key.name()))
                .finish();
            let request = http::Request::get(format!("{path}?{query}"))
                .header(http::header::ACCEPT, METADATA_LIST)
                .body(bytes::Bytes::new());
            let client = client.clone();
            async move {
                let body = client.send(request.ok()?, None).await.ok()?;
                let mut list: serde_json::Value = serde_json::from_slice(&body).ok()?;
                Some(list.pointer_mut("/items/0/metadata")?.take())
            }
        })
    }
}

impl Environment {
    /// For a command that loads components, and neither leads nor serves.
    pub(crate) fn of_command(options: &Options, namespace: &str) -> Self {
        Self {
            writers: Default::default(),
            routes: Default::default(),
            own_objects: Arc::new(OwnObjects::of(options, namespace)),
            memory: Default::default(),
            options: options.clone(),
            namespace: namespace.into(),
            identity: String::new(),
            gate: Gate::closed(),
            cluster: None,
            fleet: None,
            recorder: Arc::new(LogRecorder),
            metrics: Default::default(),
            health: Default::default(),
            election_failure: Default::default(),
            warming_up: Default::default(),
            controllers: Default::default(),
        }
    }

    pub(crate) fn cluster(&self, needed_by: &str) -> Result<&Cluster, String> {
        self.cluster.as_ref().ok_or_else(|| {
            format!("{needed_by} needs a cluster, and none is configured; pass --kubeconfig or --local-cluster, set KUBECONFIG, or run in a pod")
        })
    }

    /// A client with its own connections and no throttle, so that controllers cannot starve the
    /// caller. `purpose` is named in the error if there is no cluster.
    pub(crate) fn new_client(&self, purpose: &str) -> Result<Client, Error> {
        let config = self
            .cluster(purpose)
            .map_err(Error::Options)?
            .config
            .clone();
        let mut options = ClientOptions::default();
        options
            .user_agent
            .clone_from(&self.options.client.user_agent);
        Ok(Client::new(config, options, &self.metrics)?)
    }

    /// The one such client for the rollout record, probation and registrations.
    pub(crate) fn host_client(&self, purpose: &str) -> Result<Client, Error> {
        let shared = &self.cluster(purpose).map_err(Error::Options)?.host_client;
        if let Some(client) = shared.get() {
            return Ok(client.clone());
        }
        let client = self.new_client(purpose)?;
        Ok(shared.get_or_init(|| client).clone())
    }

    /// A component's limits: its own, else the host's.
    pub(crate) fn quota(&self, config: &ComponentConfig) -> Arc<Quota> {
        Quota::new(
            &config.name,
            config.limits.or(&self.options.limits),
            &self.metrics,
        )
    }

    /// A controller that shows in `/status`. A component's is named `COMPONENT/NAME`.
    pub(crate) fn controller(
        &self,
        component: Option<&str>,
        name: &str,
        spec: ControllerSpec,
    ) -> Result<Controller, ControllerError> {
        let name = component.map_or(name.into(), |component| format!("{component}/{name}"));
        Controller::new(&name, spec, &self.metrics)
            .inspect(|controller| self.controllers.add(component, controller))
    }

    /// A spec with the host's deadlines and thresholds.
    pub(crate) fn spec(&self, syncer: impl Syncer + 'static) -> ControllerSpec {
        ControllerSpec::new(syncer)
            .sync_timeout(self.options.limits.duration(Limit::SyncTimeout))
            .cache_sync_timeout(self.options.cache_sync_timeout)
            .own_writes_timeout(self.options.own_writes_timeout)
            .hot_loop_threshold(self.options.hot_loop_threshold)
            .writers(self.writers.clone())
    }
}
