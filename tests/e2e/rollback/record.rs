//! A rollback lasts through restarts, failovers and new replicas.

use std::fs;

use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{
    Rollout, first_revision, push, start_with_cache, tagged, wait_for_rollback, wait_until_idle,
};
use crate::support::{
    Flow, Host, Registry, Relay, Scenario, another_build, eventually, guest, rule,
};

const PANICS: &str = "controller_runtime_reconcile_panics_total";

/// Two hosts with leader election and their own caches. The revisions `b` and `c` panic.
pub(super) struct Replicas {
    pub(super) scenario: Scenario,
    pub(super) leader: Host,
    pub(super) standby: Host,
}

impl Replicas {
    pub(super) async fn start(scenario: Scenario) -> Self {
        for tag in ["b", "c"] {
            scenario
                .tell(tag, json!({"do": "panic", "only": tagged(tag)}))
                .await;
        }
        let leader = replica(&scenario, "leader");
        scenario.wait_synced_by("c", &first_revision()).await;
        wait_until_idle(&leader).await;
        let standby = replica(&scenario, "standby");
        standby.ready().await;
        Self {
            scenario,
            leader,
            standby,
        }
    }
}

pub(super) fn replica(scenario: &Scenario, cache: &str) -> Host {
    let flags = ["--leader-elect", "--probation=2s"];
    start_with_cache(scenario, &scenario.component("misbehave"), cache, &flags)
}

/// Waits until `host` syncs a new object with the first revision, and checks that nothing panicked.
async fn assert_works_with_first_revision(scenario: &Scenario, host: &Host) {
    let name = format!("of-{}", host.pid());
    scenario.tell(&name, json!({"do": "ok"})).await;
    scenario.wait_synced_by(&name, &first_revision()).await;
    wait_until_idle(host).await;
    assert_eq!(host.metric(PANICS, &[]).await, Some(0.0));
}

#[tokio::test]
async fn after_a_kill_the_last_good_revision_serves_although_the_bad_file_is_in_place() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "panic", &["--cache-size=1"]).await;
    rollout.put("b");
    rollout.rolled_back().await;
    let Rollout {
        scenario,
        host,
        bad,
        ..
    } = rollout;
    drop(host);

    let host = start_with_cache(&scenario, &scenario.component("misbehave"), "cache", &[]);
    assert_works_with_first_revision(&scenario, &host).await;
    host.wait_for_trouble(
        "misbehave",
        "running",
        &[&bad, "rolled back", "told to panic"],
    )
    .await;
    host.ready().await;
    scenario
        .wait_synced_by("object", &push(&scenario, "good"))
        .await;
}

#[tokio::test]
async fn code_that_arrives_with_a_restart_is_on_probation_too() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let Rollout {
        scenario,
        host,
        good,
        ..
    } = Rollout::start(scenario, "panic", &[]).await;
    host.stop().await;
    push(&scenario, "b");
    let host = start_with_cache(&scenario, &scenario.component("misbehave"), "cache", &[]);
    assert_eq!(wait_for_rollback(&host).await["revision"], good);
}

#[tokio::test]
async fn a_standby_follows_two_rollbacks_and_leads_with_the_last_good_revision() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let Replicas {
        scenario,
        leader,
        standby,
    } = Replicas::start(scenario).await;
    for tag in ["b", "c"] {
        let bad = push(&scenario, tag);
        leader
            .wait_for_log(&[r#""message":"rolled back""#, &bad])
            .await;
    }
    leader.stop().await;
    assert_works_with_first_revision(&scenario, &standby).await;
    let rolled_back = &standby.component("misbehave").await["rollout"]["rolledBack"];
    assert_eq!(
        [&rolled_back[0]["revision"], &rolled_back[1]["revision"]],
        [&tagged("c"), &tagged("b")]
    );
}

#[tokio::test]
async fn with_the_rbac_of_0_1_a_host_warns_once_and_still_keeps_the_last_good_revision() {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await
    else {
        return;
    };
    let Replicas {
        scenario,
        leader,
        standby,
    } = Replicas::start(scenario).await;
    for tag in ["b", "c"] {
        let bad = push(&scenario, tag);
        leader
            .wait_for_log(&[r#""message":"rolled back""#, &bad])
            .await;
        standby.wait_for_revision("misbehave", &bad).await;
    }
    leader.stop().await;
    assert_eq!(
        wait_for_rollback(&standby).await["revision"],
        first_revision()
    );
    standby.stop().await;
    for host in [&leader, &standby] {
        assert_eq!(host.logged(&["WARN", "davit-rollouts"]).len(), 1);
    }
    assert_works_with_first_revision(&scenario, &replica(&scenario, "leader")).await;
}

#[tokio::test]
async fn a_new_replica_pulls_the_last_good_revision_by_its_digest_unless_that_is_not_pinned() {
    let (Some(scenario), Some(registry)) =
        (Scenario::for_replicas().await, Registry::start().await)
    else {
        return;
    };
    registry
        .push("web:main", &fs::read(guest("misbehave")).unwrap())
        .await;
    scenario
        .tell("object", json!({"do": "panic", "only": tagged("b")}))
        .await;
    let address = registry.address.to_string();
    let mut component = scenario.component("misbehave");
    component["source"] = json!(format!("oci://{address}/web:main"));
    let flags = [
        "--leader-elect",
        "--oci-poll-interval=200ms",
        "--oci-plain-http",
        &address,
    ];
    let first = start_with_cache(&scenario, &component, "first", &flags);
    wait_until_idle(&first).await;
    registry
        .push("web:main", &another_build("misbehave", "b"))
        .await;
    wait_for_rollback(&first).await;
    first.stop().await;

    let second = start_with_cache(&scenario, &component, "second", &flags);
    assert_works_with_first_revision(&scenario, &second).await;
    second.stop().await;

    component["digest"] = json!(tagged("b"));
    let pinned = start_with_cache(&scenario, &component, "second", &flags);
    pinned
        .wait_for_trouble("misbehave", "failed", &["is pinned", "host approve"])
        .await;
}

#[tokio::test]
async fn a_failed_poll_of_the_registry_keeps_the_candidate_and_the_host() {
    let (Some(scenario), Some(registry)) = (Scenario::new(&[]).await, Registry::start().await)
    else {
        return;
    };
    registry
        .push("web:main", &fs::read(guest("misbehave")).unwrap())
        .await;
    let relay = Relay::start(registry.address).await;
    let address = relay.address.to_string();
    let mut component = scenario.component("misbehave");
    component["source"] = json!(format!("oci://{address}/web:main"));
    let flags = [
        "--oci-poll-interval=200ms",
        "--oci-timeout=5s",
        "--oci-plain-http",
        &address,
    ];
    // Without RBAC the first revision stays a candidate, as it does during a long compile.
    let host = start_with_cache(&scenario, &component, "cache", &flags);
    host.wait_for_trouble("misbehave", "waiting", &["configmaps"])
        .await;
    relay.set(Flow::Silent);
    host.wait_for_trouble("misbehave", "waiting", &["did not end within"])
        .await;

    scenario
        .user
        .grant(None, &[rule("", "configmaps", "list watch patch")])
        .await;
    assert_works_with_first_revision(&scenario, &host).await;
}

#[tokio::test]
async fn a_damaged_record_is_reported_set_aside_and_written_anew() {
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
    let config_maps = scenario.config_maps();
    let data = async || {
        config_maps
            .get("davit-rollouts")
            .await
            .unwrap()
            .data
            .unwrap()
    };
    let key = data().await.into_keys().next().unwrap();
    let damage = Patch::Merge(json!({"data": {&key: "{ oops"}}));
    config_maps
        .patch("davit-rollouts", &PatchParams::default(), &damage)
        .await
        .unwrap();

    host.wait_for_trouble("misbehave", "running", &["davit-rollouts", "damaged"])
        .await;
    scenario.event("RolloutRecordIgnored").await;
    eventually("a new record", async || data().await[&key].contains(bad)).await;
    assert_eq!(data().await[&format!("{key}.damaged")], "{ oops");
}

#[tokio::test]
async fn a_damaged_record_in_the_cache_folder_does_not_stop_a_start() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let Rollout { scenario, host, .. } = Rollout::start(scenario, "ok", &[]).await;
    host.stop().await;
    let folder = fs::read_dir(scenario.path("cache/rollouts"))
        .unwrap()
        .next()
        .unwrap();
    fs::write(folder.unwrap().path().join("record.json"), b"\xff\0").unwrap();
    let host = start_with_cache(&scenario, &scenario.component("misbehave"), "cache", &[]);
    assert_works_with_first_revision(&scenario, &host).await;
    host.wait_for_trouble("misbehave", "running", &["record.json", "damaged"])
        .await;
}

#[tokio::test]
async fn a_controller_of_all_config_maps_never_meets_the_record() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    let host = scenario.host(&[scenario.component("labeler")], ["--leader-elect"]);
    let config_maps = scenario.objects("v1", "configmaps");
    let record = async || {
        scenario
            .config_maps()
            .get_opt("davit-rollouts")
            .await
            .unwrap()
    };
    eventually("the record", record).await;
    config_maps
        .create(json!({"metadata": {"name": "later"}}))
        .await;
    wait_until_idle(&host).await;
    let status: Value = host.status().await;
    assert_eq!(status["informers"][0]["objects"], 1);
    assert_eq!(status["controllers"][0]["failingTotal"], 0);
}

#[tokio::test]
async fn rolled_back_code_that_restarts_with_new_settings_is_tried_and_rolled_back_again() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let rollout = Rollout::start(scenario, "panic", &[]).await;
    rollout.put("b");
    rollout.rolled_back().await;
    let Rollout { scenario, host, .. } = rollout;
    assert!(host.stop().await.success());

    let mut component = scenario.component("misbehave");
    component["limits"] = json!({"memory": "100Mi"});
    let host = start_with_cache(&scenario, &component, "cache", &[]);
    // The first revision then gets the new settings, so the rollback is not the newest entry.
    eventually("a second rollback", async || {
        let history = host.component("misbehave").await["history"].clone();
        match history.to_string().contains("rolledBack") {
            true => Ok(()),
            false => Err(history),
        }
    })
    .await;
    scenario.tell("later", json!({"do": "ok"})).await;
    scenario.wait_synced_by("later", &first_revision()).await;
}
