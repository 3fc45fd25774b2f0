//! The WIT interface, through the fixture `exercise` and the SDK.

mod cache;
mod client;
mod grants;
mod limits;
mod namespaces;
mod outside;
mod own_writes;
mod watchdog;

use std::ffi::OsString;

use davit_testkit::apply_yaml;
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::{Value, json};

use crate::support::{Host, Objects, Proxy, Scenario, args, eventually, rule};

/// A ready host that runs `exercise`, behind a proxy.
struct Exercise {
    host: Host,
    proxy: Proxy,
    scenario: Scenario,
    config_maps: Objects,
}

impl Exercise {
    /// The guest may watch ConfigMaps, and do `verbs` to them.
    async fn start(verbs: &str) -> Option<Self> {
        Some(Self::start_in(Self::scenario(verbs, &[]).await?, json!({}), &[]).await)
    }

    async fn scenario(verbs: &str, more: &[PolicyRule]) -> Option<Scenario> {
        Scenario::new(
            &[
                &[rule("", "configmaps", &format!("list watch {verbs}"))],
                more,
            ]
            .concat(),
        )
        .await
    }

    /// `settings` are added to the component's entry.
    async fn start_in(scenario: Scenario, settings: Value, flags: &[&str]) -> Self {
        let mut component = scenario.component("exercise");
        component
            .as_object_mut()
            .unwrap()
            .extend(settings.as_object().unwrap().clone());
        let proxy = Proxy::start(scenario.user.kubeconfig()).await;
        let flags = flags
            .iter()
            .map(OsString::from)
            .chain(args!["--kubeconfig", proxy.kubeconfig()]);
        let host = scenario.host(&[component], flags);
        host.ready().await;
        Self {
            host,
            proxy,
            config_maps: scenario.objects("v1", "configmaps"),
            scenario,
        }
    }

    async fn put(&self, name: &str, labels: Value, data: Value) -> Value {
        self.config_maps
            .create(json!({"metadata": {"name": name, "labels": labels}, "data": data}))
            .await
    }

    async fn order(&self, controller: &str, name: &str, steps: Value) -> Value {
        self.put(
            name,
            json!({"order": controller}),
            json!({"steps": steps.to_string()}),
        )
        .await
    }

    /// Gives `main` an order, and returns the results of its first sync.
    async fn run(&self, name: &str, steps: Value) -> Value {
        self.order("main", name, steps).await;
        self.report(name, 0).await["results"].take()
    }

    /// One report for each sync of an order so far.
    fn reports(&self, order: &str) -> Vec<Value> {
        let parse = |line: &Value| {
            serde_json::from_str::<Value>(line["message"].as_str()?.strip_prefix("report ")?).ok()
        };
        self.host
            .logged(&["report "])
            .iter()
            .filter_map(parse)
            .filter(|report| report["order"] == order)
            .collect()
    }

    async fn report(&self, order: &str, position: usize) -> Value {
        eventually(&format!("report {position} of {order}"), async || {
            self.reports(order).get(position).cloned()
        })
        .await
    }

    /// Waits until the results of the latest sync are as wanted, and returns its report.
    async fn until(&self, order: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(
            &format!("the results of {order} to be as wanted"),
            async || {
                let report = self.reports(order).pop().unwrap_or_default();
                if report.is_object() && wanted(&report["results"]) {
                    Ok(report)
                } else {
                    Err(report.to_string())
                }
            },
        )
        .await
    }

    fn count(&self, verb: &str) -> usize {
        self.proxy
            .requests(|request| request.is(verb, "configmaps"))
            .len()
    }
}

/// Serves Widgets, with a status, in `group`, and creates one named `w`.
async fn create_widget(scenario: &Scenario, group: &str) {
    let schema = json!({
        "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    let version = json!({
        "name": "v1",
        "served": true,
        "storage": true,
        "schema": schema,
        "subresources": {"status": {}},
    });
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("widgets.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [version],
        },
    });
    let metadata = json!({"namespace": scenario.namespace, "name": "w"});
    let widget =
        json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": metadata});
    apply_yaml(
        &scenario.cluster.client(),
        &format!("{definition}\n---\n{widget}"),
    )
    .await
    .unwrap();
}

#[track_caller]
fn assert_refused(result: &Value, reason: &str, complaint: &str) {
    assert!(
        result["error"] == reason && result["message"].as_str().unwrap().contains(complaint),
        "{result}"
    );
}
