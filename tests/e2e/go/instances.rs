//! An operator's memory, goroutines and garbage collector across calls.

use serde_json::json;

use super::Probe;
use crate::support::{args, eventually, files_in};

#[tokio::test]
async fn all_syncs_share_one_memory_and_losing_it_is_like_a_restart() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let host = probe.start(probe.component()).await;
    probe.ask("first", json!({})).await;
    let names = ["a", "b", "c", "d", "e", "f"];
    futures::future::join_all(
        names.map(|name| probe.order(name, json!({"do": "remember", "other": "first"}))),
    )
    .await;
    for name in names {
        assert_eq!(probe.result(name).await, "true");
    }

    probe.orders().delete("a").await;
    probe
        .order(
            "watcher",
            json!({"do": "remember", "other": "a", "always": "yes"}),
        )
        .await;
    probe.wait_for_result("watcher", "true").await;
    probe.ask("exit", json!({"do": "exit"})).await;
    // Nothing has changed the object, so only the restart can have queued it.
    probe.wait_for_result("watcher", "false").await;
    host.wait_for_log(&["every key is queued"]).await;
}

#[tokio::test]
async fn syncs_run_side_by_side_only_if_the_owner_asks() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let mut component = probe.component();
    let host = probe.start(component.clone()).await;
    let instances_after = async |names: [&str; 4]| {
        futures::future::join_all(names.map(|name| probe.ask(name, json!({"do": "wait"})))).await;
        host.metric("davit_component_instances", &[]).await.unwrap()
    };
    // One for syncs and filters, and one for both indexes.
    assert_eq!(instances_after(["a", "b", "c", "d"]).await, 2.0);

    component["config"] = json!({"parallel": true});
    component["probation"] = "0s".into();
    probe.scenario.configure(&[component]);
    eventually("a swap", async || {
        host.component("probe").await["history"][0]["outcome"] == "swapped"
    })
    .await;
    assert!(instances_after(["e", "f", "g", "h"]).await > 2.0);
}

#[tokio::test]
async fn a_goroutine_or_timer_that_a_sync_leaves_behind_cannot_write_in_another() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let host = probe.start(probe.component()).await;
    probe.ask("careless", json!({"do": "leave-behind"})).await;
    probe.ask("next", json!({"do": "wait"})).await;
    for name in ["by-timer", "by-goroutine"] {
        host.wait_for_log(&[
            "a late write has ended",
            name,
            "must come from the running reconcile",
        ])
        .await;
        assert!(
            probe
                .scenario
                .objects("v1", "secrets")
                .get(name)
                .await
                .is_null()
        );
    }
}

/// Each of `keys` objects is synced until all have made 500,000 reads, `each` in a sync.
async fn read_half_a_million_times(keys: u32, each: u32) {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let host = probe.start(probe.component()).await;
    for key in 0..keys {
        let data = json!({"do": "read", "reads": "500000", "each": each.to_string(), "filler": "x".repeat(2000)});
        probe.order(&format!("reader-{key}"), data).await;
    }
    // In steps, since one wait may not be long enough.
    for step in 1..=20 {
        let syncs = Some((500_000 / each * step / 20).into());
        eventually("more syncs", async || {
            host.metric("controller_runtime_reconcile_total", &[]).await >= syncs
        })
        .await;
    }
    let collections: u32 = probe.result("reader-0").await.parse().unwrap();
    println!("{collections} garbage collections");
    assert!(collections >= 10);
    assert_eq!(
        host.metric("controller_runtime_reconcile_panics_total", &[])
            .await,
        Some(0.0)
    );
}

#[tokio::test]
async fn half_a_million_calls_of_the_host_with_garbage_collections_end_without_a_trap() {
    read_half_a_million_times(1, 500).await;
}

#[tokio::test]
#[ignore = "it needs an optimised host: tests/release.sh"]
async fn half_a_million_syncs_with_garbage_collections_end_without_a_trap() {
    read_half_a_million_times(50, 1).await;
}

#[tokio::test]
async fn a_failed_sync_of_the_live_instance_replays() {
    let Some(probe) = Probe::new().await else {
        return;
    };
    let folder = probe.scenario.path("recordings");
    let _host = probe.spawn(probe.component(), &args!["--record-dir", folder]);
    probe.order("failing", json!({"do": "fail"})).await;
    let recording = eventually("a recording", async || {
        folder
            .exists()
            .then(|| files_in(&folder, "json").pop())
            .flatten()
    })
    .await;
    let output = probe
        .operator
        .run(
            "replay",
            args![recording, "--component", probe.operator.file(".wasm")],
        )
        .success();
    assert!(output.contains("told to fail"), "{output}");
}
