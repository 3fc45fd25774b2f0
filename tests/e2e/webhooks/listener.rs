//! Requests that do not come from an API server.

use std::{ffi::OsString, net::SocketAddr};

use futures::{StreamExt, stream::FuturesUnordered};
use http::Request;
use serde_json::{Value, json};

use super::wait_for_check;
use crate::support::{CertificateFolder, Connection, Host, Scenario, args, eventually, review};

const OBEY: &str = "/validate/misbehave/obey";

struct Server {
    scenario: Scenario,
    host: Host,
    address: SocketAddr,
    folder: CertificateFolder,
}

impl Server {
    async fn start(edit: impl FnOnce(&mut Value)) -> Option<Self> {
        let (scenario, folder) = (Scenario::for_misbehave().await?, CertificateFolder::new());
        let mut component = scenario.component("misbehave");
        component["config"] = json!({"admission": true, "timeoutSeconds": 30});
        edit(&mut component);
        let flags: [OsString; 3] = args![
            "--webhook-bind-address=127.0.0.1:0",
            "--webhook-cert-path",
            folder.path()
        ];
        let host = scenario.host(&[component], flags);
        wait_for_check(&host, "misbehave").await;
        host.ready().await;
        Some(Self {
            address: host.address("webhooks").await,
            scenario,
            host,
            folder,
        })
    }

    async fn connect(&self) -> Connection {
        self.folder.connect(self.address).await.unwrap()
    }

    fn review(&self, data: Value) -> Value {
        review(&self.scenario.namespace, "a", data)
    }

    /// The `response` to a review.
    async fn ask(&self, path: &str, review: &Value) -> Value {
        let reply = self.connect().await.post(path, review.to_string()).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        let mut answer: Value = serde_json::from_str(&reply.body).unwrap();
        assert_eq!(answer["response"]["uid"], review["request"]["uid"]);
        answer["response"].take()
    }
}

#[tokio::test]
async fn a_malformed_or_oversized_review_gets_a_4xx_and_harms_nothing() {
    let Some(server) = Server::start(|_| {}).await else {
        return;
    };
    let good = server.review(json!({"admit": "deny"}));
    let edited = |pointer: &str, value: Value| {
        let mut review = good.clone();
        *review.pointer_mut(pointer).unwrap() = value;
        review.to_string().into_bytes()
    };
    let malformed = [
        Vec::new(),
        b"\xff\xfe{}".to_vec(),
        good.to_string().as_bytes()[..100].to_vec(),
        "[".repeat(1 << 20).into_bytes(),
        edited("/kind", "Pod".into()),
        edited("/request", Value::Null),
        edited("/request/uid", 7.into()),
        edited("/request/operation", "EXPLODE".into()),
    ];
    for (number, body) in malformed.into_iter().enumerate() {
        for path in [OBEY, "/convert/misbehave/lamps.a.example"] {
            let reply = server.connect().await.post(path, body.clone()).await;
            assert_eq!(reply.status, 400, "{number}, {path}: {reply:?}");
        }
    }
    assert_eq!(
        server
            .connect()
            .await
            .post(OBEY, vec![b' '; 8 << 20])
            .await
            .status,
        413
    );
    assert_eq!(
        server
            .connect()
            .await
            .post("/", good.to_string())
            .await
            .status,
        404
    );
    assert_eq!(
        server
            .connect()
            .await
            .send(Request::get(OBEY), "")
            .await
            .status,
        405
    );
    assert_eq!(
        server
            .connect()
            .await
            .send(Request::post(OBEY), good.to_string())
            .await
            .status,
        415
    );

    assert_eq!(
        server.ask(OBEY, &good).await["status"]["message"],
        "told to deny"
    );
    let large = server.review(json!({"admit": "deny", "filler": "x".repeat(6 << 20)}));
    assert_eq!(server.ask(OBEY, &large).await["allowed"], false);
    assert_eq!(
        server
            .host
            .metric("controller_runtime_webhook_panics_total", &[])
            .await,
        Some(0.0)
    );
}

#[tokio::test]
async fn a_request_outside_the_grants_is_allowed_unchanged_without_reaching_the_guest() {
    let grants = json!([
        {"resource": "configmaps", "verbs": ["*"]},
        {"resource": "configmaps", "verbs": ["mutate", "validate"], "names": ["a"]},
    ]);
    let Some(server) = Server::start(|component| component["grants"] = grants).await else {
        return;
    };
    let inside = server.review(json!({"admit": "deny"}));
    assert_eq!(server.ask(OBEY, &inside).await["allowed"], false);
    assert!(server.ask("/mutate/misbehave/stamp", &inside).await["patch"].is_string());

    for (field, value) in [
        ("/namespace", "kube-system"),
        ("/namespace", ""),
        ("/name", "b"),
        ("/resource/resource", "secrets"),
    ] {
        let mut outside = inside.clone();
        *outside["request"].pointer_mut(field).unwrap() = value.into();
        for path in [OBEY, "/mutate/misbehave/stamp"] {
            let response = server.ask(path, &outside).await;
            assert!(
                response["allowed"] == true && response["patch"].is_null(),
                "{field} {value}: {response}"
            );
        }
    }
}

#[tokio::test]
async fn a_flood_is_queued_up_to_a_bound_and_the_other_webhook_goes_on() {
    const WORKERS_AND_QUEUE: usize = 8 + 256;
    const EXCESS: usize = 20;
    let Some(server) = Server::start(|_| {}).await else {
        return;
    };
    let mut connections = Vec::new();
    for _ in 0..WORKERS_AND_QUEUE + EXCESS {
        connections.push(server.connect().await);
    }
    let slow = server
        .review(json!({"admit": "slow", "ms": "3600000"}))
        .to_string();
    let mut flood: FuturesUnordered<_> = connections
        .iter_mut()
        .map(|connection| connection.post(OBEY, slow.clone()))
        .collect();
    for _ in 0..EXCESS {
        assert_eq!(flood.next().await.unwrap().status, 429);
    }
    let in_flight = async || {
        server
            .host
            .metric("controller_runtime_webhook_requests_in_flight", &[])
            .await
    };
    assert_eq!(in_flight().await, Some(WORKERS_AND_QUEUE as f64));
    assert!(
        server
            .ask("/mutate/misbehave/stamp", &server.review(json!({})))
            .await["patch"]
            .is_string()
    );

    drop(flood);
    drop(connections);
    eventually("the queue to empty", async || {
        in_flight().await == Some(0.0)
    })
    .await;
    assert_eq!(
        server.ask(OBEY, &server.review(json!({}))).await["allowed"],
        true
    );
}

#[tokio::test]
async fn a_webhook_answers_while_every_worker_of_its_component_spins() {
    let Some(server) =
        Server::start(|component| component["limits"] = json!({"syncTimeout": "10m"})).await
    else {
        return;
    };
    for number in 0..4 {
        server
            .scenario
            .tell(&format!("spinning-{number}"), json!({"do": "spin"}))
            .await;
    }
    server.host.wait_for_active_syncs(4).await;
    for _ in 0..20 {
        assert_eq!(
            server
                .ask(OBEY, &server.review(json!({"admit": "deny"})))
                .await["allowed"],
            false
        );
    }
    server.host.wait_for_active_syncs(4).await;
}
