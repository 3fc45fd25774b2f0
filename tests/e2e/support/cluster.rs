//! The one cluster that most tests share, and clusters for one test alone.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use davit_cluster::{Client, ClientOptions, LocalCluster, LocalClusterError};
use davit_core::metrics::Metrics;
use http::Method;
use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::config::Kubeconfig;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{eventually, skip};

/// A real API server. Tests keep apart by using namespaces and API groups of their own.
#[derive(Clone, Copy)]
pub struct Cluster(&'static Handle);

struct Handle {
    kubeconfig: PathBuf,
    local: Weak<LocalCluster>,
}

impl Handle {
    fn of(local: &Arc<LocalCluster>) -> Self {
        Self {
            kubeconfig: local.kubeconfig().into(),
            local: Arc::downgrade(local),
        }
    }
}

/// A cluster for one test, which may disturb it. It ends when this is dropped.
///
/// ```ignore
/// let Some(own) = OwnCluster::start().await else { return };
/// let scenario = Scenario::on(own.cluster(), &rules).await;
/// own.restart_api_server().await;
/// ```
pub struct OwnCluster {
    local: Arc<LocalCluster>,
    cluster: Cluster,
}

impl OwnCluster {
    /// `None`, with a notice, if its programs are not installed.
    pub async fn start() -> Option<Self> {
        Self::start_with_flags(&[]).await
    }

    /// With further flags for the API server.
    pub async fn start_with_flags(flags: &[OsString]) -> Option<Self> {
        let local = LocalCluster::start_with_flags(flags).await.map(Arc::new);
        let local = unless_missing(local.as_ref())?.clone();
        Some(Self {
            cluster: Cluster(Box::leak(Box::new(Handle::of(&local)))),
            local,
        })
    }

    /// A client of etcd's JSON gateway.
    pub fn etcd(&self) -> kube::Client {
        let (url, dir) = self.local.etcd();
        let mut config = kube::Config::new(url.parse().unwrap());
        let file = |name| Some(dir.join(name).display().to_string());
        (
            config.auth_info.client_certificate,
            config.auth_info.client_key,
        ) = (file("tls.crt"), file("tls.key"));
        (config.accept_invalid_certs, config.proxy_url) = (true, None);
        config.try_into().unwrap()
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster
    }

    /// Keeps the present state for [`Self::restore_etcd`].
    pub fn snapshot_etcd(&self) {
        let taken = self.local.snapshot_etcd();
        taken.unwrap_or_else(|error| panic!("{error}"));
    }

    /// Takes the cluster back to the last snapshot, and waits until it is ready again.
    pub async fn restore_etcd(&self) {
        let restored = self.local.restore_etcd().await;
        restored.unwrap_or_else(|error| panic!("{error}"));
    }

    /// Kills the API server, and waits until a new one is ready at the same address.
    pub async fn restart_api_server(&self) {
        self.local
            .restart_api_server()
            .await
            .unwrap_or_else(|error| panic!("{error}"));
    }
}

impl Cluster {
    /// The cluster, started on first use. `None`, with a notice, if its programs are not installed.
    pub fn shared() -> Option<Self> {
        // Never dropped: its cleanup process removes it when the test binary exits.
        static CLUSTER: OnceLock<Result<(Arc<LocalCluster>, Handle), LocalClusterError>> =
            OnceLock::new();
        let start = || {
            let local = Arc::new(
                tokio::runtime::Runtime::new()
                    .unwrap()
                    .block_on(LocalCluster::start())?,
            );
            let handle = Handle::of(&local);
            Ok((local, handle))
        };
        let started = CLUSTER.get_or_init(|| std::thread::spawn(start).join().unwrap());
        unless_missing(started.as_ref()).map(|(_, handle)| Self(handle))
    }

    /// Starts the garbage collector, which then runs for all tests. `None`, with a notice, if
    /// kube-controller-manager is not installed.
    pub fn with_garbage_collector(self) -> Option<Self> {
        let local = self
            .0
            .local
            .upgrade()
            .expect("its OwnCluster is still held");
        unless_missing(local.start_garbage_collector().as_ref()).map(|()| self)
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &'static Path {
        &self.0.kubeconfig
    }

    /// A typed client for the administrator, on the calling test's runtime.
    pub fn client(&self) -> kube::Client {
        config_from(self.kubeconfig()).try_into().unwrap()
    }

    /// An untyped client for the administrator, on the calling test's runtime.
    pub fn admin(&self) -> Client {
        Client::new(
            config_from(self.kubeconfig()),
            ClientOptions::default(),
            &Metrics::default(),
        )
        .unwrap()
    }

    /// Creates an object in the collection at `path`, and returns it.
    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.admin()
            .json(Method::POST, path, Some(&object))
            .await
            .unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    /// Creates a namespace that no other test uses, and returns its name.
    pub async fn namespace(&self) -> String {
        let name = unique("test");
        self.create("/api/v1/namespaces", json!({"metadata": {"name": name}}))
            .await;
        name
    }

    /// A new service account that may do what `rules` say, in all namespaces.
    pub async fn user(&self, rules: &[PolicyRule]) -> User {
        let user = self.user_in("default").await;
        user.grant(None, rules).await;
        user
    }

    /// A new service account that may do nothing.
    pub async fn user_in(&self, namespace: &str) -> User {
        let (accounts, name) = (
            format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
            unique("user"),
        );
        self.create(&accounts, json!({"metadata": {"name": name}}))
            .await;
        let issued = self
            .create(&format!("{accounts}/{name}/token"), json!({"spec": {}}))
            .await;
        let token = issued["status"]["token"].as_str().unwrap().to_owned();

        let mut config: Value =
            serde_json::from_slice(&std::fs::read(self.kubeconfig()).unwrap()).unwrap();
        config["users"][0]["user"]["token"] = token.as_str().into();
        User {
            cluster: *self,
            namespace: namespace.into(),
            name,
            token,
            kubeconfig: temporary_json(&config),
        }
    }
}

/// A service account.
pub struct User {
    cluster: Cluster,
    namespace: String,
    pub name: String,
    token: String,
    kubeconfig: NamedTempFile,
}

impl User {
    pub fn kubeconfig(&self) -> &Path {
        self.kubeconfig.path()
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// The name that the API server knows this user by.
    pub fn username(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.name)
    }

    /// Allows more, in one namespace or in all, and waits until the API server enforces the new
    /// rules.
    pub async fn grant(&self, namespace: Option<&str>, rules: &[PolicyRule]) {
        const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
        let Some(first) = rules.first() else { return };
        let name = unique("grant");
        self.cluster
            .create(
                &format!("{RBAC}/clusterroles"),
                json!({"metadata": {"name": name}, "rules": rules}),
            )
            .await;
        let bindings = namespace.map_or("clusterrolebindings".into(), |name| {
            format!("namespaces/{name}/rolebindings")
        });
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": "ClusterRole",
                "name": name,
            },
            "subjects": [
                {"kind": "ServiceAccount", "namespace": self.namespace, "name": self.name},
            ],
        });
        self.cluster
            .create(&format!("{RBAC}/{bindings}"), binding)
            .await;
        wait_until_allowed(&self.cluster.admin(), &self.username(), namespace, first).await;
    }
}

/// Waits until the API server allows `user` the first thing that `rule` names.
pub(super) async fn wait_until_allowed(
    admin: &Client,
    user: &str,
    namespace: Option<&str>,
    rule: &PolicyRule,
) {
    let one = |list: &Option<Vec<String>>| list.iter().flatten().next().cloned();
    let verb = &rule.verbs[0];
    let spec = match one(&rule.non_resource_urls) {
        Some(path) => json!({"user": user, "nonResourceAttributes": {"verb": verb, "path": path}}),
        None => json!({"user": user, "resourceAttributes": {
            "verb": verb,
            "namespace": namespace,
            "group": one(&rule.api_groups),
            "resource": one(&rule.resources),
            "name": one(&rule.resource_names),
        }}),
    };
    let (path, review) = (
        "/apis/authorization.k8s.io/v1/subjectaccessreviews",
        json!({"spec": spec}),
    );
    eventually("a grant to take effect", async || {
        admin
            .json::<Value>(Method::POST, path, Some(&review))
            .await
            .unwrap()["status"]["allowed"]
            == true
    })
    .await;
}

/// An RBAC rule. Resources and verbs are separated by spaces.
pub fn rule(group: &str, resources: &str, verbs: &str) -> PolicyRule {
    let words = |text: &str| text.split_whitespace().map(String::from).collect();
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(words(resources)),
        verbs: words(verbs),
        ..PolicyRule::default()
    }
}

/// The configuration in a kubeconfig, without the environment's proxy.
pub fn config_from(kubeconfig: &Path) -> kube::Config {
    let mut config = kube::Config::try_from(Kubeconfig::read_from(kubeconfig).unwrap()).unwrap();
    config.proxy_url = None;
    config
}

pub(super) fn temporary_json(contents: &Value) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents.to_string()).unwrap();
    file
}

fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{:04}", NEXT.fetch_add(1, Ordering::Relaxed))
}

fn unless_missing<T>(outcome: Result<T, &LocalClusterError>) -> Option<T> {
    let report = |error: &&LocalClusterError| match error {
        LocalClusterError::Missing(_) => skip(&error.to_string()),
        _ => panic!("{error}"),
    };
    outcome.inspect_err(report).ok()
}
