//! The webapp controller, with the real garbage collector.

use davit_testkit::apply_yaml;
use serde_json::{Value, json};

use super::{apply_sample, read, settle, writes};
use crate::support::{Fault, Host, Proxy, Scenario, args};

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
        && conditions.any(|condition| {
            condition["type"] == type_
                && condition["status"] == status
                && condition["reason"] == reason
                && condition["observedGeneration"] == *generation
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
    // Start the collector only now that the kind is served, so that it knows the kind at once.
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
        .until("hello", |app| says(app, "Ready", "False", "RollingOut"))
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
        assert_eq!(
            child["metadata"]["ownerReferences"][0]["blockOwnerDeletion"],
            true
        );
    }

    let generation = &deployment["metadata"]["generation"];
    let status = json!({
        "observedGeneration": generation,
        "replicas": 2,
        "updatedReplicas": 2,
        "readyReplicas": 2,
    });
    deployments
        .merge("hello/status", json!({"status": status}))
        .await;
    apps.until("hello", |app| {
        says(app, "Ready", "True", "RolledOut") && app["status"]["readyReplicas"] == 2
    })
    .await;

    deployments
        .merge(
            "hello",
            json!({"metadata": {"labels": {"team": "a"}}, "spec": {"replicas": 7}}),
        )
        .await;
    let repaired = deployments
        .until("hello", |deployment| deployment["spec"]["replicas"] == 2)
        .await;
    assert_eq!(repaired["metadata"]["labels"]["team"], "a");
    services
        .merge(
            "hello",
            json!({"spec": {"ports": [{"name": "http", "port": 81}]}}),
        )
        .await;
    services
        .until("hello", |current| {
            current["spec"]["ports"] == service["spec"]["ports"]
        })
        .await;
    services.delete("hello").await;
    services
        .until("hello", |current| {
            current.is_object() && current["metadata"]["uid"] != service["metadata"]["uid"]
        })
        .await;

    apps.merge(
        "hello",
        json!({"spec": {"image": "nginx:1.28", "port": 8080}}),
    )
    .await;
    let app = apps
        .until("hello", |app| says(app, "Ready", "False", "RollingOut"))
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
            .all(|request| request.resource() != "webapps")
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
async fn a_taken_name_and_a_refused_child_are_reported_until_they_are_fixed() {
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

    apps.until("hello", |app| says(app, "Reconciled", "False", "NameTaken"))
        .await;
    assert_eq!(scenario.event("NameTaken").await["type"], "Warning");
    assert!(
        writes(&proxy)
            .iter()
            .all(|request| request.resource() == "webapps")
    );
    services.delete("hello").await;
    apps.until("hello", |app| says(app, "Reconciled", "True", "Applied"))
        .await;

    apps.merge("hello", json!({"spec": {"env": {"A=B": "c"}}}))
        .await;
    apps.until("hello", |app| {
        says(app, "Reconciled", "False", "ApplyFailed")
    })
    .await;
    assert!(
        scenario.event("ApplyFailed").await["message"]
            .as_str()
            .unwrap()
            .contains("A=B")
    );
    apps.merge("hello", json!({"spec": {"env": {"A=B": null}}}))
        .await;
    apps.until("hello", |app| says(app, "Reconciled", "True", "Applied"))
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
        .until("hello", |app| says(app, "Reconciled", "True", "Applied"))
        .await;
    settle(&host, 2.0).await;
    let uid = deployments.get("hello").await["metadata"]["uid"].take();

    let is_watch = |request: &crate::support::Seen| request.is("watch", "deployments");
    proxy.freeze(is_watch).await;
    deployments.delete("hello").await;
    let expired = proxy.once(is_watch, Fault::status(410, "Expired"));
    proxy.cut(is_watch).await;
    deployments
        .until("hello", |deployment| {
            deployment.is_object() && deployment["metadata"]["uid"] != uid
        })
        .await;
    expired.hit().await;
    assert!(
        proxy
            .requests(|request| request.is("list", "deployments"))
            .len()
            >= 2
    );
}

#[tokio::test]
async fn a_webapp_outlasts_a_refusal_is_scaled_and_adopts_its_orphans() {
    let Some((scenario, proxy)) = scenario().await else {
        return;
    };
    let (apps, deployments) = (
        scenario.objects("davit.example/v1", "webapps"),
        scenario.objects("apps/v1", "deployments"),
    );
    let refusal = proxy.on(
        |request| request.is("patch", "deployments"),
        Fault::status(422, "Invalid"),
    );
    apply_sample(&scenario, "guests/webapp/samples/webapp.yaml").await;
    let _host = start(&scenario, &proxy);
    apps.until("hello", |app| {
        says(app, "Reconciled", "False", "ApplyFailed")
    })
    .await;
    drop(refusal);
    let app = apps
        .until("hello", |app| says(app, "Reconciled", "True", "Applied"))
        .await;

    apps.merge("hello/scale", json!({"spec": {"replicas": 5}}))
        .await;
    deployments
        .until("hello", |deployment| deployment["spec"]["replicas"] == 5)
        .await;
    deployments
        .merge("hello/status", json!({"status": {"replicas": 4}}))
        .await;
    let status = json!({"replicas": 4, "selector": "davit.example/webapp=hello"});
    apps.until("hello/scale", |scale| scale["status"] == status)
        .await;

    deployments
        .merge("hello", json!({"metadata": {"ownerReferences": null}}))
        .await;
    deployments
        .until("hello", |deployment| {
            deployment["metadata"]["ownerReferences"][0]["uid"] == app["metadata"]["uid"]
        })
        .await;
    assert_eq!(scenario.event("Adopted").await["type"], "Normal");
}
