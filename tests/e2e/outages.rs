//! A host whose API server is silent, failing, restarted or restored.

use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    obstacles::{CRDS, create, lax_crd},
    support::{
        Fault, Host, OwnCluster, Proxy, Scenario, Seen, args, eventually, rule,
        wat_guests::WatGuest,
    },
};

/// `misbehave` behind a proxy.
struct Fixture {
    host: Host,
    proxy: Proxy,
    scenario: Scenario,
}

impl Fixture {
    /// Returns once the host has synced the object `before`, and is watching.
    async fn start(flags: &[&str]) -> Option<Self> {
        let scenario = Scenario::for_misbehave().await?;
        let proxy = Proxy::start(scenario.user.kubeconfig()).await;
        let flags = flags
            .iter()
            .map(Into::into)
            .chain(args!["--kubeconfig", proxy.kubeconfig()]);
        let fixture = Self {
            host: scenario.misbehave(flags).await,
            proxy,
            scenario,
        };
        syncs(&fixture.scenario, "before").await;
        Some(fixture)
    }

    async fn recovers(&self) {
        syncs(&self.scenario, "after").await;
        eventually("the error to go", async || {
            self.host.component("misbehave").await["error"].is_null()
        })
        .await;
    }
}

/// Creates an object, and waits until `misbehave` has synced it.
pub async fn syncs(scenario: &Scenario, name: &str) {
    scenario.tell(name, json!({"do": "ok"})).await;
    scenario
        .wait_synced_by(name, &scenario.revision("misbehave"))
        .await;
}

fn is_watch(request: &Seen) -> bool {
    request.is("watch", "configmaps")
}

fn answer(body: impl ToString) -> Fault {
    Fault::Answer(http::Response::new(body.to_string().into()))
}

#[tokio::test]
async fn an_edit_behind_a_frozen_watch_is_synced_and_the_silence_shows_in_a_metric() {
    let Some(fixture) = Fixture::start(&["--watch-idle-timeout", "8s"]).await else {
        return;
    };
    fixture.proxy.freeze(is_watch).await;
    let silent = async || {
        fixture
            .host
            .metric("davit_informer_last_contact_seconds", &[])
            .await
            > Some(3.0)
    };
    tokio::join!(
        eventually("the silence to show", silent),
        syncs(&fixture.scenario, "during")
    );
    assert!(fixture.proxy.requests(is_watch).len() > 1);
    assert_eq!(
        fixture
            .proxy
            .requests(|request| request.is("list", "configmaps"))
            .len(),
        1
    );
}

#[tokio::test]
async fn a_page_or_a_patch_that_is_never_answered_fails_at_its_deadline_and_frees_its_worker() {
    const WORKERS: usize = 4;
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let first_page = json!({
        "kind": "ConfigMapList",
        "metadata": {"resourceVersion": "1", "continue": "x"},
        "items": [],
    });
    let _first_page = proxy.once(
        |request| request.is("list", "configmaps"),
        answer(first_page),
    );
    let second_page = proxy.on(
        |request| request.parameter("continue").is_some(),
        Fault::Stall,
    );
    let patches = proxy.times(
        WORKERS,
        |request| request.is("patch", "configmaps"),
        Fault::Stall,
    );
    let flags = args![
        "--kubeconfig",
        proxy.kubeconfig(),
        "--request-timeout",
        "4s",
        "--sync-timeout",
        "1h"
    ];
    let host = scenario.misbehave(flags).await;
    host.wait_for_log(&["cannot list configmaps", "no answer within 4s"])
        .await;

    let names: Vec<_> = (0..=WORKERS)
        .map(|number| format!("object-{number}"))
        .collect();
    join_all(names.iter().map(|name| syncs(&scenario, name))).await;
    assert_eq!((second_page.hits(), patches.hits()), (1, WORKERS));
    assert!(
        host.logged(&["it will be retried", "no answer within 4s"])
            .len()
            >= WORKERS
    );
}

#[tokio::test]
async fn a_watch_that_keeps_failing_backs_off_is_reported_once_and_misses_no_change() {
    let error_event = json!({
        "type": "ERROR",
        "object": {"kind": "Status", "code": 500, "message": "etcd is sad"},
    });
    let ways = [
        (
            Fault::status(500, "InternalError"),
            "the proxy says InternalError",
        ),
        (answer(error_event), "etcd is sad"),
        (
            answer("<html>Please sign in</html>"),
            "check that it is a Kubernetes API server",
        ),
        (answer(""), "keeps ending at once"),
    ];
    join_all(ways.map(|(fault, cause)| async move {
        let Some(fixture) = Fixture::start(&[]).await else {
            return;
        };
        let failing = fixture.proxy.on(is_watch, fault);
        fixture.proxy.cut(is_watch).await;
        fixture
            .host
            .wait_for_trouble("misbehave", "running", &["cannot watch configmaps", cause])
            .await;
        syncs(&fixture.scenario, "during").await;
        eventually("three watches to fail", async || failing.hits() >= 3).await;

        let watches = fixture.proxy.requests(is_watch);
        let [.., earlier, later] = &watches[..] else {
            unreachable!()
        };
        assert!(
            later.at - earlier.at >= Duration::from_millis(1600),
            "{cause}: {watches:?}"
        );
        let reports = ["an informer is failing", "the informer has recovered"]
            .map(|message| fixture.host.logged(&[message]).len());
        assert_eq!(reports, [1, 0], "{cause}");
        drop(failing);
        fixture.recovers().await;
    }))
    .await;
}

#[tokio::test]
async fn a_404_from_a_server_that_is_not_ready_is_not_taken_for_the_loss_of_every_object() {
    let Some(fixture) = Fixture::start(&[]).await else {
        return;
    };
    let no_backend = fixture.proxy.on(|_| true, Fault::status(404, "NotFound"));
    fixture.proxy.cut(is_watch).await;
    fixture
        .host
        .wait_for_trouble("misbehave", "running", &["cannot list configmaps"])
        .await;
    assert_eq!(
        fixture.host.metric("davit_informer_objects", &[]).await,
        Some(1.0)
    );
    drop(no_backend);
    fixture.recovers().await;
}

#[tokio::test]
async fn after_a_long_outage_a_list_finds_out_that_the_servers_versions_have_gone_back() {
    const FUTURE: &str = "999999999999";
    let Some(fixture) = Fixture::start(&["--request-timeout", "8s"]).await else {
        return;
    };
    // This leaves the host where a restore of etcd would: ahead of the server, which accepts
    // a watch from there and never sends an event on it.
    let bookmark = json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": FUTURE}}});
    let _ahead = fixture.proxy.once(is_watch, answer(bookmark));
    let is_ahead = |request: &Seen| request.parameter("resourceVersion") == Some(FUTURE);
    let outage = fixture.proxy.times(
        2,
        move |request| is_watch(request) && is_ahead(request),
        Fault::Stall,
    );
    fixture.proxy.cut(is_watch).await;
    outage.hit().await;
    fixture.recovers().await;
    assert!(
        !fixture
            .proxy
            .requests(|request| request.is("list", "configmaps") && is_ahead(request))
            .is_empty()
    );
}

#[tokio::test]
async fn after_a_restart_of_the_api_server_no_change_is_missed_and_no_kind_is_thought_gone() {
    const GROUP: &str = "restart.davit.example";
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rules = [
        rule("", "configmaps", "list watch patch"),
        rule(GROUP, "gadgets", "list watch"),
    ];
    let scenario = Scenario::on(own.cluster(), &rules).await;
    let admin = scenario.cluster.admin();
    create(&admin, CRDS, lax_crd(GROUP, "Gadget", "gadgets")).await;
    let gadgets = format!("/apis/{GROUP}/v1/namespaces/{}/gadgets", scenario.namespace);
    let gadget = |name: &str| {
        json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "Gadget",
            "metadata": {"name": name},
        })
    };
    create(&admin, &gadgets, gadget("before")).await;
    scenario.put(
        "gadgets.wasm",
        WatGuest::watching(GROUP, "Gadget", "gadgets").build(),
    );
    let host = scenario.host(
        &[
            scenario.component("misbehave"),
            scenario.component("gadgets"),
        ],
        [""; 0],
    );
    host.ready().await;
    syncs(&scenario, "goes").await;
    let awaited = || {
        host.logged(&["waiting for the cluster to serve this kind"])
            .len()
    };
    let awaited_before = awaited();

    own.restart_api_server().await;
    scenario.objects("v1", "configmaps").delete("goes").await;
    create(&admin, &gadgets, gadget("after")).await;
    syncs(&scenario, "after").await;
    eventually("two Gadgets and one ConfigMap, and no error", async || {
        let status = host.status().await;
        let calm = status["components"]
            .as_array()
            .unwrap()
            .iter()
            .all(|component| component["error"].is_null());
        if calm && host.metric("davit_informer_objects", &[]).await == Some(3.0) {
            Ok(())
        } else {
            Err(status)
        }
    })
    .await;
    assert_eq!(awaited(), awaited_before);
    let unanswered = host
        .metric("rest_client_requests_total", &[("code", "<error>")])
        .await;
    assert!(
        unanswered < Some(100.0),
        "{unanswered:?} calls is no backoff"
    );
}

#[tokio::test]
async fn a_restore_of_etcd_behind_a_balancer_that_holds_calls_is_found_and_new_objects_are_synced()
{
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let rules = [rule("", "configmaps", "list watch patch")];
    let scenario = Scenario::on(own.cluster(), &rules).await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario
        .misbehave(args!["--kubeconfig", proxy.kubeconfig()])
        .await;
    syncs(&scenario, "kept").await;
    own.snapshot_etcd();
    // Enough writes that the restored server stays behind the host's version.
    for number in 0..60 {
        let data = json!({"do": "ok", "number": number.to_string()});
        scenario.tell("lost", data).await;
    }
    syncs(&scenario, "lost").await;

    let held = proxy.on(|_| true, Fault::Hold);
    proxy.cut(is_watch).await;
    own.restore_etcd().await;
    assert_eq!(scenario.config_maps().get_opt("lost").await.unwrap(), None);
    host.wait_for_trouble("misbehave", "running", &["cannot watch configmaps"])
        .await;
    drop(held);
    syncs(&scenario, "new").await;
    syncs(&scenario, "newer").await;
    eventually(
        "the cache to hold the three objects, with no error",
        async || {
            host.metric("davit_informer_objects", &[]).await == Some(3.0)
                && host.component("misbehave").await["error"].is_null()
        },
    )
    .await;
}

#[tokio::test]
async fn syncs_do_not_wait_for_events_that_are_never_answered() {
    let Some(fixture) = Fixture::start(&["--request-timeout", "1h"]).await else {
        return;
    };
    let stalled = fixture
        .proxy
        .on(|request| request.resource() == "events", Fault::Stall);
    for name in ["first", "second"] {
        fixture.scenario.tell(name, json!({"do": "event"})).await;
        fixture
            .scenario
            .wait_synced_by(name, &fixture.scenario.revision("misbehave"))
            .await;
        stalled.hit().await;
    }
    assert_eq!(fixture.host.logged(&["the sync failed"]), [Value::Null; 0]);
}
