//! The flags on listeners, leader election, the start and the stop.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use davit_host::{
    BindAddress, Certificate, Election, Error, Options,
    units::{parse_duration, parse_positive_duration},
};

#[derive(Args)]
#[command(next_help_heading = "Probes and metrics")]
pub(super) struct ServerFlags {
    /// Where probes are served; 0 for nowhere
    #[arg(
        long,
        env = "DAVIT_HEALTH_PROBE_BIND_ADDRESS",
        value_name = "ADDRESS",
        default_value = ":8000",
        value_parser = parse_listener
    )]
    health_probe_bind_address: Listener,
    /// Where /metrics, /status and the status page are served; 0 for nowhere
    #[arg(
        long,
        env = "DAVIT_METRICS_BIND_ADDRESS",
        value_name = "ADDRESS",
        default_value = ":8080",
        value_parser = parse_listener
    )]
    metrics_bind_address: Listener,
    /// The path of the liveness probe; with the default, /healthz answers too
    #[arg(
        long,
        env = "DAVIT_LIVENESS_ENDPOINT",
        value_name = "PATH",
        default_value = "/livez"
    )]
    liveness_endpoint: String,
    /// The path of the readiness probe
    #[arg(
        long,
        env = "DAVIT_READINESS_ENDPOINT",
        value_name = "PATH",
        default_value = "/readyz"
    )]
    readiness_endpoint: String,
    /// Serve metrics over TLS, to callers whom the cluster authenticates and authorizes
    #[arg(long, env = "DAVIT_METRICS_SECURE")]
    metrics_secure: bool,
    /// A folder with tls.crt and tls.key, which are reloaded [default: a self-signed certificate]
    #[arg(long, env = "DAVIT_METRICS_CERT_PATH", value_name = "DIR")]
    metrics_cert_path: Option<PathBuf>,
    /// With --metrics-secure, check each caller's token or client certificate
    #[arg(long, env = "DAVIT_METRICS_AUTHENTICATION", default_value = "true")]
    metrics_authentication: bool,
    /// With --metrics-secure, ask the cluster whether the caller may get the path
    #[arg(long, env = "DAVIT_METRICS_AUTHORIZATION", default_value = "true")]
    metrics_authorization: bool,
    /// A user who may always get /metrics. Repeatable
    #[arg(
        long,
        env = "DAVIT_METRICS_ALLOW_USER",
        value_name = "USER",
        value_delimiter = ','
    )]
    metrics_allow_user: Vec<String>,
}

impl ServerFlags {
    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        options.manager.probe_address = self.health_probe_bind_address;
        options.manager.metrics_address = self.metrics_bind_address;
        options.manager.liveness_endpoint = self.liveness_endpoint;
        options.manager.readiness_endpoint = self.readiness_endpoint;
        options.manager.metrics_certificate = match (self.metrics_secure, self.metrics_cert_path) {
            (true, path) => Some(path.map_or(Certificate::SelfSigned, Certificate::Directory)),
            (false, None) => None,
            (false, Some(_)) => {
                return Err(Error::Options(
                    "--metrics-cert-path has no effect without --metrics-secure; add that too"
                        .into(),
                ));
            }
        };
        options.metrics_auth.authenticate = self.metrics_authentication;
        options.metrics_auth.authorize = self.metrics_authorization;
        options.metrics_auth.always_allowed_users = self.metrics_allow_user;
        Ok(())
    }
}

/// The alias hides the `Option` from clap, which would otherwise treat the flag as optional.
pub(super) type Listener = Option<BindAddress>;

pub(super) fn parse_listener(text: &str) -> Result<Listener, String> {
    (text != "0")
        .then(|| text.parse())
        .transpose()
        .map_err(|problem| format!("{problem}, or 0 for none"))
}

#[derive(Args)]
#[command(next_help_heading = "Leader election and sharding")]
pub(super) struct ElectionFlags {
    /// Sync only while this host holds a Lease
    #[arg(long, env = "DAVIT_LEADER_ELECT")]
    leader_elect: bool,
    /// Share the components among all replicas, instead of keeping standbys idle. Implies --leader-elect
    #[arg(long, env = "DAVIT_SHARDING")]
    sharding: bool,
    /// With --sharding, into how many shards each component's keys are hashed
    #[arg(long, env = "DAVIT_SHARDS", value_name = "N", default_value = "1")]
    shards: u32,
    /// The Lease's name, which also names the rollout record and the webhooks' registrations
    #[arg(
        long,
        env = "DAVIT_LEADER_ELECTION_ID",
        value_name = "NAME",
        default_value = "davit"
    )]
    pub(super) leader_election_id: String,
    /// The Lease's namespace [default: the host's own]
    #[arg(long, env = "DAVIT_LEADER_ELECTION_NAMESPACE", value_name = "NAME")]
    leader_election_namespace: Option<String>,
    /// This process's name in the Lease and in events [default: the host name and a UUID]
    #[arg(long, env = "DAVIT_IDENTITY", value_name = "TEXT")]
    identity: Option<String>,
    /// How long a standby waits for a silent leader
    #[arg(
        long,
        env = "DAVIT_LEADER_ELECTION_LEASE_DURATION",
        value_name = "DURATION",
        default_value = "15s",
        value_parser = parse_duration
    )]
    leader_election_lease_duration: Duration,
    /// How long a leader goes on without a renewal
    #[arg(
        long,
        env = "DAVIT_LEADER_ELECTION_RENEW_DEADLINE",
        value_name = "DURATION",
        default_value = "10s",
        value_parser = parse_duration
    )]
    leader_election_renew_deadline: Duration,
    /// The time between attempts to take or renew the Lease
    #[arg(
        long,
        env = "DAVIT_LEADER_ELECTION_RETRY_PERIOD",
        value_name = "DURATION",
        default_value = "2s",
        value_parser = parse_duration
    )]
    leader_election_retry_period: Duration,
}

impl ElectionFlags {
    pub(super) fn apply(self, options: &mut Options) -> Result<(), Error> {
        let mut election = Election::default();
        let elects = self.leader_elect || self.sharding;
        if self.shards != 1 && !self.sharding {
            return Err(Error::Options(
                "--shards has no effect without --sharding; add that too".into(),
            ));
        }
        if !elects
            && ((self.leader_election_id != election.id && options.webhooks.is_none())
                || self.leader_election_namespace.is_some())
        {
            tracing::warn!(
                "a Lease is named, but without --leader-elect this host writes whoever else runs"
            );
        }
        election.id = self.leader_election_id;
        election.namespace = self.leader_election_namespace;
        election.lease_duration = self.leader_election_lease_duration;
        election.renew_deadline = self.leader_election_renew_deadline;
        election.retry_period = self.leader_election_retry_period;
        (election.sharding, election.shards) = (self.sharding, self.shards);
        options.election = elects.then_some(election);
        options.identity = self.identity;
        Ok(())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Start and stop")]
pub(super) struct LifecycleFlags {
    /// How long informers get at the start
    #[arg(
        long,
        env = "DAVIT_CACHE_SYNC_TIMEOUT",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = parse_positive_duration
    )]
    cache_sync_timeout: Duration,
    /// How long syncs may go on after a stop has begun; 0s does not wait
    #[arg(
        long,
        env = "DAVIT_GRACEFUL_SHUTDOWN_TIMEOUT",
        value_name = "DURATION",
        default_value = "30s",
        value_parser = parse_duration
    )]
    graceful_shutdown_timeout: Duration,
    /// Stop cleanly when this file changes, so as to be started again. Repeatable
    #[arg(
        long,
        env = "DAVIT_RESTART_ON_CHANGE",
        value_name = "FILE",
        value_delimiter = ','
    )]
    restart_on_change: Vec<PathBuf>,
    /// How often those files are read
    #[arg(
        long,
        env = "DAVIT_OBSERVER_INTERVAL",
        value_name = "DURATION",
        default_value = "5s",
        value_parser = parse_positive_duration
    )]
    observer_interval: Duration,
}

impl LifecycleFlags {
    pub(super) fn apply(self, options: &mut Options) {
        options.cache_sync_timeout = self.cache_sync_timeout;
        options.manager.graceful_shutdown_timeout = self.graceful_shutdown_timeout;
        options.restart_on_change = self.restart_on_change;
        options.observer_interval = self.observer_interval;
    }
}
