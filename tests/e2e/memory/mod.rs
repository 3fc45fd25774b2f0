//! One memory budget covers instances, caches, mailboxes and compilers.

mod confinement;

use kube::api::{DeleteParams, ListParams};
use serde_json::{Value, json};

use self::confinement::Confinement;
use crate::support::{Host, Scenario, args, eventually, rule, wat_guests::WatGuest};

const MI: u64 = 1 << 20;

/// Puts `guest` into the scenario, and returns its entry for the configuration file.
fn entry(scenario: &Scenario, name: &str, guest: &WatGuest, limits: Value) -> Value {
    scenario.put(&format!("{name}.wasm"), guest.build());
    let mut entry = scenario.component(name);
    entry["limits"] = limits;
    entry
}

/// A guest whose sync grows its memory by `mebibytes`, and then runs `then`.
fn growing_by(mebibytes: u64, then: &str) -> WatGuest {
    let pages = mebibytes * 16;
    WatGuest::with_key("one").on_sync(&format!("(drop (memory.grow (i32.const {pages}))) {then}"))
}

async fn wait_for_stops(host: &Host, labels: &[(&str, &str)], count: f64) {
    eventually(&format!("{count} calls to give way"), async || {
        assert!(host.is_running(), "the host has exited");
        let stops = host.metric("davit_component_memory_stops_total", labels);
        stops.await >= Some(count)
    })
    .await;
}

#[tokio::test]
async fn under_a_real_limit_guests_that_want_ten_times_as_much_hurt_no_neighbour() {
    const LIMIT: u64 = 256 * MI;
    let (Some(good), Some(greedy)) = (
        Scenario::for_misbehave().await,
        Scenario::for_misbehave().await,
    ) else {
        return;
    };
    // Five components of four workers, each of which may take 128 MiB.
    let mut components = vec![good.component("misbehave")];
    for number in 0..5 {
        components.push(greedy.component("misbehave"));
        components[number + 1]["name"] = format!("greedy-{number}").into();
    }
    good.configure(&components);
    let confinement = Confinement::new(LIMIT);
    let host = Host::from_command(&mut confinement.confine(&Host::command(args![
        "--kubeconfig",
        good.user.kubeconfig(),
        "--config",
        good.path("config.yaml"),
        "--namespace",
        good.namespace
    ])));
    host.ready().await;
    let budget = host.status().await["memory"]["budgetBytes"].as_u64();
    assert!((LIMIT / 10 * 9..=LIMIT).contains(&budget.unwrap()));

    for number in 0..20 {
        let name = format!("object-{number}");
        greedy.tell(&name, json!({"do": "alloc"})).await;
    }
    wait_for_stops(&host, &[], 10.0).await;
    let names: Vec<_> = (0..20).map(|number| format!("object-{number}")).collect();
    for name in &names {
        good.tell(name, json!({"do": "ok"})).await;
    }
    for name in &names {
        good.wait_synced_by(name, &good.revision("misbehave")).await;
    }
    wait_for_stops(&host, &[], 30.0).await;
    assert!(host.logged(&["memory allocation of"]).is_empty());
    let own = [("component", "misbehave")];
    let own_stops = host.metric("davit_component_memory_stops_total", &own);
    assert_eq!(own_stops.await, Some(0.0));
    assert!(host.stop().await.success());
}

#[tokio::test]
async fn only_a_revision_that_outgrows_the_budget_by_itself_is_rolled_back() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let limits = json!({"memory": "1Gi", "syncTimeout": "1h"});
    let components = [
        entry(&scenario, "new", &growing_by(0, ""), limits.clone()),
        entry(&scenario, "old", &growing_by(110, "(loop br 0)"), limits),
    ];
    let host = scenario.host(&components, ["--memory-budget=256Mi"]);
    host.wait_for_successes("new/main", 1).await;
    eventually("the neighbour to take its memory", async || {
        host.component("old").await["memoryBytes"].as_u64() > Some(110 * MI)
    })
    .await;

    scenario.put("new.wasm", growing_by(130, "").build());
    wait_for_stops(&host, &[("component", "new")], 6.0).await;
    let status = host.component("new").await;
    assert_eq!(status["revision"], scenario.revision("new"), "{status}");
    let stopped = ["new/main", "the largest user", "raise --memory-budget"];
    host.wait_for_log(&stopped).await;

    scenario.put("new.wasm", growing_by(300, "").build());
    eventually("a rollback", async || {
        host.component("new").await["history"][0]["outcome"] == "rolledBack"
    })
    .await;
    assert!(host.component("old").await["memoryBytes"].as_u64() > Some(110 * MI));
}

#[tokio::test]
async fn an_idle_instance_makes_room_for_a_neighbours_call() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let [first, second] =
        ["first", "second"].map(|name| entry(&scenario, name, &growing_by(120, ""), json!({})));
    let host = scenario.host(std::slice::from_ref(&first), ["--memory-budget=256Mi"]);
    host.wait_for_successes("first/main", 1).await;
    assert!(host.status().await["memory"]["instanceBytes"].as_u64() > Some(120 * MI));

    scenario.configure(&[first, second]);
    host.wait_for_successes("second/main", 1).await;
    assert_eq!(host.component("first").await["instances"], 0);
    let stops = host.metric("davit_component_memory_stops_total", &[]);
    assert_eq!(stops.await, Some(0.0));
}

#[tokio::test]
async fn a_cache_that_does_not_fit_fails_only_its_own_component_and_recovers() {
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch")]).await else {
        return;
    };
    let fill = async |prefix: &str, count: u32| {
        for number in 0..count {
            let data = json!({"padding": "x".repeat(1_000_000)});
            scenario.tell(&format!("{prefix}-{number}"), data).await;
        }
    };
    let delete_all = async || {
        let (delete, list) = (DeleteParams::default(), ListParams::default());
        let config_maps = scenario.config_maps();
        config_maps.delete_collection(&delete, &list).await.unwrap();
    };
    fill("listed", 36).await;
    let watcher = WatGuest::watching("", "ConfigMap", "configmaps");
    let components = [
        entry(&scenario, "watcher", &watcher, json!({})),
        entry(&scenario, "good", &WatGuest::with_key("one"), json!({})),
    ];
    let flags = ["--memory-budget=40Mi", "--cache-sync-timeout=2s"];
    let host = scenario.host(&components, flags);
    let wait_for_informer = async |what: &str, wanted: &dyn Fn(&Value) -> bool| {
        eventually(what, async || {
            let informer = host.status().await["informers"][0].clone();
            wanted(&informer).then_some(()).ok_or(informer)
        })
        .await;
    };
    let is_refused = |informer: &Value| {
        let problem = informer["problem"].as_str().unwrap_or_default();
        problem.contains("cache of ConfigMap") && problem.contains("raise --memory-budget")
    };
    wait_for_informer("the list to be refused", &is_refused).await;
    host.wait_for_successes("good/main", 1).await;
    eventually("the component to name the cause", async || {
        let error = host.component("watcher").await["error"].to_string();
        error.contains("memory budget").then_some(()).ok_or(error)
    })
    .await;

    delete_all().await;
    fill("small", 2).await;
    host.wait_for_successes("watcher/main", 2).await;
    let bytes = host.metric("davit_informer_memory_bytes", &[]).await;
    assert!((2e6..2.1e6).contains(&bytes.unwrap()), "{bytes:?}");

    // The same limit holds for a cache that grows through its watch.
    fill("watched", 34).await;
    wait_for_informer("the watch to be refused", &is_refused).await;
    delete_all().await;
    fill("other", 5).await;
    wait_for_informer("the cache to catch up", &|informer| {
        let bytes = informer["memoryBytes"].as_u64().unwrap();
        informer["problem"].is_null() && (5_000_000..5_100_000).contains(&bytes)
    })
    .await;
    delete_all().await;
}

#[tokio::test]
async fn too_large_a_compile_is_a_refusal_that_names_the_remedy() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let flags = args!["--memory-budget=16Mi", "--cache-dir", scenario.path("new")];
    let host = scenario.host(&[scenario.component("misbehave")], flags);
    let refusal = ["the compiler ran out of memory", "raise --memory-budget"];
    host.wait_for_log(&refusal).await;
}

#[tokio::test]
async fn starting_an_instance_is_not_charged_to_a_sync() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let clock = r#"
        (import "wasi:clocks/monotonic-clock@0.2.0"
            (instance $clock (export "now" (func (result u64)))))
        (core func $helper (canon lower (func $clock "now")))"#;
    let guest = WatGuest::with_key("one")
        .with_helper(clock, "(result i64)")
        .on_setup(
            "(i64.store (i32.const 64) (i64.add (call $helper) (i64.const 1_500_000_000)))
             (loop (br_if 0 (i64.lt_u (call $helper) (i64.load (i32.const 64)))))",
        );
    let limits = json!({"setupTimeout": "1m", "syncTimeout": "1s"});
    let host = scenario.host(&[entry(&scenario, "slow", &guest, limits)], [""; 0]);
    host.wait_for_successes("slow/main", 1).await;
}
