//! Components that teams apply. The hosts run under the RBAC that `host rbac` prints.

mod confinement;
mod lifecycle;
#[cfg(target_os = "linux")]
mod many;

use std::{ffi::OsString, fs, process::Command};

use serde_json::{Value, json};

use crate::{
    controllers::read,
    rollback::own_cache,
    support::{
        Answer, Host, Objects, Registry, Scenario, apply_generated_rbac, args, documents,
        eventually, guest, program,
    },
};

const API_VERSION: &str = "davit.example/v1alpha1";

pub(crate) struct Platform {
    /// Of the hosts.
    home: Scenario,
    /// Of the one tenant.
    pub(crate) team: Scenario,
    pub(crate) registry: Registry,
}

impl Platform {
    /// `misbehave` is at `team/app:main`. `edit` changes the tenant.
    pub(crate) async fn new(edit: impl FnOnce(&mut Value)) -> Option<Self> {
        let this = Self {
            home: Scenario::with_generated_rbac().await?,
            team: Scenario::new(&[]).await?,
            registry: Registry::start().await?,
        };
        this.registry
            .push("team/app:main", &fs::read(guest("misbehave")).unwrap())
            .await;
        this.configure(edit);
        let crds = Answer::of("crds", args!["--config", this.home.path("config.yaml")]).success();
        davit_testkit::apply_yaml(&this.home.cluster.client(), &crds)
            .await
            .unwrap();
        let (admin, path) = (
            this.home.cluster.admin(),
            format!("/apis/{API_VERSION}/components"),
        );
        eventually("the CRD", async || admin.get::<Value>(&path).await).await;
        Some(this)
    }

    fn configure(&self, edit: impl FnOnce(&mut Value)) {
        let mut tenant = json!({
            "namespaces": [self.team.namespace],
            "sources": [self.source("*")],
            "grants": [{"resource": "configmaps", "verbs": ["list", "watch", "patch", "delete", "validate", "mutate"]}],
        });
        edit(&mut tenant);
        self.home
            .put("config.yaml", json!({"tenants": [tenant]}).to_string());
    }

    pub(crate) fn source(&self, name: &str) -> String {
        format!("oci://{}/team/{name}", self.registry.address)
    }

    pub(crate) async fn host(&self, name: &str, flags: &[&str]) -> Host {
        let mut all = Vec::from(args![
            "--config",
            self.home.path("config.yaml"),
            "--namespace",
            self.home.namespace,
            "--cache-dir",
            own_cache(&self.home, name),
            "--identity",
            name,
            "--oci-plain-http",
            self.registry.address.to_string(),
            "--oci-poll-interval=300ms",
        ]);
        all.extend(flags.iter().map(OsString::from));
        let account = args!["--service-account", self.home.user.name];
        apply_generated_rbac(
            self.home.cluster.kubeconfig(),
            &[&all[..], &account].concat(),
        );
        all.extend(args!["--kubeconfig", self.home.user.kubeconfig()]);
        let host =
            Host::from_command(Host::command(all).env("DOCKER_CONFIG", self.home.dir.path()));
        host.ready().await;
        host
    }

    pub(crate) fn components(&self) -> Objects {
        self.team.objects(API_VERSION, "components")
    }

    /// By default, the source is `team/app:main`.
    async fn create(&self, name: &str, mut spec: Value) -> Value {
        if spec.get("source").is_none() {
            spec["source"] = self.source("app:main").into();
        }
        let object = json!({"apiVersion": API_VERSION, "kind": "Component", "metadata": {"name": name}, "spec": spec});
        self.components().create(object).await
    }

    /// Waits until the condition `Ready` of the present spec has this reason, and says all of `parts`.
    async fn wait_for(&self, name: &str, reason: &str, parts: &[&str]) -> Value {
        let is_wanted = |component: &Value| {
            let ready = &component["status"]["conditions"][0];
            ready["reason"] == reason
                && ready["observedGeneration"] == component["metadata"]["generation"]
                && parts
                    .iter()
                    .all(|part| ready["message"].as_str().unwrap().contains(part))
        };
        self.components().until(name, is_wanted).await
    }
}

fn lua(value: &Value) -> String {
    let table = |fields: Vec<String>| format!("{{{}}}", fields.join(", "));
    match value {
        Value::Null => "nil".into(),
        Value::Array(items) => table(items.iter().map(lua).collect()),
        Value::Object(fields) => table(
            fields
                .iter()
                .map(|(key, value)| format!("[{key:?}] = {}", lua(value)))
                .collect(),
        ),
        scalar => scalar.to_string(),
    }
}

/// What the shipped check says of `component`, in the version of Lua that Argo CD embeds.
pub(crate) fn argo_cd_health(component: &Value) -> String {
    let patch = documents(&read("examples/deploy/argocd-health.yaml")).remove(0);
    let check = patch["data"]["resource.customizations.health.davit.example_Component"]
        .as_str()
        .unwrap();
    let script = format!(
        "obj = {}\nio.write((function() {check} end)().status)",
        lua(component)
    );
    Answer::of_command(Command::new(program("lua5.1").unwrap()).args(["-e", &script])).success()
}
