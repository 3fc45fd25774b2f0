//! A bad revision is rolled back, and a good one is not blamed for other faults.

use serde_json::{Value, json};

use super::{CONTROLLER, Rollout};
use crate::support::{Host, Scenario, another_build, args, eventually, guest, revision, rule};

#[tokio::test]
async fn a_trapping_revision_is_rolled_back_and_everyone_is_told() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("bystander", json!({"do": "ok"})).await;
    let rollout = Rollout::start(scenario, "panic", &[]).await;
    let Rollout {
        scenario,
        host,
        good,
        bad,
    } = &rollout;
    rollout.put("b");

    let status = rollout.rolled_back().await;
    assert_eq!(
        (&status["state"], &status["revision"], &status["probation"]),
        (&json!("running"), &json!(good), &json!(false))
    );
    let error = status["error"].as_str().unwrap();
    assert!(
        error.contains(bad) && error.contains("told to panic"),
        "{error}"
    );
    let history: Vec<_> = status["history"]
        .as_array()
        .unwrap()
        .iter()
        .map(|change| json!([change["outcome"], change["from"], change["to"]]))
        .collect();
    assert_eq!(
        history,
        [
            json!(["rolledBack", bad, good]),
            json!(["swapped", good, bad])
        ]
    );
    host.wait_for_log(&["rolled back", good, bad, "told to panic"])
        .await;
    for (reason, kind) in [("Swapped", "Normal"), ("RolledBack", "Warning")] {
        let event = scenario.event(reason).await;
        let message = event["message"].as_str().unwrap();
        assert!(
            event["type"] == kind && message.contains(good) && message.contains(bad),
            "{event}"
        );
    }
    let labels = [
        ("outcome", "rolledBack"),
        ("from", bad),
        ("to", good),
        ("cause", "traps"),
    ];
    assert_eq!(
        host.metric("davit_revision_last_change_info", &labels)
            .await,
        Some(1.0)
    );
    assert_eq!(
        host.metric("davit_component_info", &[("revision", good)])
            .await,
        Some(1.0)
    );
    assert!(
        host.metric("controller_runtime_reconcile_panics_total", &[CONTROLLER])
            .await
            >= Some(3.0)
    );
    scenario.wait_synced_by("bystander", good).await;
    assert_eq!(host.probe("/readyz").await.status, 200);

    // A refusal comes between, to show that the same bytes were read again and not tried.
    scenario.put("misbehave.wasm", "");
    assert!(
        scenario.event("SwapRefused").await["message"]
            .as_str()
            .unwrap()
            .contains("empty")
    );
    rollout.put("b");
    eventually("the rollback to be the error again", async || {
        host.component("misbehave").await["error"] == error
    })
    .await;
    assert_eq!(rollout.changes("swapped").await, Some(1.0));

    let fixed = rollout.put("c");
    scenario.wait_synced_by("object", &fixed).await;
    assert_eq!(host.component("misbehave").await["error"], Value::Null);
}

#[tokio::test]
async fn deadlines_roll_back() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "sleep", &["--sync-timeout", "2s"]).await;
    rollout.put("b");
    let status = rollout.rolled_back().await;
    assert_eq!(status["revision"], rollout.good);
    assert!(
        status["error"]
            .as_str()
            .unwrap()
            .contains("past its deadline"),
        "{status}"
    );
}

#[tokio::test]
async fn lasting_errors_roll_back_when_probation_ends() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "fail", &["--probation", "2s"]).await;
    rollout.put("b");
    let status = rollout.rolled_back().await;
    assert_eq!(status["revision"], rollout.good);
    assert!(
        status["error"]
            .as_str()
            .unwrap()
            .contains("lasting errors on 1 of 1 keys"),
        "{status}"
    );
}

#[tokio::test]
async fn an_object_that_breaks_every_revision_causes_no_rollback() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.tell("poison", json!({"do": "panic"})).await;
    let rollout = Rollout::start(scenario, "ok", &["--probation", "2s"]).await;
    rollout.put("b");
    rollout
        .host
        .wait_for_log(&["passed probation", &rollout.bad])
        .await;
    assert_eq!(rollout.changes("rolledBack").await, Some(0.0));
}

#[tokio::test]
async fn a_revision_comes_back_when_the_restored_one_fails_on_the_same_keys() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "ok", &[]).await;
    rollout.put("b");
    rollout
        .scenario
        .wait_synced_by("object", &rollout.bad)
        .await;
    rollout
        .scenario
        .tell("object", json!({"do": "panic"}))
        .await;
    eventually("the second swap", async || {
        rollout.changes("swapped").await == Some(2.0)
    })
    .await;
    rollout.scenario.tell("object", json!({"do": "ok"})).await;
    rollout
        .scenario
        .wait_synced_by("object", &rollout.bad)
        .await;
    assert_eq!(rollout.changes("rolledBack").await, Some(1.0));
}

#[tokio::test]
async fn a_failing_revision_is_never_the_one_to_fall_back_on() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let worse = revision(&another_build("misbehave", "c"));
    scenario
        .tell("second", json!({"do": "panic", "only": worse}))
        .await;
    let rollout = Rollout::start(scenario, "fail", &[]).await;
    rollout
        .scenario
        .wait_synced_by("second", &rollout.good)
        .await;
    rollout.put("b");
    rollout.host.wait_for_log(&["told to fail"]).await;
    rollout.put("c");
    assert_eq!(rollout.rolled_back().await["revision"], rollout.good);
}

#[tokio::test]
async fn new_settings_reach_the_serving_code_whatever_the_source_holds() {
    for source_is_rolled_back in [true, false] {
        let Some(scenario) = Scenario::for_misbehave().await else {
            return;
        };
        let Some(elsewhere) = Scenario::for_misbehave().await else {
            return;
        };
        let rollout = Rollout::start(scenario, "panic", &[]).await;
        let error = if source_is_rolled_back {
            rollout.put("b");
            rollout.rolled_back().await;
            "was rolled back"
        } else {
            rollout.scenario.put("misbehave.wasm", "junk");
            rollout.host.wait_for_log(&["not loaded"]).await;
            "not WebAssembly"
        };
        let mut component = rollout.scenario.component("misbehave");
        component["namespaces"] = json!([elsewhere.namespace]);
        rollout.scenario.configure(&[component]);
        elsewhere.tell("object", json!({"do": "ok"})).await;
        elsewhere.wait_synced_by("object", &rollout.good).await;
        eventually("the source's error to show", async || {
            rollout.host.component("misbehave").await["error"]
                .to_string()
                .contains(error)
        })
        .await;
        assert_eq!(
            rollout.host.component("misbehave").await["revision"],
            rollout.good
        );
    }
}

#[tokio::test]
async fn a_pause_does_not_use_probation_up() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "ok", &["--probation", "8s"]).await;
    let Rollout {
        scenario,
        host,
        good,
        bad,
    } = &rollout;
    let mut component = scenario.component("misbehave");
    rollout.put("b");
    scenario.wait_synced_by("object", bad).await;
    let unpaused_end = tokio::time::Instant::now() + std::time::Duration::from_secs(9);
    component["paused"] = true.into();
    scenario.configure(std::slice::from_ref(&component));
    host.wait_for_log(&[r#""message":"paused""#]).await;
    scenario
        .tell("object", json!({"do": "panic", "only": bad}))
        .await;
    // What is tested is that this much time changes nothing.
    tokio::time::sleep_until(unpaused_end).await;
    component["paused"] = false.into();
    scenario.configure(&[component]);
    assert_eq!(rollout.rolled_back().await["revision"], *good);
}

#[tokio::test]
async fn a_standby_swaps_and_judges_the_new_code_when_it_leads() {
    let rules = [
        rule("", "configmaps", "list watch patch"),
        rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        ),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let leader = Host::spawn(args![
        "--kubeconfig",
        scenario.user.kubeconfig(),
        "--namespace",
        scenario.namespace,
        "--leader-elect"
    ]);
    eventually("a leader", async || leader.status().await["leader"] == true).await;
    let (good, bad) = (
        std::fs::read(guest("misbehave")).unwrap(),
        another_build("misbehave", "b"),
    );
    scenario
        .tell("object", json!({"do": "panic", "only": revision(&bad)}))
        .await;
    let standby = scenario.host(&[scenario.component("misbehave")], ["--leader-elect"]);
    standby.ready().await;

    scenario.put("misbehave.wasm", &bad);
    eventually("the swap", async || {
        standby.component("misbehave").await["revision"] == revision(&bad)
    })
    .await;
    assert_eq!(standby.component("misbehave").await["state"], "standby");
    assert_eq!(
        standby
            .metric("controller_runtime_reconcile_total", &[])
            .await,
        Some(0.0)
    );
    leader.stop().await;
    scenario.wait_synced_by("object", &revision(&good)).await;
    assert_eq!(
        standby.component("misbehave").await["history"][0]["outcome"],
        "rolledBack"
    );
}
