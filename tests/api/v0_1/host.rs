//! The items at the root of `davit_host`.

use std::fmt::{Debug, Display};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use davit_host::axum::routing::MethodRouter;
use davit_host::cluster::{
    AuthOptions, ClientOptions, ConnectError, ConnectOptions, ElectionError, EventOptions,
    LocalClusterError, OwnerCheck,
};
use davit_host::core::cache::{Cache, Informer, Target};
use davit_host::core::controller::{Controller, ControllerError, ControllerSpec, Syncer};
use davit_host::core::event::Recorder;
use davit_host::core::metrics::Metrics;
use davit_host::core::observer::ObserverError;
use davit_host::core::supervisor::{BaseContext, Refused, RunContext, RunError, Runnable};
use davit_host::core::{BoxError, CheckError};
use davit_host::wasm::CompileOptions;
use davit_host::{
    BindAddress, Builder, Certificate, ComponentConfig, ConfigError, Election, Error, Host,
    InvalidInput, Limits, Manager, ManagerError, ManagerOptions, OciOptions, Options, StartContext,
    kube, target, tracing,
};

use crate::{implements, send_future};

fn builder_type() {
    implements!(Builder: Clone, Send, Sync);
    let _: fn(Options) -> Builder = Builder::new;
    let _: fn(Builder, ComponentConfig) -> Builder = Builder::component;
    fn program(this: Builder, name: impl Into<String>, version: impl Into<String>) -> Builder {
        Builder::program(this, name, version)
    }
    fn config_file(this: Builder, path: impl Into<PathBuf>) -> Builder {
        Builder::config_file(this, path)
    }
    fn build(this: Builder) {
        send_future::<Result<Host, Error>>(Builder::build(this));
    }
}

fn host_type() {
    implements!(Host: Send, Sync);
    let _: fn(&Host) -> &Manager = Host::manager;
    fn serve(this: Host) {
        send_future::<Result<(), Error>>(Host::serve(this));
    }
    fn run<F>(this: Host, start: impl FnOnce(StartContext) -> F + Send + 'static)
    where
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        send_future::<Result<(), Error>>(Host::run::<F>(this, start));
    }
}

fn options_type() {
    implements!(Options: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: Options) {
        let _: ManagerOptions = value.manager;
        let _: ConnectOptions = value.connect;
        let _: bool = value.local_cluster;
        let _: bool = value.without_cluster;
        let _: ClientOptions = value.client;
        let _: Option<String> = value.namespace;
        let _: Option<String> = value.identity;
        let _: Option<Election> = value.election;
        let _: EventOptions = value.events;
        let _: AuthOptions = value.metrics_auth;
        let _: Vec<PathBuf> = value.restart_on_change;
        let _: Duration = value.observer_interval;
        let _: Duration = value.cache_sync_timeout;
        let _: Limits = value.limits;
        let _: Duration = value.own_writes_timeout;
        let _: u32 = value.hot_loop_threshold;
        let _: Duration = value.probation;
        let _: CompileOptions = value.compile;
        let _: OciOptions = value.oci;
        let _: Option<SocketAddr> = value.watchdog_name_server;
    }
}

fn oci_options_type() {
    implements!(OciOptions: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: OciOptions) {
        let _: Duration = value.poll_interval;
        let _: Duration = value.timeout;
        let _: Option<PathBuf> = value.ca_file;
        let _: Vec<String> = value.plain_http;
        let _: Option<PathBuf> = value.docker_config;
    }
}

fn election_type() {
    implements!(Election: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: Election) {
        let _: String = value.id;
        let _: Option<String> = value.namespace;
        let _: Duration = value.lease_duration;
        let _: Duration = value.renew_deadline;
        let _: Duration = value.retry_period;
    }
}

fn error_type() {
    implements!(Error: Debug, std::error::Error, Send, Sync, From<ConfigError>, From<ConnectError>);
    implements!(Error: From<ElectionError>, From<ObserverError>, From<ManagerError>);
    implements!(Error: From<LocalClusterError>, From<RunError>);
    let _: fn(String) -> Error = Error::Options;
    let _: fn(ConfigError) -> Error = Error::Config;
    let _: fn(ConnectError) -> Error = Error::Connect;
    let _: fn(ElectionError) -> Error = Error::Election;
    let _: fn(ObserverError) -> Error = Error::Observer;
    let _: fn(ManagerError) -> Error = Error::Manager;
    let _: fn(LocalClusterError) -> Error = Error::LocalCluster;
    let _: fn(String) -> Error = Error::Engine;
    let _: fn(RunError) -> Error = Error::Run;
    let _: fn(String) -> Error = Error::Start;
    let _: fn(&Error) -> u8 = Error::exit_code;
}

fn target_function() {
    fn call<K: kube::Resource<DynamicType = (), Scope: 'static>>() -> Target {
        target::<K>()
    }
}

fn start_context_type() {
    implements!(StartContext: Clone, Send, Sync);
    let _: fn(&StartContext) -> &Options = StartContext::options;
    let _: fn(&StartContext) -> &str = StartContext::namespace;
    let _: fn(&StartContext) -> &str = StartContext::identity;
    let _: fn(&StartContext) -> &Arc<dyn Recorder> = StartContext::recorder;
    let _: fn(&StartContext) -> &Manager = StartContext::manager;
    let _: fn(&StartContext) -> &RunContext = StartContext::run_context;
    let _: fn(&StartContext) -> Result<&kube::Config, Error> = StartContext::kube_config;
    let _: fn(&StartContext) -> Result<kube::Client, Error> = StartContext::client;
    let _: fn(&StartContext) -> Result<OwnerCheck, Error> = StartContext::owner_check;
    let _: fn(&StartContext, Target) -> Result<Arc<Informer>, Error> = StartContext::informer;
    let _: fn(&StartContext, Target) -> Result<Cache, Error> = StartContext::cache;
    fn stopping(this: &StartContext) {
        send_future::<()>(StartContext::stopping(this));
    }
    fn controller(
        this: &StartContext,
        name: &str,
        syncer: impl Syncer + 'static,
        configure: impl FnOnce(ControllerSpec) -> ControllerSpec,
    ) -> Result<Controller, ControllerError> {
        StartContext::controller(this, name, syncer, configure)
    }
    fn run_controllers(this: &StartContext, controllers: Vec<Controller>) {
        send_future::<Result<(), BoxError>>(StartContext::run_controllers(this, controllers));
    }
}

fn manager_options_type() {
    implements!(ManagerOptions: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: ManagerOptions) {
        let _: Option<BindAddress> = value.probe_address;
        let _: Option<BindAddress> = value.metrics_address;
        let _: Option<Certificate> = value.metrics_certificate;
        let _: String = value.liveness_endpoint;
        let _: String = value.readiness_endpoint;
        let _: Duration = value.graceful_shutdown_timeout;
        let _: BaseContext = value.base_context;
        let _: Option<tracing::Dispatch> = value.logger;
    }
}

fn manager_error_type() {
    implements!(ManagerError: Debug, std::error::Error, Send, Sync, From<CheckError>);
    implements!(ManagerError: From<Refused>);
    let _: fn(String) -> ManagerError = ManagerError::Certificate;
    let _: fn(String) -> ManagerError = ManagerError::InvalidPath;
    let _: fn(String) -> ManagerError = ManagerError::DuplicatePath;
    let _: fn(CheckError) -> ManagerError = ManagerError::Check;
    let _: fn(Refused) -> ManagerError = ManagerError::Refused;
    let _: fn(io::Error) -> ManagerError = ManagerError::Signals;
    fn variants(value: ManagerError) {
        if let ManagerError::Bind {
            server,
            flag,
            address,
            source,
            ..
        } = value
        {
            let _: &'static str = server;
            let _: &'static str = flag;
            let _: BindAddress = address;
            let _: io::Error = source;
        }
    }
}

fn manager_type() {
    implements!(Manager: Clone, Send, Sync);
    let _: fn(&Manager, &str, MethodRouter) -> Result<(), ManagerError> =
        Manager::add_metrics_handler;
    let _: fn(&Manager) -> &Metrics = Manager::metrics;
    let _: fn(&Manager) -> Option<SocketAddr> = Manager::probe_address;
    let _: fn(&Manager) -> Option<SocketAddr> = Manager::metrics_address;
    let _: fn(&Manager) -> bool = Manager::is_ready;
    let _: fn(&Manager) = Manager::stop;
    let _: fn(&Manager) -> Result<(), ManagerError> = Manager::stop_on_signals;
    fn new(options: ManagerOptions) {
        send_future::<Result<Manager, ManagerError>>(Manager::new(options));
    }
    fn add(this: &Manager, name: &str, runnable: impl Runnable) -> Result<(), ManagerError> {
        Manager::add(this, name, runnable)
    }
    fn add_liveness_check(
        this: &Manager,
        name: &str,
        check: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Result<(), ManagerError> {
        Manager::add_liveness_check(this, name, check)
    }
    fn add_readiness_check(
        this: &Manager,
        name: &str,
        check: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Result<(), ManagerError> {
        Manager::add_readiness_check(this, name, check)
    }
    fn start(this: &Manager) {
        send_future::<Result<(), RunError>>(Manager::start(this));
    }
}

fn bind_address_type() {
    implements!(BindAddress: Clone, Debug, Eq, PartialEq, Send, Sync, FromStr<Err = InvalidInput>);
    implements!(BindAddress: Display);
    let _: fn(u16) -> BindAddress = BindAddress::all_interfaces;
}

fn certificate_type() {
    implements!(Certificate: Clone, Debug, Send, Sync);
    let _: Certificate = Certificate::SelfSigned;
    let _: fn(PathBuf) -> Certificate = Certificate::Directory;
}
