//! What each component costs, in the metrics and in `/status`.

use serde_json::json;

use crate::support::{Host, Scenario, eventually, revision, wat_guests::WatGuest};

const PAGE: f64 = 65536.0;

async fn usage(host: &Host, component: &str, what: &str) -> f64 {
    host.metric(
        &format!("davit_component_{what}"),
        &[("component", component)],
    )
    .await
    .unwrap()
}

#[tokio::test]
async fn a_spinning_guest_is_charged_as_it_spins_and_a_sleeping_one_is_not() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.put(
        "spinner.wasm",
        WatGuest::with_key("one").on_sync("(loop br 0)").build(),
    );
    scenario.tell("sleeper", json!({"do": "sleep"})).await;
    let components = [
        scenario.component("spinner"),
        scenario.component("misbehave"),
    ];
    let host = scenario.host(&components, ["--sync-timeout", "1h"]);
    host.wait_for_active_syncs(2).await;

    let before = usage(&host, "spinner", "cpu_seconds_total").await;
    eventually("CPU time", async || {
        usage(&host, "spinner", "cpu_seconds_total").await > before + 0.5
    })
    .await;
    assert!(usage(&host, "misbehave", "cpu_seconds_total").await < 0.25);
    assert!(host.component("spinner").await["cpuSeconds"].as_f64() > Some(0.5));
}

#[tokio::test]
async fn memory_is_that_of_the_live_instances_across_revisions() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let growing = |pages: u32| {
        WatGuest::with_key("one").on_sync(&format!("(drop (memory.grow (i32.const {pages})))"))
    };
    scenario.put("guest.wasm", growing(99).build());
    let host = scenario.host(&[scenario.component("guest")], ["--probation", "0s"]);
    host.wait_for_successes("guest/main", 1).await;
    assert_eq!(usage(&host, "guest", "memory_bytes").await, 100.0 * PAGE);
    assert_eq!(usage(&host, "guest", "instances").await, 1.0);
    let cpu_seconds = usage(&host, "guest", "cpu_seconds_total").await;

    scenario.put("guest.wasm", growing(9).build());
    host.wait_for_revision("guest", &revision(&growing(9).build()))
        .await;
    eventually("the old instance to go", async || {
        usage(&host, "guest", "memory_bytes").await == 10.0 * PAGE
    })
    .await;
    let status = host.component("guest").await;
    assert_eq!(
        (&status["memoryBytes"], &status["instances"]),
        (&json!(10 << 16), &json!(1))
    );
    assert!(usage(&host, "guest", "cpu_seconds_total").await > cpu_seconds);
}

#[tokio::test]
async fn a_removed_component_leaves_no_series_and_gets_them_anew_when_it_returns() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.put("stays.wasm", WatGuest::with_key("one").build());
    scenario.tell("object", json!({"do": "forbidden"})).await;
    let both = [scenario.component("stays"), scenario.component("misbehave")];
    let host = scenario.host(&both, [""; 0]);
    host.wait_for_successes("misbehave/main", 2).await;
    host.wait_for_successes("stays/main", 1).await;

    scenario.configure(&both[..1]);
    eventually("its series to go", async || {
        host.metrics()
            .await
            .lines()
            .find(|line| line.contains("misbehave"))
            .map_or(Ok(()), |line| Err(line.to_owned()))
    })
    .await;
    assert_eq!(host.successes("stays/main").await, 1);

    scenario.configure(&both);
    host.wait_for_successes("misbehave/main", 1).await;
    assert!(usage(&host, "misbehave", "instances").await >= 1.0);
}
