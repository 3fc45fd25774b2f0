//! A rollback, a hold or an approval on one replica holds on all.

use davit_core::{Key, shards::shard_of};
use serde_json::json;

use super::{Replica, scenario, sharded, start, wait_for_spread};
use crate::{
    rollback::{first_revision, push, tagged, wait_for_rollback},
    support::{Answer, Scenario, args, eventually},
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
