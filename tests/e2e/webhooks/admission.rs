//! What a client of the API server sees of admission webhooks.

use http::Method;
use serde_json::json;

use super::{Rig, assert_refused, order, stamp_of};
use crate::support::{Scenario, eventually};

const OBEY: (&str, &str) = ("webhook", "/validate/misbehave/obey");

#[tokio::test]
async fn objects_are_changed_denied_and_warned_of_and_the_metrics_count_that() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig.admitting("a", &[rig.misbehave(json!({}))], &[]).await;
    let (all, revision) = (rig.config_maps(), rig.scenario.revision("misbehave"));

    let created = rig
        .send(Method::POST, &all, &order("kept", json!({"admit": "warn"})))
        .await;
    assert_eq!(stamp_of(&created), Some(revision), "{created:?}");
    assert!(
        created.headers["warning"]
            .to_str()
            .unwrap()
            .contains("told to warn")
    );
    let edit = json!({"data": {"admit": "deny"}});
    assert_refused(
        &rig.send(Method::PATCH, &format!("{all}/kept"), &edit).await,
        403,
        "told to deny",
    );

    let mut generated = order("", json!({}));
    generated["metadata"]["generateName"] = "made-".into();
    assert!(stamp_of(&rig.send(Method::POST, &all, &generated).await).is_some());
    let unselected = json!({"metadata": {"name": "plain"}, "data": {"admit": "deny"}});
    let unselected = rig.send(Method::POST, &all, &unselected).await;
    assert_eq!((unselected.status, stamp_of(&unselected)), (201, None));

    assert_refused(
        &rig.dry_run(json!({"admit": "panic"})).await,
        500,
        "told to panic",
    );
    assert_eq!(rig.dry_run(json!({})).await.status, 201);

    let requests = async |code| {
        host.metric(
            "controller_runtime_webhook_requests_total",
            &[OBEY, ("code", code)],
        )
        .await
    };
    assert!(requests("200").await >= Some(4.0));
    assert_eq!(requests("500").await, Some(1.0));
    assert_eq!(
        host.metric("controller_runtime_webhook_panics_total", &[])
            .await,
        Some(1.0)
    );
    assert_eq!(
        host.metric("controller_runtime_webhook_requests_in_flight", &[OBEY])
            .await,
        Some(0.0)
    );
    assert!(
        host.metric("controller_runtime_webhook_latency_seconds_count", &[OBEY])
            .await
            >= Some(5.0)
    );
    assert_eq!(
        host.component("misbehave").await["webhooks"][1]["path"],
        OBEY.1
    );
}

#[tokio::test]
async fn under_the_policy_ignore_a_trap_or_a_missed_deadline_admits_and_a_denial_holds() {
    let Some(rig) = Rig::new().await else { return };
    let component = rig.misbehave(json!({"failurePolicy": "Ignore", "timeoutSeconds": 3}));
    let host = rig.admitting("a", &[component], &[]).await;
    for what in ["panic", "spin"] {
        assert_eq!(
            rig.dry_run(json!({"admit": what})).await.status,
            201,
            "{what}"
        );
    }
    eventually("the spinning call to be stopped", async || {
        host.metric("controller_runtime_webhook_requests_in_flight", &[])
            .await
            == Some(0.0)
    })
    .await;
    eventually("a denial", async || {
        rig.dry_run(json!({"admit": "deny"})).await.status == 403
    })
    .await;
}

#[tokio::test]
async fn a_webhook_reads_the_cache_and_the_cluster_but_never_writes() {
    let Some(rig) = Rig::new().await else { return };
    let other = json!({"metadata": {"name": "other"}, "data": {"a": "b"}});
    let objects = rig.scenario.objects("v1", "configmaps");
    objects.create(other).await;
    let _host = rig
        .admitting("a", &[rig.misbehave(json!({"reads": true}))], &[])
        .await;

    let read = async |name| rig.dry_run(json!({"admit": "read", "other": name})).await;
    assert_refused(&read("other").await, 403, "cached: true, live: true");
    assert_refused(&read("absent").await, 403, "cached: false, live: false");
    // The component's controller may patch ConfigMaps.
    assert_refused(
        &rig.dry_run(json!({"admit": "write", "other": "other"}))
            .await,
        500,
        "webhook",
    );
    assert_eq!(objects.get("other").await["data"], json!({"a": "b"}));
}

#[tokio::test]
async fn selectors_and_conditions_are_registered_and_a_bad_one_holds_up_no_other_component() {
    let Some(rig) = Rig::new().await else { return };
    let config =
        json!({"matchCondition": "request.name != 'spared'", "namespaceLabels": "!exempt"});
    let mut broken = rig.misbehave(json!({"matchCondition": "1 +"}));
    broken["name"] = "broken".into();
    let host = rig
        .admitting("a", &[rig.misbehave(config), broken], &[])
        .await;
    host.wait_for_trouble(
        "broken",
        "running",
        &["the API server refuses its webhooks"],
    )
    .await;

    let spared = order("spared", json!({"admit": "deny"}));
    assert_eq!(
        rig.send(Method::POST, &rig.config_maps(), &spared)
            .await
            .status,
        201
    );
    let namespace = format!("/api/v1/namespaces/{}", rig.scenario.namespace);
    rig.send(
        Method::PATCH,
        &namespace,
        &json!({"metadata": {"labels": {"exempt": ""}}}),
    )
    .await;
    eventually("the namespace to be exempt", async || {
        rig.dry_run(json!({"admit": "deny"})).await.status == 201
    })
    .await;
}

#[tokio::test]
async fn a_webhook_needs_its_verb_in_the_grants_and_gets_only_its_namespaces() {
    let Some(rig) = Rig::new().await else { return };
    let mut component = rig.misbehave(json!({}));
    component["grants"] = json!([{"resource": "configmaps", "verbs": ["*"]}]);
    rig.scenario.configure(std::slice::from_ref(&component));
    let config = rig.scenario.path("config.yaml");
    let check = rig.command("check", ["--offline", "--config", config.to_str().unwrap()]);
    assert!(
        check.code == Some(1)
            && check.stdout.contains("mutate")
            && check.stdout.contains("validate"),
        "{check:#?}"
    );

    component["grants"] = json!([{"resource": "configmaps", "verbs": ["*", "mutate", "validate"]}]);
    let _host = rig.admitting("a", &[component], &[]).await;
    let elsewhere = format!(
        "/api/v1/namespaces/{}/configmaps",
        rig.scenario.cluster.namespace().await
    );
    let reply = rig
        .send(
            Method::POST,
            &elsewhere,
            &order("free", json!({"admit": "deny"})),
        )
        .await;
    assert_eq!((reply.status, stamp_of(&reply)), (201, None));
    let selector = &rig.configuration("validating").await["webhooks"][0]["namespaceSelector"];
    assert_eq!(
        selector["matchExpressions"][0]["values"],
        json!([rig.scenario.namespace])
    );
}

#[tokio::test]
async fn each_controller_has_its_own_workers_and_can_be_paused_alone() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let mut component = scenario.component("misbehave");
    component["config"] = json!({"second": true});
    component["workers"] = 2.into();
    component["controllers"] = json!({"main": {"paused": true}, "second": {"workers": 7}});
    scenario.tell("waiting", json!({"do": "ok"})).await;
    let metadata = json!({"name": "served", "labels": {"davit.example/misbehave-second": ""}});
    scenario
        .objects("v1", "configmaps")
        .create(json!({"metadata": metadata, "data": {"do": "ok"}}))
        .await;
    let host = scenario.host(std::slice::from_ref(&component), [""; 0]);

    let revision = scenario.revision("misbehave");
    scenario.wait_synced_by("served", &revision).await;
    assert_eq!(scenario.synced_by("waiting").await, None);

    component["controllers"]["main"] = json!({});
    scenario.configure(&[component]);
    scenario.wait_synced_by("waiting", &revision).await;
    for (controller, workers) in [("misbehave/main", 2.0), ("misbehave/second", 7.0)] {
        let labels = [("controller", controller)];
        assert_eq!(
            host.metric("controller_runtime_max_concurrent_reconciles", &labels)
                .await,
            Some(workers)
        );
    }
}
