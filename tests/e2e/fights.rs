//! Two writers that want different values in one field.

use std::time::Duration;

use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::support::{SYNCED_BY, Scenario, another_build, args};

async fn report(scenario: &Scenario) -> String {
    let event = scenario.event("WriteFight").await;
    event["message"].as_str().unwrap().into()
}

#[tokio::test]
async fn two_components_that_fight_over_a_field_are_throttled_and_named() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.put("rival.wasm", another_build("misbehave", "b"));
    let components = ["misbehave", "rival"].map(|name| scenario.component(name));
    let host = scenario.host(&components, args!["--hot-loop-threshold", "4"]);
    host.ready().await;
    scenario.tell("a", json!({"do": "ok"})).await;

    let report = report(&scenario).await;
    let field = format!("keeps reverting metadata.annotations.{SYNCED_BY} of ConfigMap");
    for part in ["misbehave/main", "rival/main", &field] {
        assert!(report.contains(part), "{report}");
    }
    host.wait_for_log(&["WARN", "in a fight", &field]).await;
    let patches = async || {
        let labels = [("method", "PATCH")];
        let count = host.metric("rest_client_requests_total", &labels).await;
        count.unwrap()
    };
    let before = patches().await;
    // The time over which the rate is measured.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(patches().await - before < 20.0);
}

#[tokio::test]
async fn a_fight_with_another_program_names_its_field_manager() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let _host = scenario.misbehave(args!["--hot-loop-threshold", "3"]).await;
    scenario.tell("a", json!({"do": "ok"})).await;
    let revert = async {
        let options = PatchParams {
            field_manager: Some("painter".into()),
            ..PatchParams::default()
        };
        let patch = Patch::Merge(json!({"metadata": {"annotations": {SYNCED_BY: "nobody"}}}));
        let (config_maps, revision) = (scenario.config_maps(), scenario.revision("misbehave"));
        loop {
            scenario.wait_synced_by("a", &revision).await;
            config_maps.patch("a", &options, &patch).await.unwrap();
        }
    };
    let report = tokio::select! {
        report = report(&scenario) => report,
        () = revert => unreachable!(),
    };
    let expected = r#"the field manager "painter" keeps reverting"#;
    assert!(report.contains(expected), "{report}");
}
