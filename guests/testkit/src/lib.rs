//! Run a compiled Davit guest against a real API server from a test.
//!
//! ```no_run
//! # async fn test() -> Result<(), davit_testkit::Error> {
//! use davit_testkit::{Testbed, eventually};
//! use k8s_openapi::api::core::v1::ConfigMap;
//!
//! let mut bed = Testbed::start().await?;
//! bed.run("target/wasm32-wasip2/release/labeler.wasm").await?;
//! bed.apply("samples/configmap.yaml").await?;
//!
//! let config_maps = kube::Api::<ConfigMap>::default_namespaced(bed.client());
//! let label = async || {
//!     let config_map = config_maps.get("colours").await.ok()?;
//!     config_map.metadata.labels?.remove("davit.example/keys")
//! };
//! assert_eq!(eventually("the label", label).await, "2");
//! # Ok(()) }
//! ```
//!
//! A test needs etcd and kube-apiserver (see [`LocalCluster::find_program`]), and Davit's `host`
//! binary: the file that `DAVIT_HOST` names, or else `host` on `PATH`.

mod host;
mod manifests;
mod wait;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use davit_cluster::{ConnectOptions, load_config};
pub use davit_cluster::{LocalCluster, LocalClusterError};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::host::Host;
pub use self::{
    manifests::apply_yaml,
    wait::{Attempt, PATIENCE, eventually},
};

/// Why a test could not be set up. Each message holds its cause, and `Debug` shows that message.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cluster did not start.
    #[error(transparent)]
    Cluster(#[from] LocalClusterError),
    /// The host did not start, or did not become ready.
    #[error("{}: {problem}", program.display())]
    #[non_exhaustive]
    Host {
        /// The host's binary.
        program: PathBuf,
        /// What went wrong.
        problem: String,
    },
    /// A file operation or an API call failed.
    #[error("cannot {doing}: {source}")]
    #[non_exhaustive]
    Step {
        /// What was tried.
        doing: String,
        /// The cause.
        source: BoxError,
    },
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;

// `unwrap`, and a test that returns an error, print with `Debug`, so show the plain message.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

fn cannot<E: Into<BoxError>>(doing: impl Into<String>) -> impl FnOnce(E) -> Error {
    |source| Error::Step {
        doing: doing.into(),
        source: source.into(),
    }
}

/// How [`Testbed::run_with`] starts the host.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HostOptions {
    /// The binary; by default the file that `DAVIT_HOST` names, else `host` on `PATH`.
    pub program: Option<PathBuf>,
    /// The host's credentials; by default the administrator's. See [`Testbed::kubeconfig_for`].
    pub kubeconfig: Option<PathBuf>,
    /// Flags, such as `--component` or `--config`. The kubeconfig, the listeners and the log's
    /// format are set already. Add `--local-webhooks` for webhooks and carried CRDs.
    pub args: Vec<OsString>,
}

/// A private cluster, and at most one host. Dropping the testbed stops both.
///
/// The host's log is then printed, so the test harness shows it if the test has failed.
pub struct Testbed {
    // Declared first, so that the host stops before the cluster does.
    host: Option<Host>,
    client: kube::Client,
    cluster: LocalCluster,
    dir: TempDir,
}

impl Testbed {
    /// Starts etcd and kube-apiserver on loopback. There are no nodes, so no pod ever runs.
    pub async fn start() -> Result<Self, Error> {
        let cluster = LocalCluster::start().await?;
        let connect = async {
            let mut options = ConnectOptions::default();
            options.kubeconfig = Some(cluster.kubeconfig().into());
            let mut config = load_config(&options)
                .await?
                .ok_or("its kubeconfig is gone")?;
            config.proxy_url = None;
            Ok::<_, BoxError>(kube::Client::try_from(config)?)
        };
        let client = connect
            .await
            .map_err(cannot("connect to the local cluster"))?;
        Ok(Self {
            host: None,
            client,
            cluster,
            dir: TempDir::new().map_err(cannot("make a temporary folder"))?,
        })
    }

    /// The administrator's client.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// The cluster, for its kubeconfig and its garbage collector.
    pub fn cluster(&self) -> &LocalCluster {
        &self.cluster
    }

    /// Applies a file, as [`apply_yaml`] does.
    pub async fn apply(&self, file: impl AsRef<Path>) -> Result<(), Error> {
        let yaml = std::fs::read_to_string(&file)
            .map_err(cannot(format!("read {}", file.as_ref().display())))?;
        apply_yaml(&self.client, &yaml).await
    }

    /// Writes a kubeconfig for an existing service account. Run the host with this kubeconfig to
    /// check that the account's RBAC is enough.
    pub async fn kubeconfig_for(
        &self,
        namespace: &str,
        service_account: &str,
    ) -> Result<PathBuf, Error> {
        let write = async {
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "ServiceAccount"));
            let accounts = Api::<DynamicObject>::namespaced_with(self.client(), namespace, &kind);
            let issued: Value = accounts
                .create_subresource(
                    "token",
                    service_account,
                    &PostParams::default(),
                    &json!({"spec": {}}),
                )
                .await?;
            let mut config: Value =
                serde_json::from_slice(&std::fs::read(self.cluster.kubeconfig())?)?;
            config["users"][0]["user"]["token"] = issued["status"]["token"].clone();
            let (file, path) = tempfile::NamedTempFile::new_in(&self.dir)?.keep()?;
            serde_json::to_writer(file, &config)?;
            Ok::<_, BoxError>(path)
        };
        write.await.map_err(cannot(format!(
            "act as the service account {namespace}/{service_account}"
        )))
    }

    /// Runs a compiled guest, and waits until the host is ready. The host registers the guest's
    /// webhooks and applies the CRDs that it carries. Apply any other CRDs first.
    pub async fn run(&mut self, guest: impl AsRef<Path>) -> Result<(), Error> {
        let args = vec![
            "--component".into(),
            guest.as_ref().into(),
            "--local-webhooks".into(),
        ];
        self.run_with(HostOptions {
            args,
            ..HostOptions::default()
        })
        .await
    }

    /// Starts the host, and waits until it is ready. An earlier host is killed first, so this also
    /// tests a restart.
    pub async fn run_with(&mut self, options: HostOptions) -> Result<(), Error> {
        self.host = None;
        let program = options
            .program
            .unwrap_or_else(|| host::program(std::env::var_os("DAVIT_HOST")));
        let kubeconfig = options
            .kubeconfig
            .as_deref()
            .unwrap_or(self.cluster.kubeconfig());
        self.host = Some(Host::start(&program, kubeconfig, &options.args).await?);
        Ok(())
    }

    /// What the host has logged so far, as one JSON object a line.
    pub fn log(&self) -> String {
        self.host.as_ref().map(Host::log).unwrap_or_default()
    }
}
