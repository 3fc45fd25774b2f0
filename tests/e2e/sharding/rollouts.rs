//! A rollback, a hold or an approval on one replica holds on all.

use davit_core::{Key, shards::shard_of};
use serde_json::json;

use super::{Replica, scenario, sharded, start, wait_for_spread};
use crate::{
    rollback::{first_revision, own_cache, push, tagged, wait_for_rollback},
    support::{Answer, Scenario, another_build, args, eventually, guest},
};

/// Three replicas for two shards, so that one has no caches. The second holds shard 1.
async fn three_replicas(scenario: &Scenario, flags: &[&str]) -> [Replica; 3] {
    let (one, two) = (
        start(scenario, "one", flags).await,
        start(scenario, "two", flags).await,
    );
    wait_for_spread(&[&one, &two], "misbehave", &[1, 1]).await;
    [one, two, start(scenario, "three", flags).await]
}

fn name_in_shard(scenario: &Scenario, shard: u32) -> String {
    let mut names = (0..).map(|number| format!("k{number}"));
    names
        .find(|name| shard_of(&Key::new(&scenario.namespace, name), 2) == shard)
        .unwrap()
}

#[tokio::test]
async fn probation_waits_for_every_shard_and_any_shard_rolls_all_back() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "misbehave", 2)]).await else {
        return;
    };
    let replicas = three_replicas(
        &scenario,
        &["--sharding", "--probation=1s", "--sync-timeout=1h"],
    )
    .await;
    let name = name_in_shard(&scenario, 1);
    scenario
        .tell(&name, json!({"do": "panic", "only": tagged("bad")}))
        .await;
    scenario.wait_synced_by(&name, &first_revision()).await;

    push(&scenario, "bad");
    wait_for_rollback(&replicas[1]).await;
    for replica in &replicas {
        eventually("the rollback to hold", async || {
            let status = replica.component("misbehave").await;
            status["rollout"]["rolledBack"][0]["revision"] == tagged("bad")
                && status["revision"] == first_revision()
        })
        .await;
    }

    scenario
        .tell(
            &name,
            json!({"do": "slow", "ms": "6000", "only": tagged("good")}),
        )
        .await;
    let good = push(&scenario, "good");
    eventually("shard 0 to pass alone", async || {
        replicas[0].component("misbehave").await["probationWaitsFor"]["summary"]
            == "the shards of other replicas"
    })
    .await;
    for replica in &replicas {
        eventually("the pass to hold", async || {
            let status = replica.component("misbehave").await;
            status["rollout"]["lastGood"] == good
                && status["revision"] == good
                && status["probation"] == false
        })
        .await;
    }
    assert_eq!(scenario.synced_by(&name).await, Some(good));
    assert_eq!(replicas[2].status().await["informers"], json!([]));
}

#[tokio::test]
async fn the_first_shards_owner_shadows_all_keys_and_an_approval_reaches_every_replica() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "misbehave", 2)]).await else {
        return;
    };
    let replicas = three_replicas(&scenario, &["--sharding", "--shadow", "--probation=1s"]).await;
    let name = name_in_shard(&scenario, 1);
    scenario
        .tell(&name, json!({"do": "delete", "only": tagged("wrong")}))
        .await;
    scenario.wait_synced_by(&name, &first_revision()).await;

    let wrong = push(&scenario, "wrong");
    for replica in &replicas {
        eventually("the hold", async || {
            replica.component("misbehave").await["held"]["revision"] == wrong
        })
        .await;
        assert_eq!(
            replica.component("misbehave").await["revision"],
            first_revision()
        );
    }
    let runs = replicas
        .each_ref()
        .map(|replica| replica.logged(&["a shadow run begins"]).len());
    assert_eq!(runs, [1, 0, 0]);

    let place = args![
        "--kubeconfig",
        scenario.cluster.kubeconfig(),
        "--namespace",
        scenario.namespace
    ];
    Answer::of(
        "approve",
        args!["misbehave", wrong].into_iter().chain(place),
    )
    .success();
    for replica in &replicas {
        replica.wait_for_revision("misbehave", &wrong).await;
    }
}

/// An old pod, and a new pod whose image holds other code and which has the key `name`.
async fn rolling_update(scenario: &Scenario, probation: &str) -> ([Replica; 2], String) {
    let name = name_in_shard(scenario, 1);
    scenario.tell(&name, json!({"do": "ok"})).await;
    // One path for both, and a different file for each, as in two images.
    let mut component = sharded(scenario, "misbehave", 2);
    component["source"] = json!("/proc/self/cwd/misbehave.wasm");
    scenario.configure(&[component]);
    let image = |pod| own_cache(scenario, pod).join("misbehave.wasm");
    std::fs::copy(guest("misbehave"), image("old")).unwrap();
    std::fs::write(image("new"), another_build("misbehave", "new")).unwrap();
    let old = start(scenario, "old", &["--sharding", probation]).await;
    scenario.wait_synced_by(&name, &first_revision()).await;

    let replicas = [
        old,
        start(scenario, "new", &["--sharding", probation]).await,
    ];
    wait_for_spread(&[&replicas[0], &replicas[1]], "misbehave", &[1, 1]).await;
    scenario.wait_synced_by(&name, &tagged("new")).await;
    (replicas, name)
}

#[tokio::test]
async fn in_a_rolling_update_the_new_pods_revision_is_rolled_back_and_the_old_pod_takes_its_shard()
{
    for is_requested in [false, true] {
        let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "misbehave", 2)]).await
        else {
            return;
        };
        let ([old, new], name) = rolling_update(&scenario, "--probation=1h").await;
        if is_requested {
            let place = args![
                "misbehave",
                "--kubeconfig",
                scenario.cluster.kubeconfig(),
                "--namespace",
                scenario.namespace
            ];
            Answer::of("rollback", place).success();
        } else {
            scenario
                .tell(&name, json!({"do": "panic", "only": tagged("new")}))
                .await;
        }
        wait_for_spread(&[&old, &new], "misbehave", &[0, 2]).await;
        scenario.wait_synced_by(&name, &first_revision()).await;
        let status = old.component("misbehave").await;
        assert_eq!(
            status["rollout"]["rolledBack"][0]["revision"],
            tagged("new")
        );
    }
}
