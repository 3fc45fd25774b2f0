//! The types and functions of `davit_testkit`.

use std::ffi::OsString;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use davit_host::core::BoxError;
use davit_testkit::{
    Attempt, Error, HostOptions, LocalCluster, LocalClusterError, Testbed, apply_yaml, eventually,
};
use kube::Client;

use crate::{implements, send_future};

fn error_type() {
    implements!(Error: std::error::Error, Send, Sync, From<LocalClusterError>, Debug);
    let _: fn(LocalClusterError) -> Error = Error::Cluster;
    fn variants(value: Error) {
        match value {
            Error::Host {
                program, problem, ..
            } => {
                let _: PathBuf = program;
                let _: String = problem;
            }
            Error::Step { doing, source, .. } => {
                let _: String = doing;
                let _: BoxError = source;
            }
            _ => {}
        }
    }
}

fn host_options_type() {
    implements!(HostOptions: Clone, Debug, Default, Send, Sync);
    fn public_fields(value: HostOptions) {
        let _: Option<PathBuf> = value.program;
        let _: Option<PathBuf> = value.kubeconfig;
        let _: Vec<OsString> = value.args;
    }
}

fn testbed_type() {
    implements!(Testbed: Send, Sync);
    let _: fn(&Testbed) -> kube::Client = Testbed::client;
    let _: fn(&Testbed) -> &LocalCluster = Testbed::cluster;
    let _: fn(&Testbed) -> String = Testbed::log;
    fn start() {
        send_future::<Result<Testbed, Error>>(Testbed::start());
    }
    async fn apply(this: &Testbed, file: impl AsRef<Path>) -> Result<(), Error> {
        Testbed::apply(this, file).await
    }
    fn kubeconfig_for(this: &Testbed, namespace: &str, service_account: &str) {
        send_future::<Result<PathBuf, Error>>(Testbed::kubeconfig_for(
            this,
            namespace,
            service_account,
        ));
    }
    async fn run(this: &mut Testbed, guest: impl AsRef<Path>) -> Result<(), Error> {
        Testbed::run(this, guest).await
    }
    async fn run_with(this: &mut Testbed, options: HostOptions) -> Result<(), Error> {
        Testbed::run_with(this, options).await
    }
}

fn apply_yaml_function() {
    async fn call(client: &Client, yaml: &str) -> Result<(), Error> {
        apply_yaml(client, yaml).await
    }
}

fn eventually_function() {
    async fn call<A: Attempt>(what: &str, attempt: impl AsyncFnMut() -> A) -> A::Output {
        eventually::<A>(what, attempt).await
    }
}
