//! Everything about a host that is not about one component.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use davit_cluster::{AuthOptions, ClientOptions, ConnectOptions, EventOptions};
use davit_core::{controller::DEFAULT_HOT_LOOP_THRESHOLD, guest::limits::Limits};
use davit_wasm::CompileOptions;

use crate::{ManagerOptions, VerifyKey, webhook::WebhookOptions};

/// The settings of a host. The defaults are those of the flags.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Listeners, endpoints, the grace period, the base context and the logger.
    pub manager: ManagerOptions,
    /// Where the cluster is.
    pub connect: ConnectOptions,
    /// Starts a throwaway cluster instead, and prints its kubeconfig's path on stdout.
    pub local_cluster: bool,
    /// Looks for no cluster, even if the environment names one.
    pub without_cluster: bool,
    /// The API client's rate, user agent and deadlines.
    pub client: ClientOptions,
    /// The host's own namespace; by default the service account's, else the kubeconfig's, else
    /// `default`.
    pub namespace: Option<String>,
    /// This process in leases and events; by default the host name and a UUID.
    pub identity: Option<String>,
    /// Leader election; off by default.
    pub election: Option<Election>,
    /// How events are merged and limited.
    pub events: EventOptions,
    /// Who may call the metrics listener, when it has a certificate.
    pub metrics_auth: AuthOptions,
    /// Files whose change stops the host cleanly, so that it is started again.
    pub restart_on_change: Vec<PathBuf>,
    /// How often those files are read; 5 s by default.
    pub observer_interval: Duration,
    /// How long informers get at the start; 1 min by default.
    pub cache_sync_timeout: Duration,
    /// The limits of each component that does not set its own. Native controllers share the
    /// deadline of a sync.
    pub limits: Limits,
    /// The bytes that instances, caches, mailboxes and compilers may use together. By default this
    /// follows the memory limit of the process's cgroup, and without such a limit there is none.
    pub memory_budget: Option<u64>,
    /// How long a key waits for the caches to show its writes before it reads live; 10 s by
    /// default.
    pub own_writes_timeout: Duration,
    /// How often a key may queue itself by its own writes, in a row and within 10 s; 20 by default.
    pub hot_loop_threshold: u32,
    /// How long a new revision must sync before it counts as good; 1 min by default. Zero turns
    /// probation off.
    pub probation: Duration,
    /// Whether each candidate must pass a shadow run, unless its component says otherwise; off by
    /// default.
    pub shadow: bool,
    /// The webhook server; none by default. For a local cluster, use [`WebhookOptions::local`].
    pub webhooks: Option<WebhookOptions>,
    /// Whether the host applies the CRDs that a component carries; off by default. This leaves out
    /// components with `grants` or `namespaces`, and any component can say otherwise.
    pub apply_crds: bool,
    /// Records the retries of failed keys, for `host replay`; off by default.
    pub recording: Option<RecordingOptions>,
    /// Whether rollouts are recorded in the cache folder and, with an election, in the cluster.
    pub(crate) keeps_rollout_record: bool,
    /// How components are compiled and cached.
    pub compile: CompileOptions,
    /// How `oci://` sources are pulled. Pulls are cached in the folder of `compile`.
    pub oci: OciOptions,
    /// The name server of the DNS owner check; by default the system's.
    pub watchdog_name_server: Option<SocketAddr>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            manager: ManagerOptions::default(),
            connect: ConnectOptions::default(),
            local_cluster: false,
            without_cluster: false,
            client: ClientOptions::default(),
            namespace: None,
            identity: None,
            election: None,
            events: EventOptions::default(),
            metrics_auth: AuthOptions::default(),
            restart_on_change: Vec::new(),
            observer_interval: Duration::from_secs(5),
            cache_sync_timeout: Duration::from_secs(60),
            limits: Limits::default(),
            memory_budget: None,
            own_writes_timeout: Duration::from_secs(10),
            hot_loop_threshold: DEFAULT_HOT_LOOP_THRESHOLD,
            probation: Duration::from_secs(60),
            shadow: false,
            webhooks: None,
            apply_crds: false,
            recording: None,
            keeps_rollout_record: true,
            compile: CompileOptions::default(),
            oci: OciOptions::default(),
            watchdog_name_server: None,
        }
    }
}

/// Where failed syncs are recorded, and with what.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecordingOptions {
    /// The folder of the recordings. It is made if it is missing.
    pub dir: PathBuf,
    /// Keeps Secrets, secret files, HTTP headers and random bytes; off by default.
    pub with_secrets: bool,
}

impl RecordingOptions {
    /// Recordings without secrets, in `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            with_secrets: false,
        }
    }
}

/// How components are pulled from registries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OciOptions {
    /// How often a tag is checked, give or take a fifth; 1 min by default.
    pub poll_interval: Duration,
    /// The deadline of one pull; 2 min by default.
    pub timeout: Duration,
    /// PEM certificates to trust beside the system's.
    pub ca_file: Option<PathBuf>,
    /// Registries that are reached without TLS, each as `HOST[:PORT]`.
    pub plain_http: Vec<String>,
    /// Docker's credential file; by default `config.json` in `DOCKER_CONFIG`, else in `~/.docker`.
    pub docker_config: Option<PathBuf>,
    /// Only artifacts that cosign has signed with one of these keys run, unless a component or a
    /// tenant has keys of its own. With none, the default, signatures are not checked.
    pub verify_keys: Vec<VerifyKey>,
    /// Draws each download's progress on stderr, which must be a terminal.
    #[doc(hidden)]
    pub show_progress: bool,
}

impl Default for OciOptions {
    fn default() -> Self {
        let configured = std::env::var_os("DOCKER_CONFIG")
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from);
        let folder = configured.or_else(|| Some(std::env::home_dir()?.join(".docker")));
        Self {
            poll_interval: Duration::from_secs(60),
            timeout: Duration::from_secs(120),
            ca_file: None,
            plain_http: Vec::new(),
            docker_config: folder.map(|folder| folder.join("config.json")),
            show_progress: false,
            verify_keys: Vec::new(),
        }
    }
}

/// Leader election on a Lease.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Election {
    /// The Lease's name; `davit` by default.
    pub id: String,
    /// The Lease's namespace; by default the host's own.
    pub namespace: Option<String>,
    /// How long a standby waits for a silent leader; 15 s by default.
    pub lease_duration: Duration,
    /// How long a leader keeps leading if it cannot renew the Lease; 10 s by default.
    pub renew_deadline: Duration,
    /// The time between attempts; 2 s by default.
    pub retry_period: Duration,
    /// Shares the components among all replicas, instead of running them on the leader alone; off
    /// by default. Native controllers still run on the leader.
    pub sharding: bool,
    /// With `sharding`, into how many shards a component's keys are hashed, unless the component
    /// says otherwise; 1 by default.
    pub shards: u32,
}

impl Default for Election {
    fn default() -> Self {
        Self {
            id: "davit".into(),
            namespace: None,
            lease_duration: Duration::from_secs(15),
            renew_deadline: Duration::from_secs(10),
            retry_period: Duration::from_secs(2),
            sharding: false,
            shards: 1,
        }
    }
}
