//! `host rollback` and `host approve`.

use std::ffi::OsString;

use serde_json::json;

use super::{
    Rollout, first_revision, push,
    record::{Replicas, replica},
    start_with_cache, wait_for_rollback,
};
use crate::support::{PATIENCE, Scenario, args, binary, eventually};

/// Whether the command succeeded, and all that it printed.
pub(super) async fn run(arguments: impl IntoIterator<Item = OsString>) -> (bool, String) {
    let mut command = tokio::process::Command::new(binary("host"));
    let output = command
        .args(arguments)
        .env_clear()
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(PATIENCE, output)
        .await
        .unwrap()
        .unwrap();
    let printed = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8(printed).unwrap())
}

async fn run_in_cluster(scenario: &Scenario, words: &[&str]) -> (bool, String) {
    let place = args![
        "--kubeconfig",
        scenario.cluster.kubeconfig(),
        "--namespace",
        scenario.namespace
    ];
    run(words.iter().map(OsString::from).chain(place)).await
}

#[tokio::test]
async fn a_rollback_on_request_reaches_every_replica_long_after_probation() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let Replicas {
        scenario,
        leader,
        standby,
    } = Replicas::start(scenario).await;
    let (first, second) = (first_revision(), push(&scenario, "good"));
    for host in [&leader, &standby] {
        eventually("the end of probation", async || {
            host.component("misbehave").await["rollout"]["lastGood"] == second
        })
        .await;
    }

    let (succeeded, output) = run_in_cluster(&scenario, &["rollback", "misbehave"]).await;
    assert!(
        succeeded && output.contains(&format!("from {second} to {first}")),
        "{output}"
    );
    for host in [&leader, &standby] {
        let status = wait_for_rollback(host).await;
        assert_eq!(status["revision"], first);
        assert_eq!(status["history"][0]["cause"], "requested");
    }
    scenario.wait_synced_by("b", &first).await;

    let (succeeded, output) =
        run_in_cluster(&scenario, &["approve", "misbehave", &second[..19]]).await;
    assert!(succeeded, "{output}");
    standby.wait_for_revision("misbehave", &second).await;
    scenario.wait_synced_by("b", &second).await;
}

#[tokio::test]
async fn a_new_replica_without_the_last_good_code_stays_unready_until_an_approval() {
    let Some(scenario) = Scenario::for_replicas().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "panic", &["--leader-elect"]).await;
    rollout.put("b");
    rollout.rolled_back().await;
    let Rollout {
        scenario,
        host,
        bad,
        ..
    } = &rollout;
    let new = replica(scenario, "empty");
    let remedy = format!("host approve misbehave {bad}");
    new.wait_for_trouble("misbehave", "failed", &[&remedy])
        .await;
    assert_eq!(new.probe("/readyz").await.status, 500);
    host.stop().await;

    assert!(
        run_in_cluster(scenario, &["approve", "misbehave", bad])
            .await
            .0
    );
    new.ready().await;
    new.wait_for_log(&["told to panic", r#""attempt":5"#]).await;
    assert_eq!(new.component("misbehave").await["revision"], *bad);
}

#[tokio::test]
async fn a_lone_hosts_rollback_outlasts_an_edit_and_a_restart_but_not_new_code() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "ok", &["--probation=0s"]).await;
    let Rollout {
        scenario,
        host,
        good,
        bad,
    } = &rollout;
    let edit = async |words: &[&str]| {
        let place = args!["--cache-dir", scenario.path("cache")];
        run(words.iter().map(OsString::from).chain(place)).await
    };
    let (succeeded, output) = edit(&["rollback", "misbehave"]).await;
    assert!(
        !succeeded && output.contains("no earlier revision"),
        "{output}"
    );
    scenario.wait_synced_by("object", &rollout.put("b")).await;
    eventually("the rollback to be possible", async || {
        edit(&["rollback", "misbehave"]).await.0
    })
    .await;
    scenario.wait_synced_by("object", good).await;

    let (succeeded, output) = edit(&["rollback", "misbehav"]).await;
    assert!(
        !succeeded && output.contains("it knows misbehave"),
        "{output}"
    );
    let (succeeded, output) = edit(&["approve", "misbehave", "sha256:0123456789"]).await;
    assert!(
        !succeeded && output.contains(&format!("{bad} (rolled back)")),
        "{output}"
    );

    host.stop().await;
    let mut component = scenario.component("misbehave");
    component["config"] = json!({"second": true});
    let host = start_with_cache(scenario, &component, "cache", &[]);
    host.wait_for_log(&["its configuration changed", good])
        .await;
    assert!(host.logged(&[r#""message":"swapped""#, bad]).is_empty());
    scenario
        .wait_synced_by("object", &push(scenario, "c"))
        .await;
}

#[tokio::test]
async fn rbac_guards_the_commands_and_a_missing_record_is_explained() {
    let Some(scenario) = Scenario::for_replicas().await else {
        return;
    };
    let (succeeded, output) = run_in_cluster(&scenario, &["rollback", "misbehave"]).await;
    assert!(
        !succeeded && output.contains("--leader-election-id"),
        "{output}"
    );

    let rollout = Rollout::start(scenario, "panic", &["--leader-elect"]).await;
    rollout.put("b");
    rollout.rolled_back().await;
    let Rollout { scenario, bad, .. } = &rollout;
    let reader = scenario
        .cluster
        .user(&[crate::support::rule("", "configmaps", "get")])
        .await;
    let place = args![
        "--kubeconfig",
        reader.kubeconfig(),
        "--namespace",
        scenario.namespace
    ];
    let (succeeded, output) =
        run(args!["approve", "misbehave", bad].into_iter().chain(place)).await;
    assert!(!succeeded && output.contains("cannot patch"), "{output}");
}
