//! The command line, and its translation into the library's options.

use std::{
    io::IsTerminal,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgAction, Args, builder::BoolishValueParser};
use davit_host::{
    BindAddress, Builder, Certificate, ComponentConfig, Election, Error, Limit, Options,
    RecordingOptions,
    units::{parse_bytes, parse_duration, parse_limit, parse_positive_duration},
};

use crate::logging::{LogFormat, parse_level};

/// The argument with which the host runs itself as its compiler.
pub(crate) const COMPILE_COMMAND: &str = "__compile";

// The flags of a run, which some subcommands take too. This is not a doc comment, because clap
// would show that as the summary of those subcommands.
#[derive(Args)]
#[command(mut_args = switches_take_a_value)]
pub(crate) struct Flags {
    /// A component to run: a .wasm file, a directory of them, or oci://REGISTRY/REPOSITORY:TAG.
    /// Repeatable
    #[arg(
        long,
        env = "DAVIT_COMPONENT",
        value_name = "[NAME=]SOURCE",
        value_delimiter = ','
    )]
    pub(crate) component: Vec<ComponentConfig>,
    /// A YAML file that lists components and their settings; it is reloaded when it changes
    #[arg(long, env = "DAVIT_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// How log lines are written
    #[arg(
        long,
        env = "DAVIT_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub(crate) log_format: LogFormat,
    /// The most detailed level that is logged, optionally by target: info,guest=debug
    #[arg(
        long,
        env = "DAVIT_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info",
        value_parser = parse_level
    )]
    pub(crate) log_level: String,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
    #[command(flatten)]
    pub(crate) guests: GuestFlags,
    #[command(flatten)]
    registries: RegistryFlags,
    #[command(flatten)]
    servers: ServerFlags,
    #[command(flatten)]
    election: ElectionFlags,
    #[command(flatten)]
    lifecycle: LifecycleFlags,
}

/// As in Go programs, a switch can be turned off too: `--leader-elect=false`.
fn switches_take_a_value(argument: clap::Arg) -> clap::Arg {
    if !matches!(argument.get_action(), ArgAction::SetTrue) {
        return argument;
    }
    let argument = if argument.get_default_values().is_empty() {
        argument.default_value("false")
    } else {
        argument
    };
    argument
        .action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterFlags {
    /// The kubeconfig [default: as kubectl finds it, else the pod's service account]
    #[arg(long, env = "DAVIT_KUBECONFIG", value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, env = "DAVIT_CONTEXT", value_name = "NAME")]
    pub(crate) context: Option<String>,
    /// Start a throwaway etcd and kube-apiserver on loopback, and print its kubeconfig's path
    #[arg(long, env = "DAVIT_LOCAL_CLUSTER")]
    pub(crate) local_cluster: bool,
    /// The host's own namespace [default: the service account's, else the kubeconfig's, else
    /// default]
    #[arg(long, env = "DAVIT_NAMESPACE", value_name = "NAME")]
    pub(crate) namespace: Option<String>,
    /// API calls a second [default: unlimited]
    #[arg(long, env = "DAVIT_KUBE_API_QPS", value_name = "NUMBER", value_parser = parse_rate)]
    kube_api_qps: Option<f64>,
    /// API calls that may come at once, above --kube-api-qps
    #[arg(
        long,
        env = "DAVIT_KUBE_API_BURST",
        value_name = "NUMBER",
        default_value_t = 10,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    kube_api_burst: u32,
    /// The User-Agent of API calls [default: davit/VERSION]
    #[arg(long, env = "DAVIT_USER_AGENT", value_name = "TEXT")]
    user_agent: Option<String>,
    /// The deadline of one API call, and of one outbound HTTP request
    #[arg(
        long,
        env = "DAVIT_REQUEST_TIMEOUT",
        value_name = "DURATION",
        default_value = "30s",
        value_parser = parse_positive_duration
    )]
    request_timeout: Duration,
    /// A watch that is silent for this long is opened again
    #[arg(
        long,
        env = "DAVIT_WATCH_IDLE_TIMEOUT",
        value_name = "DURATION",
        default_value = "90s",
        value_parser = parse_positive_duration
    )]
    watch_idle_timeout: Duration,
    /// Events about one object that pass before the spam filter starts
    #[arg(
        long,
        env = "DAVIT_EVENT_BURST",
        value_name = "NUMBER",
        default_value_t = 25,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    event_burst: u32,
    /// After that, one event about the object passes in this time
    #[arg(
        long,
        env = "DAVIT_EVENT_INTERVAL",
        value_name = "DURATION",
        default_value = "5m",
        value_parser = parse_duration
    )]
    event_interval: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Guests")]
pub(crate) struct GuestFlags {
    /// The deadline of a sync, and by default of a guest's setup, filters and indexers
    #[arg(
        long,
        env = "DAVIT_SYNC_TIMEOUT",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = |text: &str| parse_limit(Limit::SyncTimeout, text)
    )]
    sync_timeout: u64,
    /// The memory of one guest instance
    #[arg(
        long,
        env = "DAVIT_MEMORY_LIMIT",
        value_name = "SIZE",
        default_value = "128Mi",
        value_parser = |text: &str| parse_limit(Limit::Memory, text)
    )]
    memory_limit: u64,
    /// The memory of the whole host: instances, caches, mailboxes and compilers [default: from the
    /// cgroup's limit]
    #[arg(
        long,
        env = "DAVIT_MEMORY_BUDGET",
        value_name = "SIZE",
        value_parser = parse_bytes
    )]
    memory_budget: Option<u64>,
    /// A limit of each component that does not set its own, such as apiRate=50; see docs/limits.md.
    /// Repeatable
    #[arg(
        long,
        env = "DAVIT_LIMIT",
        value_name = "NAME=VALUE",
        value_delimiter = ',',
        value_parser = parse_named_limit
    )]
    limit: Vec<(Limit, u64)>,
    /// How long a key waits for the cache to show its writes, before it reads live instead
    #[arg(
        long,
        env = "DAVIT_OWN_WRITES_TIMEOUT",
        value_name = "DURATION",
        default_value = "10s",
        value_parser = parse_duration
    )]
    own_writes_timeout: Duration,
    /// A key is throttled once its own writes have queued it this many times in a row within 10 s
    #[arg(
        long,
        env = "DAVIT_HOT_LOOP_THRESHOLD",
        value_name = "NUMBER",
        default_value_t = 20,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    hot_loop_threshold: u32,
    /// How long a swapped-in revision can be rolled back, from its first sync; 0s for never
    #[arg(
        long,
        env = "DAVIT_PROBATION",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = parse_duration
    )]
    probation: Duration,
    /// Hold a new revision unless a run with its writes captured stays within the limits of
    /// `shadow`; see docs/shadow.md
    #[arg(long, env = "DAVIT_SHADOW")]
    shadow: bool,
    /// Record the retries of failed keys in this folder, for `host replay`
    #[arg(long, env = "DAVIT_RECORD_DIR", value_name = "DIR")]
    record_dir: Option<PathBuf>,
    /// Keep Secrets, secret files, HTTP headers and random bytes in recordings
    #[arg(long, env = "DAVIT_RECORD_SECRETS")]
    pub(crate) record_secrets: bool,
    /// The name server of the DNS owner check [default: the system's]
    #[arg(
        long,
        env = "DAVIT_WATCHDOG_NAME_SERVER",
        value_name = "IP[:PORT]",
        value_parser = parse_name_server
    )]
    watchdog_name_server: Option<SocketAddr>,
    /// Where compiled code, pulled components and rollout records are kept [default: davit in the user's cache folder]
    #[arg(long, env = "DAVIT_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Compiled code and pulled files may each take this much; the least recently used are removed
    #[arg(
        long,
        env = "DAVIT_CACHE_SIZE",
        value_name = "SIZE",
        default_value = "512Mi",
        value_parser = parse_bytes
    )]
    cache_size: u64,
    /// The deadline of compiling one component
    #[arg(
        long,
        env = "DAVIT_COMPILE_TIMEOUT",
        value_name = "DURATION",
        default_value = "5m",
        value_parser = parse_positive_duration
    )]
    compile_timeout: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Registries")]
pub(crate) struct RegistryFlags {
    /// How often a tag is checked, give or take a fifth
    #[arg(
        long,
        env = "DAVIT_OCI_POLL_INTERVAL",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = parse_positive_duration
    )]
    oci_poll_interval: Duration,
    /// The deadline of one pull
    #[arg(
        long,
        env = "DAVIT_OCI_TIMEOUT",
        value_name = "DURATION",
        default_value = "2m",
        value_parser = parse_positive_duration
    )]
    oci_timeout: Duration,
    /// PEM certificates to trust beside the system's
    #[arg(long, env = "DAVIT_OCI_CA_FILE", value_name = "FILE")]
    oci_ca_file: Option<PathBuf>,
    /// A registry, token server or redirect target that is reached without TLS. Repeatable
    #[arg(
        long,
        env = "DAVIT_OCI_PLAIN_HTTP",
        value_name = "HOST[:PORT]",
        value_delimiter = ',',
        value_parser = parse_registry
    )]
    oci_plain_http: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Probes and metrics")]
struct ServerFlags {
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
    /// With --metrics-secure, check each caller's token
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

#[derive(Args)]
#[command(next_help_heading = "Leader election")]
struct ElectionFlags {
    /// Sync only while this host holds a Lease
    #[arg(long, env = "DAVIT_LEADER_ELECT")]
    leader_elect: bool,
    /// The Lease's name
    #[arg(
        long,
        env = "DAVIT_LEADER_ELECTION_ID",
        value_name = "NAME",
        default_value = "davit"
    )]
    leader_election_id: String,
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

#[derive(Args)]
#[command(next_help_heading = "Start and stop")]
struct LifecycleFlags {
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

/// The alias hides the `Option` from clap, which would otherwise treat the flag as optional.
type Listener = Option<BindAddress>;

fn parse_listener(text: &str) -> Result<Listener, String> {
    (text != "0")
        .then(|| text.parse())
        .transpose()
        .map_err(|problem| format!("{problem}, or 0 for none"))
}

fn parse_rate(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate > 0.0)
        .ok_or_else(|| "write a number above zero, or leave the flag out".into())
}

fn parse_named_limit(text: &str) -> Result<(Limit, u64), String> {
    let (name, value) = text
        .split_once('=')
        .ok_or("write NAME=VALUE, such as apiRate=50")?;
    let limit = Limit::named(name.trim())
        .ok_or_else(|| format!("the limits are {}", Limit::NAMES.join(", ")))?;
    Ok((limit, parse_limit(limit, value)?))
}

fn parse_registry(text: &str) -> Result<String, String> {
    let is_host = !text.contains('/')
        && format!("oci://{text}/a")
            .parse::<davit_host::Source>()
            .is_ok();
    is_host
        .then(|| text.into())
        .ok_or_else(|| "write the registry as its sources do, such as localhost:5000".into())
}

fn parse_name_server(text: &str) -> Result<SocketAddr, String> {
    let without_port = |_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53));
    text.parse()
        .or_else(without_port)
        .map_err(|_| "write an IP address, with or without a port".into())
}

pub(crate) fn default_cache_dir() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    Some(
        configured
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
            .join("davit"),
    )
}

/// The path of this program. On Linux, the path still works after the file has been replaced.
pub(crate) fn own_program() -> Option<PathBuf> {
    Some(PathBuf::from("/proc/self/exe"))
        .filter(|path| path.exists())
        .or_else(|| std::env::current_exe().ok())
}

impl Flags {
    pub(crate) fn has_components(&self) -> bool {
        !self.component.is_empty() || self.config.is_some()
    }

    pub(crate) fn into_builder(self) -> Result<Builder, Error> {
        let mut options = Options::default();
        self.cluster.apply(&mut options)?;
        self.guests.apply(&mut options)?;
        self.registries.apply(&mut options)?;
        options.oci.show_progress =
            matches!(self.log_format, LogFormat::Text) && std::io::stderr().is_terminal();
        self.servers.apply(&mut options)?;
        self.election.apply(&mut options);
        self.lifecycle.apply(&mut options);
        let builder = self
            .component
            .into_iter()
            .fold(Builder::new(options), Builder::component);
        Ok(self.config.into_iter().fold(builder, Builder::config_file))
    }
}

impl ClusterFlags {
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.local_cluster && (self.kubeconfig.is_some() || self.context.is_some()) {
            return Err(Error::Options(
                "--local-cluster makes its own kubeconfig; leave out --kubeconfig and --context"
                    .into(),
            ));
        }
        Ok(())
    }

    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        self.check()?;
        options.connect.kubeconfig = self.kubeconfig;
        options.connect.context = self.context;
        options.local_cluster = self.local_cluster;
        options.namespace = self.namespace;
        options.client.qps = self.kube_api_qps;
        options.client.burst = self.kube_api_burst;
        if let Some(user_agent) = self.user_agent {
            options.client.user_agent = user_agent;
        }
        options.client.timeout = self.request_timeout;
        options.client.watch_idle_timeout = self.watch_idle_timeout;
        options.events.burst = self.event_burst;
        options.events.refill_interval = self.event_interval;
        Ok(())
    }
}

impl GuestFlags {
    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        let with_own_flag = [
            (Limit::SyncTimeout, self.sync_timeout),
            (Limit::Memory, self.memory_limit),
        ];
        for (limit, value) in with_own_flag.into_iter().chain(self.limit) {
            options
                .limits
                .set(limit, value)
                .map_err(|error| Error::Options(error.into()))?;
        }
        options.memory_budget = self.memory_budget;
        options.own_writes_timeout = self.own_writes_timeout;
        options.hot_loop_threshold = self.hot_loop_threshold;
        options.probation = self.probation;
        options.shadow = self.shadow;
        options.recording = self.record_dir.map(|dir| {
            let mut recording = RecordingOptions::new(dir);
            recording.with_secrets = self.record_secrets;
            recording
        });
        options.watchdog_name_server = self.watchdog_name_server;
        options.compile.command =
            own_program().map(|program| (program, vec![COMPILE_COMMAND.into()]));
        options.compile.cache_dir = self.cache_dir.or_else(default_cache_dir);
        options.compile.cache_bytes = self.cache_size;
        options.compile.timeout = self.compile_timeout;
        Ok(())
    }
}

impl RegistryFlags {
    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        if let Some(path) = self.oci_ca_file.as_ref().filter(|path| !path.is_file()) {
            return Err(Error::Options(format!(
                "--oci-ca-file: {} is not a file; check the path",
                path.display()
            )));
        }
        options.oci.poll_interval = self.oci_poll_interval;
        options.oci.timeout = self.oci_timeout;
        options.oci.ca_file = self.oci_ca_file;
        options.oci.plain_http = self.oci_plain_http;
        Ok(())
    }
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

impl ElectionFlags {
    fn apply(self, options: &mut Options) {
        let mut election = Election::default();
        if !self.leader_elect
            && (self.leader_election_id != election.id || self.leader_election_namespace.is_some())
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
        options.election = self.leader_elect.then_some(election);
        options.identity = self.identity;
    }
}

impl LifecycleFlags {
    fn apply(self, options: &mut Options) {
        options.cache_sync_timeout = self.cache_sync_timeout;
        options.manager.graceful_shutdown_timeout = self.graceful_shutdown_timeout;
        options.restart_on_change = self.restart_on_change;
        options.observer_interval = self.observer_interval;
    }
}
