//! Davit and native peers in turn, on one API server. docs/performance.md has the method.

mod caching;
mod contender;
mod crowds;
mod go;

mod pods;
mod replicas;
mod report;
mod shadow;
mod swaps;
mod webapp;
mod webhooks;
mod writing;

use std::env;

use futures::StreamExt;
use serde_json::{Map, Value, json};

use self::{
    caching::{empty_syncs, idle, readers, start},
    contender::{Contender, settle},
    report::Report,
};
use crate::support::{Cluster, OwnCluster, Scenario, built, metric_in, rule};

/// A benchmark that removes the controller's annotation again and again is in a fight with it.
pub const NO_THROTTLE: &str = "--hot-loop-threshold=1000000";

#[derive(Clone, Copy)]
struct Size {
    /// Some rows also use a tenth of this number, or ten times as many.
    objects: usize,
    /// Some rows also use a tenth of this number.
    components: usize,
    edits: usize,
    writes: usize,
    rounds: usize,
}

const FULL: Size = Size {
    objects: 10_000,
    components: 100,
    edits: 500,
    writes: 2000,
    rounds: 5,
};
const TINY: Size = Size {
    objects: 50,
    components: 10,
    edits: 10,
    writes: 100,
    rounds: 1,
};

/// A namespace whose ConfigMaps the contenders work on.
struct Arena {
    scenario: Scenario,
    task: &'static str,
    objects: usize,
}

impl Arena {
    async fn new(cluster: Cluster, task: &'static str) -> Self {
        let rules = [
            rule("", "configmaps", "list watch patch"),
            rule("", "secrets", "list watch"),
        ];
        Self {
            scenario: Scenario::on(cluster, &rules).await,
            task,
            objects: 0,
        }
    }

    /// Creates ConfigMaps until there are `objects`. Each is 2.3 KB as the API server serves it.
    async fn grow_to(&mut self, objects: usize) {
        let mut data: Map<_, _> = (0..16)
            .map(|number| (format!("setting-{number:02}"), "x".repeat(80).into()))
            .collect();
        data.insert("do".into(), self.task.into());
        let api = self.scenario.objects("v1", "configmaps");
        let create = |number| {
            let metadata = json!({
                "name": format!("object-{number}"),
                "labels": {"davit.example/misbehave": ""},
            });
            api.create(json!({"metadata": metadata, "data": data}))
        };
        futures::stream::iter(self.objects..objects)
            .map(create)
            .buffer_unordered(16)
            .count()
            .await;
        self.objects = objects;
    }

    /// One of the API server's own metrics, or 0 if it has no such series.
    async fn server_metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let request = http::Request::get("/metrics")
            .body(Default::default())
            .unwrap();
        let metrics = self
            .scenario
            .cluster
            .admin()
            .send(request, None)
            .await
            .unwrap();
        metric_in(str::from_utf8(&metrics).unwrap(), name, labels).unwrap_or_default()
    }

    /// Puts the guest `bench` into the scenario's folder, and returns its configuration entry.
    fn bench(&self, work: &str) -> Value {
        let mut component = self.scenario.component("bench");
        component["config"] = json!({"work": work});
        component
    }
}

#[tokio::test]
#[ignore = "a measurement, for a quiet machine: tests/bench.sh"]
async fn run() {
    let size = if env::var_os("BENCH_TINY").is_some() {
        TINY
    } else {
        FULL
    };
    let only = env::var("BENCH_ONLY").ok();
    let wanted = |part: &str| {
        only.as_ref()
            .is_none_or(|only| only.split(',').any(|name| name == part))
    };
    let own = OwnCluster::start()
        .await
        .expect("the benchmark needs etcd and kube-apiserver");
    let mut report = Report::default();

    let mut arena = Arena::new(own.cluster(), "noop").await;
    settle().await;
    let baseline_watches = crowds::all_watches(&arena).await;
    if wanted("idle") {
        idle(&mut report, &arena, size.rounds).await;
    }
    if wanted("write") {
        writing::reaction(&mut report, own.cluster(), size).await;
        writing::throughput(&mut report, own.cluster(), size).await;
    }
    if wanted("webhook") {
        webhooks::measure(&mut report, own.cluster(), size).await;
    }
    for objects in [0, size.objects / 10] {
        arena.grow_to(objects).await;
        if wanted("crowd") {
            crowds::measure(&mut report, &arena, size, baseline_watches).await;
        }
    }
    if wanted("readers") {
        readers(&mut report, &arena, size.rounds).await;
    }
    if ["start", "readers", "empty", "swap", "shadow", "scale"]
        .into_iter()
        .any(wanted)
    {
        arena.grow_to(size.objects).await;
    }
    if wanted("start") || wanted("scale") {
        start(&mut report, &arena, &Contender::ALL, size.rounds).await;
    }
    if wanted("readers") {
        readers(&mut report, &arena, size.rounds).await;
    }
    if wanted("empty") {
        empty_syncs(&mut report, &arena, size.rounds).await;
    }
    if wanted("swap") {
        swaps::measure(&mut report, &arena, size.rounds).await;
    }
    if wanted("shadow") {
        shadow::measure(&mut report, &arena, size.rounds).await;
    }
    if wanted("scale") {
        arena.grow_to(size.objects * 10).await;
        start(
            &mut report,
            &arena,
            &Contender::ALL[..2],
            size.rounds.min(3),
        )
        .await;
    }
    drop((arena, own));
    if wanted("pods") {
        pods::measure(&mut report, &OwnCluster::start().await.unwrap(), size).await;
    }
    if wanted("webapp") {
        let flags = crate::support::args!["--service-cluster-ip-range=10.0.0.0/16"];
        let own = OwnCluster::start_with_flags(&flags).await.unwrap();
        webapp::measure(&mut report, own.cluster(), size).await;
    }
    if wanted("replicas") {
        let own = OwnCluster::start().await.unwrap();
        replicas::measure(&mut report, own.cluster(), size).await;
    }
    if wanted("go") {
        let own = OwnCluster::start().await.unwrap();
        go::measure(&mut report, own.cluster(), size).await;
    }
    report.publish(&built("").join("bench"));
}
