//! `host diff`.

use axum::response::IntoResponse;
use davit_testkit::apply_yaml;
use http::Method;
use serde_json::json;

use super::{call, listed, order};
use crate::{
    controllers::{apply_sample, read, sample_component},
    support::{Fault, Proxy, Scenario, WebServer, repository, rule},
};

#[tokio::test]
async fn it_shows_changes_and_failing_keys_and_exits_as_kubectl_diff_does() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    for (name, what) in [
        ("quiet", "noop"),
        ("marked", "ok"),
        ("doomed", "delete"),
        ("broken", "panic"),
    ] {
        scenario.tell(name, json!({"do": what})).await;
    }
    // A guest of the first release needs no change.
    let mut component = scenario.component("misbehave");
    component["source"] = json!(repository("tests/released/0.1.0/plugins/misbehave.wasm"));
    let user = scenario.user.kubeconfig();
    scenario.configure(&[component]);
    let of_key = async |name: &str| {
        scenario
            .diff(user, &["--key", &format!("{}/{name}", scenario.namespace)])
            .await
    };
    assert_eq!(of_key("quiet").await.success(), "1 key: no changes.\n");
    let marked = of_key("marked").await;
    assert_eq!(marked.code, Some(1));
    assert!(
        marked
            .stdout
            .contains("\n+    davit.example/synced-by: sha256:"),
        "{marked:#?}"
    );
    let unknown = of_key("misspelt").await;
    assert!(unknown.code == Some(0) && unknown.stderr.contains("no watch queues this key"));

    scenario.configure(&[scenario.component("misbehave")]);
    let all = scenario.diff(user, &[]).await;
    assert_eq!(all.code, Some(2));
    for text in [
        "4 keys: 1 created or updated, 1 deleted, 1 failed.",
        "ConfigMap  v1",
        "+++ /dev/null",
        "told to panic",
    ] {
        assert!(all.stdout.contains(text), "{text} is not in {}", all.stdout);
    }

    let stranger = scenario.cluster.user(&[]).await;
    let refused = scenario.diff(stranger.kubeconfig(), &[]).await;
    assert!(
        refused.code == Some(2) && refused.stderr.contains("cannot list"),
        "{refused:#?}"
    );
    let misnamed = scenario.diff(user, &["--controller=other"]).await;
    assert!(misnamed.code == Some(2) && misnamed.stderr.contains("there are misbehave/main"));
}

#[tokio::test]
async fn conflicts_and_unsent_requests_are_inconclusive_and_no_secret_value_is_shown() {
    let Some(scenario) =
        Scenario::new(&[rule("", "configmaps secrets", "list watch create patch")]).await
    else {
        return;
    };
    let server = WebServer::start(|_| Some("fine".into_response())).await;
    let applied = json!({"kubectl.kubernetes.io/last-applied-configuration": "{old-password}"});
    let secret = json!({"metadata": {"name": "login", "annotations": applied}, "stringData": {"password": "old-password"}});
    scenario.objects("v1", "secrets").create(secret).await;
    let body = json!({"stringData": {"password": "new-password"}});
    let steps = json!([
        {"call": {"verb": "merge", "kind": ["v1", "Secret", "secrets"], "name": "login", "body": body}},
        call("create", "copy", json!({"data": {"url": "db://me:new-password@db"}})),
        {"http": ["GET", server.url("/")]},
    ]);
    order(&scenario, "secrets", steps, None).await;
    order(
        &scenario,
        "posts",
        json!([{"http": ["POST", server.url("/?token=hidden")]}]),
        None,
    )
    .await;
    order(&scenario, "races", json!(["stamp"]), None).await;
    let mut component = scenario.component("exercise");
    component["config"] = json!({"secrets": true, "hosts": [server.address.to_string()]});
    scenario.configure(&[component]);
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let conflicts = proxy.on(
        |request| request.is("patch", "configmaps"),
        Fault::status(409, "Conflict"),
    );

    let answer = scenario.diff(proxy.kubeconfig(), &["-o=json"]).await;
    let found = answer.json();
    assert_eq!(
        listed(&found["changes"]),
        ["create ConfigMap copy", "update Secret login"]
    );
    for hidden in [
        "-password",
        "b2xkLXBhc3N3b3Jk",
        "bmV3LXBhc3N3b3Jk",
        "hidden",
    ] {
        assert!(
            !(answer.stdout.contains(hidden) || answer.stderr.contains(hidden)),
            "{answer:#?}"
        );
    }
    assert!(
        found["changes"][1]["diff"]
            .as_str()
            .unwrap()
            .contains("*** (after)")
    );
    let why = |position: usize| found["inconclusive"][position]["message"].as_str().unwrap();
    assert!(
        why(0).starts_with("POST http://") && why(1).contains("each of 3 tries"),
        "{found:#}"
    );
    assert_eq!((answer.code, conflicts.hits()), (Some(2), 3));
    assert_eq!(
        (server.count(Method::GET), server.count(Method::POST)),
        (1, 0)
    );
}

/// The tests of `mirror` and of the Python guest check theirs.
#[tokio::test]
async fn shipped_guests_have_an_empty_diff_on_a_cluster_that_they_have_settled() {
    let Some(scenario) = Scenario::new(&[rule("*", "*", "*")]).await else {
        return;
    };
    let (client, target) = (
        scenario.cluster.client(),
        scenario.cluster.namespace().await,
    );
    apply_yaml(&client, &read("guests/webapp/crd.yaml"))
        .await
        .unwrap();
    for sample in [
        "guests/webapp/samples/webapp.yaml",
        "guests/reloader/samples/deployment.yaml",
        "examples/labeler/samples/configmap.yaml",
    ] {
        apply_sample(&scenario, sample).await;
    }
    let metadata = json!({"name": "shared", "annotations": {"davit.example/replicate-to": target}});
    let secrets = scenario.objects("v1", "secrets");
    secrets
        .create(json!({"metadata": metadata, "stringData": {"password": "hunter22"}}))
        .await;
    let mut rotator = sample_component(&scenario, "guests/rotator", "rotator");
    rotator["config"]["namespace"] = scenario.namespace.as_str().into();
    let mut replicator = scenario.component("replicator");
    replicator["namespaces"] = json!([scenario.namespace, target]);
    let mut components =
        Vec::from(["labeler", "reloader", "webapp"].map(|name| scenario.component(name)));
    components.extend([rotator, replicator]);

    scenario.configure(&components);
    let unsettled = scenario
        .diff(scenario.user.kubeconfig(), &["-o=json"])
        .await
        .json();
    let changes = unsettled["changes"].as_array().unwrap();
    for component in &components {
        let is_its = |change: &serde_json::Value| {
            change["controller"]
                .as_str()
                .unwrap()
                .starts_with(component["name"].as_str().unwrap())
        };
        assert!(
            changes.iter().any(is_its),
            "{component} has nothing to do: {unsettled:#}"
        );
    }
    let _host = scenario.host(&components, [""; 0]);
    scenario.assert_empty_diff().await;
}
