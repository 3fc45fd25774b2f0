//! Events as a real API server stores them.

use std::{future::ready, sync::Arc, time::Duration};

use davit_cluster::{Client, ClientOptions, EventOptions, EventSink, Events};
use davit_core::{
    event::{Event, ObjectReference, Recorder},
    metrics::Metrics,
    task,
};
use http::Method;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::support::{Cluster, Fault, Proxy, config_from, eventually, metric_in, rule};

struct Fixture {
    cluster: Cluster,
    namespace: String,
    proxy: Proxy,
    metrics: Metrics,
}

impl Fixture {
    async fn new() -> Option<Self> {
        let cluster = Cluster::shared()?;
        let rules = [
            rule("", "events", "create patch"),
            rule("", "pods", "get"),
            rule("apps", "replicasets", "get"),
        ];
        let proxy = Proxy::start(cluster.user(&rules).await.kubeconfig()).await;
        Some(Self {
            cluster,
            namespace: cluster.namespace().await,
            proxy,
            metrics: Metrics::default(),
        })
    }

    /// The source is named after the namespace, which tells this test's events from others in
    /// `default`.
    fn events(&self, pod_name: &str) -> (Arc<dyn Recorder>, EventSink) {
        let client = Client::new(
            config_from(self.proxy.kubeconfig()),
            ClientOptions::default(),
            &self.metrics,
        )
        .unwrap();
        let mut options = EventOptions::default();
        options.pod_name = Some(pod_name.into());
        let (events, sink) =
            Events::new(client, options, &self.namespace, "instance", &self.metrics);
        (events.recorder(&self.namespace), sink)
    }

    fn subject(&self, name: &str) -> ObjectReference {
        let (api_version, kind, namespace) =
            ("v1".into(), "ConfigMap".into(), self.namespace.clone());
        ObjectReference {
            api_version,
            kind,
            namespace,
            name: name.into(),
            uid: "1234".into(),
        }
    }

    async fn stored(&self, reason: &str) -> Vec<Value> {
        let path = format!(
            "/api/v1/events?fieldSelector=source={},reason={reason}",
            self.namespace
        );
        serde_json::from_value(
            self.cluster.admin().get::<Value>(&path).await.unwrap()["items"].take(),
        )
        .unwrap()
    }

    async fn only(&self, reason: &str) -> Value {
        let [event] = self.stored(reason).await.try_into().unwrap();
        event
    }

    fn dropped(&self, cause: &str) -> f64 {
        metric_in(
            &self.metrics.encode().unwrap(),
            "davit_events_dropped_total",
            &[("cause", cause)],
        )
        .unwrap()
    }
}

#[tokio::test]
async fn a_repeat_patches_its_event_and_recreates_one_that_is_gone() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let (recorder, sink) = fixture.events("none");
    let _writing = task::spawn(sink.run(std::future::pending()));
    let repeat = async |count: u32| {
        recorder.record(Event::warning("Again", "once more").about(fixture.subject("a")));
        eventually("the count", async || {
            fixture
                .stored("Again")
                .await
                .iter()
                .any(|event| event["count"] == count)
        })
        .await;
        fixture.only("Again").await
    };
    let (first, second) = (repeat(1).await, repeat(2).await);
    assert_eq!(first["metadata"]["uid"], second["metadata"]["uid"]);
    assert_eq!(
        [
            &first["type"],
            &first["message"],
            &first["reportingInstance"]
        ],
        ["Warning", "once more", "instance"]
    );
    assert_eq!(first["involvedObject"]["uid"], "1234");

    let path = format!("/api/v1/namespaces/{}/events", fixture.namespace);
    fixture
        .cluster
        .admin()
        .json::<Value>(Method::DELETE, &path, None::<&()>)
        .await
        .unwrap();
    assert_eq!(repeat(3).await["firstTimestamp"], first["firstTimestamp"]);
}

#[tokio::test]
async fn floods_and_awkward_events_are_merged_fitted_and_flushed() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let (recorder, sink) = fixture.events("none");
    for n in 0..1000 {
        recorder.record(Event::normal("Similar", format!("step {n}")).about(fixture.subject("a")));
        recorder.record(Event::normal(format!("Spam{n}"), "").about(fixture.subject("b")));
    }
    let cluster_scoped = ObjectReference {
        namespace: String::new(),
        ..fixture.subject("system:Node")
    };
    recorder.record(Event::normal("ClusterScoped", "").about(cluster_scoped));
    recorder.record(Event::normal("LongName", "").about(fixture.subject(&"n".repeat(253))));
    recorder.record(Event::normal("LongNote", "é".repeat(2560)).about(fixture.subject("c")));
    recorder.record(Event::normal("R".repeat(500), "").about(fixture.subject("c")));
    sink.run(ready(())).await;

    let similar = fixture.stored("Similar").await;
    let combined = similar.iter().find(|event| event["count"] == 991).unwrap();
    assert_eq!(
        (similar.len(), &combined["message"]),
        (10, &json!("(combined from similar events): step 999"))
    );
    assert_eq!(
        (
            fixture.stored("Spam24").await.len(),
            fixture.stored("Spam25").await.len()
        ),
        (1, 0)
    );
    assert_eq!(
        (fixture.dropped("spam"), fixture.dropped("rejected")),
        (975.0, 0.0)
    );
    assert_eq!(
        fixture.only("ClusterScoped").await["metadata"]["namespace"],
        "default"
    );
    assert_eq!(
        fixture.only("LongName").await["involvedObject"]["name"],
        "n".repeat(253)
    );
    assert_eq!(
        fixture.only("LongNote").await["message"],
        "é".repeat(510) + "…"
    );
    fixture.only(&"R".repeat(128)).await;
}

#[tokio::test]
async fn an_event_without_a_subject_is_about_the_workload_or_else_the_namespace() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let spec = json!({"containers": [{"name": "a", "image": "a"}]});
    // The garbage collector may be running, so every owner must exist.
    let create =
        async |api: &str, plural: &str, name: &str, owner: Option<&Value>, spec: &Value| {
            let owners = Vec::from_iter(owner.map(|owner| {
                let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
                json!({
                    "apiVersion": owner["apiVersion"],
                    "kind": owner["kind"],
                    "name": name,
                    "uid": uid,
                    "controller": true,
                })
            }));
            let object =
                json!({"metadata": {"name": name, "ownerReferences": owners}, "spec": spec});
            fixture
                .cluster
                .create(
                    &format!("{api}/namespaces/{}/{plural}", fixture.namespace),
                    object,
                )
                .await
        };
    let labels = json!({"a": "b"});
    let set = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    });
    let deployment = create("/apis/apps/v1", "deployments", "web", None, &set).await;
    let owned_set = create(
        "/apis/apps/v1",
        "replicasets",
        "web-1",
        Some(&deployment),
        &set,
    )
    .await;
    let lone_set = create("/apis/apps/v1", "replicasets", "lone", None, &set).await;
    create("/api/v1", "pods", "deployed", Some(&owned_set), &spec).await;
    create("/api/v1", "pods", "replicated", Some(&lone_set), &spec).await;
    let bare = create("/api/v1", "pods", "bare", None, &spec).await;
    let namespace = json!({"kind": "Namespace", "metadata": {"name": fixture.namespace}});

    for (pod, workload) in [
        ("deployed", deployment),
        ("replicated", lone_set),
        ("bare", bare),
        ("none", namespace),
    ] {
        let (recorder, sink) = fixture.events(pod);
        recorder.record(Event::normal(pod, ""));
        sink.run(ready(())).await;
        let (subject, metadata) = (
            fixture.only(pod).await["involvedObject"].take(),
            &workload["metadata"],
        );
        assert_eq!(
            [&subject["kind"], &subject["name"], &subject["uid"]],
            [&workload["kind"], &metadata["name"], &metadata["uid"]]
        );
    }
}

#[tokio::test]
async fn no_events_mean_no_calls() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    fixture.events("none").1.run(tokio::task::yield_now()).await;
    assert_eq!(fixture.proxy.requests(|_| true).len(), 0);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_stored_once_by_the_flush() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let ((recorder, sink), stop) = (fixture.events("none"), CancellationToken::new());
    let writing = task::spawn(sink.run(stop.clone().cancelled_owned()));
    let held = fixture
        .proxy
        .once(|request| request.is("create", "events"), Fault::HoldReply);
    recorder.record(Event::normal("Held", ""));
    held.hit().await;
    recorder.record(Event::warning("OperatorRestart", ""));
    stop.cancel();
    writing.await.unwrap();
    fixture.only("Held").await;
    fixture.only("OperatorRestart").await;
    assert_eq!(
        fixture.dropped("rejected") + fixture.dropped("stopped"),
        0.0
    );
}

#[tokio::test]
async fn an_outage_delays_an_event_and_a_rejection_drops_it() {
    let Some(fixture) = Fixture::new().await else {
        return;
    };
    let (recorder, sink) = fixture.events("none");
    let _refusal = fixture
        .proxy
        .once(|_| true, Fault::status(403, "Forbidden"));
    let _outage = fixture.proxy.once(|_| true, Fault::Cut);
    for reason in ["Refused", "Delayed"] {
        recorder.record(Event::normal(reason, "").about(fixture.subject("a")));
    }
    let _writing = task::spawn(sink.run(std::future::pending()));
    eventually("the second attempt", async || {
        fixture.stored("Delayed").await.pop()
    })
    .await;
    assert_eq!(
        (
            fixture.stored("Refused").await.len(),
            fixture.dropped("rejected")
        ),
        (0, 1.0)
    );
}

#[tokio::test]
async fn a_flush_gives_up_on_an_api_server_that_is_down_or_silent() {
    for fault in [Fault::Cut, Fault::Stall] {
        let Some(fixture) = Fixture::new().await else {
            return;
        };
        let ((recorder, sink), outage) =
            (fixture.events("none"), fixture.proxy.on(|_| true, fault));
        (0..20).for_each(|n| {
            recorder.record(Event::normal("Lost", "").about(fixture.subject(&n.to_string())))
        });
        timeout(Duration::from_secs(20), sink.run(ready(())))
            .await
            .unwrap();
        recorder.record(Event::normal("Late", ""));
        assert_eq!((outage.hits(), fixture.dropped("stopped")), (1, 21.0));
    }
}
