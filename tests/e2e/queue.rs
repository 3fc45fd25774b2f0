//! No key starves, and a key's retry delay depends on that key alone.

use std::time::{Duration, Instant};

use futures::StreamExt;
use serde_json::{Value, json};

use crate::support::{Fault, Host, Proxy, Scenario, another_build, args, eventually};

/// Makes the objects `PREFIX-000` and so on, and returns their names.
async fn tell_many(scenario: &Scenario, prefix: &str, count: usize, data: Value) -> Vec<String> {
    let names: Vec<_> = (0..count)
        .map(|number| format!("{prefix}-{number:03}"))
        .collect();
    futures::stream::iter(&names)
        .for_each_concurrent(8, async |name| {
            drop(scenario.tell(name, data.clone()).await)
        })
        .await;
    names
}

fn misbehave_with_one_worker(scenario: &Scenario) -> Value {
    let mut component = scenario.component("misbehave");
    component["workers"] = json!(1);
    component
}

async fn controller_status(host: &Host) -> Value {
    host.status().await["controllers"][0].clone()
}

#[tokio::test]
async fn timers_that_fill_the_worker_starve_neither_a_first_list_nor_a_swap() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    // Each timer is due again before the next sync has ended. The last key has no timer.
    let polling = json!({"do": "slow", "ms": "20", "again": "1"});
    let mut names = tell_many(&scenario, "polling", 10, polling).await;
    names.extend(tell_many(&scenario, "quiet", 1, json!({"do": "ok"})).await);
    let host = scenario.host(&[misbehave_with_one_worker(&scenario)], [""; 0]);
    host.ready().await;
    let all_are_synced = async || {
        let revision = scenario.revision("misbehave");
        for name in &names {
            scenario.wait_synced_by(name, &revision).await;
        }
    };
    all_are_synced().await;

    scenario.put("misbehave.wasm", another_build("misbehave", "next"));
    host.wait_for_revision("misbehave", &scenario.revision("misbehave"))
        .await;
    all_are_synced().await;
}

#[tokio::test]
async fn objects_that_change_without_pause_do_not_starve_a_quiet_one() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let slow = |edit: u64| json!({"do": "slow", "ms": "500", "edit": edit.to_string()});
    tell_many(&scenario, "busy", 3, slow(0)).await;
    scenario.tell("quiet", json!({"do": "ok"})).await;
    let host = scenario.host(&[misbehave_with_one_worker(&scenario)], [""; 0]);
    host.ready().await;

    let mut edits = 0;
    eventually("the quiet object's first sync", async || {
        edits += 1;
        tell_many(&scenario, "busy", 3, slow(edits)).await;
        scenario.synced_by("quiet").await
    })
    .await;
}

#[tokio::test]
async fn keys_that_failed_before_do_not_delay_a_new_keys_retry() {
    const CROWD: usize = 400;
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    tell_many(&scenario, "bad", CROWD, json!({"do": "fail"})).await;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );
    host.ready().await;
    eventually("every key to fail", async || {
        controller_status(&host).await["failingTotal"] == CROWD
    })
    .await;
    for failing in controller_status(&host).await["failing"]
        .as_array()
        .unwrap()
    {
        let own_backoff = 0.005 * failing["attempts"].as_f64().unwrap().exp2();
        assert!(
            failing["retryInSeconds"].as_f64().unwrap() <= own_backoff,
            "{failing}"
        );
    }

    let refusal = proxy.once(
        |request| request.is("patch", "configmaps"),
        Fault::status(500, "InternalError"),
    );
    scenario.tell("fresh", json!({"do": "ok"})).await;
    refusal.hit().await;
    let refused_at = Instant::now();
    scenario
        .wait_synced_by("fresh", &scenario.revision("misbehave"))
        .await;
    // A rate of 10 retries a second for all keys together would make this 40 s.
    assert!(refused_at.elapsed() < Duration::from_secs(20));
}

#[tokio::test]
async fn nothing_stays_queued_of_an_object_that_its_own_sync_deleted() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario
        .tell("doomed", json!({"do": "delete", "again": "50"}))
        .await;
    let host = scenario.misbehave([""; 0]).await;
    // The sync that finds the object gone is the first that does not ask to run again.
    host.wait_for_successes("misbehave/main", 1).await;
    assert_eq!(
        scenario.config_maps().get_opt("doomed").await.unwrap(),
        None
    );
    eventually("the queue to be empty", async || {
        let status = controller_status(&host).await;
        status["queueDepth"] == 0 && status["delayed"] == 0
    })
    .await;
}
