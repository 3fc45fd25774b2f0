//! Admission and conversion webhooks, and CRDs. The API server reaches the hosts through a Service,
//! and they run under the RBAC that `host rbac` prints.

mod admission;
mod certificates;
mod crds;
mod libraries;
mod listener;
mod lockout;
mod rollouts;
mod service;
mod traffic;

use std::ffi::OsString;

use http::{Method, Request, header::CONTENT_TYPE};
use serde_json::{Value, json};

use self::service::Service;
use crate::{
    rollback::own_cache,
    support::{Answer, Cluster, Host, Reply, Scenario, args, eventually},
};

const ADMITTED_BY: &str = "davit.example/admitted-by";

struct Rig {
    scenario: Scenario,
    service: Service,
}

impl Rig {
    async fn new() -> Option<Self> {
        Some(Self::on(Cluster::shared()?).await)
    }

    async fn on(cluster: Cluster) -> Self {
        let scenario = Scenario::with_generated_rbac_on(cluster).await;
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        scenario
            .objects("v1", "services")
            .create(json!({"metadata": {"name": "webhooks"}, "spec": spec}))
            .await;
        Self {
            scenario,
            service: Service::start(),
        }
    }

    /// The entry of `misbehave` with its webhooks, and with more `config`.
    fn misbehave(&self, mut config: Value) -> Value {
        config["admission"] = true.into();
        let mut component = self.scenario.component("misbehave");
        component["config"] = config;
        component
    }

    fn flags(&self) -> [OsString; 3] {
        let service = format!("--webhook-service=webhooks:{}", self.service.port());
        args![
            service,
            "--webhook-bind-address=127.0.0.1:0",
            "--webhook-shutdown-delay=3s"
        ]
    }

    /// Starts a host with a cache folder of its own, and adds it to the Service.
    async fn pod(&self, name: &str, components: &[Value], flags: &[&str]) -> Host {
        let own = args!["--cache-dir", own_cache(&self.scenario, name)];
        let flags = flags
            .iter()
            .map(OsString::from)
            .chain(self.flags())
            .chain(own);
        let host = self.scenario.host(components, flags);
        self.service.add(&host).await;
        host
    }

    /// Starts a pod with `misbehave` in it, and waits until the API server calls both its webhooks.
    async fn admitting(&self, name: &str, components: &[Value], flags: &[&str]) -> Host {
        let host = self.pod(name, components, flags).await;
        wait_for_check(&host, "misbehave").await;
        self.service.wait_for(&host).await;
        eventually("the API server to call the webhooks", async || {
            let denied = self.dry_run(json!({"admit": "deny"})).await;
            let allowed = self.dry_run(json!({})).await;
            match (denied.status, stamp_of(&allowed)) {
                (403, Some(_)) => Ok(()),
                _ => Err((denied, allowed)),
            }
        })
        .await;
        host
    }

    /// A leader and a standby.
    async fn replicas(&self, component: Value, flags: &[&str]) -> [Host; 2] {
        let (components, flags) = ([component], [flags, &["--leader-elect"]].concat());
        [
            self.admitting("a", &components, &flags).await,
            self.admitting("b", &components, &flags).await,
        ]
    }

    fn config_maps(&self) -> String {
        format!("/api/v1/namespaces/{}/configmaps", self.scenario.namespace)
    }

    async fn send(&self, method: Method, path: &str, body: &Value) -> Reply {
        send(&self.scenario.cluster.client(), method, path, body).await
    }

    async fn dry_run(&self, data: Value) -> Reply {
        self.send(
            Method::POST,
            &(self.config_maps() + "?dryRun=All"),
            &order("tried", data),
        )
        .await
    }

    /// The host's `mutating` or `validating` configuration, or null.
    async fn configuration(&self, type_: &str) -> Value {
        let namespace = &self.scenario.namespace;
        let path = format!(
            "/apis/admissionregistration.k8s.io/v1/{type_}webhookconfigurations/davit.{namespace}.davit"
        );
        self.scenario
            .cluster
            .admin()
            .get(&path)
            .await
            .unwrap_or_default()
    }

    /// Runs a command of `host` as the administrator, in the hosts' namespace.
    fn command(&self, name: &str, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Answer {
        let place = args![
            "--kubeconfig",
            self.scenario.cluster.kubeconfig(),
            "--namespace",
            self.scenario.namespace
        ];
        Answer::of(name, flags.into_iter().map(Into::into).chain(place))
    }
}

async fn wait_for_check(host: &Host, check: &str) {
    eventually(&format!("the check {check} to pass"), async || {
        let reply = host.probe(&format!("/readyz/{check}")).await;
        if reply.status == 200 {
            Ok(())
        } else {
            Err(reply.body)
        }
    })
    .await;
}

/// A ConfigMap that the webhooks of `misbehave` select.
fn order(name: &str, data: Value) -> Value {
    json!({"metadata": {"name": name, "labels": {"davit.example/admit": ""}}, "data": data})
}

/// The revision that has admitted the object in `reply`.
fn stamp_of(reply: &Reply) -> Option<String> {
    let object: Value = serde_json::from_str(&reply.body).ok()?;
    object["metadata"]["annotations"][ADMITTED_BY]
        .as_str()
        .map(Into::into)
}

pub(crate) async fn send(client: &kube::Client, method: Method, path: &str, body: &Value) -> Reply {
    let media_type = if method == Method::PATCH {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, media_type);
    let request = request.body(body.to_string().into_bytes().into()).unwrap();
    let (head, body) = client.send(request).await.unwrap().into_parts();
    Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        body: String::from_utf8(body.collect_bytes().await.unwrap().into()).unwrap(),
    }
}

#[track_caller]
fn assert_refused(reply: &Reply, status: u16, text: &str) {
    assert!(
        reply.status == status && reply.body.contains(text),
        "{reply:?}"
    );
}
