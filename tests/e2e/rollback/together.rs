//! Edits of the configuration during a rollout.

use serde_json::{Value, json};

use super::{Rollout, start_with_cache, tagged};
use crate::support::{Scenario, another_build, eventually};

#[tokio::test]
async fn a_new_source_and_config_change_together_and_roll_back_together_for_good() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "ok", &[]).await;
    let Rollout {
        scenario,
        host,
        good,
        ..
    } = &rollout;
    scenario.put("next.wasm", another_build("misbehave", "b"));
    let mut component = scenario.component("misbehave");
    component["source"] = json!(scenario.path("next.wasm"));
    component["config"] = json!({"panic": true});
    scenario.configure(std::slice::from_ref(&component));

    let status = rollout.rolled_back().await;
    let step = |change: &Value| json!([change["outcome"], change["from"], change["to"]]);
    let history: Vec<_> = status["history"]
        .as_array()
        .unwrap()
        .iter()
        .map(step)
        .collect();
    let bad = tagged("b");
    assert_eq!(
        history,
        [
            json!(["rolledBack", bad, good]),
            json!(["swapped", good, bad])
        ]
    );

    host.stop().await;
    let restarted = start_with_cache(scenario, &component, "cache", &[]);
    scenario.tell("later", json!({"do": "ok"})).await;
    scenario.wait_synced_by("later", good).await;
    assert!(restarted.logged(&["the sync failed"]).is_empty());
}

#[tokio::test]
async fn checks_pass_while_access_is_being_taken_away() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario
        .tell("heartbeat", json!({"do": "noop", "again": "100"}))
        .await;
    let mut component = scenario.component("misbehave");
    component["config"] = json!({"pulseMs": 1000});
    let host = scenario.host(std::slice::from_ref(&component), [""; 0]);
    eventually("some heartbeats", async || {
        host.metric("controller_runtime_reconcile_total", &[]).await > Some(2.0)
    })
    .await;

    // The edit is refused, so the component starts no syncs for as long as it stands.
    component["namespaces"] = json!([scenario.cluster.namespace().await]);
    component["workers"] = json!(100);
    scenario.configure(&[component]);
    host.wait_for_log(&["need 100 instances"]).await;
    let held_at = std::time::Instant::now();
    eventually("the last report to have expired", async || {
        assert_eq!(host.probe("/livez/misbehave/pulse").await.status, 200);
        held_at.elapsed().as_secs() >= 2
    })
    .await;
}

#[tokio::test]
async fn a_rollback_restores_the_old_code_without_the_namespace_that_was_taken_away() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let elsewhere = Scenario::for_misbehave().await.unwrap();
    let namespaces = json!({"namespaces": [scenario.namespace, elsewhere.namespace]});
    let rollout = Rollout::configured(scenario, "panic", namespaces, &[]).await;
    let Rollout {
        scenario,
        host,
        good,
        ..
    } = &rollout;
    scenario.put("next.wasm", another_build("misbehave", "b"));
    let mut component = scenario.component("misbehave");
    component["source"] = json!(scenario.path("next.wasm"));
    scenario.configure(&[component]);

    assert_eq!(rollout.rolled_back().await["revision"], *good);
    eventually("only one watch", async || {
        host.status().await["informers"].as_array().unwrap().len() == 1
    })
    .await;
    elsewhere.tell("outside", json!({"do": "ok"})).await;
    scenario.tell("inside", json!({"do": "ok"})).await;
    scenario.wait_synced_by("inside", good).await;
    assert_eq!(elsewhere.synced_by("outside").await, None);
}

#[tokio::test]
async fn the_failing_keys_of_a_namespace_go_with_it() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let elsewhere = Scenario::for_misbehave().await.unwrap();
    let mut component = scenario.component("misbehave");
    component["namespaces"] = json!([scenario.namespace, elsewhere.namespace]);
    for what in ["fail", "bogus"] {
        elsewhere.tell(what, json!({"do": what})).await;
    }
    let host = scenario.host(&[component], [""; 0]);
    let wait_for_failing = async |count: u32| {
        eventually(&format!("{count} failing keys"), async || {
            let controller = host.status().await["controllers"][0].clone();
            if controller["failingTotal"] == count {
                Ok(())
            } else {
                Err(controller)
            }
        })
        .await
    };
    wait_for_failing(2).await;
    scenario.configure(&[scenario.component("misbehave")]);
    wait_for_failing(0).await;
}
