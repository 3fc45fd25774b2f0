//! Hundreds of swaps lose no work and leak nothing.

use std::{collections::HashMap, time::Duration};

use serde_json::json;

use crate::support::{Host, Proxy, Scenario, another_build, args, eventually, revision};

async fn swap(scenario: &Scenario, host: &Host, wasm: &[u8]) {
    scenario.put("misbehave.wasm", wasm);
    let wanted = revision(wasm);
    eventually("a swap", async || {
        host.component("misbehave").await["revision"] == wanted
    })
    .await;
}

#[tokio::test]
async fn two_hundred_swaps_under_edits_lose_nothing_overlap_nowhere_and_list_once() {
    const OBJECTS: usize = 8;
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let mut component = scenario.component("misbehave");
    component["logLevel"] = "debug".into();
    let host = scenario.host(&[component], args!["--kubeconfig", proxy.kubeconfig()]);
    host.ready().await;

    let builds = ["b", "c", "d"].map(|tag| another_build("misbehave", tag));
    let swaps = async {
        for wasm in builds.iter().cycle().take(200) {
            swap(&scenario, &host, wasm).await;
        }
    };
    let edits = async {
        let mut pace = tokio::time::interval(Duration::from_millis(50));
        pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for edit in 0.. {
            pace.tick().await;
            // Long enough that nearly every swap finds syncs in flight.
            scenario
                .tell(
                    &format!("object-{}", edit % OBJECTS),
                    json!({"do": "slow", "ms": "80", "edit": edit.to_string()}),
                )
                .await;
        }
    };
    tokio::select! {
        () = swaps => {}
        () = edits => {}
    }

    // Only a sync that reads this last version, which takes the annotation away, puts it back.
    let last = revision(&builds[199 % builds.len()]);
    for name in (0..OBJECTS).map(|number| format!("object-{number}")) {
        let patch = kube::api::Patch::Merge(json!({"metadata": {"annotations": null}}));
        scenario.wait_synced_by(&name, &last).await;
        scenario
            .config_maps()
            .patch(&name, &Default::default(), &patch)
            .await
            .unwrap();
        scenario.wait_synced_by(&name, &last).await;
    }
    assert_eq!(
        host.metric("davit_revision_changes_total", &[("outcome", "swapped")])
            .await,
        Some(200.0)
    );
    assert_eq!(
        host.metric("controller_runtime_reconcile_errors_total", &[])
            .await,
        Some(0.0)
    );
    assert_eq!(
        proxy.requests(|seen| seen.is("list", "configmaps")).len(),
        1
    );

    let (mut asleep, lines) = (HashMap::new(), host.logged(&["guest::own_level"]));
    assert!(lines.len() > 400, "{} lines", lines.len());
    for line in lines {
        let (key, dozes) = (
            line["span"]["key"].as_str().unwrap().to_owned(),
            line["message"] == "dozing off",
        );
        assert_ne!(
            asleep.insert(key, dozes).unwrap_or(false),
            dozes,
            "two syncs of one key overlap at {line}"
        );
    }
}

#[tokio::test]
async fn swaps_in_quick_succession_end_on_the_last_file() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.host(
        &[scenario.component("misbehave")],
        args!["--cache-dir", scenario.path("cache")],
    );
    scenario.tell("object", json!({"do": "ok"})).await;
    host.ready().await;
    for (compiles, tag) in [(2.0, "b"), (3.0, "c")] {
        scenario.put("misbehave.wasm", another_build("misbehave", tag));
        eventually("a compile to begin", async || {
            host.metric("davit_compiles_total", &[]).await == Some(compiles)
        })
        .await;
    }
    let last = another_build("misbehave", "d");
    scenario.put("misbehave.wasm", &last);
    scenario.wait_synced_by("object", &revision(&last)).await;
    assert_eq!(
        host.component("misbehave").await["history"][0]["to"],
        revision(&last)
    );
}

/// Its compiled code holds 1 MiB of data, which each instance copies into its memory.
#[cfg(target_os = "linux")]
fn heavy_guest(number: usize) -> Vec<u8> {
    const BYTES: usize = 1 << 20;
    let items = format!(
        r#"(memory $copy 16) (data $ballast "{}")"#,
        "x".repeat(BYTES)
    );
    let copy =
        format!("(memory.init $copy $ballast (i32.const 0) (i32.const 0) (i32.const {BYTES}))");
    let guest = crate::support::wat_guests::WatGuest::with_key(&number.to_string());
    guest.with_items(&items).on_setup(&copy).build()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_hundred_components_leave_memory_level_and_the_disk_cache_bounded() {
    const CACHE_BYTES: u64 = 32 << 20;
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let flags = args![
        "--cache-dir",
        scenario.path("cache"),
        "--cache-size",
        CACHE_BYTES.to_string()
    ];
    let host = scenario.host(&[scenario.component("misbehave")], flags);
    scenario.tell("object", json!({"do": "ok"})).await;
    let resident = async || {
        host.metric("process_resident_memory_bytes", &[])
            .await
            .unwrap()
            / f64::from(1 << 20)
    };

    let mut early = 0.0;
    for number in 1..=100 {
        // A real guest takes seconds to compile, so most of the hundred are stand-ins of its size.
        let is_real = number % 10 == 0;
        let mut wasm = match is_real {
            true => another_build("misbehave", &format!("build-{number}")),
            false => heavy_guest(number),
        };
        if number == 50 {
            // A custom section of 2^26 bytes, with an empty name.
            wasm.extend([0, 0x80, 0x80, 0x80, 0x20]);
            wasm.resize(wasm.len() + (1 << 26), 0);
        }
        swap(&scenario, &host, &wasm).await;
        if is_real {
            scenario.wait_synced_by("object", &revision(&wasm)).await;
        }
        if number == 20 {
            early = resident().await;
        }
    }
    let late = resident().await;
    println!("resident after 20 swaps: {early:.1} MiB; after 100: {late:.1} MiB");
    assert!(late < early + 20.0, "{early} MiB grew to {late} MiB");

    let maps = std::fs::read_to_string(format!("/proc/{}/maps", host.pid())).unwrap();
    let mapped: std::collections::HashSet<_> = maps
        .lines()
        .filter_map(|line| Some(line.split_once("/compiled/")?.1))
        .collect();
    assert!((1..=3).contains(&mapped.len()), "{mapped:?}");
    let cached: u64 = std::fs::read_dir(scenario.path("cache/compiled"))
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().len())
        .sum();
    assert!(
        CACHE_BYTES / 2 < cached && cached <= CACHE_BYTES,
        "{cached}"
    );
}
