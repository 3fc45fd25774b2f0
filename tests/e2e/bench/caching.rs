//! Work that writes nothing: idling, starting, empty syncs and readers.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use super::{
    Arena,
    contender::{Contender, Running, settle},
    report::Report,
};

const DAVIT: &str = "Davit";

pub async fn idle(report: &mut Report, arena: &Arena, rounds: usize) {
    const COLD: &str = "Davit, just compiled";

    let resident = report.row("Idle: resident", "MiB");
    let anonymous = report.row("Idle: anonymous", "MiB");

    let wake_ups = report.row("Idle: wake-ups", "a second");
    for round in 0..rounds.min(3) {
        let cache = arena.scenario.path(&format!("cache-{round}"));
        for who in [COLD, DAVIT, "kube-rs"] {
            let running = match who {
                COLD | DAVIT => {
                    let flags = ["--cache-dir", cache.to_str().unwrap()];
                    Running::davit(arena, &[arena.scenario.component("misbehave")], &flags).await
                }
                _ => Running::peer(arena, "default", &[]).await,
            };
            if who != "kube-rs" {
                running.process.ready().await;
            }
            settle().await;
            // Sync one object and delete it again. This proves that the controller works, and makes
            // the code of a sync and a write resident, as in any controller in use.
            arena.scenario.tell("temporary", json!({"do": "ok"})).await;
            running.reaches(1, Running::patches).await;
            arena
                .scenario
                .objects("v1", "configmaps")
                .delete("temporary")
                .await;
            assert_eq!(
                running.count("davit_compiles_total", &[]).await,
                usize::from(who == COLD)
            );
            settle().await;

            // Resident memory includes the pages of the program's file; anonymous memory does not.
            report.add(&resident, who, running.memory("status", "VmRSS"));
            report.add(&anonymous, who, running.memory("status", "RssAnon"));
            if round == 0 && who != COLD {
                report.add(&wake_ups, who, count_wake_ups(&running).await);
            }
        }
    }
    report.add_to_plot(&resident);
}

/// A second, over a time in which the slowest regular chores come round twice.
async fn count_wake_ups(running: &Running) -> f64 {
    const SECONDS: u32 = 20;
    let before = running.sleeps();
    let mut after = before.clone();
    // A thread that ends takes its count with it.
    for _ in 0..SECONDS * 4 {
        sleep(Duration::from_millis(250)).await;
        after.extend(running.sleeps());
    }

    (after.values().sum::<f64>() - before.values().sum::<f64>()) / f64::from(SECONDS)
}

pub async fn start(report: &mut Report, arena: &Arena, contenders: &[Contender], rounds: usize) {
    let objects = arena.objects;
    let time = report.row(&format!("Start, cache and sync {objects} objects"), "s");
    let first = report.row(
        &format!("From a restart to the first sync, {objects} objects"),
        "s",
    );
    let resident = report.row(&format!("Resident with {objects} objects"), "MiB");
    let peak = report.row(&format!("Peak resident with {objects} objects"), "MiB");
    // Warms the cache of compiled code, and the API server.
    Contender::Davit
        .start(arena, None)
        .await
        .reaches(objects, Running::syncs)
        .await;
    for contender in contenders.iter().cycle().take(rounds * contenders.len()) {
        let (running, who) = (contender.start(arena, None).await, contender.name());
        for (row, syncs) in [(&first, 1), (&time, objects)] {
            let (reached, _) = running.reaches(syncs, Running::syncs).await;
            report.add(row, &who, (reached - running.started).as_secs_f64());
        }
        settle().await;
        running.confirm(arena, objects).await;
        report.add(&resident, &who, running.memory("status", "VmRSS"));
        report.add(&peak, &who, running.memory("status", "VmHWM"));
    }
}

/// Times syncs that only requeue their key, with one worker.
pub async fn empty_syncs(report: &mut Report, arena: &Arena, rounds: usize) {
    let row = report.row("A sync that does nothing, from queue to queue", "µs");
    for contender in Contender::PAIR.repeat(rounds) {
        let running = match contender {
            Contender::Davit => Running::davit(arena, &[arena.bench("again")], &[]).await,
            _ => Running::peer(arena, "default", &["--again", "--workers", "1"]).await,
        };
        let (began, before) = running.reaches(2 * arena.objects, Running::syncs).await;
        sleep(Duration::from_secs(1)).await;
        let (ended, after) = running.reaches(before + 1, Running::syncs).await;
        assert_eq!(
            running
                .count("controller_runtime_reconcile_errors_total", &[])
                .await,
            0
        );
        report.add(
            &row,
            &contender.name(),
            (ended - began).as_secs_f64() * 1e6 / (after - before) as f64,
        );
    }
}

pub async fn readers(report: &mut Report, arena: &Arena, rounds: usize) {
    let keys = arena.objects;
    let time = report.row(
        &format!("From an edit to the syncs of its {keys} readers"),
        "ms",
    );
    let resident = report.row(&format!("Resident with {keys} readers"), "MiB");
    let secrets = arena.scenario.objects("v1", "secrets");
    secrets
        .create(json!({"metadata": {"name": "shared"}}))
        .await;
    let running = Running::davit(arena, &[arena.bench("read")], &[]).await;
    running.reaches(keys, Running::syncs).await;
    for round in 1..=rounds {
        let began = Instant::now();
        secrets
            .merge(
                "shared",
                json!({"stringData": {"round": round.to_string()}}),
            )
            .await;
        let (ended, _) = running.reaches(keys * (round + 1), Running::syncs).await;
        report.add(&time, DAVIT, (ended - began).as_secs_f64() * 1e3);
    }
    settle().await;
    running.confirm(arena, keys * (rounds + 1)).await;
    report.add(&resident, DAVIT, running.memory("status", "VmRSS"));
    secrets.delete("shared").await;
}
