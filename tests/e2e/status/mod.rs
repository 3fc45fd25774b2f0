//! Why a key or a component is stuck: in `/status`, on the page and from `host status`.

mod command;
mod crowd;
mod page;
mod truth;

use serde_json::{Value, json};

use crate::support::{Host, Scenario, eventually};

/// Waits until the first controller's entry in `/status` satisfies `condition`, and returns it.
async fn controller(host: &Host, condition: impl Fn(&Value) -> bool) -> Value {
    eventually("the controller's status", async || {
        let controller = host.status().await["controllers"][0].take();
        if condition(&controller) {
            Ok(controller)
        } else {
            Err(controller)
        }
    })
    .await
}

#[tokio::test]
async fn status_tells_which_keys_fail_hang_and_recover() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.misbehave(["--sync-timeout=1h"]).await;
    for what in ["fail", "nonsense", "panic", "sleep", "noop", "wait"] {
        scenario.tell(what, json!({"do": what})).await;
    }
    let key = |name: &str| json!(format!("{}/{name}", scenario.namespace));
    let entry = |list: &Value, name| {
        list.as_array()
            .unwrap()
            .iter()
            .find(|item| item["key"] == key(name))
            .cloned()
    };
    let shown = controller(&host, |shown| {
        let retried = entry(&shown["failing"], "fail")
            .is_some_and(|failing| failing["attempts"].as_u64() > Some(2));
        retried && shown["failingTotal"] == 4 && entry(&shown["inFlight"], "sleep").is_some()
    })
    .await;
    assert_eq!(
        [&shown["name"], &shown["component"]],
        ["misbehave/main", "misbehave"]
    );
    for (name, kind, error, is_retried) in [
        ("fail", "error", "told to fail", true),
        ("panic", "panic", "told to panic", true),
        ("wait", "requeue", "told to wait", true),
        ("nonsense", "terminal", "does not know", false),
    ] {
        let failing = entry(&shown["failing"], name).unwrap();
        assert!(
            failing["kind"] == kind && failing["lastError"].as_str().unwrap().contains(error),
            "{failing}"
        );
        assert_eq!(
            failing["retryInSeconds"].is_number(),
            is_retried,
            "{failing}"
        );
    }
    assert!(
        shown["errorsPerSecond"].as_f64() > Some(0.0) && shown["meanSyncSeconds"].is_number(),
        "{shown}"
    );

    scenario.tell("fail", json!({"do": "panic"})).await;
    controller(&host, |shown| {
        entry(&shown["failing"], "fail").is_some_and(|failing| failing["cause"] == "updated")
    })
    .await;
    let informers = host.status().await["informers"].take();
    let name = format!(
        "configmaps/v1 in {} labelled davit.example/misbehave",
        scenario.namespace
    );
    let contact = informers[0]["lastContactSeconds"].as_f64().unwrap();
    let expected = json!({
        "name": name,
        "objects": 6,
        "memoryBytes": informers[0]["memoryBytes"].as_u64().unwrap(),
        "synced": true,
        "lastContactSeconds": contact,
        "problem": null,
    });
    assert_eq!(informers, json!([expected]));

    for name in ["fail", "wait"] {
        scenario.tell(name, json!({"do": "noop"})).await;
    }
    scenario
        .config_maps()
        .delete("nonsense", &Default::default())
        .await
        .unwrap();
    let shown = controller(&host, |shown| shown["failingTotal"] == 1).await;
    assert_eq!(shown["failing"][0]["key"], key("panic"));
}

#[tokio::test]
async fn a_removed_components_controller_and_informer_leave_the_status() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.misbehave([""; 0]).await;
    controller(&host, Value::is_object).await;
    scenario.configure(&[]);
    eventually("its controller and informer to go", async || {
        let status = host.status().await;
        if status["controllers"] == json!([]) && status["informers"] == json!([]) {
            Ok(())
        } else {
            Err(status)
        }
    })
    .await;
}
