//! Informers and the API client, against a real API server.

use std::{sync::Arc, time::Duration};

use davit_cluster::{Client, ClientOptions, Informers};
use davit_core::{
    Key, ResourceType,
    cache::{Change, Handler, Informer, Object, Problem, Store, Target},
    gate::{Gate, Interruption, Permit},
    guest::imports::ApiError,
    metrics::Metrics,
    task,
};
use futures::{StreamExt, TryStreamExt};
use http::Method;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, PostParams, WatchEvent, WatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::support::{
    Cluster, Fault, PATIENCE, Proxy, Seen, config_from, eventually, metric_in, rule,
};

const SECOND: Duration = Duration::from_secs(1);

/// A client behind a proxy, and a namespace of its own.
struct Fixture {
    cluster: Cluster,
    admin: Client,
    namespace: String,
    proxy: Proxy,
    metrics: Metrics,
    client: Client,
    informers: Informers,
}

impl Fixture {
    async fn new(tune: impl FnOnce(&mut ClientOptions)) -> Option<Self> {
        let cluster = Cluster::shared()?;
        Some(Self::behind(Proxy::start(cluster.kubeconfig()).await, cluster, tune).await)
    }

    async fn behind(proxy: Proxy, cluster: Cluster, tune: impl FnOnce(&mut ClientOptions)) -> Self {
        let (mut options, metrics) = (ClientOptions::default(), Metrics::default());
        tune(&mut options);
        let client = Client::new(config_from(proxy.kubeconfig()), options, &metrics).unwrap();
        let informers = Informers::new(client.clone(), &metrics);
        Self {
            cluster,
            admin: cluster.admin(),
            namespace: cluster.namespace().await,
            proxy,
            metrics,
            client,
            informers,
        }
    }

    fn target(&self) -> Target {
        Target::new(ResourceType::namespaced("v1", "ConfigMap", "configmaps"))
            .in_namespace(&self.namespace)
    }

    fn informer(&self) -> Arc<Informer> {
        self.informers.informer(self.target())
    }

    fn path(&self, name: &str) -> String {
        davit_cluster::resource_path(&self.target().resource, &self.namespace, name, "")
    }

    async fn create(&self, name: &str) {
        let object =
            json!({"metadata": {"name": name, "labels": {"name": name}}, "data": {"k": "v"}});
        self.admin
            .json::<Value>(Method::POST, &self.path(""), Some(&object))
            .await
            .unwrap();
    }

    async fn delete(&self, path: &str) {
        self.admin
            .json::<Value>(Method::DELETE, path, None::<&()>)
            .await
            .unwrap();
    }

    fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        metric_in(&self.metrics.encode().unwrap(), name, labels)
    }
}

fn is_list(request: &Seen) -> bool {
    request.verb() == "list"
}

fn is_watch(request: &Seen) -> bool {
    request.verb() == "watch"
}

fn decoded(object: &Object) -> Value {
    object.decode().unwrap()
}

async fn holds(store: &Store, expected: &[&str]) {
    eventually(&format!("the store to hold {expected:?}"), async || {
        let state = store.state();
        let names: Vec<_> = store
            .list(None)
            .iter()
            .map(|object| object.key().name().to_owned())
            .collect();
        if state.synced && state.problem.is_none() && names == expected {
            Ok(())
        } else {
            Err((state, names))
        }
    })
    .await;
}

async fn fails_with(store: &Store, parts: &[&str]) {
    eventually(&format!("a failure with {parts:?}"), async || {
        match store.state().problem {
            Some(Problem::Failing(message)) if parts.iter().all(|part| message.contains(part)) => {
                Ok(())
            }
            other => Err(other),
        }
    })
    .await;
}

#[derive(Default)]
struct Deletions(Mutex<Vec<String>>);

impl Handler for Deletions {
    fn changed(&self, change: &Change, _routine: bool) {
        if let Change::Deleted(object) = change {
            self.0.lock().push(object.key().name().into());
        }
    }
}

#[tokio::test]
async fn an_informer_lists_once_and_then_follows_changes() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    fixture.create("a").await;
    let informer = fixture.informer();
    let (store, _started) = (informer.store(), informer.start());
    holds(store, &["a"]).await;
    let listed = decoded(&store.list(None)[0]);
    assert_eq!(
        (&listed["apiVersion"], &listed["kind"]),
        (&json!("v1"), &json!("ConfigMap"))
    );
    assert_eq!(listed["metadata"].get("managedFields"), None);

    fixture.create("b").await;
    fixture.delete(&fixture.path("a")).await;
    holds(store, &["b"]).await;
    let edit = json!({"data": {"k": "edited"}});
    fixture
        .admin
        .json::<Value>(Method::PATCH, &fixture.path("b"), Some(&edit))
        .await
        .unwrap();
    eventually("the edit", async || {
        decoded(&store.list(None)[0])["data"] == edit["data"]
    })
    .await;

    let (lists, watches) = (
        fixture.proxy.requests(is_list),
        fixture.proxy.requests(is_watch),
    );
    assert_eq!(
        lists
            .iter()
            .map(|request| &request.query)
            .collect::<Vec<_>>(),
        ["resourceVersion=0&limit=500"]
    );
    assert_eq!(watches[0].parameter("allowWatchBookmarks"), Some("true"));
    assert!(
        (300..=600).contains(
            &watches[0]
                .parameter("timeoutSeconds")
                .unwrap()
                .parse::<u32>()
                .unwrap()
        )
    );
    let label = fixture.target().to_string();
    assert_eq!(
        fixture.metric("davit_informer_lists_total", &[("informer", &label)]),
        Some(1.0)
    );
    assert_eq!(
        fixture.metric("davit_informer_objects", &[("informer", &label)]),
        Some(1.0)
    );
}

#[tokio::test]
async fn equal_targets_share_one_watch_until_the_last_user_stops() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    fixture.create("a").await;
    let first = fixture.informer().start();
    let informer = fixture.informer();
    assert!(informer.is_running());
    assert!(
        !fixture
            .informers
            .informer(fixture.target().in_namespace("other"))
            .is_running()
    );
    let second = informer.start();
    holds(informer.store(), &["a"]).await;

    drop(first);
    fixture.create("b").await;
    holds(informer.store(), &["a", "b"]).await;
    assert_eq!(
        (
            fixture.proxy.requests(is_list).len(),
            fixture.proxy.requests(is_watch).len()
        ),
        (1, 1)
    );

    let object = Arc::downgrade(&informer.store().list(None)[0]);
    drop(second);
    eventually("the watch to close", async || {
        fixture.proxy.open(is_watch) == 0
    })
    .await;
    eventually("the objects to be freed", async || {
        object.strong_count() == 0
    })
    .await;
    assert!(!fixture.metrics.encode().unwrap().contains("davit_informer"));

    let _again = informer.start();
    holds(informer.store(), &["a", "b"]).await;
    assert_eq!(fixture.metric("davit_informer_objects", &[]), Some(2.0));
}

#[tokio::test]
async fn a_frozen_watch_is_reopened_from_its_last_version() {
    let Some(fixture) = Fixture::new(|options| options.watch_idle_timeout = 3 * SECOND).await
    else {
        return;
    };
    let informer = fixture.informer();
    let (store, _started) = (informer.store(), informer.start());
    holds(store, &[]).await;
    fixture.create("before").await;
    holds(store, &["before"]).await;
    let version = store.list(None)[0]
        .resource_version()
        .parse::<u64>()
        .unwrap();

    fixture.proxy.freeze(is_watch).await;
    fixture.create("during").await;
    let silence = || {
        fixture
            .metric("davit_informer_last_contact_seconds", &[])
            .unwrap()
    };
    eventually("the silence to show", async || silence() > 1.0).await;
    holds(store, &["before", "during"]).await;
    let reopened = fixture.proxy.requests(is_watch).pop().unwrap();
    assert!(
        reopened
            .parameter("resourceVersion")
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >= version
    );
    assert_eq!(fixture.proxy.requests(is_list).len(), 1);
}

#[tokio::test]
async fn a_list_that_stalls_fails_at_its_deadline_and_is_retried() {
    for fault in [Fault::Stall, Fault::Freeze] {
        let Some(fixture) = Fixture::new(|options| options.timeout = 2 * SECOND).await else {
            return;
        };
        fixture.create("a").await;
        let stall = fixture.proxy.on(is_list, fault);
        let informer = fixture.informer();
        let _started = informer.start();
        stall.hit().await;
        fails_with(
            informer.store(),
            &[
                "cannot list configmaps",
                "http://127.0.0.1:",
                "no answer within 2s",
            ],
        )
        .await;
        drop(stall);
        holds(informer.store(), &["a"]).await;
    }
}

#[tokio::test]
async fn a_relist_after_an_expired_watch_reports_what_vanished_and_keeps_the_rest() {
    let event =
        json!({"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}});
    for expired in [
        Fault::status(410, "Expired"),
        Fault::Answer(http::Response::new(event.to_string().into())),
    ] {
        let Some(fixture) = Fixture::new(|_| {}).await else {
            return;
        };
        let (informer, deletions) = (fixture.informer(), Arc::new(Deletions::default()));
        let (store, _started) = (informer.store(), informer.start());
        let _subscription = store.subscribe(deletions.clone());
        holds(store, &[]).await;
        fixture.create("goes").await;
        fixture.create("stays").await;
        holds(store, &["goes", "stays"]).await;
        let survivor = store.list(None).pop().unwrap();

        fixture.proxy.freeze(is_watch).await;
        fixture.delete(&fixture.path("goes")).await;
        let expired = fixture.proxy.once(is_watch, expired);
        fixture.proxy.cut(is_watch).await;
        holds(store, &["stays"]).await;
        assert_eq!(
            (expired.hits(), fixture.proxy.requests(is_list).len()),
            (1, 2)
        );
        assert_eq!(*deletions.0.lock(), ["goes"]);
        assert!(Arc::ptr_eq(&survivor, &store.list(None)[0]));
    }
}

#[tokio::test]
async fn a_version_that_is_too_large_gives_way_to_the_newest() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    fixture.create("a").await;
    let status = json!({
        "reason": "Timeout",
        "message": "Timeout: Too large resource version: 9, current: 7",
    });
    let answer = http::Response::builder()
        .status(504)
        .header("retry-after", 1)
        .body(status.to_string().into());
    let _rule = fixture.proxy.on(
        |request| is_list(request) && request.query.contains("resourceVersion"),
        Fault::Answer(answer.unwrap()),
    );
    let informer = fixture.informer();
    let _started = informer.start();
    holds(informer.store(), &["a"]).await;
    fixture.create("b").await;
    holds(informer.store(), &["a", "b"]).await;
    assert_eq!(fixture.proxy.requests(is_list).len(), 2);
}

#[tokio::test]
async fn a_watch_that_cannot_reach_the_server_resumes_without_a_list_and_misses_nothing() {
    let Some(fixture) = Fixture::new(|options| options.timeout = 3 * SECOND).await else {
        return;
    };
    let informer = fixture.informer();
    let (store, _started) = (informer.store(), informer.start());
    holds(store, &[]).await;
    fixture.create("a").await;
    holds(store, &["a"]).await;
    let lists = fixture.metric("davit_informer_lists_total", &[]);

    let outage = fixture.proxy.on(is_watch, Fault::Stall);
    fixture.proxy.cut(is_watch).await;
    fixture.create("b").await;
    fails_with(store, &["cannot watch configmaps", "check that it runs"]).await;
    drop(outage);
    holds(store, &["a", "b"]).await;
    assert_eq!(fixture.metric("davit_informer_lists_total", &[]), lists);
}

#[tokio::test]
async fn a_kind_is_followed_whenever_its_definition_is_installed() {
    const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    let widgets = ResourceType::namespaced("informers.davit.example/v1", "Widget", "widgets");
    let definition = json!({
        "metadata": {"name": widgets.to_string()},
        "spec": {
            "group": widgets.group,
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [
                {
                    "name": "v1",
                    "served": true,
                    "storage": true,
                    "schema": {"openAPIV3Schema": {"type": "object"}},
                },
            ],
        },
    });
    let informer = fixture.informers.informer(Target::new(widgets.clone()));
    let (store, _started) = (informer.store(), informer.start());

    for name in ["first", "second"] {
        eventually("the kind to be awaited", async || {
            store.state().problem == Some(Problem::NotServed)
        })
        .await;
        assert!(!store.state().synced && store.list(None).is_empty());
        eventually("no watch to be left", async || {
            fixture.proxy.open(is_watch) == 0
        })
        .await;
        assert_eq!(fixture.client.serves(&widgets).await, Ok(false));

        fixture
            .cluster
            .create(DEFINITIONS, definition.clone())
            .await;
        let path = davit_cluster::resource_path(&widgets, &fixture.namespace, "", "");
        let widget = json!({
            "apiVersion": widgets.api_version(),
            "kind": "Widget",
            "metadata": {"name": name},
        });
        eventually("a widget", async || {
            fixture
                .admin
                .json::<Value>(Method::POST, &path, Some(&widget))
                .await
        })
        .await;
        holds(store, &[name]).await;
        assert_eq!(
            fixture.client.list_live(informer.target()).await.unwrap()[0].key(),
            &Key::new(&fixture.namespace, name)
        );
        fixture.delete(&format!("{DEFINITIONS}/{widgets}")).await;
    }
}

#[tokio::test]
async fn a_kind_that_is_declared_wrongly_is_refused_with_the_mismatch() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    for (resource, mismatch) in [
        (
            ResourceType::namespaced("v1", "Secret", "configmaps"),
            "as kind ConfigMap, not Secret",
        ),
        (
            ResourceType::cluster_scoped("v1", "ConfigMap", "configmaps"),
            "namespaced: true",
        ),
    ] {
        let error = fixture.client.serves(&resource).await.unwrap_err();
        assert!(
            error.reason == ApiError::INVALID_ARGUMENT && error.message.contains(mismatch),
            "{error}"
        );
    }
    assert_eq!(
        fixture
            .client
            .serves(&ResourceType::namespaced("v1", "Nothing", "nothings"))
            .await,
        Ok(false)
    );
}

#[tokio::test]
async fn a_denied_informer_names_verb_and_resource_and_recovers_once_granted() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let user = cluster.user(&[]).await;
    let fixture = Fixture::behind(Proxy::start(user.kubeconfig()).await, cluster, |_| {}).await;
    fixture.create("a").await;
    let informer = fixture.informer();
    let _started = informer.start();
    for verb in ["list", "watch"] {
        fails_with(
            informer.store(),
            &[
                &format!("cannot {verb} configmaps"),
                &user.username(),
                "RBAC",
            ],
        )
        .await;
        assert_eq!(informer.store().state().synced, verb == "watch");
        user.grant(Some(&fixture.namespace), &[rule("", "configmaps", verb)])
            .await;
    }
    fixture.create("b").await;
    holds(informer.store(), &["a", "b"]).await;
}

#[tokio::test]
async fn a_metadata_informer_keeps_selected_metadata_under_the_real_kind() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    let mut target = fixture
        .target()
        .with_labels("name in (listed, watched)".parse().unwrap());
    (target.metadata_only, target.managed_fields) = (true, true);
    fixture.create("listed").await;
    let informer = fixture.informers.informer(target.clone());
    let (store, _started) = (informer.store(), informer.start());
    holds(store, &["listed"]).await;
    fixture.create("ignored").await;
    fixture.create("watched").await;
    holds(store, &["listed", "watched"]).await;

    let cached: Vec<_> = store
        .list(None)
        .iter()
        .map(|object| decoded(object))
        .collect();
    for object in &cached {
        assert!(
            object["kind"] == "ConfigMap" && object.get("data").is_none(),
            "{object}"
        );
        assert!(object["metadata"]["managedFields"].is_array(), "{object}");
    }
    assert_eq!(
        fixture
            .client
            .list_live(&target)
            .await
            .unwrap()
            .iter()
            .map(|object| decoded(object))
            .collect::<Vec<_>>(),
        cached
    );
    for request in fixture
        .proxy
        .requests(|request| request.resource() == "configmaps")
    {
        assert!(
            request.headers["accept"]
                .to_str()
                .unwrap()
                .contains("as=PartialObjectMetadata")
        );
    }
}

#[tokio::test]
async fn a_live_list_follows_pages_and_starts_over_if_they_expire() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    let fixture = &fixture;
    futures::stream::iter(0..501)
        .for_each_concurrent(8, |n| async move { fixture.create(&format!("n{n}")).await })
        .await;
    assert_eq!(
        fixture
            .client
            .list_live(&fixture.target())
            .await
            .unwrap()
            .len(),
        501
    );
    assert_eq!(fixture.proxy.requests(is_list).len(), 2);

    let _expired = fixture.proxy.on(
        |request| request.parameter("continue").is_some(),
        Fault::status(410, "Expired"),
    );
    assert_eq!(
        fixture
            .client
            .list_live(&fixture.target())
            .await
            .unwrap()
            .len(),
        501
    );
    assert_eq!(fixture.proxy.requests(is_list).pop().unwrap().query, "");
}

#[tokio::test]
async fn retry_after_is_obeyed_and_each_attempt_is_counted_and_signed() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    let _busy = fixture.proxy.once(|_| true, Fault::retry_after(1));
    let object = json!({"metadata": {"name": "a"}});
    fixture
        .client
        .json::<Value>(Method::POST, &fixture.path(""), Some(&object))
        .await
        .unwrap();

    let [first, second] = fixture.proxy.requests(|_| true).try_into().unwrap();
    assert!(second.at - first.at >= SECOND && second.body == first.body);
    assert_eq!(
        second.headers["user-agent"],
        concat!("davit/", env!("CARGO_PKG_VERSION"))
    );
    for code in ["429", "201"] {
        assert_eq!(
            fixture.metric(
                "rest_client_requests_total",
                &[("code", code), ("method", "POST")]
            ),
            Some(1.0)
        );
    }
    assert_eq!(
        fixture.metric(
            "rest_client_request_duration_seconds_count",
            &[("verb", "POST")]
        ),
        Some(2.0)
    );
}

#[tokio::test]
async fn a_cut_read_is_retried_but_a_cut_write_is_not() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    fixture.create("a").await;
    let cut = fixture.proxy.once(|_| true, Fault::Cut);
    assert_eq!(
        fixture
            .client
            .get::<Value>(&fixture.path("a"))
            .await
            .unwrap()["data"]["k"],
        "v"
    );
    assert_eq!(cut.hits(), 1);

    let cut = fixture.proxy.on(|_| true, Fault::Cut);
    let error = fixture
        .client
        .json::<Value>(Method::DELETE, &fixture.path("a"), None::<&()>)
        .await
        .unwrap_err();
    assert!(error.outcome_is_unknown(), "{error}");
    assert_eq!(cut.hits(), 1);
}

#[tokio::test]
async fn typed_and_untyped_calls_share_one_throttle() {
    let Some(fixture) = Fixture::new(|options| (options.qps, options.burst) = (Some(5.0), 2)).await
    else {
        return;
    };
    let (typed, started) = (
        fixture.client.kube(|| Err(Interruption::NotLeader)),
        Instant::now(),
    );
    for _ in 0..4 {
        fixture.client.get::<Value>("/version").await.unwrap();
        typed.apiserver_version().await.unwrap();
    }
    assert!(
        started.elapsed() >= SECOND,
        "8 calls at 5 a second, after a burst of 2"
    );
}

#[tokio::test]
async fn a_call_from_a_passing_runtime_leaves_nothing_on_it() {
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    let client = fixture.client.clone();
    let elsewhere = tokio::task::spawn_blocking(move || {
        // This runtime has neither I/O nor timers, so using either would panic.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        runtime.block_on(client.get::<Value>("/version")).unwrap();
        runtime.metrics().num_alive_tasks()
    });
    assert_eq!(elsewhere.await.unwrap(), 0);
}

#[tokio::test]
async fn the_typed_client_writes_only_with_the_permit_of_the_calling_task() {
    tokio::task_local!(static PERMIT: Permit);
    let Some(fixture) = Fixture::new(|_| {}).await else {
        return;
    };
    let typed = fixture.client.kube(|| {
        PERMIT
            .try_with(Permit::clone)
            .map_err(|_| Interruption::NotLeader)
    });
    let api = Api::<ConfigMap>::namespaced(typed, &fixture.namespace);
    let create = async |name: &str| {
        let object = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        api.create(&PostParams::default(), &object)
            .await
            .map_err(|error| error.to_string())
    };

    let error = create("refused").await.unwrap_err();
    assert!(
        error.contains("write attempt rejected") && error.contains("not the leader"),
        "{error}"
    );
    assert!(fixture.proxy.requests(|_| true).is_empty());
    assert_eq!(api.get_opt("refused").await.unwrap(), None);

    let permit = Permit::new(Gate::always_open().term().unwrap(), task::after(PATIENCE));
    PERMIT
        .scope(permit.clone(), create("allowed"))
        .await
        .unwrap();

    let held = fixture
        .proxy
        .on(|request| request.verb() == "create", Fault::HoldReply);
    let revoke = async {
        held.hit().await;
        permit.revoke(Interruption::Shutdown);
    };
    let (abandoned, ()) = tokio::join!(PERMIT.scope(permit.clone(), create("abandoned")), revoke);
    assert!(abandoned.unwrap_err().contains("stopping"));
    assert!(api.get_opt("abandoned").await.unwrap().is_some());
}

#[tokio::test]
async fn a_typed_watch_outlives_the_deadline_of_other_calls() {
    let Some(fixture) = Fixture::new(|options| options.timeout = 2 * SECOND).await else {
        return;
    };
    let _slow = fixture.proxy.on(is_watch, Fault::DelayEvents(3 * SECOND));
    let api = Api::<ConfigMap>::namespaced(
        fixture.client.kube(|| Err(Interruption::NotLeader)),
        &fixture.namespace,
    );
    let version = api
        .list(&Default::default())
        .await
        .unwrap()
        .metadata
        .resource_version
        .unwrap();
    let mut events = api
        .watch(&WatchParams::default(), &version)
        .await
        .unwrap()
        .boxed();
    let started = Instant::now();
    fixture.create("a").await;
    let event = timeout(PATIENCE, events.try_next()).await.unwrap().unwrap();
    assert!(
        matches!(event, Some(WatchEvent::Added(_))) && started.elapsed() >= 3 * SECOND,
        "{event:?}"
    );
}
