//! A component that is forbidden to list in one of its namespaces.

use serde_json::json;

use super::{Exercise, assert_refused};
use crate::support::{Scenario, rule};

#[tokio::test]
async fn a_component_starts_without_a_forbidden_namespace_and_reads_that_touch_it_fail() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let (kept, lost) = (
        scenario.namespace.clone(),
        scenario.cluster.namespace().await,
    );
    let rules = [rule("", "configmaps", "list watch")];
    scenario.user.grant(Some(&kept), &rules).await;
    let exercise = Exercise::start_in(scenario, json!({"namespaces": [kept, lost]}), &[]).await;
    let host = &exercise.host;
    host.wait_for_trouble("exercise", "running", &["cannot list", &lost, "RBAC"])
        .await;

    let steps = json!([
        {"get": ["inputs", "absent"]},
        {"rawList": ["inputs", [["namespace", kept]]]},
        {"rawList": ["inputs", [["namespace", lost]]]},
        {"rawList": ["inputs", []]},
        {"rawList": ["inputs", [["index", "colour"], ["indexValue", "red"]]]},
    ]);
    let results = exercise.run("reader", steps).await;
    let results = results.as_array().unwrap();
    assert!(
        results[..2].iter().all(|result| result["error"].is_null()),
        "{results:?}"
    );
    for result in &results[2..] {
        assert_refused(result, "Unavailable", &lost);
    }

    exercise.scenario.user.grant(Some(&lost), &rules).await;
    exercise
        .until("reader", |results| {
            let mut results = results.as_array().unwrap().iter();
            results.all(|result| result["error"].is_null())
        })
        .await;
}
