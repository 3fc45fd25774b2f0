//! `host rollback` and `host approve`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::anyhow;
use davit_core::text::printable;
use davit_host::{
    cluster::ConnectOptions,
    overrule::{Decision, RecordPlace, decide},
};

use super::output;

/// Bring a component's previous revision back, on all replicas
///
/// The revision that serves now stays out until the source holds new code, or until `host approve`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  host rollback replicator --namespace davit")]
pub(crate) struct RollbackCommand {
    /// The component
    name: String,
    #[command(flatten)]
    record: RecordFlags,
}

/// Release a held revision, or let one that was rolled back or is on probation serve without probation
#[derive(clap::Args)]
#[command(after_help = "Example:\n  host approve replicator sha256:9f86d081884c --namespace davit")]
pub(crate) struct ApproveCommand {
    /// The component
    name: String,
    /// The revision's digest, or at least its first 8 digits
    digest: String,
    #[command(flatten)]
    record: RecordFlags,
}

// Which hosts a command is about.
#[derive(clap::Args)]
pub(super) struct HostFlags {
    /// The kubeconfig [default: as kubectl finds it, else the pod's service account]
    #[arg(long, env = "DAVIT_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, env = "DAVIT_CONTEXT", value_name = "NAME")]
    context: Option<String>,
    /// The hosts' namespace [default: the service account's, else the kubeconfig's, else default]
    #[arg(long, env = "DAVIT_NAMESPACE", value_name = "NAME")]
    pub(super) namespace: Option<String>,
    /// The hosts' --leader-election-id
    #[arg(
        long,
        env = "DAVIT_LEADER_ELECTION_ID",
        value_name = "NAME",
        default_value = "davit"
    )]
    pub(super) leader_election_id: String,
}

impl HostFlags {
    pub(super) fn connect(&self) -> ConnectOptions {
        let mut connect = ConnectOptions::default();
        (connect.kubeconfig, connect.context) = (self.kubeconfig.clone(), self.context.clone());
        connect
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rollout record")]
struct RecordFlags {
    #[command(flatten)]
    host: HostFlags,
    // No variable: a pod with leader election may set DAVIT_CACHE_DIR, and its record is elsewhere.
    /// For a host without --leader-elect: its cache folder, which holds its record
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl RollbackCommand {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        self.record.edit(&self.name, Decision::RollBack).await
    }
}

impl ApproveCommand {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        self.record
            .edit(&self.name, Decision::Approve(self.digest))
            .await
    }
}

impl RecordFlags {
    async fn edit(self, component: &str, decision: Decision) -> anyhow::Result<ExitCode> {
        let place = RecordPlace {
            connect: self.host.connect(),
            namespace: self.host.namespace,
            election_id: self.host.leader_election_id,
            cache_dir: self.cache_dir,
        };
        let summary = decide(&place, component, &decision).await;
        let summary = summary.map_err(|error| anyhow!(error))?;
        output::print(&format!("{}\n", printable(&summary)))?;
        Ok(ExitCode::SUCCESS)
    }
}
