//! A shadow run of settled keys, beside syncing them.

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::{Arena, contender::Running, report::Report};
use crate::support::another_build;

fn time_of(line: &Value) -> Timestamp {
    line["timestamp"].as_str().unwrap().parse().unwrap()
}

/// A candidate that passes is then synced on every key, so one swap gives both times.
pub async fn measure(report: &mut Report, arena: &Arena, rounds: usize) {
    let objects = arena.objects;
    let shadow = report.row(&format!("Shadow run of {objects} settled keys"), "s");
    let live = report.row("Syncing the same keys after the swap", "s");
    let ratio = report.row("The shadow run over the syncing", "times");
    let running = Running::davit(
        arena,
        &[arena.scenario.component("misbehave")],
        &["--shadow"],
    )
    .await;
    running.reaches(objects, Running::syncs).await;
    for swaps in 1..=rounds {
        let wasm = another_build("misbehave", &format!("shadow-{swaps}"));
        arena.scenario.put("misbehave.wasm", wasm);
        running.reaches((swaps + 1) * objects, Running::syncs).await;
        let synced = Timestamp::now();
        let passed = running
            .process
            .logged(&["passed its shadow run"])
            .swap_remove(swaps - 1);
        assert_eq!(passed["keys"], objects);
        let times = [
            passed["seconds"].as_f64().unwrap(),
            synced.duration_since(time_of(&passed)).as_secs_f64(),
        ];
        report.add(&shadow, "Davit", times[0]);
        report.add(&live, "Davit", times[1]);
        report.add(&ratio, "Davit", times[0] / times[1]);
    }
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        let sent = running
            .count("rest_client_requests_total", &[("method", method)])
            .await;
        // The host tells of each swap in an event.
        assert!(
            sent <= if method == "POST" { rounds } else { 0 },
            "{sent} of {method}"
        );
    }
    std::fs::remove_file(arena.scenario.path("misbehave.wasm")).unwrap();
}
