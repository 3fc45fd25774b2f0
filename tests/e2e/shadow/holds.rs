//! Shadow runs before a swap.

use serde_json::{Value, json};

use super::{listed, order, status_text, wait_for_hold};
use crate::{
    rollback::{first_revision, push, start_with_cache, tagged, wait_until_idle},
    support::{
        Answer, Browser, Fault, Host, Proxy, Scenario, another_build, args, eventually, rule,
    },
};

const NAME: &str = "misbehave";

/// Settled objects, of which the revision `wrong` deletes all but three.
async fn thirty_objects(scenario: &Scenario) {
    for number in 0..30 {
        // An exempt revision writes its mark, and every rebuild would change that.
        let order = match number {
            0..3 => json!({"do": "noop"}),
            _ => json!({"do": "delete", "only": tagged("wrong")}),
        };
        scenario.tell(&format!("job-{number}"), order).await;
    }
}

async fn object_count(scenario: &Scenario) -> usize {
    let labelled = kube::api::ListParams::default().labels("davit.example/misbehave");
    scenario
        .config_maps()
        .list(&labelled)
        .await
        .unwrap()
        .items
        .len()
}

async fn held_gauge(host: &Host) -> Option<f64> {
    host.metric("davit_component_held", &[("component", NAME)])
        .await
}

#[tokio::test]
async fn a_revision_that_deletes_the_wrong_objects_is_held_until_a_push_replaces_it() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    thirty_objects(&scenario).await;
    let mut component = scenario.component(NAME);
    component["shadow"] = json!({"maxChanged": "100%"});
    let host = start_with_cache(&scenario, &component, "cache", &[]);
    scenario.wait_synced_by("job-29", &first_revision()).await;
    wait_until_idle(&host).await;

    let wrong = push(&scenario, "wrong");
    let status = wait_for_hold(&host, NAME, &wrong).await;
    let reason = "it would delete 27 objects, and maxDeleted is 0";
    assert_eq!(
        (&status["held"]["message"], &status["revision"]),
        (&json!(reason), &json!(first_revision()))
    );
    assert_eq!(listed(&status["held"]["changes"]).len(), 5);
    assert_eq!(held_gauge(&host).await, Some(1.0));
    assert!(
        scenario.event("Held").await["message"]
            .as_str()
            .unwrap()
            .contains("delete ConfigMap")
    );
    let text = status_text(&host, &[]).await;
    assert!(
        text.contains(reason) && text.contains("\n-kind: ConfigMap"),
        "{text}"
    );
    scenario.tell("later", json!({"do": "ok"})).await;
    scenario.wait_synced_by("later", &first_revision()).await;
    the_page_shows_the_hold_and_a_keys_history(&scenario, &host).await;

    assert!(host.stop().await.success());
    let host = start_with_cache(&scenario, &component, "cache", &[]);
    wait_for_hold(&host, NAME, &wrong).await;
    host.wait_for_revision(NAME, &first_revision()).await;
    assert!(host.logged(&["a shadow run begins"]).is_empty());
    assert_eq!(object_count(&scenario).await, 31);

    let fixed = push(&scenario, "fixed");
    host.wait_for_revision(NAME, &fixed).await;
    assert_eq!(
        (
            host.component(NAME).await["held"].take(),
            held_gauge(&host).await
        ),
        (Value::Null, Some(0.0))
    );
    assert_eq!(object_count(&scenario).await, 31);
}

async fn the_page_shows_the_hold_and_a_keys_history(scenario: &Scenario, host: &Host) {
    let Some(browser) = Browser::start().await else {
        return;
    };
    let page = format!("http://{}/", host.address("metrics").await);
    browser.open(&page).await;
    browser.wait_for_text("article", "27 deleted").await;
    browser.eval("$('.keys .trouble summary').click()").await;
    browser.wait_for_text(".keys pre", "-kind: ConfigMap").await;
    browser
        .eval(&format!(
            "location.hash = '#filter={}/later'",
            scenario.namespace
        ))
        .await;
    browser.wait_for_text(".history", "patch configmaps").await;
    assert_eq!(browser.console().await, json!([]));
}

#[tokio::test]
async fn replicas_follow_a_hold_and_its_approval() {
    let leases = rule("coordination.k8s.io", "leases", "get create update");
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "*"), leases]).await else {
        return;
    };
    thirty_objects(&scenario).await;
    let (component, flags) = (scenario.component(NAME), ["--leader-elect", "--shadow"]);
    let start = |cache| start_with_cache(&scenario, &component, cache, &flags);
    let leader = start("first");
    wait_until_idle(&leader).await;
    let standby = start("second");
    standby.ready().await;

    let wrong = push(&scenario, "wrong");
    wait_for_hold(&standby, NAME, &wrong).await;
    assert!(standby.logged(&["a shadow run begins"]).is_empty());
    // A new pod cannot get the old code from a file, and must not run the new.
    let newcomer = start("third");
    assert_eq!(
        wait_for_hold(&newcomer, NAME, &wrong).await["state"],
        "failed"
    );
    assert!(leader.stop().await.success());
    scenario.tell("later", json!({"do": "ok"})).await;
    scenario.wait_synced_by("later", &first_revision()).await;
    assert_eq!(object_count(&scenario).await, 31);

    let record = args![
        "--kubeconfig",
        scenario.cluster.kubeconfig(),
        "--namespace",
        scenario.namespace
    ];
    let said = Answer::of("approve", [&args![NAME, wrong][..], &record].concat()).success();
    assert!(said.contains("released"), "{said}");
    for host in [&standby, &newcomer] {
        host.wait_for_revision(NAME, &wrong).await;
    }
    eventually("the deletes", async || object_count(&scenario).await == 4).await;
}

#[tokio::test]
async fn a_harmless_rebuild_passes_despite_heartbeats_failing_keys_and_an_outage() {
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch patch")]).await else {
        return;
    };
    let mut component = scenario.component("exercise");
    component["shadow"] = json!({"maxChanged": 0});
    // The pause keeps the live revision from racing with the run on these restless keys.
    component["paused"] = true.into();
    order(&scenario, "heartbeat", json!(["stamp"]), None).await;
    order(&scenario, "failing", json!([]), Some("fail")).await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario.host(&[component], args!["--kubeconfig", proxy.kubeconfig()]);
    host.ready().await;

    let outage = proxy.on(
        |request| request.is("patch", "configmaps"),
        Fault::status(503, "ServiceUnavailable"),
    );
    scenario.put("exercise.wasm", another_build("exercise", "rebuilt"));
    outage.hit().await;
    assert_eq!(
        host.component("exercise").await["shadowRun"]["revision"],
        scenario.revision("exercise")
    );
    drop(outage);
    host.wait_for_revision("exercise", &scenario.revision("exercise"))
        .await;
    let passed = host.wait_for_log(&["passed its shadow run"]).await;
    assert_eq!(
        (&passed["keys"], &passed["changed"]),
        (&json!(2), &json!(0))
    );
}

#[tokio::test]
async fn a_crash_a_timeout_and_a_wider_reach_hold_a_candidate_and_a_narrower_reach_does_not() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    for what in ["panic", "sleep"] {
        scenario
            .tell(what, json!({"do": what, "only": tagged(what)}))
            .await;
    }
    let other = scenario.cluster.namespace().await;
    let doomed = json!({"metadata": {"name": "a", "labels": {"davit.example/misbehave": ""}}, "data": {"do": "delete"}});
    scenario
        .cluster
        .create(&format!("/api/v1/namespaces/{other}/configmaps"), doomed)
        .await;
    let mut component = scenario.component(NAME);
    component["namespaces"] = json!([scenario.namespace, scenario.cluster.namespace().await]);
    component["shadow"] = json!({"maxChanged": "100%", "timeout": "5s"});
    let host = start_with_cache(&scenario, &component, "cache", &[]);
    scenario.wait_synced_by("sleep", &first_revision()).await;

    let held = wait_for_hold(&host, NAME, &push(&scenario, "panic")).await["held"].take();
    assert!(
        held["failed"][0]["message"]
            .as_str()
            .unwrap()
            .contains("told to panic"),
        "{held}"
    );
    let held = wait_for_hold(&host, NAME, &push(&scenario, "sleep")).await["held"].take();
    assert_eq!(held["inconclusive"][0]["message"], "no result within 5s");

    scenario.put(
        "misbehave.wasm",
        std::fs::read(crate::support::guest(NAME)).unwrap(),
    );
    component["namespaces"] = json!([scenario.namespace]);
    scenario.configure(std::slice::from_ref(&component));
    host.wait_for_log(&["swapped", "configuration"]).await;
    assert_eq!(host.logged(&["a shadow run begins"]).len(), 2);
    component["namespaces"] = json!([scenario.namespace, other]);
    scenario.configure(&[component]);
    let status = wait_for_hold(&host, NAME, &first_revision()).await;
    assert_eq!(
        (listed(&status["held"]["changes"]), &status["state"]),
        (vec!["delete ConfigMap a".into()], &json!("running"))
    );
}

#[tokio::test]
async fn after_a_restart_a_failure_counts_only_if_the_previous_revision_succeeds() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("fine", json!({"do": "ok"})).await;
    let component = scenario.component(NAME);
    let start = || start_with_cache(&scenario, &component, "cache", &["--probation=3s"]);
    let host = start();
    scenario.wait_synced_by("fine", &first_revision()).await;
    assert!(host.stop().await.success());

    scenario.tell("poison", json!({"do": "panic"})).await;
    let next = push(&scenario, "next");
    let host = start();
    host.wait_for_log(&["passed probation", &next]).await;
    assert_eq!(host.logged(&["rolled back"]), [Value::Null; 0]);
}

#[tokio::test]
async fn a_restart_with_another_source_or_a_wider_reach_is_no_first_install() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    thirty_objects(&scenario).await;
    let start = |component: &Value| start_with_cache(&scenario, component, "cache", &["--shadow"]);
    let mut narrow = scenario.component(NAME);
    narrow["namespaces"] = json!([scenario.cluster.namespace().await]);
    let host = start(&narrow);
    host.ready().await;
    assert!(host.stop().await.success());

    let mut moved = scenario.component(NAME);
    scenario.put("moved.wasm", another_build(NAME, "wrong"));
    moved["source"] = json!(scenario.path("moved.wasm"));
    for (component, revision) in [
        (scenario.component(NAME), first_revision()),
        (moved, tagged("wrong")),
    ] {
        let host = start(&component);
        let status = wait_for_hold(&host, NAME, &revision).await;
        assert_eq!(
            (&status["held"]["alone"], &status["revision"]),
            (&json!(true), &Value::Null)
        );
        assert!(host.stop().await.success());
    }
    assert_eq!(
        (
            object_count(&scenario).await,
            scenario.synced_by("job-29").await
        ),
        (30, None)
    );
}

#[tokio::test]
async fn a_write_that_the_server_fails_on_proves_nothing_and_keys_that_hang_already_are_excused() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario
        .tell("object", json!({"do": "delete", "only": tagged("wrong")}))
        .await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let failure = proxy.on(
        |request| request.is("patch", "configmaps") || request.is("delete", "configmaps"),
        Fault::status(500, "InternalError"),
    );
    let mut component = scenario.component(NAME);
    component["shadow"] = json!({"maxChanged": "100%", "timeout": "8s"});
    let host = scenario.host(
        &[component],
        args![
            "--kubeconfig",
            proxy.kubeconfig(),
            "--sync-timeout=3s",
            "--probation=0s"
        ],
    );
    host.ready().await;
    let held = wait_for_hold(&host, NAME, &push(&scenario, "wrong")).await["held"].take();
    assert!(
        held["inconclusive"][0]["message"]
            .as_str()
            .unwrap()
            .contains("failed on delete"),
        "{held}"
    );
    drop(failure);

    for number in 0..8 {
        scenario
            .tell(&format!("hangs-{number}"), json!({"do": "sleep"}))
            .await;
    }
    eventually("every such key to fail", async || {
        host.status().await["controllers"][0]["failingTotal"] == 8
    })
    .await;
    host.wait_for_revision(NAME, &push(&scenario, "rebuilt"))
        .await;
}
