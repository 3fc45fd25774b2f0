//! The reloader.

use serde_json::{Value, json};

use super::{apply_sample, settle, syncs, writes};
use crate::support::{Proxy, Scenario, another_build, args, eventually, revision};

fn record(workload: &Value) -> &Value {
    &workload["metadata"]["annotations"]["davit.example/reloader-seen"]
}

fn rolled_at(workload: &Value) -> &Value {
    &workload["spec"]["template"]["metadata"]["annotations"]["davit.example/reloaded-at"]
}

#[tokio::test]
async fn a_deployment_rolls_once_for_each_change_and_never_for_a_start_or_a_swap() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let (deployments, config_maps) = (
        scenario.objects("apps/v1", "deployments"),
        scenario.objects("v1", "configmaps"),
    );
    apply_sample(&scenario, "guests/reloader/samples/deployment.yaml").await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let start = || {
        scenario.host(
            &[scenario.component("reloader")],
            args!["--kubeconfig", proxy.kubeconfig()],
        )
    };
    let host = start();
    let recorded = deployments
        .until("web", |deployment| record(deployment).is_string())
        .await;
    assert!(rolled_at(&recorded).is_null());

    config_maps
        .merge(
            "settings",
            json!({"metadata": {"labels": {"no": "content"}}}),
        )
        .await;
    config_maps
        .create(json!({"metadata": {"name": "unused"}, "data": {"a": "b"}}))
        .await;
    config_maps
        .merge("settings", json!({"data": {"GREETING": "hi"}}))
        .await;
    let rolled = deployments
        .until("web", |deployment| rolled_at(deployment).is_string())
        .await;
    assert!(
        scenario.event("Reloaded").await["message"]
            .as_str()
            .unwrap()
            .contains("settings")
    );

    assert!(host.stop().await.success());
    let host = start();
    settle(&host, 1.0).await;
    let (before, next) = (syncs(&host).await, another_build("reloader", "next"));
    scenario.put("reloader.wasm", &next);
    eventually("the swap", async || {
        host.component("reloader").await["revision"] == revision(&next)
    })
    .await;
    settle(&host, before + 1.0).await;
    assert_eq!(deployments.get("web").await, rolled);
    assert_eq!(writes(&proxy).len(), 2);

    assert!(host.stop().await.success());
    config_maps
        .merge(
            "settings",
            json!({"data": {"GREETING": "while the host was down"}}),
        )
        .await;
    let host = start();
    deployments
        .until("web", |deployment| {
            rolled_at(deployment) != rolled_at(&rolled)
        })
        .await;
    settle(&host, 2.0).await;
    assert_eq!(writes(&proxy).len(), 3);
}

#[tokio::test]
async fn a_stateful_set_rolls_for_the_key_of_a_secret_that_it_uses_and_for_no_other() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let (sets, secrets) = (
        scenario.objects("apps/v1", "statefulsets"),
        scenario.objects("v1", "secrets"),
    );
    secrets
        .create(json!({"metadata": {"name": "login"}, "stringData": {"used": "1", "other": "1"}}))
        .await;
    scenario.put("key", "sixteen bytes, and a few");
    let mut component = scenario.component("reloader");
    component["config"] = json!({"hashKeySecret": "key"});
    component["secrets"] = json!({"key": scenario.path("key")});
    let host = scenario.host(&[component], [""; 0]);
    host.ready().await;

    let env =
        json!([{"name": "USED", "valueFrom": {"secretKeyRef": {"name": "login", "key": "used"}}}]);
    let pod = json!({
        "metadata": {"labels": {"app": "db"}},
        "spec": {"containers": [{"name": "db", "image": "db", "env": env}]},
    });
    let metadata = json!({"name": "db", "labels": {"davit.example/reload": "true"}});
    sets.create(json!({
        "metadata": metadata,
        "spec": {"selector": {"matchLabels": {"app": "db"}}, "template": pod},
    }))
    .await;
    let recorded = sets
        .until("db", |set| {
            record(set)
                .as_str()
                .is_some_and(|hashes| hashes.contains("key-"))
        })
        .await;
    settle(&host, 2.0).await;

    let before = syncs(&host).await;
    secrets
        .merge("login", json!({"stringData": {"other": "2"}}))
        .await;
    settle(&host, before + 1.0).await;
    assert_eq!(sets.get("db").await, recorded);
    secrets
        .merge("login", json!({"stringData": {"used": "2"}}))
        .await;
    assert_eq!(
        sets.until("db", |set| rolled_at(set).is_string()).await["metadata"]["generation"],
        2
    );
}

#[tokio::test]
async fn a_roll_that_a_replace_cancels_while_the_host_is_down_is_begun_again() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let deployments = scenario.objects("apps/v1", "deployments");
    apply_sample(&scenario, "guests/reloader/samples/deployment.yaml").await;
    let start = || scenario.host(&[scenario.component("reloader")], [""; 0]);
    let host = start();
    deployments
        .until("web", |deployment| record(deployment).is_string())
        .await;
    let config_maps = scenario.objects("v1", "configmaps");
    config_maps
        .merge("settings", json!({"data": {"GREETING": "hi"}}))
        .await;
    deployments
        .until("web", |deployment| rolled_at(deployment).is_string())
        .await;
    assert!(host.stop().await.success());

    let rolling = json!({"status": {"replicas": 2, "updatedReplicas": 1}});
    deployments.merge("web/status", rolling).await;
    let unmarked = json!({
        "metadata": {"annotations": null, "labels": {"davit.example/reloader-checksum": null}},
        "spec": {"template": {"metadata": {"annotations": null}}},
    });
    deployments.merge("web", unmarked).await;
    let _host = start();
    let recorded = deployments
        .until("web", |deployment| record(deployment).is_string())
        .await;
    assert!(rolled_at(&recorded).is_string(), "{recorded}");
}
