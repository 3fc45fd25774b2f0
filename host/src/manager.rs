//! Runnables, health checks and the two HTTP servers. A manager needs neither Wasm nor a cluster.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use axum::routing::MethodRouter;
use davit_cluster::Reviewer;
use davit_core::{
    gate::Gate,
    health::{CheckError, Checks, Health},
    metrics::Metrics,
    supervisor::{BaseContext, Refused, RunContext, RunError, Runnable, Stage, Supervisor},
};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use crate::server::{self, BindAddress, Certificate, Listener, Tls};

const LIVENESS_ENDPOINT: &str = "/livez";

/// The settings of a [`Manager`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ManagerOptions {
    /// Where probes are served; `:8000` by default, and `None` for nowhere.
    pub probe_address: Option<BindAddress>,
    /// Where metrics are served; `:8080` by default, and `None` for nowhere.
    pub metrics_address: Option<BindAddress>,
    /// Serves metrics over TLS with this certificate. By default they are plain HTTP.
    pub metrics_certificate: Option<Certificate>,
    /// `/livez` by default, in which case `/healthz` answers too.
    pub liveness_endpoint: String,
    /// `/readyz` by default.
    pub readiness_endpoint: String,
    /// How long work may go on after a stop has begun; 30 s by default. With zero, the manager does
    /// not wait, and unfinished work is not an error.
    pub graceful_shutdown_timeout: Duration,
    /// Values that are passed to every runnable.
    pub base_context: BaseContext,
    /// Where runnables log; by default, wherever the caller of [`Manager::new`] does.
    pub logger: Option<tracing::Dispatch>,
}

impl Default for ManagerOptions {
    fn default() -> Self {
        Self {
            probe_address: Some(BindAddress::all_interfaces(8000)),
            metrics_address: Some(BindAddress::all_interfaces(8080)),
            metrics_certificate: None,
            liveness_endpoint: LIVENESS_ENDPOINT.into(),
            readiness_endpoint: "/readyz".into(),
            graceful_shutdown_timeout: Duration::from_secs(30),
            base_context: BaseContext::default(),
            logger: None,
        }
    }
}

impl ManagerOptions {
    /// Whether a manager could be made, if its addresses are free.
    pub(crate) async fn validate(&self) -> Result<(), ManagerError> {
        Manager::new(Self {
            probe_address: None,
            metrics_address: None,
            ..self.clone()
        })
        .await
        .map(drop)
    }
}

/// Why a manager was not made, or refused an addition.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ManagerError {
    /// A listener could not be opened.
    #[error(
        "cannot listen on {address} for {server}: {source}; stop what uses that address, \
         or give {flag} another, or 0 for none"
    )]
    #[non_exhaustive]
    Bind {
        /// `probes` or `metrics`.
        server: &'static str,
        /// The flag that sets the address.
        flag: &'static str,
        /// The address.
        address: BindAddress,
        /// The operating system's error.
        source: io::Error,
    },
    /// The serving certificate is unusable.
    #[error("cannot serve metrics over TLS: {0}")]
    Certificate(String),
    /// A path is malformed.
    #[error(
        "the path {0:?} must be like /name or /name/part, of letters, digits, '-', '_' and '.'"
    )]
    InvalidPath(String),
    /// A path is served already.
    #[error("the path {0} is served already; choose another")]
    DuplicatePath(String),
    /// A check's name is taken or malformed.
    #[error(transparent)]
    Check(#[from] CheckError),
    /// The manager has already started, or is stopping.
    #[error(transparent)]
    Refused(#[from] Refused),
    /// Signal handlers could not be installed.
    #[error("cannot handle signals: {0}")]
    Signals(io::Error),
}

/// Runs tasks beside a probe server and a metrics server, and stops them in order. Clones share one
/// manager.
#[derive(Clone)]
pub struct Manager(Arc<Shared>);

struct Shared {
    supervisor: Supervisor,
    health: Health,
    metrics: Metrics,
    probe_address: Option<SocketAddr>,
    metrics_address: Option<SocketAddr>,
    /// `None` once the manager has started.
    servers: Mutex<Option<Servers>>,
}

struct Servers {
    probes: Option<(Listener, axum::Router)>,
    metrics: Option<Listener>,
    handlers: BTreeMap<String, MethodRouter>,
    reviewer: Option<Reviewer>,
}

impl Manager {
    /// Opens the listeners, which answer once the manager is started. If one cannot be opened, none
    /// stays open.
    pub async fn new(options: ManagerOptions) -> Result<Self, ManagerError> {
        Self::with_gate(options, Gate::always_open()).await
    }

    /// As [`Self::new`], for runnables that write only while `gate` is open.
    pub(crate) async fn with_gate(
        options: ManagerOptions,
        gate: Gate,
    ) -> Result<Self, ManagerError> {
        let health = Health::default();
        let endpoints = endpoints(&options, &health)?;
        let tls = match &options.metrics_certificate {
            Some(certificate) => Some(
                Tls::load(certificate)
                    .await
                    .map_err(ManagerError::Certificate)?,
            ),
            None => None,
        };
        let bind = async |server, flag, address: Option<BindAddress>, tls| match address {
            Some(address) => match Listener::bind(server, &address, tls).await {
                Ok(listener) => Ok(Some(listener)),
                Err(source) => Err(ManagerError::Bind {
                    server,
                    flag,
                    address,
                    source,
                }),
            },
            None => Ok(None),
        };
        let metrics_listener = bind(
            "metrics",
            "--metrics-bind-address",
            options.metrics_address,
            tls,
        )
        .await?;
        let probe_listener = bind(
            "probes",
            "--health-probe-bind-address",
            options.probe_address,
            None,
        )
        .await?;

        let metrics = Metrics::default();
        #[cfg(target_os = "linux")]
        // Cannot fail in a new registry.
        let _ = metrics.registry().register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ));
        let logger = options
            .logger
            .unwrap_or_else(|| tracing::dispatcher::get_default(Clone::clone));
        Ok(Self(Arc::new(Shared {
            supervisor: Supervisor::new(
                options.graceful_shutdown_timeout,
                gate,
                options.base_context,
                logger,
            ),
            health,
            metrics,
            probe_address: probe_listener.as_ref().map(Listener::address),
            metrics_address: metrics_listener.as_ref().map(Listener::address),
            servers: Mutex::new(Some(Servers {
                probes: probe_listener.map(|listener| (listener, server::probe_routes(endpoints))),
                metrics: metrics_listener,
                handlers: BTreeMap::new(),
                reviewer: None,
            })),
        })))
    }

    /// Adds a runnable, which starts at once if the manager is running. Fails during a stop.
    pub fn add(&self, name: &str, runnable: impl Runnable) -> Result<(), ManagerError> {
        self.add_at(name, Stage::Work, runnable)
    }

    /// As [`Self::add`], for a runnable that must stop after the ordinary ones.
    pub(crate) fn add_at(
        &self,
        name: &str,
        stage: Stage,
        runnable: impl Runnable,
    ) -> Result<(), ManagerError> {
        Ok(self.0.supervisor.add(name, stage, runnable)?)
    }

    /// Adds a liveness check, before the start. The check must not block.
    pub fn add_liveness_check(
        &self,
        name: &str,
        check: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Result<(), ManagerError> {
        self.before_start(|_| Ok(self.0.health.liveness.add(name, Arc::new(check))?))
    }

    /// Adds a readiness check, before the start. The check must not block.
    pub fn add_readiness_check(
        &self,
        name: &str,
        check: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Result<(), ManagerError> {
        self.before_start(|_| Ok(self.0.health.readiness.add(name, Arc::new(check))?))
    }

    /// Serves `path` on the metrics server, under the same access rule as `/metrics`. It must be
    /// added before the start, and the path must be free.
    pub fn add_metrics_handler(
        &self,
        path: &str,
        handler: MethodRouter,
    ) -> Result<(), ManagerError> {
        check_path(path)?;
        self.before_start(|servers| {
            if path == server::METRICS_PATH || servers.handlers.contains_key(path) {
                return Err(ManagerError::DuplicatePath(path.into()));
            }
            servers.handlers.insert(path.into(), handler);
            Ok(())
        })
    }

    /// Serves `/status`, and the page that shows it.
    pub(crate) fn serve_status(&self, status: MethodRouter) -> Result<(), ManagerError> {
        self.add_metrics_handler(server::STATUS_PATH, status)?;
        self.before_start(|servers| {
            servers
                .handlers
                .insert(server::PAGE_PATH.into(), server::page());
            Ok(())
        })
    }

    /// Makes `reviewer` check each caller of the metrics server. Call this before the start.
    pub(crate) fn protect_metrics(&self, reviewer: Reviewer) -> Result<(), ManagerError> {
        self.before_start(|servers| {
            servers.reviewer = Some(reviewer);
            Ok(())
        })
    }

    fn before_start(
        &self,
        change: impl FnOnce(&mut Servers) -> Result<(), ManagerError>,
    ) -> Result<(), ManagerError> {
        change(
            self.0
                .servers
                .lock()
                .as_mut()
                .ok_or(Refused::AlreadyStarted)?,
        )
    }

    /// The metrics behind `/metrics`.
    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    /// Where probes are served.
    pub fn probe_address(&self) -> Option<SocketAddr> {
        self.0.probe_address
    }

    /// Where metrics are served.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.0.metrics_address
    }

    /// Whether every readiness check passes.
    pub fn is_ready(&self) -> bool {
        self.health().readiness.answer_all(false, &[]).status == 200
    }

    /// For checks that come and go with components.
    pub(crate) fn health(&self) -> &Health {
        &self.0.health
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.0.supervisor.is_stopping()
    }

    /// Begins a clean stop.
    pub fn stop(&self) {
        self.0.supervisor.stop();
    }

    /// Returns a function that begins a clean stop. The function holds a weak reference, so a
    /// manager that is never started still closes its listeners when dropped.
    pub(crate) fn stop_handle(&self) -> impl Fn() + Send + use<> {
        let manager = Arc::downgrade(&self.0);
        move || {
            manager
                .upgrade()
                .iter()
                .for_each(|manager| manager.supervisor.stop())
        }
    }

    /// Makes SIGTERM and SIGINT begin a clean stop. A second signal exits the process with status
    /// 1.
    pub fn stop_on_signals(&self) -> Result<(), ManagerError> {
        let mut terminate = signal(SignalKind::terminate()).map_err(ManagerError::Signals)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(ManagerError::Signals)?;
        let stop_handle = self.stop_handle();
        self.add_at(
            "signals",
            Stage::Servers,
            move |cx: RunContext| async move {
                for is_second in [false, true] {
                    let name = tokio::select! {
                        _ = terminate.recv() => "SIGTERM",
                        _ = interrupt.recv() => "SIGINT",
                        () = cx.stopping() => break,
                    };
                    if is_second {
                        tracing::error!(signal = name, "a second signal; exiting at once");
                        std::process::exit(1);
                    }
                    tracing::info!(signal = name, "received a signal");
                    stop_handle();
                }
                Ok(())
            },
        )
    }

    /// Runs until [`Self::stop`] or a runnable's error, then stops everything. The servers answer
    /// until the end. A second start is an error.
    pub async fn start(&self) -> Result<(), RunError> {
        let Servers {
            probes,
            metrics,
            handlers,
            reviewer,
        } = self
            .0
            .servers
            .lock()
            .take()
            .ok_or(Refused::AlreadyStarted)?;
        let metrics = metrics.map(|listener| {
            (
                listener,
                server::metrics_routes(self.0.metrics.clone(), handlers, reviewer),
            )
        });
        for (listener, routes) in probes.into_iter().chain(metrics) {
            self.0
                .supervisor
                .add(listener.name(), Stage::Servers, move |cx| {
                    listener.serve(routes, cx)
                })?;
        }
        self.0.supervisor.run().await
    }
}

fn endpoints(
    options: &ManagerOptions,
    health: &Health,
) -> Result<Vec<(String, Checks)>, ManagerError> {
    let (liveness, readiness) = (&options.liveness_endpoint, &options.readiness_endpoint);
    check_path(liveness).and(check_path(readiness))?;
    if liveness == readiness {
        return Err(ManagerError::DuplicatePath(readiness.clone()));
    }
    let mut endpoints = vec![
        (readiness.clone(), health.readiness.clone()),
        (liveness.clone(), health.liveness.clone()),
    ];
    if liveness == LIVENESS_ENDPOINT {
        endpoints.push(("/healthz".into(), health.liveness.clone()));
    }
    // The longest first, since one endpoint may lie under another.
    endpoints.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    Ok(endpoints)
}

fn check_path(path: &str) -> Result<(), ManagerError> {
    let plain = |part: &str| {
        !part.trim_matches('.').is_empty()
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match path.strip_prefix('/') {
        Some(rest) if rest.split('/').all(plain) => Ok(()),
        _ => Err(ManagerError::InvalidPath(path.into())),
    }
}
