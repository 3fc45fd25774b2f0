//! The webapp controller, with the real garbage collector.

use davit_testkit::apply_yaml;
use serde_json::{Value, json};

use super::{apply_sample, read, settle, writes};
use crate::support::{Host, Proxy, Scenario, args};

async fn scenario() -> Option<(Scenario, Proxy)> {
    let scenario = Scenario::with_generated_rbac().await?;
    apply_yaml(&scenario.cluster.client(), &read("guests/webapp/crd.yaml"))
        .await
        .unwrap();
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    Some((scenario, proxy))
}

fn start(scenario: &Scenario, proxy: &Proxy) -> Host {
    scenario.host(
        &[scenario.component("webapp")],
        args!["--kubeconfig", proxy.kubeconfig()],
    )
}

/// Whether the condition has this status and reason, for the current generation.
fn says(app: &Value, type_: &str, status: &str, reason: &str) -> bool {
    let generation = &app["metadata"]["generation"];
    let mut conditions = app["status"]["conditions"].as_array().into_iter().flatten();
    app["status"]["observedGeneration"] == *generation
        && conditions.any(|it| {
            it["type"] == type_
                && it["status"] == status
                && it["reason"] == reason
                && it["observedGeneration"] == *generation
        })
}

fn image(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]["image"]
}

#[tokio::test]
async fn children_are_made_repaired_reported_on_and_collected() {
    let Some((scenario, proxy)) = scenario().await else {
        return;
    };
    apply_sample(&scenario, "guests/webapp/samples/webapp.yaml").await;
    // Now that the kind is served, so that the collector knows it from its start.
    let Some(_) = scenario.cluster.with_garbage_collector() else {
        return;
    };
    let apps = scenario.objects("davit.example/v1", "webapps");
    let (deployments, services) = (
        scenario.objects("apps/v1", "deployments"),
        scenario.objects("v1", "services"),
    );
    let host = start(&scenario, &proxy);

    let app = apps
        .until("hello", |it| says(it, "Ready", "False", "RollingOut"))
        .await;
    assert!(says(&app, "Reconciled", "True", "Applied"), "{app}");
    let (deployment, service) = (deployments.get("hello").await, services.get("hello").await);
    assert_eq!(
        (image(&deployment), &deployment["spec"]["replicas"]),
        (&json!("nginx:1.27"), &json!(2))
    );
    for child in [&deployment, &service] {
        assert_eq!(
            child["metadata"]["ownerReferences"][0]["uid"],
            app["metadata"]["uid"]
        );
    }

    let generation = &deployment["metadata"]["generation"];
    let status = json!({"observedGeneration": generation, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2});
    deployments
        .merge("hello/status", json!({"status": status}))
        .await;
    apps.until("hello", |it| {
        says(it, "Ready", "True", "RolledOut") && it["status"]["readyReplicas"] == 2
    })
    .await;

    deployments
        .merge(
            "hello",
            json!({"metadata": {"labels": {"team": "a"}}, "spec": {"replicas": 7}}),
        )
        .await;
    let repaired = deployments
        .until("hello", |it| it["spec"]["replicas"] == 2)
        .await;
    assert_eq!(repaired["metadata"]["labels"]["team"], "a");
    services
        .merge(
            "hello",
            json!({"spec": {"ports": [{"name": "http", "port": 81}]}}),
        )
        .await;
    services
        .until("hello", |it| {
            it["spec"]["ports"] == service["spec"]["ports"]
        })
        .await;
    services.delete("hello").await;
    services
        .until("hello", |it| {
            it.is_object() && it["metadata"]["uid"] != service["metadata"]["uid"]
        })
        .await;

    apps.merge(
        "hello",
        json!({"spec": {"image": "nginx:1.28", "port": 8080}}),
    )
    .await;
    let app = apps
        .until("hello", |it| says(it, "Ready", "False", "RollingOut"))
        .await;
    assert_eq!(image(&deployments.get("hello").await), "nginx:1.28");
    let ports = json!([{"name": "http", "port": 8080, "targetPort": 8080, "protocol": "TCP"}]);
    assert_eq!(services.get("hello").await["spec"]["ports"], ports);

    assert!(host.stop().await.success());
    let (before, deployment) = (writes(&proxy).len(), deployments.get("hello").await);
    let host = start(&scenario, &proxy);
    settle(&host, 1.0).await;
    assert!(
        writes(&proxy)[before..]
            .iter()
            .all(|it| it.resource() != "webapps")
    );
    assert_eq!(
        (apps.get("hello").await, deployments.get("hello").await),
        (app, deployment)
    );

    apps.delete("hello").await;
    deployments.until("hello", Value::is_null).await;
    services.until("hello", Value::is_null).await;
}

#[tokio::test]
async fn a_taken_name_and_a_refused_child_are_reported_until_they_are_mended() {
    let Some((scenario, proxy)) = scenario().await else {
        return;
    };
    let (apps, services) = (
        scenario.objects("davit.example/v1", "webapps"),
        scenario.objects("v1", "services"),
    );
    services
        .create(json!({"metadata": {"name": "hello"}, "spec": {"ports": [{"port": 1}]}}))
        .await;
    apply_sample(&scenario, "guests/webapp/samples/webapp.yaml").await;
    let _host = start(&scenario, &proxy);

    apps.until("hello", |it| says(it, "Reconciled", "False", "NameTaken"))
        .await;
    assert_eq!(scenario.event("NameTaken").await["type"], "Warning");
    assert!(writes(&proxy).iter().all(|it| it.resource() == "webapps"));
    services.delete("hello").await;
    apps.until("hello", |it| says(it, "Reconciled", "True", "Applied"))
        .await;

    apps.merge("hello", json!({"spec": {"env": {"A=B": "c"}}}))
        .await;
    apps.until("hello", |it| says(it, "Reconciled", "False", "ApplyFailed"))
        .await;
    assert!(
        scenario.event("ApplyFailed").await["message"]
            .as_str()
            .unwrap()
            .contains("A=B")
    );
    apps.merge("hello", json!({"spec": {"env": {"A=B": null}}}))
        .await;
    apps.until("hello", |it| says(it, "Reconciled", "True", "Applied"))
        .await;
}

#[tokio::test]
async fn a_child_that_is_deleted_while_its_watch_is_down_is_made_again_after_the_relist() {
    let Some((scenario, proxy)) = scenario().await else {
        return;
    };
    apply_sample(&scenario, "guests/webapp/samples/webapp.yaml").await;
    let (host, deployments) = (
        start(&scenario, &proxy),
        scenario.objects("apps/v1", "deployments"),
    );
    scenario
        .objects("davit.example/v1", "webapps")
        .until("hello", |it| says(it, "Reconciled", "True", "Applied"))
        .await;
    settle(&host, 2.0).await;
    let uid = deployments.get("hello").await["metadata"]["uid"].take();

    let is_watch = |it: &crate::support::Seen| it.is("watch", "deployments");
    proxy.freeze(is_watch).await;
    deployments.delete("hello").await;
    let expired = proxy.once(is_watch, crate::support::Fault::status(410, "Expired"));
    proxy.cut(is_watch).await;
    deployments
        .until("hello", |it| it.is_object() && it["metadata"]["uid"] != uid)
        .await;
    expired.hit().await;
    assert!(proxy.requests(|it| it.is("list", "deployments")).len() >= 2);
}
