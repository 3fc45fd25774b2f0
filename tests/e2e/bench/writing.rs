//! Syncs that write.

use std::time::Instant;

use futures::TryStreamExt;
use kube::{
    ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde_json::json;
use tokio::time::timeout;

use super::{
    Arena, Size,
    contender::{Contender, Running},
    report::{Report, percentile},
};
use crate::support::{Cluster, PATIENCE, SYNCED_BY};

const WORKERS: u32 = 8;

/// The time from removing the annotation until a watch shows that the controller has restored it.
pub async fn reaction(report: &mut Report, cluster: Cluster, size: Size) {
    let rows = ["median", "99th percentile"]
        .map(|statistic| report.row(&format!("From an edit to the write: {statistic}"), "ms"));
    let mut arena = Arena::new(cluster, "ok").await;
    arena.grow_to(1).await;
    let (objects, api) = (
        arena.scenario.objects("v1", "configmaps"),
        arena.scenario.config_maps(),
    );
    for contender in Contender::PAIR.repeat(size.rounds) {
        let running = contender.start(&arena, None).await;
        running.reaches(1, Running::patches).await;
        let version = api
            .get_metadata("object-0")
            .await
            .unwrap()
            .resource_version()
            .unwrap();
        let mut changes = Box::pin(
            api.watch_metadata(&WatchParams::default(), &version)
                .await
                .unwrap(),
        );
        let mut times = Vec::new();
        for _ in 0..size.edits {
            let began = Instant::now();
            objects
                .merge("object-0", json!({"metadata": {"annotations": null}}))
                .await;
            loop {
                match timeout(PATIENCE, changes.try_next())
                    .await
                    .unwrap()
                    .unwrap()
                {
                    Some(WatchEvent::Modified(object))
                        if object.annotations().contains_key(SYNCED_BY) =>
                    {
                        break;
                    }
                    Some(WatchEvent::Modified(_) | WatchEvent::Bookmark(_)) => {}
                    other => panic!("an edit was followed by {other:?}"),
                }
            }
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        for (row, percent) in rows.iter().zip([50, 99]) {
            report.add(row, &contender.name(), percentile(&times, percent));
        }
    }
}

/// Each contender finds the other's annotation on every object, and writes its own.
pub async fn throughput(report: &mut Report, cluster: Cluster, size: Size) {
    let row = report.row("Sustained syncs that write", "ms each");
    let cpu = report.row("CPU for a sync that writes", "µs");
    let mut arena = Arena::new(cluster, "ok").await;
    arena.grow_to(size.writes).await;
    let mut previous = None;
    for contender in Contender::PAIR.repeat(size.rounds) {
        let running = contender.start(&arena, Some(WORKERS)).await;
        let (began, before) = running.reaches(1, Running::patches).await;
        let cpu_before = running.cpu_seconds();
        let counted = running
            .reaches_undisturbed(size.writes * 3 / 4, Running::patches)
            .await;
        report.add(
            &cpu,
            &contender.name(),
            (running.cpu_seconds() - cpu_before) * 1e6 / (counted - before).max(1) as f64,
        );
        let (ended, after) = running.reaches(size.writes, Running::patches).await;
        report.add(
            &row,
            &contender.name(),
            (ended - began).as_secs_f64() * 1e3 / (after - before).max(1) as f64,
        );

        let objects = arena
            .scenario
            .config_maps()
            .list_metadata(&ListParams::default())
            .await
            .unwrap();
        let mut writers: Vec<_> = objects
            .iter()
            .map(|object| object.annotations()[SYNCED_BY].clone())
            .collect();
        writers.dedup();
        assert!(
            writers.len() == 1 && previous.replace(writers.clone()) != Some(writers),
            "the contender did not annotate every object"
        );
    }
    report.add_to_plot(&cpu);
}
