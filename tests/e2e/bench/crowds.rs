//! Many controllers: components of one host, or processes.

use std::time::Instant;

use serde_json::Value;

use super::{
    Arena, Size,
    contender::{Contender, Running, settle},
    report::Report,
};
use crate::support::{another_build, eventually};

pub async fn measure(report: &mut Report, arena: &Arena, size: Size, baseline_watches: f64) {
    let objects = arena.objects;
    let open_watches = async || all_watches(arena).await - baseline_watches;
    let counts = if objects == 0 {
        vec![size.components]
    } else {
        vec![size.components / 10, size.components]
    };
    for count in counts {
        let time = report.row(
            &format!("Start {count} controllers on {objects} objects"),
            "s",
        );
        let memory = report.row(
            &format!("Memory (PSS) of {count} controllers on {objects} objects"),
            "MiB",
        );
        let watches = report.row(
            &format!("Watches of {count} controllers on {objects} objects"),
            "open",
        );
        let components = different_components(arena, count);
        // Warms the cache of compiled code.
        start(Contender::Davit, arena, &components).await;
        // Of the tuned forms, the paged one needs less memory.
        let contenders = &Contender::ALL[..if objects == 0 { 2 } else { 3 }];
        for contender in contenders.repeat(size.rounds.min(3)) {
            eventually("earlier watches to close", async || {
                open_watches().await == 0.0
            })
            .await;
            let (began, who) = (Instant::now(), contender.name());
            let crowd = start(contender, arena, &components).await;
            if objects > 0 {
                report.add(&time, &who, began.elapsed().as_secs_f64());
            }
            eventually("their watches to open", async || {
                open_watches().await >= crowd.len() as f64
            })
            .await;
            settle().await;
            report.add(
                &memory,
                &who,
                crowd
                    .iter()
                    .map(|running| running.memory("smaps_rollup", "Pss"))
                    .sum(),
            );
            if objects > 0 && count == size.components {
                report.add(&watches, &who, open_watches().await);
            }
            for running in &crowd {
                running.confirm(arena, objects * count / crowd.len()).await;
            }
        }
        if objects > 0 && count == size.components {
            report.add_to_plot(&memory);
        }
    }
}

/// Each component has its own digest, so they share no code in the host.
fn different_components(arena: &Arena, count: usize) -> Vec<Value> {
    let component = |number| {
        let name = format!("crowd-{number}");
        arena
            .scenario
            .put(&format!("{name}.wasm"), another_build("misbehave", &name));
        arena.scenario.component(&name)
    };
    (0..count).map(component).collect()
}

/// Returns once each controller has synced each object.
async fn start(contender: Contender, arena: &Arena, components: &[Value]) -> Vec<Running> {
    let Contender::Peer(form) = contender else {
        let host = Running::davit(arena, components, &["--cache-sync-timeout", "15m"]).await;
        host.reaches(components.len() * arena.objects, Running::syncs)
            .await;
        host.reaches(components.len(), async |host| {
            host.count("davit_component_info", &[]).await
        })
        .await;
        return vec![host];
    };
    let crowd =
        futures::future::join_all(components.iter().map(|_| Running::peer(arena, form, &[]))).await;
    for running in &crowd {
        running.reaches(arena.objects, Running::syncs).await;
    }
    crowd
}

/// The API server's count of open namespaced watches on ConfigMaps, including its own watch in
/// kube-system.
pub async fn all_watches(arena: &Arena) -> f64 {
    let labels = [
        ("resource", "configmaps"),
        ("scope", "namespace"),
        ("verb", "WATCH"),
    ];
    arena
        .server_metric("apiserver_longrunning_requests", &labels)
        .await
}
