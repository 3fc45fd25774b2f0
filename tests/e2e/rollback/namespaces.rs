//! Rollouts of a component that has lost one of its namespaces.

use serde_json::json;

use super::{Rollout, wait_until_idle};
use crate::support::{Fault, Proxy, Scenario, eventually, rule, wat_guests::WatGuest};

#[tokio::test]
async fn a_forbidden_namespace_neither_looks_deleted_nor_holds_up_probation() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let (cluster, lost) = (scenario.cluster, scenario.cluster.namespace().await);
    let metadata = json!({"name": "there", "labels": {"davit.example/misbehave": "true"}});
    let order = json!({"metadata": metadata, "data": {"do": "ok"}});
    let in_lost = format!("/api/v1/namespaces/{lost}/configmaps");
    cluster.create(&in_lost, order).await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let flags = [
        "--probation=1s",
        "--kubeconfig",
        proxy.kubeconfig().to_str().unwrap(),
    ];
    let settings = json!({"namespaces": [scenario.namespace, lost]});
    let rollout = Rollout::configured(scenario, "ok", settings, &flags).await;
    let host = &rollout.host;
    wait_until_idle(host).await;

    let prefix = in_lost.clone();
    let _forbidden = proxy.on(
        move |seen| seen.path.starts_with(&prefix),
        Fault::status(403, "Forbidden"),
    );
    proxy.cut(|seen| seen.path == in_lost).await;
    host.wait_for_trouble("misbehave", "running", &["cannot list", &lost])
        .await;
    let revision = rollout.put("b");
    host.wait_for_log(&["the sync failed", "/there", "forbidden to list"])
        .await;
    host.wait_for_log(&["passed probation", &revision]).await;
    assert_eq!(host.metric("davit_informer_objects", &[]).await, Some(2.0));
    assert_eq!(rollout.changes("rolledBack").await, Some(0.0));
}

#[tokio::test]
async fn new_code_that_may_not_list_in_a_working_namespace_waits_for_that_right() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let (other, secrets) = (
        scenario.cluster.namespace().await,
        [rule("", "secrets", "list watch")],
    );
    scenario
        .user
        .grant(Some(&scenario.namespace), &secrets)
        .await;
    scenario.put(
        "guest.wasm",
        WatGuest::watching("", "ConfigMap", "configmaps").build(),
    );
    let mut component = scenario.component("guest");
    component["namespaces"] = json!([scenario.namespace, other]);
    let host = scenario.host(&[component], [""; 0]);
    host.ready().await;
    let first = scenario.revision("guest");

    scenario.put(
        "guest.wasm",
        WatGuest::watching("", "Secret", "secrets").build(),
    );
    eventually("three lists to be forbidden", async || {
        host.metric("rest_client_requests_total", &[("code", "403")])
            .await
            >= Some(3.0)
    })
    .await;
    host.wait_for_trouble("guest", "running", &["candidate", "cannot list secrets"])
        .await;
    assert_eq!(host.component("guest").await["revision"], first);
    scenario.user.grant(Some(&other), &secrets).await;
    host.wait_for_revision("guest", &scenario.revision("guest"))
        .await;
}
