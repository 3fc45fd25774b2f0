//! The operator's `grants`, with hosts whose RBAC would allow more.

use serde_json::{Value, json};

use crate::support::{Host, Proxy, Scenario, args, eventually, wat_guests::WatGuest};

fn misbehave_with(scenario: &Scenario, verbs: &[&str]) -> Value {
    let mut component = scenario.component("misbehave");
    component["grants"] = json!([{"resource": "configmaps", "verbs": verbs}]);
    component
}

async fn serving(scenario: &Scenario, host: &Host, object: &str) {
    scenario.tell(object, json!({"do": "ok"})).await;
    host.ready().await;
    scenario
        .wait_synced_by(object, &scenario.revision("misbehave"))
        .await;
}

#[tokio::test]
async fn a_candidate_that_asks_for_more_is_refused_before_it_reaches_the_cluster() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let component = misbehave_with(&scenario, &["list", "watch", "patch", "delete"]);
    let host = scenario.host(&[component], args!["--kubeconfig", proxy.kubeconfig()]);
    serving(&scenario, &host, "before").await;
    let revision = scenario.revision("misbehave");

    scenario.put(
        "misbehave.wasm",
        WatGuest::watching("", "Secret", "secrets").build(),
    );
    let line = r#"add {"resource":"secrets","verbs":["list","watch"]}"#;
    let status = host.wait_for_trouble("misbehave", "running", &[line]).await;
    assert_eq!(
        (&status["revision"], &status["history"][0]["cause"]),
        (&json!(revision), &json!("grants"))
    );
    scenario.tell("after", json!({"do": "ok"})).await;
    scenario.wait_synced_by("after", &revision).await;
    assert_eq!(
        proxy
            .requests(|request| request.resource() == "secrets")
            .len(),
        0
    );
}

#[tokio::test]
async fn code_whose_grant_is_taken_away_stops_until_it_is_given_back() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    serving(&scenario, &host, "before").await;

    scenario.configure(&[misbehave_with(&scenario, &["list", "watch"])]);
    let status = host
        .wait_for_trouble("misbehave", "failed", &[r#""verbs":["patch","delete"]"#])
        .await;
    assert_eq!(status["revision"], Value::Null);
    eventually("its watch to end", async || {
        proxy.open(|request| request.is("watch", "configmaps")) == 0
    })
    .await;
    assert_ne!(host.probe("/readyz").await.status, 200);
    scenario.tell("meanwhile", json!({"do": "ok"})).await;

    scenario.configure(&[misbehave_with(&scenario, &["*"])]);
    serving(&scenario, &host, "after").await;
    scenario
        .wait_synced_by("meanwhile", &scenario.revision("misbehave"))
        .await;
}

#[tokio::test]
async fn a_host_whose_only_component_is_not_granted_exits_with_the_line_to_add() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.host(&[misbehave_with(&scenario, &["get"])], [""; 0]);
    assert_eq!(host.wait().await.code(), Some(1));
    assert!(
        host.log()
            .replace('\\', "")
            .contains(r#"{"resource":"configmaps","verbs":["list","watch","patch","delete"]}"#)
    );
}
