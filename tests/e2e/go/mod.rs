//! Go operators on controller-runtime, which `tests/go/build.sh` has built with `host build`.

mod building;
mod imported;
mod instances;
mod scaffold;
mod sdk;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use crate::support::{Answer, Host, Objects, Scenario, args, built, skip};

/// The files of one built operator.
pub(crate) struct Operator(&'static str);

impl Operator {
    pub(crate) fn built(name: &'static str) -> Option<Self> {
        let is_built = built("").join(format!("go/{name}-config")).exists();
        if !is_built {
            skip(&format!(
                "the Go operator {name} is not built; tests/go/build.sh builds it"
            ));
        }
        is_built.then_some(Self(name))
    }

    pub(crate) fn file(&self, suffix: &str) -> PathBuf {
        built(&format!("go/{}{suffix}", self.0))
    }

    pub(crate) fn component(&self) -> Value {
        json!({"name": self.0, "source": self.file(".wasm")})
    }

    /// The flags with which a host finds the compiled code.
    pub(crate) fn cache(&self) -> [OsString; 2] {
        args!["--cache-dir", self.file("-cache")]
    }

    pub(crate) fn native(&self, kubeconfig: &Path) -> Command {
        let mut command = Command::new(self.file(""));
        command.env_clear().env("KUBECONFIG", kubeconfig);
        command
    }

    /// Runs a command of `host` that loads the operator.
    fn run(&self, command: &str, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Answer {
        Answer::of(
            command,
            flags.into_iter().map(Into::into).chain(self.cache()),
        )
    }
}

/// The operator in `tests/go/probe`, in a namespace of its own.
struct Probe {
    operator: Operator,
    scenario: Scenario,
}

impl Probe {
    async fn new() -> Option<Self> {
        Self::of_build("probe").await
    }

    async fn of_build(name: &'static str) -> Option<Self> {
        Some(Self {
            operator: Operator::built(name)?,
            scenario: Scenario::with_generated_rbac().await?,
        })
    }

    /// Its source is a link of its own, so that it has a rollout record of its own.
    fn component(&self) -> Value {
        let source = self.scenario.path("probe.wasm");
        if !source.exists() {
            std::os::unix::fs::symlink(self.operator.file(".wasm"), &source).unwrap();
        }
        json!({"source": source, "args": ["-namespace", self.scenario.namespace]})
    }

    fn spawn(&self, component: Value, flags: &[OsString]) -> Host {
        self.scenario
            .host(&[component], [flags, &self.operator.cache()].concat())
    }

    async fn start(&self, component: Value) -> Host {
        let host = self.spawn(component, &[]);
        host.ready().await;
        host
    }

    fn orders(&self) -> Objects {
        self.scenario.objects("v1", "configmaps")
    }

    async fn order(&self, name: &str, data: Value) {
        self.orders()
            .create(json!({"metadata": {"name": name, "labels": {"probe": ""}}, "data": data}))
            .await;
    }

    async fn result(&self, name: &str) -> String {
        let order = self
            .orders()
            .until(name, |order| order["data"]["result"].is_string())
            .await;
        order["data"]["result"].as_str().unwrap().into()
    }

    async fn ask(&self, name: &str, data: Value) -> String {
        self.order(name, data).await;
        self.result(name).await
    }

    async fn wait_for_result(&self, name: &str, result: &str) {
        self.orders()
            .until(name, |order| order["data"]["result"] == result)
            .await;
    }
}
