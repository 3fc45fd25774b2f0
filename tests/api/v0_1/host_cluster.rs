//! The modules `davit_host::cluster` and `davit_host::wasm`.

use std::ffi::OsString;
use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use davit_host::cluster::{
    AuthOptions, ClientOptions, ConnectError, ConnectOptions, ElectionError, EventOptions,
    LocalCluster, LocalClusterError, OwnerCheck,
};
use davit_host::core::BoxError;
use davit_host::core::watchdog::CheckerFactory;
use davit_host::wasm::{CompileOptions, compile_as_child};

use crate::{implements, send_future};

fn auth_options_type() {
    implements!(AuthOptions: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: AuthOptions) {
        let _: bool = value.authenticate;
        let _: bool = value.authorize;
        let _: Vec<String> = value.always_allowed_users;
    }
}

fn client_options_type() {
    implements!(ClientOptions: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: ClientOptions) {
        let _: Option<f64> = value.qps;
        let _: u32 = value.burst;
        let _: String = value.user_agent;
        let _: Duration = value.timeout;
        let _: Duration = value.watch_idle_timeout;
    }
}

fn connect_options_type() {
    implements!(ConnectOptions: Clone, Debug, Default, Send, Sync);
    fn public_fields(value: ConnectOptions) {
        let _: Option<PathBuf> = value.kubeconfig;
        let _: Option<String> = value.context;
    }
}

fn connect_error_type() {
    implements!(ConnectError: Debug, std::error::Error, Send, Sync);
    let _: fn(String) -> ConnectError = ConnectError::NoKubeconfig;
    let _: fn(BoxError) -> ConnectError = ConnectError::InCluster;
    let _: fn(String) -> ConnectError = ConnectError::Options;
    fn variants(value: ConnectError) {
        match value {
            ConnectError::Kubeconfig { files, cause, .. } => {
                let _: String = files;
                let _: String = cause;
            }
            ConnectError::Context {
                files,
                missing,
                known,
                ..
            } => {
                let _: String = files;
                let _: String = missing;
                let _: String = known;
            }
            ConnectError::Client { server, cause, .. } => {
                let _: String = server;
                let _: String = cause;
            }
            _ => {}
        }
    }
}

fn election_error_type() {
    implements!(ElectionError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: fn(String) -> ElectionError = ElectionError::Name;
    let _: fn(String) -> ElectionError = ElectionError::Namespace;
    let _: ElectionError = ElectionError::EmptyIdentity;
    let _: ElectionError = ElectionError::ZeroRetryPeriod;
    let _: fn(Duration) -> ElectionError = ElectionError::LeaseTooLong;
    fn variants(value: ElectionError) {
        match value {
            ElectionError::RenewDeadlineTooShort {
                renew_deadline,
                retry_period,
                ..
            } => {
                let _: Duration = renew_deadline;
                let _: Duration = retry_period;
            }
            ElectionError::LeaseTooShort {
                lease_duration,
                renew_deadline,
                ..
            } => {
                let _: Duration = lease_duration;
                let _: Duration = renew_deadline;
            }
            _ => {}
        }
    }
}

fn event_options_type() {
    implements!(EventOptions: Clone, Debug, Send, Sync, Default);
    let _: fn() -> EventOptions = EventOptions::singleton;
    fn public_fields(value: EventOptions) {
        let _: u32 = value.burst;
        let _: Duration = value.refill_interval;
        let _: Option<usize> = value.combine_after;
        let _: Duration = value.combine_window;
        let _: Option<String> = value.pod_name;
    }
}

fn local_cluster_error_type() {
    implements!(LocalClusterError: Debug, std::error::Error, Send, Sync);
    let _: fn(&'static str) -> LocalClusterError = LocalClusterError::Missing;
    let _: fn(BoxError) -> LocalClusterError = LocalClusterError::Prepare;
    fn variants(value: LocalClusterError) {
        match value {
            LocalClusterError::Spawn { path, source, .. } => {
                let _: PathBuf = path;
                let _: io::Error = source;
            }
            LocalClusterError::Exited {
                program,
                status,
                log,
                ..
            } => {
                let _: &'static str = program;
                let _: ExitStatus = status;
                let _: String = log;
            }
            LocalClusterError::NotReady { program, log, .. } => {
                let _: &'static str = program;
                let _: String = log;
            }
            _ => {}
        }
    }
}

fn local_cluster_type() {
    implements!(LocalCluster: Send, Sync);
    let _: fn(&LocalCluster) -> &Path = LocalCluster::kubeconfig;
    let _: fn(&LocalCluster) -> &str = LocalCluster::url;
    let _: fn(&LocalCluster) -> Result<(), LocalClusterError> =
        LocalCluster::start_garbage_collector;
    let _: fn(&str) -> Option<PathBuf> = LocalCluster::find_program;
    fn start() {
        send_future::<Result<LocalCluster, LocalClusterError>>(LocalCluster::start());
    }
    fn restart_api_server(this: &LocalCluster) {
        send_future::<Result<(), LocalClusterError>>(LocalCluster::restart_api_server(this));
    }
    fn exited(this: &LocalCluster) {
        send_future::<LocalClusterError>(LocalCluster::exited(this));
    }
}

fn owner_check_type() {
    implements!(OwnerCheck: Send, Sync, CheckerFactory);
}

fn compile_as_child_function() {
    let _: fn() -> ExitCode = compile_as_child;
}

fn compile_options_type() {
    implements!(CompileOptions: Clone, Debug, Send, Sync, Default);
    fn public_fields(value: CompileOptions) {
        let _: Option<(PathBuf, Vec<OsString>)> = value.command;
        let _: Option<PathBuf> = value.cache_dir;
        let _: u64 = value.cache_bytes;
        let _: Duration = value.timeout;
    }
}
