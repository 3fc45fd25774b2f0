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
use tokio::{runtime::Handle, sync::watch};

use crate::{
    control_thread::ControlThread,
    liveness,
    server::{self, BindAddress, Certificate, Listener, Tls},
    signals::Signals,
};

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
    /// Where runnables log; by default, wherever the caller of [`Manager::new`] does. The logger
    /// should not block, since the thread of the Lease, the probes and signals logs too.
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
        /// `probes`, `metrics` or `webhooks`.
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
    /// The thread of the Lease, the probes and signals could not be started.
    #[error("cannot start a thread for the Lease, the probes and signals: {0}")]
    Thread(io::Error),
}

/// Runs tasks beside a probe server and a metrics server, and stops them in order. Clones share one
/// manager.
///
/// Probes and signals are handled on a thread of the manager's own. Everything else runs on the
/// runtime that calls [`Self::start`]. Liveness fails while that runtime is blocked for over 10 s.
#[derive(Clone)]
pub struct Manager(Arc<Shared>);

struct Shared {
    supervisor: Supervisor,
    control_thread: ControlThread,
    grace: Duration,
    health: Health,
    metrics: Metrics,
    probe_address: Option<SocketAddr>,
    metrics_address: Option<SocketAddr>,
    /// `None` once the manager has started.
    servers: Mutex<Option<Servers>>,
}

struct Servers {
    probes: Option<(Listener, Vec<(String, Checks)>)>,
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

        let control_thread = ControlThread::start().await.map_err(ManagerError::Thread)?;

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
            control_thread,
            grace: options.graceful_shutdown_timeout,
            health,
            metrics,
            probe_address: probe_listener.as_ref().map(Listener::address),
            metrics_address: metrics_listener.as_ref().map(Listener::address),
            servers: Mutex::new(Some(Servers {
                probes: probe_listener.map(|listener| (listener, endpoints)),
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

    /// As [`Self::add_at`], on the [`ControlThread`].
    pub(crate) fn add_on_control_thread(
        &self,
        name: &str,
        stage: Stage,
        runnable: impl Runnable,
    ) -> Result<(), Refused> {
        let runtime = Some(self.control_runtime());
        self.0.supervisor.add_on(runtime, name, stage, runnable)
    }

    pub(crate) fn control_runtime(&self) -> &Handle {
        self.0.control_thread.runtime()
    }

    /// Says why work cannot run, while it cannot.
    pub(crate) fn stalls(&self) -> watch::Receiver<Option<String>> {
        self.0.supervisor.stall_monitor().subscribe()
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

    /// Makes SIGTERM and SIGINT begin a clean stop. The process exits with status 1 at a second
    /// signal, or 5 s after the grace period if a blocked thread keeps the stop from ending.
    pub fn stop_on_signals(&self) -> Result<(), ManagerError> {
        self.stop_on_signals_with(|| {})
    }

    /// As [`Self::stop_on_signals`], and calls `before_exit` if it has to exit the process.
    #[doc(hidden)]
    pub fn stop_on_signals_with(
        &self,
        before_exit: impl FnOnce() + Send + 'static,
    ) -> Result<(), ManagerError> {
        let signals = {
            let _control_thread = self.control_runtime().enter();
            Signals::install().map_err(ManagerError::Signals)?
        };
        let (stop, grace) = (self.stop_handle(), self.0.grace);
        let handle = move |cx: RunContext| async move {
            if signals.handle(&cx, grace, stop).await {
                before_exit();
                std::process::exit(1);
            }
            Ok(())
        };
        Ok(self.add_on_control_thread("signals", Stage::Servers, handle)?)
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
        if let Some((listener, endpoints)) = probes {
            let routes = server::probe_routes(endpoints, Handle::current());
            self.add_on_control_thread(listener.name(), Stage::Servers, move |cx| {
                listener.serve(routes, cx)
            })?;
        }
        if let Some(listener) = metrics {
            let routes = server::metrics_routes(self.0.metrics.clone(), handlers, reviewer);
            let supervisor = &self.0.supervisor;
            supervisor.add(listener.name(), Stage::Servers, move |cx| {
                listener.serve(routes, cx)
            })?;
        }
        self.watch_for_stalls()?;
        self.0.supervisor.run().await
    }

    fn watch_for_stalls(&self) -> Result<(), Refused> {
        let monitor = self.0.supervisor.stall_monitor().clone();
        let (main, checks) = (Handle::current(), self.0.health.liveness.clone());
        let watch = move |cx: RunContext| async move {
            tokio::select! {
                biased;
                () = cx.stopping() => {}
                () = liveness::fail_during_stalls(&monitor, &checks) => {}
                () = monitor.run(main) => {}
            }
            Ok(())
        };
        self.add_on_control_thread("stall monitor", Stage::Servers, watch)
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
