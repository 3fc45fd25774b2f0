//! Wires a manager, a cluster and components into one host.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use davit_cluster::{LocalCluster, Reviewer};
use davit_core::{
    BoxError,
    event::{Event, LogRecorder, Recorder},
    gate::Gate,
    memory::{Budget, Marks, cgroup_limit},
    observer::FileObserver,
    supervisor::{RunContext, Stage},
    task, text,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::TaskTracker;

use crate::{
    ComponentConfig, Election, Error, Manager, Options, StartContext,
    components::ComponentSet,
    config::{self, Desired},
    election,
    environment::{Cluster, Environment},
    recording,
    webhook::{
        AdmissionRequest, ConversionDeclaration, Verdict, WebhookDeclaration, WebhookOptions,
    },
    webhooks::{
        self,
        native::{Native, NativeWebhooks},
        own_objects::OwnObjects,
    },
};

/// Makes a [`Host`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) options: Options,
    pub(crate) desired: Desired,
    native_webhooks: NativeWebhooks,
    name: String,
    version: String,
}

impl Builder {
    /// A host without components.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            desired: Desired::default(),
            native_webhooks: NativeWebhooks::default(),
            name: "davit".into(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// The program's name and version, for its events and `davit_build_info`. By default, Davit's.
    pub fn program(self, name: impl Into<String>, version: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
            ..self
        }
    }

    /// Adds a component.
    pub fn component(mut self, component: ComponentConfig) -> Self {
        self.desired.fixed.push(component);
        self
    }

    /// Names the one configuration file, whose components run beside the added ones.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.desired.file = Some(path.into());
        self
    }

    /// Adds an admission webhook in native code. It needs [`Options::webhooks`], and is served and
    /// registered as a component's is. The server starts before any cache, answers on every
    /// replica, and stops after all controllers. After an error, the failure policy decides.
    pub fn admission_webhook<R>(
        mut self,
        declaration: WebhookDeclaration,
        admit: impl Fn(AdmissionRequest) -> R + Send + Sync + 'static,
    ) -> Self
    where
        R: Future<Output = Result<Verdict, BoxError>> + Send,
    {
        self.native_webhooks
            .admission
            .push((declaration, Arc::new(Native(admit))));
        self
    }

    /// Adds the conversion of a custom resource, as [`Self::admission_webhook`] does. `convert` gets
    /// an object and the `apiVersion` to return it in.
    pub fn conversion_webhook(
        mut self,
        declaration: ConversionDeclaration,
        convert: impl Fn(Value, &str) -> Result<Value, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.native_webhooks
            .conversions
            .push((declaration, Arc::new(Native(convert))));
        self
    }

    /// For a host whose every start should run what its sources hold, as in development.
    #[doc(hidden)]
    pub fn without_rollout_record(mut self) -> Self {
        self.options.keeps_rollout_record = false;
        self
    }

    /// Checks the configuration, opens the listeners and prepares the client. Nothing runs yet.
    pub async fn build(self) -> Result<Host, Error> {
        match self.options.manager.logger.clone() {
            Some(logger) => {
                tracing::instrument::WithSubscriber::with_subscriber(self.assemble(), logger).await
            }
            None => self.assemble().await,
        }
    }

    async fn assemble(self) -> Result<Host, Error> {
        let Self {
            options,
            desired,
            native_webhooks,
            name,
            version,
        } = self;
        let configured = config::expand(&desired).await?.configured;
        let identity = options
            .identity
            .clone()
            .unwrap_or_else(davit_cluster::default_identity);
        options.validate()?;
        let mut observer = FileObserver::new(options.observer_interval);
        options
            .restart_on_change
            .iter()
            .try_for_each(|path| observer.observe(path))?;

        let gate = if options.election.is_some() {
            Gate::closed()
        } else {
            Gate::always_open()
        };
        let manager = Manager::with_gate(options.manager.clone(), gate.clone()).await?;
        let metrics = manager.metrics();
        let build_info = metrics.int_gauges(
            "davit_build_info",
            "Always 1; the labels say what runs.",
            &["name", "version", "davit_version"],
        );
        build_info
            .with_label_values(&[&name, &version, env!("CARGO_PKG_VERSION")])
            .set(1);

        let memory = Budget::new(options.memory_marks(), metrics);

        let mut connect = options.connect.clone();
        if options.local_cluster {
            connect.kubeconfig = Some(start_local_cluster(&manager).await?);
        }
        let config = if options.without_cluster {
            None
        } else {
            davit_cluster::load_config(&connect).await?
        };
        let namespace = match &options.namespace {
            Some(namespace) => namespace.clone(),
            None if options.local_cluster => "default".into(),
            None => davit_cluster::detect_namespace(config.as_ref()),
        };
        let cluster = match config {
            Some(config) => {
                let (cluster, sink) =
                    Cluster::connect(config, &options, (&namespace, &identity), &memory, metrics)
                        .await?;
                manager.add_at("events", Stage::Events, |cx: RunContext| async move {
                    sink.run(cx.stopping()).await;
                    Ok(())
                })?;
                Some(cluster)
            }
            None => None,
        };
        let recorder: Arc<dyn Recorder> =
            cluster.as_ref().map_or(Arc::new(LogRecorder), |cluster| {
                cluster.events.recorder(&name)
            });
        let environment = Arc::new(Environment {
            routes: Default::default(),
            fleet: options.sharding().map(|_| Arc::default()),
            own_objects: Arc::new(OwnObjects::of(&options, &namespace)),
            writers: (cluster.as_ref()).map_or_else(Default::default, Cluster::writers),
            options,
            namespace,
            identity,
            gate,
            cluster,
            recorder,
            metrics: metrics.clone(),
            memory,
            health: manager.health().clone(),
            controllers: Default::default(),
            warming_up: TaskTracker::new(),
            election_failure: Default::default(),
        });
        election::install(&manager, &environment)?;
        add_metrics_auth(&manager, &environment)?;
        recording::serve(&manager, &environment.options)?;
        add_restart_on_change(&manager, &environment, observer)?;
        native_webhooks.install(&environment)?;
        let webhook_address = webhooks::install(&manager, &environment).await?;
        ComponentSet::install(&manager, environment.clone(), desired, configured)?;
        tracing::info!(
            name,
            version,
            identity = environment.identity,
            namespace = environment.namespace,
            "starting"
        );
        Ok(Host {
            manager,
            environment,
            webhook_address,
        })
    }
}

/// The host needs about this much before it runs anything.
const SMALLEST_MEMORY_BUDGET: u64 = 16 << 20;

impl Options {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if let Some(namespace) = &self.namespace {
            text::check_namespace(namespace).map_err(Error::Options)?;
        }
        if (self.memory_budget).is_some_and(|bytes| bytes < SMALLEST_MEMORY_BUDGET) {
            return Err(Error::Options(
                "the memory budget must be at least 16Mi; write a unit, as in --memory-budget 512Mi"
                    .into(),
            ));
        }
        if self.without_cluster && (self.local_cluster || self.connect.kubeconfig.is_some()) {
            return Err(Error::Options(
                "without_cluster excludes local_cluster and a kubeconfig; set only one".into(),
            ));
        }
        self.webhooks
            .iter()
            .try_for_each(WebhookOptions::validate)
            .map_err(Error::Options)?;
        self.election
            .iter()
            .try_for_each(|election| election::validate(election, self.identity.as_deref()))
    }

    /// The election, if the replicas share the work.
    pub(crate) fn sharding(&self) -> Option<&Election> {
        self.election.as_ref().filter(|election| election.sharding)
    }

    pub(crate) fn memory_marks(&self) -> Marks {
        let chosen = self.memory_budget.map(Marks::of_size);
        let default = || cgroup_limit().map(Marks::within_cgroup);
        chosen.or_else(default).unwrap_or(Marks::UNLIMITED)
    }

    pub(crate) fn registers_webhooks(&self) -> bool {
        self.webhooks
            .as_ref()
            .is_some_and(|webhooks| webhooks.endpoint.is_some())
    }

    /// Whether `/readyz` leaves out caches and components. They may wait for a conversion, which a
    /// Service routes only to ready pods.
    pub(crate) fn is_ready_with_webhooks(&self) -> bool {
        self.webhooks
            .as_ref()
            .is_some_and(WebhookOptions::decides_readiness)
    }

    /// Whether the cluster authenticates or authorizes callers of the metrics listener.
    pub(crate) fn reviews_callers(&self) -> bool {
        let Self {
            manager: servers,
            metrics_auth: auth,
            ..
        } = self;
        servers.metrics_certificate.is_some()
            && servers.metrics_address.is_some()
            && (auth.authenticate || auth.authorize)
    }
}

/// Returns the path of the cluster's kubeconfig. The cluster stops in the manager's last stage.
async fn start_local_cluster(manager: &Manager) -> Result<PathBuf, Error> {
    tracing::info!("starting a local cluster");
    let cluster = LocalCluster::start().await?;
    let kubeconfig = cluster.kubeconfig().to_owned();
    tracing::info!(
        kubeconfig = %kubeconfig.display(),
        url = cluster.url(),
        "the local cluster is ready"
    );
    println!("{}", kubeconfig.display());
    manager.add_at(
        "local cluster",
        Stage::Servers,
        |cx: RunContext| async move {
            tokio::select! {
                error = cluster.exited() => Err(error.into()),
                () = cx.stopping() => Ok(()),
            }
        },
    )?;
    Ok(kubeconfig)
}

fn add_metrics_auth(manager: &Manager, environment: &Environment) -> Result<(), Error> {
    if environment.options.reviews_callers() {
        manager.protect_metrics(Reviewer::new(
            environment.new_client("checking the callers of secure metrics")?,
            environment.options.metrics_auth.clone(),
        ))?;
    }
    Ok(())
}

fn add_restart_on_change(
    manager: &Manager,
    environment: &Environment,
    observer: FileObserver,
) -> Result<(), Error> {
    if environment.options.restart_on_change.is_empty() {
        return Ok(());
    }
    let (mut observer, recorder, stop_handle) = (
        observer.with_metrics(&environment.metrics),
        environment.recorder.clone(),
        manager.stop_handle(),
    );
    Ok(manager.add("file observer", |cx: RunContext| async move {
        tokio::select! {
            change = observer.changed() => {
                let message = format!("Restarted because {}", change?);
                tracing::warn!("{message}");
                recorder.record(Event::warning("OperatorRestart", message));
                stop_handle();
            }
            () = cx.stopping() => {}
        }
        Ok(())
    })?)
}

/// A host that is ready to run.
pub struct Host {
    manager: Manager,
    webhook_address: Option<SocketAddr>,
    environment: Arc<Environment>,
}

impl Host {
    /// The host's manager, for adding checks, handlers and runnables, and for stopping it.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// Where webhooks are served.
    pub fn webhook_address(&self) -> Option<SocketAddr> {
        self.webhook_address
    }

    /// The memory budget. Only the owner of the process can measure the process for it.
    #[doc(hidden)]
    pub fn memory_budget(&self) -> Budget {
        self.environment.memory.clone()
    }

    /// Runs the components until the manager is stopped.
    pub async fn serve(self) -> Result<(), Error> {
        Ok(self.manager.start().await?)
    }

    /// As [`Self::serve`], with `start` beside the components.
    ///
    /// `start` is called at once, on a standby too, so that caches are warm; controllers and writes
    /// wait for leadership by themselves. It must run until [`StartContext::stopping`]. It is an
    /// error if it returns before that, fails, or outlasts the grace period.
    pub async fn run<F>(
        self,
        start: impl FnOnce(StartContext) -> F + Send + 'static,
    ) -> Result<(), Error>
    where
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        let make_context = StartContext::factory(&self.manager, self.environment.clone())?;
        let late_failure = Arc::new(Mutex::new(None));
        let report = late_failure.clone();
        let not_yet_called = self.environment.warming_up.token();
        self.manager
            .add("the start function", |cx: RunContext| async move {
                let cx = make_context(cx);
                // Delay the leader election until `start` reaches its first await. By then,
                // `run_controllers` holds its own token if caches still have to sync.
                let (outcome, ()) = futures::join!(
                    task::catch_panic(async { start(cx.clone()).await }),
                    async { drop(not_yet_called) }
                );
                let result = outcome.unwrap_or_else(|panic| {
                    cx.recorder().record(Event::warning(
                        "StartPanicked",
                        format!("the start function panicked: {panic}"),
                    ));
                    Err(format!("panicked: {panic}").into())
                });
                match result {
                    Ok(()) if !cx.manager().is_stopping() => {
                        Err("it returned before the host was asked to stop".into())
                    }
                    result => {
                        result.inspect_err(|error| *report.lock() = Some(text::chain(&**error)))
                    }
                }
            })?;
        self.serve().await?;
        late_failure
            .lock()
            .take()
            .map_or(Ok(()), |failure| Err(Error::Start(failure)))
    }
}
