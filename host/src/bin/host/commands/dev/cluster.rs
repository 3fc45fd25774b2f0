//! The cluster that a project runs against. This module changes only a local cluster.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use axum::http::{Request, header};
use davit_cluster::{Client, ClientOptions, ConnectOptions, LocalCluster, load_config};
use davit_core::{metrics::Metrics, text};
use davit_host::Error;
use kube::config::Kubeconfig;
use serde_json::Value;

use super::say;
use crate::{commands::shell, flags::ClusterFlags};

pub(super) const CRD_FILE: &str = "crd.yaml";
const STATE_FOLDER: &str = ".davit";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Cluster {
    client: Client,
    /// The cluster's context and address.
    pub(super) name: String,
    local: Option<Local>,
}

/// A local cluster, with its kubeconfig at a path that stays the same from one run to the next.
struct Local {
    cluster: LocalCluster,
    /// The path as the user would type it.
    script: PathBuf,
    kubeconfig: PathBuf,
    _lock: File,
}

impl Cluster {
    /// Starts or finds the cluster, and checks that it answers. A local cluster must outlive a
    /// host that fails, so it is started here and `flags` gets its kubeconfig.
    pub(super) async fn open(flags: &mut ClusterFlags, project: &Path) -> anyhow::Result<Self> {
        flags.check()?;
        let local = if std::mem::take(&mut flags.local_cluster) {
            Some(Local::start(project).await?)
        } else {
            None
        };
        if let Some(local) = &local {
            flags.kubeconfig = Some(local.cluster.kubeconfig().into());
            flags.namespace.get_or_insert_with(|| "default".into());
        }
        let mut connect = ConnectOptions::default();
        (connect.kubeconfig, connect.context) = (flags.kubeconfig.clone(), flags.context.clone());
        let config = load_config(&connect)
            .await
            .map_err(Error::from)?
            .ok_or_else(|| {
                Error::Options(
                    "there is no kubeconfig; add --local-cluster, or name one with --kubeconfig"
                        .into(),
                )
            })?;
        let server = davit_cluster::server_of(&config);
        let name = match context_name(connect) {
            Some(context) => format!("the context {} at {server}", text::quoted(&context)),
            None => format!("the cluster at {server}"),
        };
        let mut options = ClientOptions::default();
        options.timeout = REQUEST_TIMEOUT;
        let client = Client::new(config, options, &Metrics::default()).map_err(Error::from)?;
        if let Err(error) = client.get::<Value>("/version").await {
            bail!(
                "cannot use {name}: {error}; choose another with --context, or add --local-cluster"
            );
        }
        Ok(Self {
            client,
            name,
            local,
        })
    }

    pub(super) fn announce(&self) {
        match &self.local {
            Some(Local { script, .. }) => say(&format!(
                "The local cluster is ready. To point kubectl at it, run in another terminal: \
                 source {}",
                shell::word(script)
            )),
            None => say(&format!(
                "WARNING: every save will run against a REAL CLUSTER, {}. For a throwaway one, \
                 add --local-cluster",
                self.name
            )),
        }
    }

    /// Starts a local cluster's garbage collector. Call this after the CRDs are applied, since the
    /// collector is slow to notice a later kind.
    pub(super) fn collect_garbage(&self) {
        if let Some(local) = &self.local
            && let Err(error) = local.cluster.start_garbage_collector()
        {
            let problem = match LocalCluster::find_program("kube-controller-manager") {
                Some(_) => text::chain(&error),
                None => "put kube-controller-manager on PATH".into(),
            };
            say(&format!(
                "Owned objects will not be garbage-collected: {problem}"
            ));
        }
    }

    /// Waits until a local cluster exits unexpectedly.
    pub(super) async fn ended(&self) -> anyhow::Error {
        match &self.local {
            Some(local) => local.cluster.exited().await.into(),
            None => std::future::pending().await,
        }
    }

    /// Applies the project's CRDs to a local cluster, or prints the command for any other cluster.
    /// Does nothing if the file still equals `handled`.
    pub(super) async fn define_resources(&self, project: &Path, handled: &mut Option<String>) {
        let path = project.join(CRD_FILE);
        if !path.is_file() {
            return;
        }
        let outcome = async {
            let yaml = fs::read_to_string(&path)?;
            if handled.as_ref() == Some(&yaml) {
                return Ok(yaml);
            }
            if self.local.is_some() {
                self.apply(&yaml).await?;
                say(&format!("Applied {CRD_FILE}"));
            } else {
                say(&format!(
                    "If this cluster lacks the CRD as it is now, run: \
                     kubectl apply --server-side -f {}",
                    shell::word(&path)
                ));
            }
            anyhow::Ok(yaml)
        };
        match outcome.await {
            Ok(yaml) => *handled = Some(yaml),
            Err(error) => say(&format!(
                "Cannot apply {CRD_FILE}: {}",
                text::chain(&*error)
            )),
        }
    }

    async fn apply(&self, yaml: &str) -> anyhow::Result<()> {
        let documents: Vec<Value> = match serde_saphyr::from_multiple(yaml) {
            Ok(documents) => documents,
            // Keep the error's first line; the others only quote the file.
            Err(error) => bail!("{}", error.to_string().lines().next().unwrap_or_default()),
        };
        for crd in documents.iter().filter(|document| !document.is_null()) {
            let name = crd["metadata"]["name"]
                .as_str()
                .filter(|_| crd["kind"] == "CustomResourceDefinition");
            let name =
                name.context("it may hold only CustomResourceDefinitions, each with a name")?;
            text::check_plain_name(name).map_err(anyhow::Error::msg)?;
            let path = format!(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}?fieldManager=davit&force=true"
            );
            let request =
                Request::patch(path).header(header::CONTENT_TYPE, "application/apply-patch+yaml");
            self.client
                .send(request.body(crd.to_string().into())?, None)
                .await?;
        }
        Ok(())
    }
}

fn context_name(connect: ConnectOptions) -> Option<String> {
    let current = || {
        connect
            .kubeconfig
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from)
            .ok()?
            .current_context
    };
    connect.context.or_else(current)
}

impl Local {
    async fn start(project: &Path) -> anyhow::Result<Self> {
        let folder = project.join(STATE_FOLDER);
        let cannot_write = || format!("cannot write to {}", folder.display());
        let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
        let lock = lock.with_context(cannot_write)?;
        // Go on without the lock if the file system does not support locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another `host dev --local-cluster` runs in this project; stop it first");
        }
        say("Starting a local cluster");
        let local = Self {
            cluster: LocalCluster::start().await?,
            script: folder.join("env"),
            kubeconfig: folder
                .canonicalize()
                .with_context(cannot_write)?
                .join("kubeconfig"),
            _lock: lock,
        };
        local.publish().with_context(cannot_write)?;
        Ok(local)
    }

    fn publish(&self) -> io::Result<()> {
        fs::write(self.script.with_file_name(".gitignore"), "*\n")?;
        // A killed run leaves its link behind. Link instead of copying, so that the token stays in
        // the cluster's private folder.
        let _ = fs::remove_file(&self.kubeconfig);
        std::os::unix::fs::symlink(self.cluster.kubeconfig(), &self.kubeconfig)?;
        let mut script = format!("export KUBECONFIG={}\n", shell::word(&self.kubeconfig));
        if let Some(folder) = LocalCluster::find_program("kubectl")
            .as_deref()
            .and_then(Path::parent)
        {
            script += &format!(
                "export PATH=\"$PATH\":{}\n",
                shell::word(&std::path::absolute(folder)?)
            );
        }
        fs::write(&self.script, script)
    }
}

impl Drop for Local {
    /// Keeps the script, so that kubectl then fails instead of falling back to a real cluster.
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.kubeconfig);
    }
}
