//! The mirror, against an HTTP API on loopback.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{apply_sample, sample_component};
use crate::support::{Host, Objects, Received, Scenario, WebServer, eventually};

const MIRROR: &str = "davit.example/mirror";

#[derive(Default)]
struct Remote {
    token: &'static str,
    owner: &'static str,
    record: Value,
    fails_writes: bool,
    stalls_writes: bool,
}

impl Remote {
    fn answer(&mut self, namespace: &str, request: &Received) -> Option<Response> {
        let status = if request.headers["authorization"] != format!("Bearer {}", self.token) {
            StatusCode::UNAUTHORIZED
        } else if request.path == format!("/owners/{namespace}") {
            return Some(self.owner.into_response());
        } else if request.path != format!("/configmaps/{namespace}/flags") {
            StatusCode::BAD_REQUEST
        } else if self.stalls_writes {
            return None;
        } else if self.fails_writes {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            self.record = if request.method == Method::PUT {
                serde_json::from_slice(&request.body).unwrap()
            } else {
                Value::Null
            };
            StatusCode::NO_CONTENT
        };
        Some(status.into_response())
    }
}

/// A host that has mirrored the sample.
struct Mirrored {
    host: Host,
    scenario: Scenario,
    config_maps: Objects,
    remote: Arc<Mutex<Remote>>,
    server: WebServer,
}

impl Mirrored {
    async fn start() -> Option<Self> {
        let scenario = Scenario::with_generated_rbac().await?;
        let remote = Arc::new(Mutex::new(Remote {
            token: "first",
            owner: "blue",
            ..Remote::default()
        }));
        let (state, namespace) = (remote.clone(), scenario.namespace.clone());
        let server =
            WebServer::start(move |request| state.lock().answer(&namespace, request)).await;
        scenario.put("token", "first\n");
        let mut component = sample_component(&scenario, "examples/mirror", "mirror");
        component["config"]["url"] = server.url("").into();
        component["config"]["checkInterval"] = "200ms".into();
        component["secrets"]["token"] = json!(scenario.path("token"));
        let host = scenario.host(&[component], [""; 0]);
        apply_sample(&scenario, "examples/mirror/samples/configmap.yaml").await;
        let this = Self {
            host,
            config_maps: scenario.objects("v1", "configmaps"),
            scenario,
            remote,
            server,
        };
        this.wait_for_record("on").await;
        Some(this)
    }

    async fn set(&self, mode: &str) {
        self.config_maps
            .merge("flags", json!({"data": {"dark-mode": mode}}))
            .await;
    }

    async fn wait_for_record(&self, mode: &str) {
        eventually(&format!("the record to say {mode}"), async || {
            self.remote.lock().record["data"]["dark-mode"] == mode
        })
        .await;
    }
}

#[tokio::test]
async fn a_record_follows_its_object_through_a_new_token_and_never_outlives_it() {
    let Some(mirrored) = Mirrored::start().await else {
        return;
    };
    let object = mirrored.config_maps.get("flags").await;
    assert_eq!(object["metadata"]["finalizers"], json!([MIRROR]));
    assert_eq!(
        mirrored.remote.lock().record["uid"],
        object["metadata"]["uid"]
    );

    // It sends its record at every sync, and a diff cannot try that request.
    let scenario = &mirrored.scenario;
    let diff = scenario
        .diff(scenario.user.kubeconfig(), &["-o=json"])
        .await
        .json();
    assert_eq!(diff["changes"], json!([]));
    assert!(
        diff["inconclusive"][0]["message"]
            .as_str()
            .unwrap()
            .starts_with("PUT "),
        "{diff}"
    );

    mirrored.remote.lock().token = "second";
    mirrored.scenario.put("token", "second");
    mirrored.set("off").await;
    mirrored.wait_for_record("off").await;

    mirrored
        .config_maps
        .merge("flags", json!({"metadata": {"labels": null}}))
        .await;
    mirrored
        .config_maps
        .until("flags", |object| object["metadata"]["finalizers"].is_null())
        .await;
    assert!(mirrored.remote.lock().record.is_null());
    mirrored
        .config_maps
        .merge("flags", json!({"metadata": {"labels": {MIRROR: "true"}}}))
        .await;
    mirrored.wait_for_record("off").await;

    mirrored.remote.lock().fails_writes = true;
    mirrored.config_maps.delete("flags").await;
    mirrored.host.wait_for_log(&["DELETE", "HTTP 500"]).await;
    assert!(mirrored.config_maps.get("flags").await.is_object());
    mirrored.remote.lock().fails_writes = false;
    mirrored.config_maps.until("flags", Value::is_null).await;
    assert!(mirrored.remote.lock().record.is_null());
    assert!(!mirrored.host.log().contains("Bearer"));
}

#[tokio::test]
async fn another_owner_stops_the_sync_in_progress_and_all_writes_until_it_is_undone() {
    let Some(mirrored) = Mirrored::start().await else {
        return;
    };
    mirrored.remote.lock().stalls_writes = true;
    let before = mirrored.server.count(Method::PUT);
    mirrored.set("off").await;
    eventually("a PUT that hangs", async || {
        mirrored.server.count(Method::PUT) > before
    })
    .await;
    mirrored.remote.lock().owner = "green";
    mirrored
        .host
        .wait_for_log(&["the sync failed", "its check is false"])
        .await;
    mirrored.remote.lock().stalls_writes = false;
    assert_eq!(mirrored.scenario.event("NotOwner").await["type"], "Warning");

    mirrored.config_maps.delete("flags").await;
    let refusals = async || {
        mirrored
            .host
            .metric(
                "controller_runtime_reconcile_total",
                &[("result", "requeue_after")],
            )
            .await
            .unwrap()
    };
    let before = refusals().await;
    eventually("more refusals", async || refusals().await >= before + 3.0).await;
    assert_eq!(mirrored.server.count(Method::DELETE), 0);
    assert_eq!(mirrored.remote.lock().record["data"]["dark-mode"], "on");

    mirrored.remote.lock().owner = "blue";
    mirrored.config_maps.until("flags", Value::is_null).await;
    assert!(mirrored.remote.lock().record.is_null());
}

#[tokio::test]
async fn removing_the_component_strips_no_finalizer() {
    let Some(mirrored) = Mirrored::start().await else {
        return;
    };
    let object = mirrored.config_maps.get("flags").await;
    mirrored
        .scenario
        .configure(&[mirrored.scenario.component("misbehave")]);
    eventually("the component to go", async || {
        mirrored.host.component("mirror").await.is_null()
    })
    .await;
    assert_eq!(mirrored.config_maps.get("flags").await, object);

    mirrored.config_maps.delete("flags").await;
    assert!(mirrored.host.stop().await.success());
    assert_eq!(
        mirrored.config_maps.get("flags").await["metadata"]["finalizers"],
        json!([MIRROR])
    );
    assert_eq!(mirrored.server.count(Method::DELETE), 0);
}
