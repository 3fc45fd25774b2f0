//! The objects that the guests work on, and the steady edits to them.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use davit_cluster::Client;
use davit_testkit::apply_yaml;
use fastrand::Rng;
use http::{Method, Request, header::CONTENT_TYPE};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{Cluster, eventually};

pub const SOURCES: &str = "sources";
pub const TARGETS: [&str; 3] = ["copies-a", "copies-b", "copies-c"];
/// The namespace for webapp, reloader and rotator.
pub const APPS: &str = "apps";
/// The namespace of the `misbehave` that gets only harmless orders.
pub const ORDERS: &str = "orders";
/// The namespace of the `misbehave` that is told to panic, spin and so on.
pub const BAD_ORDERS: &str = "bad-orders";
pub const REPLICATE_TO: &str = "davit.example/replicate-to";
pub const ROTATED: &str = "rotated";
pub const ROTATION_PERIOD: Duration = Duration::from_secs(3);

const OBJECTS_OF_A_KIND: usize = 5;
const EDIT_PAUSE: Duration = Duration::from_millis(100);
const EDITS_PER_BAD_ORDER: usize = 20;
const MISBEHAVIOURS: [&str; 6] = ["panic", "alloc", "spin", "recurse", "sleep", "fail"];
/// Each bad order has a new name, so that whatever a host keeps for a key would pile up.
const BAD_ORDERS_KEPT: usize = 4;

pub struct Workload {
    admin: Client,
    bad_orders: AtomicUsize,
    pub accepted: AtomicUsize,
}

fn path(kind: &str, namespace: &str, name: &str) -> String {
    let root = if api_version(kind) == "v1" {
        "api"
    } else {
        "apis"
    };
    format!(
        "/{root}/{}/namespaces/{namespace}/{}s/{name}",
        api_version(kind),
        kind.to_lowercase()
    )
}

fn api_version(kind: &str) -> &'static str {
    match kind {
        "Deployment" => "apps/v1",
        "WebApp" => "davit.example/v1",
        _ => "v1",
    }
}

impl Workload {
    pub async fn create(cluster: Cluster, rng: &mut Rng) -> Self {
        apply_yaml(
            &cluster.client(),
            include_str!("../../../guests/webapp/crd.yaml"),
        )
        .await
        .unwrap();
        for name in [SOURCES, APPS, ORDERS, BAD_ORDERS].iter().chain(&TARGETS) {
            cluster
                .create("/api/v1/namespaces", json!({"metadata": {"name": name}}))
                .await;
        }
        let workload = Self {
            admin: cluster.admin(),
            bad_orders: 0.into(),
            accepted: 0.into(),
        };
        eventually("WebApps to be served", async || {
            workload.edit_app(rng, "app-0").await
        })
        .await;
        for number in 0..OBJECTS_OF_A_KIND {
            let name = format!("reloaded-{number}");
            let container = json!({
                "name": "app",
                "image": "app",
                "envFrom": [{"configMapRef": {"name": name}}],
            });
            let deployment = json!({
                "metadata": {"labels": {"davit.example/reload": "true"}},
                "spec": {
                    "selector": {"matchLabels": {"app": name}},
                    "template": {
                        "metadata": {"labels": {"app": name}},
                        "spec": {"containers": [container]},
                    },
                },
            });
            assert!(workload.apply("ConfigMap", APPS, &name, json!({})).await);
            assert!(workload.apply("Deployment", APPS, &name, deployment).await);
            assert!(workload.edit_app(rng, &format!("app-{number}")).await);
            assert!(
                workload
                    .edit_source(rng, "ConfigMap", &format!("source-{number}"))
                    .await
            );
        }
        workload
    }

    /// Edits for as long as `go_on` says so, and then cancels the last bad order.
    pub async fn edit_while(&self, rng: &mut Rng, go_on: impl Fn() -> bool) {
        for count in (0..).take_while(|_| go_on()) {
            if count % EDITS_PER_BAD_ORDER == 0 {
                self.next_bad_order().await;
            }
            self.edit(rng).await;
            sleep(EDIT_PAUSE).await;
        }
        eventually("the last bad order to be cancelled", async || {
            self.cancel_bad_order().await
        })
        .await;
    }

    async fn edit(&self, rng: &mut Rng) -> bool {
        let number = rng.usize(..OBJECTS_OF_A_KIND);
        let [source, app, reloaded, order] =
            ["source", "app", "reloaded", "order"].map(|prefix| format!("{prefix}-{number}"));
        let (kind, target) = (
            ["ConfigMap", "Secret"][rng.usize(..2)],
            TARGETS[rng.usize(..TARGETS.len())],
        );
        match rng.u8(..40) {
            0..10 => self.edit_source(rng, kind, &source).await,
            10..12 => self.delete(kind, SOURCES, &source).await,
            12..14 => self.delete(kind, target, &source).await,
            14..16 => {
                self.merge(kind, target, &source, json!({"data": {"value": "AAAA"}}))
                    .await
            }
            16..20 => self.edit_app(rng, &app).await,
            20..22 => {
                self.merge("Deployment", APPS, &app, json!({"spec": {"replicas": 99}}))
                    .await
            }
            22 => self.delete("Deployment", APPS, &app).await,
            23 => self.delete("Service", APPS, &app).await,
            24..29 => {
                self.merge(
                    "ConfigMap",
                    APPS,
                    &reloaded,
                    json!({"data": {"editedAt": Timestamp::now()}}),
                )
                .await
            }
            29 => self.delete("Secret", APPS, ROTATED).await,
            _ => {
                let task = ["ok", "slow", "event", "forbidden"][rng.usize(..4)];
                self.tell(
                    ORDERS,
                    &order,
                    json!({"do": task, "ms": rng.u32(..300).to_string()}),
                )
                .await
                    && self
                        .merge(
                            "ConfigMap",
                            ORDERS,
                            &order,
                            json!({"metadata": {"annotations": null}}),
                        )
                        .await
            }
        }
    }

    async fn edit_source(&self, rng: &mut Rng, kind: &str, name: &str) -> bool {
        let targets: Vec<_> = TARGETS.into_iter().filter(|_| rng.bool()).collect();
        // Eight hexadecimal digits are also base64, as a Secret needs.
        let data = json!({"value": format!("{:08x}", rng.u32(..))});
        let source =
            json!({"metadata": {"annotations": {REPLICATE_TO: targets.join(",")}}, "data": data});
        self.apply(kind, SOURCES, name, source).await
    }

    async fn edit_app(&self, rng: &mut Rng, name: &str) -> bool {
        let spec = json!({
            "image": format!("app:{}", rng.u32(..)),
            "replicas": rng.u8(1..9),
            "port": rng.u16(80..83),
        });
        self.apply("WebApp", APPS, name, json!({"spec": spec}))
            .await
    }

    async fn next_bad_order(&self) {
        if self.cancel_bad_order().await {
            let number = self.bad_orders.fetch_add(1, Relaxed) + 1;
            self.tell(
                BAD_ORDERS,
                &format!("bad-order-{number}"),
                json!({"do": MISBEHAVIOURS[number % MISBEHAVIOURS.len()]}),
            )
            .await;
            if let Some(old) = number.checked_sub(BAD_ORDERS_KEPT) {
                self.delete("ConfigMap", BAD_ORDERS, &format!("bad-order-{old}"))
                    .await;
            }
        }
    }

    /// A restore of etcd can bring back orders that have been cancelled since.
    pub async fn delete_earlier_bad_orders(&self) {
        let current = self.bad_orders.load(Relaxed);
        for number in current.saturating_sub(4 * BAD_ORDERS_KEPT)..current {
            self.delete("ConfigMap", BAD_ORDERS, &format!("bad-order-{number}"))
                .await;
        }
    }

    async fn cancel_bad_order(&self) -> bool {
        self.tell(
            BAD_ORDERS,
            &format!("bad-order-{}", self.bad_orders.load(Relaxed)),
            json!({"do": "ok"}),
        )
        .await
    }

    pub async fn tell(&self, namespace: &str, name: &str, data: Value) -> bool {
        let order =
            json!({"metadata": {"labels": {"davit.example/misbehave": "true"}}, "data": data});
        self.apply("ConfigMap", namespace, name, order).await
    }

    pub async fn delete(&self, kind: &str, namespace: &str, name: &str) -> bool {
        self.send(
            Method::DELETE,
            path(kind, namespace, name),
            "application/json",
            json!({}),
        )
        .await
    }

    async fn apply(&self, kind: &str, namespace: &str, name: &str, mut object: Value) -> bool {
        (object["apiVersion"], object["kind"]) = (api_version(kind).into(), kind.into());
        object["metadata"]["name"] = name.into();
        let path = path(kind, namespace, name) + "?fieldManager=soak&force=true";
        self.send(Method::PATCH, path, "application/apply-patch+yaml", object)
            .await
    }

    async fn merge(&self, kind: &str, namespace: &str, name: &str, patch: Value) -> bool {
        self.send(
            Method::PATCH,
            path(kind, namespace, name),
            "application/merge-patch+json",
            patch,
        )
        .await
    }

    /// Returns whether the edit was accepted. An edit may find its object gone, or the API server
    /// down.
    async fn send(&self, method: Method, path: String, media_type: &str, body: Value) -> bool {
        let request = Request::builder()
            .method(method)
            .uri(&path)
            .header(CONTENT_TYPE, media_type);
        let outcome = self
            .admin
            .send(request.body(body.to_string().into()).unwrap(), None)
            .await;
        if let Err(error) = &outcome {
            assert!(
                ![400, 415, 422].contains(&error.code),
                "the edit of {path} is invalid: {error}"
            );
        }
        self.accepted.fetch_add(outcome.is_ok().into(), Relaxed);
        outcome.is_ok()
    }
}
