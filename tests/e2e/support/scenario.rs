//! A namespace, a user and a folder for one test's hosts.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::PolicyRule};
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

use super::{Answer, Cluster, Host, User, apply_generated_rbac, args, eventually, guest, rule};

pub const SYNCED_BY: &str = "davit.example/synced-by";

/// Tests share one cluster, so the hosts of a scenario see only its namespace.
pub struct Scenario {
    pub cluster: Cluster,
    pub namespace: String,
    pub user: User,
    pub dir: tempfile::TempDir,
    generates_rbac: bool,
}

impl Scenario {
    /// The user may do `rules`, and record events.
    pub async fn new(rules: &[PolicyRule]) -> Option<Self> {
        Some(Self::on(Cluster::shared()?, rules).await)
    }

    /// As [`new`](Self::new), in another cluster than the shared one.
    pub async fn on(cluster: Cluster, rules: &[PolicyRule]) -> Self {
        let user = cluster
            .user(&[rules, &[rule("", "events", "create patch")]].concat())
            .await;
        let (namespace, dir) = (cluster.namespace().await, tempfile::tempdir().unwrap());
        Self {
            namespace,
            cluster,
            user,
            dir,
            generates_rbac: false,
        }
    }

    /// For shipped guests: the user may do exactly what `host rbac` prints for the
    /// [host](Self::host) last started.
    pub async fn with_generated_rbac() -> Option<Self> {
        Some(Self::with_generated_rbac_on(Cluster::shared()?).await)
    }

    pub async fn with_generated_rbac_on(cluster: Cluster) -> Self {
        let (namespace, dir) = (cluster.namespace().await, tempfile::tempdir().unwrap());
        Self {
            user: cluster.user_in(&namespace).await,
            namespace,
            cluster,
            dir,
            generates_rbac: true,
        }
    }

    /// Applies what `host rbac` prints for the user of a [generating](Self::with_generated_rbac)
    /// scenario.
    pub fn generate_rbac(&self, components: &[Value], flags: &[OsString]) -> Vec<Value> {
        self.put(
            "for-rbac.yaml",
            json!({"components": components}).to_string(),
        );
        let (config, account) = (self.path("for-rbac.yaml"), &self.user.name);
        let own = args![
            "--config",
            config,
            "--namespace",
            self.namespace,
            "--service-account",
            account
        ];
        apply_generated_rbac(self.cluster.kubeconfig(), &[&own, flags].concat())
    }

    /// With what `misbehave` needs.
    pub async fn for_misbehave() -> Option<Self> {
        Self::new(&[rule("", "configmaps", "list watch patch delete")]).await
    }

    /// With what `misbehave` needs, and leader election and the rollout record too.
    pub async fn for_replicas() -> Option<Self> {
        let leases = rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        );
        Self::new(&[
            rule("", "configmaps", "get list watch create patch"),
            leases,
        ])
        .await
    }

    /// An entry of the configuration file for a copy of a guest, at [`Self::path`]`("NAME.wasm")`.
    pub fn component(&self, name: &str) -> Value {
        let source = self.path(&format!("{name}.wasm"));
        if !source.exists() {
            std::fs::copy(guest(name), &source).unwrap();
        }
        json!({"name": name, "source": source, "namespaces": [self.namespace]})
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Replaces a file of the scenario by a rename.
    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(".next"), content).unwrap();
        std::fs::rename(self.path(".next"), self.path(name)).unwrap();
    }

    pub fn configure(&self, components: &[Value]) {
        self.put("config.yaml", json!({"components": components}).to_string());
    }

    /// Starts a host on `components`, as the scenario's user unless `flags` name a kubeconfig.
    pub fn host(
        &self,
        components: &[Value],
        flags: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Host {
        self.configure(components);
        let mut flags: Vec<OsString> = flags.into_iter().map(Into::into).collect();
        if self.generates_rbac {
            self.generate_rbac(components, &flags);
        }
        if !flags.iter().any(|flag| flag == "--kubeconfig") {
            flags.extend(args!["--kubeconfig", self.user.kubeconfig()]);
        }
        flags.extend(args![
            "--config",
            self.path("config.yaml"),
            "--namespace",
            self.namespace
        ]);
        Host::spawn(flags)
    }

    /// Runs `host diff` on the configuration file, as the user of `kubeconfig`.
    pub async fn diff(&self, kubeconfig: &Path, flags: &[&str]) -> Answer {
        let mut all = Vec::from(args![
            "--config",
            self.path("config.yaml"),
            "--kubeconfig",
            kubeconfig,
            "--namespace",
            self.namespace
        ]);
        all.extend(flags.iter().map(OsString::from));
        // The test's own servers must go on answering.
        tokio::task::spawn_blocking(move || Answer::of("diff", all))
            .await
            .unwrap()
    }

    /// Waits until a diff has keys and no change, both with dry runs and with estimates.
    pub async fn assert_empty_diff(&self) {
        let reader = self.cluster.user(&[rule("*", "*", "get list watch")]).await;
        for kubeconfig in [self.cluster.kubeconfig(), reader.kubeconfig()] {
            eventually("an empty diff", async || {
                let answer = self.diff(kubeconfig, &["--output=json"]).await;
                let is_empty = answer.code == Some(0) && answer.json()["counts"]["keys"] != 0;
                if is_empty { Ok(()) } else { Err(answer) }
            })
            .await;
        }
    }

    /// Starts a host on `misbehave` alone, and waits until it is ready.
    pub async fn misbehave(&self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Host {
        let host = self.host(&[self.component("misbehave")], flags);
        host.ready().await;
        host
    }

    /// The revision of what a [component](Self::component)'s file holds now.
    pub fn revision(&self, name: &str) -> String {
        super::revision(&std::fs::read(self.path(&format!("{name}.wasm"))).unwrap())
    }

    pub fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.cluster.client(), &self.namespace)
    }

    /// Creates or replaces the ConfigMap that tells `misbehave` what to do.
    pub async fn tell(&self, name: &str, data: Value) -> ConfigMap {
        let metadata = json!({"name": name, "labels": {"davit.example/misbehave": "true"}});
        let object =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        self.config_maps()
            .patch(
                name,
                &PatchParams::apply("tests").force(),
                &Patch::Apply(object),
            )
            .await
            .unwrap()
    }

    /// The revision of `misbehave` that last synced a ConfigMap.
    pub async fn synced_by(&self, name: &str) -> Option<String> {
        self.config_maps()
            .get(name)
            .await
            .unwrap()
            .metadata
            .annotations?
            .remove(SYNCED_BY)
    }

    pub async fn wait_synced_by(&self, name: &str, revision: &str) {
        eventually(&format!("{name} to be synced by {revision}"), async || {
            self.synced_by(name)
                .await
                .is_some_and(|synced_by| synced_by == revision)
        })
        .await;
    }

    /// Waits for an event with this reason in the namespace.
    pub async fn event(&self, reason: &str) -> Value {
        let path = format!(
            "/api/v1/namespaces/{}/events?fieldSelector=reason%3D{reason}",
            self.namespace
        );
        let admin = self.cluster.admin();
        eventually(&format!("an event {reason}"), async || {
            admin.get::<Value>(&path).await.unwrap()["items"]
                .get(0)
                .cloned()
        })
        .await
    }
}
