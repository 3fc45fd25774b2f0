//! No key has two writers, and none misses its own writes, however its shard moves.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{
    ENDLESS, check_steps, held, is_step, scenario, sharded, start, start_behind, steps::Steppers,
    wait_for_spread,
};
use crate::support::{Fault, Proxy, eventually};

#[tokio::test]
async fn keys_in_flight_move_to_a_replica_whose_cache_lags_and_back() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "stepper", 4)]).await else {
        return;
    };
    let steppers = Steppers::create(&scenario, 12, 200).await;
    steppers.want_all(ENDLESS).await;
    let one = start(&scenario, "one", &["--sharding"]).await;
    steppers.progress().await;

    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let _lag = proxy.on(
        |seen| seen.is("watch", "configmaps"),
        Fault::DelayEvents(Duration::from_millis(1500)),
    );
    let two = start_behind(proxy, &scenario, "two", &["--sharding"]).await;
    wait_for_spread(&[&one, &two], "stepper", &[2, 2]).await;
    steppers.progress().await;

    assert!(one.stop().await.success());
    steppers.progress().await;
    assert_eq!(check_steps(&[&one, &two]), 12);
}

#[tokio::test]
async fn a_stopping_replica_hands_over_each_shard_when_its_own_syncs_end() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "misbehave", 4)]).await else {
        return;
    };
    let one = start(
        &scenario,
        "one",
        &[
            "--sharding",
            "--graceful-shutdown-timeout=1h",
            "--sync-timeout=2h",
        ],
    )
    .await;
    wait_for_spread(&[&one], "misbehave", &[4]).await;
    let mut names = (0..).map(|number| format!("k{number}"));
    let in_first = |name: &String| {
        davit_core::shards::shard_of(&davit_core::Key::new(&scenario.namespace, name), 4) == 0
    };
    scenario
        .tell(&names.find(in_first).unwrap(), json!({"do": "sleep"}))
        .await;
    one.wait_for_active_syncs(1).await;
    let two = start(&scenario, "two", &["--sharding"]).await;
    wait_for_spread(&[&one, &two], "misbehave", &[2, 2]).await;

    one.signal(Signal::TERM);
    wait_for_spread(&[&one, &two], "misbehave", &[0, 3]).await;
    assert_eq!(
        two.component("misbehave").await["shards"]["owners"][0],
        json!({"identity": "one", "shards": [0]})
    );
    one.signal(Signal::KILL);
    wait_for_spread(&[&two], "misbehave", &[4]).await;
}

#[tokio::test]
async fn a_frozen_or_cut_off_replica_starts_no_write_after_its_term_and_rejoins() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "stepper", 2)]).await else {
        return;
    };
    // Each sync outlasts the takeover, so its second write would come after the new owner's first.
    let steppers = Steppers::create(&scenario, 1, 10_000).await;
    let (one, two) = (
        start(&scenario, "one", &["--sharding"]).await,
        start(&scenario, "two", &["--sharding"]).await,
    );
    for (step, is_frozen) in [(1, true), (2, false)] {
        wait_for_spread(&[&one, &two], "stepper", &[1, 1]).await;
        let before = [&one, &two].map(|replica| replica.proxy.requests(is_step).len());
        steppers.want(0, step).await;
        let (owner, other) = eventually("a step to begin", async || {
            let has_begun =
                |index: usize| [&one, &two][index].proxy.requests(is_step).len() > before[index];
            has_begun(0)
                .then_some((&one, &two))
                .or(has_begun(1).then_some((&two, &one)))
        })
        .await;
        let cut = (!is_frozen).then(|| {
            owner
                .proxy
                .on(|seen| seen.resource() == "leases", Fault::Cut)
        });
        if is_frozen {
            owner.signal(Signal::STOP);
        }
        wait_for_spread(&[other], "stepper", &[2]).await;
        owner.signal(Signal::CONT);
        drop(cut);
        steppers.reaches(0, step).await;
    }
    wait_for_spread(&[&one, &two], "stepper", &[1, 1]).await;
    assert!(check_steps(&[&one, &two]) >= 2);
}

#[tokio::test]
async fn the_number_of_shards_changes_under_load() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "stepper", 2)]).await else {
        return;
    };
    let steppers = Steppers::create(&scenario, 12, 200).await;
    steppers.want_all(ENDLESS).await;
    let (one, two) = (
        start(&scenario, "one", &["--sharding"]).await,
        start(&scenario, "two", &["--sharding"]).await,
    );
    for (shards, spread) in [(2, [1, 1]), (7, [3, 4]), (1, [0, 1])] {
        scenario.configure(&[sharded(&scenario, "stepper", shards)]);
        wait_for_spread(&[&one, &two], "stepper", &spread).await;
        steppers.progress().await;
    }
    assert!(check_steps(&[&one, &two]) > 0);
}

#[tokio::test]
async fn turning_sharding_on_and_off_in_a_rolling_update_never_gives_two_writers() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "stepper", 4)]).await else {
        return;
    };
    let steppers = Steppers::create(&scenario, 8, 200).await;
    steppers.want_all(ENDLESS).await;
    let old = start(&scenario, "old", &["--leader-elect"]).await;
    let (one, two) = (
        start(&scenario, "one", &["--sharding"]).await,
        start(&scenario, "two", &["--sharding"]).await,
    );
    steppers.progress().await;
    assert_eq!(two.status().await["sharding"]["otherLeader"], "old");
    assert_eq!(held(&one, "stepper").await + held(&two, "stepper").await, 0);

    assert!(old.stop().await.success());
    wait_for_spread(&[&one, &two], "stepper", &[2, 2]).await;
    let new = start(&scenario, "new", &["--leader-elect"]).await;
    // The replicas keep the election's Lease, even when their leader dies.
    steppers.want_all(0).await;
    one.wait_for_active_syncs(0).await;
    one.signal(Signal::KILL);
    steppers.want_all(ENDLESS).await;
    steppers.progress().await;
    assert_eq!(
        (held(&two, "stepper").await, held(&new, "stepper").await),
        (4, 0)
    );

    assert!(two.stop().await.success());
    steppers.progress().await;
    assert!(check_steps(&[&old, &one, &two, &new]) >= 16);
}
