//! How long a controller pauses while its code is replaced.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;

use super::{Arena, contender::Running, report::Report};
use crate::support::another_build;

/// The guest logs a pulse about every 2 ms, so the pause is at most the longest gap between two
/// pulses.
pub async fn measure(report: &mut Report, arena: &Arena, rounds: usize) {
    let pause = report.row(
        &format!(
            "Longest gap between syncs in a swap, {} objects",
            arena.objects
        ),
        "ms",
    );
    let calm = report.row("Longest gap in an equal time without a swap", "ms");
    let time = report.row("From a replaced file to the switch, with its compile", "s");
    let cache = arena.scenario.path("cache-of-swaps");
    let running = Running::davit(
        arena,
        &[arena.bench("pulse")],
        &["--cache-dir", cache.to_str().unwrap()],
    )
    .await;
    let finished = async |host: &Running| {
        host.count(
            "controller_runtime_reconcile_total",
            &[("result", "success")],
        )
        .await
    };
    running.reaches(arena.objects, finished).await;

    for swaps in 1..=3 * rounds {
        let (from, began) = (Timestamp::now(), Instant::now());
        arena.scenario.put(
            "bench.wasm",
            another_build("bench", &format!("swap-{swaps}")),
        );
        let swapped = async |host: &Running| {
            host.count("davit_revision_changes_total", &[("outcome", "swapped")])
                .await
        };
        let (switched, _) = running.reaches(swaps, swapped).await;
        running.reaches((swaps + 1) * arena.objects, finished).await;
        let (until, took) = (Timestamp::now(), began.elapsed());
        running
            .reaches(1, async |_| {
                usize::from(began.elapsed() > 2 * took + Duration::from_millis(100))
            })
            .await;

        let lines = running.process.logged(&[r#""message":"pulse""#]);
        let pulses: Vec<Timestamp> = lines
            .iter()
            .map(|line| line["timestamp"].as_str().unwrap().parse().unwrap())
            .collect();
        report.add(&time, "Davit", (switched - began).as_secs_f64());
        report.add(&pause, "Davit", longest_gap_ms(&pulses, from, until));
        report.add(&calm, "Davit", longest_gap_ms(&pulses, until, until + took));
    }
}

/// The longest gap between pulses that overlaps the time from `from` to `until`.
fn longest_gap_ms(pulses: &[Timestamp], from: Timestamp, until: Timestamp) -> f64 {
    assert!(
        pulses.last().is_some_and(|last| *last > until),
        "the pulse has stopped"
    );
    let gaps = pulses
        .array_windows()
        .filter(|[earlier, later]| *later > from && *earlier < until);
    gaps.map(|[earlier, later]| later.duration_since(*earlier).as_secs_f64() * 1e3)
        .fold(0.0, f64::max)
}
