//! A large cluster's Pods, beside controller-runtime and kube-rs.

use std::collections::BTreeMap;

use base64::prelude::*;
use futures::{StreamExt, stream};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{
    Arena, Size,
    contender::{Contender, Running, settle},
    report::Report,
};
use crate::support::{
    OwnCluster, eventually,
    pod_samples::{replica, workload},
    rule,
};

const REPLICAS: usize = 100;
/// Without pages, kube-rs would need most of a small machine's memory.
const CONTENDERS: [Contender; 3] = [
    Contender::Davit,
    Contender::ControllerRuntime,
    Contender::Peer("paged"),
];

/// One Pod of each workload goes through the API server, which gives it its defaults and managed
/// fields. Its replicas go straight into etcd, since that is many times quicker. Returns one's name.
async fn fill(own: &OwnCluster, arena: &Arena, workloads: usize) -> String {
    let (pods, etcd, namespace) = (
        arena.scenario.objects("v1", "pods"),
        own.etcd(),
        &arena.scenario.namespace,
    );
    let add = async |number| {
        let (pod, status) = workload(number);
        let name = pods.create(pod).await["metadata"]["name"]
            .as_str()
            .unwrap()
            .to_owned();
        pods.merge(&format!("{name}/status"), status).await;
        let mut sample = pods.get(&name).await;
        sample["metadata"]
            .as_object_mut()
            .unwrap()
            .remove("resourceVersion");
        let (text, mut random, mut replicas) = (
            sample.to_string(),
            fastrand::Rng::with_seed(!(number as u64)),
            BTreeMap::new(),
        );
        while replicas.len() < REPLICAS - 1 {
            replicas.extend([replica(&sample, &text, &mut random)]);
        }
        let puts = replicas.iter().map(|(name, json)| {
            let [key, value] = [&format!("/registry/pods/{namespace}/{name}"), json]
                .map(|text| BASE64_STANDARD.encode(text));
            json!({"requestPut": {"key": key, "value": value}})
        });
        // A transaction has at most 1.5 MiB.
        for puts in Vec::from_iter(puts).chunks(50) {
            let request =
                http::Request::post("/v3/kv/txn").body(json!({"success": puts}).to_string().into());
            etcd.request::<Value>(request.unwrap()).await.unwrap();
        }
        name
    };
    stream::iter(0..workloads)
        .map(add)
        .buffer_unordered(4)
        .collect::<Vec<_>>()
        .await
        .remove(0)
}

async fn lists_served(arena: &Arena) -> f64 {
    let labels = [("resource", "pods"), ("verb", "LIST"), ("code", "200")];
    arena
        .server_metric("apiserver_request_total", &labels)
        .await
}

pub async fn measure(report: &mut Report, own: &OwnCluster, size: Size) {
    let (arena, workloads) = (Arena::new(own.cluster(), "noop").await, size.objects / 20);
    let count = workloads * REPLICAS;
    let time = report.row(&format!("Start, cache and sync {count} Pods"), "s");
    let cpu = report.row("CPU for that", "s");
    let anonymous = report.row(&format!("Anonymous memory with {count} Pods"), "MiB");
    let heap = report.row(
        "Of that, the heap that Go's last collection found in use",
        "MiB",
    );
    let peak = report.row("Peak resident memory for that, with a relist", "MiB");
    arena
        .scenario
        .user
        .grant(None, &[rule("", "pods", "list watch")])
        .await;
    let (name, pods) = (
        fill(own, &arena, workloads).await,
        arena.scenario.objects("v1", "pods"),
    );
    // Warms the cache of compiled code, and the API server.
    Contender::Davit
        .start_work(&arena, "pods")
        .await
        .reaches(count, Running::successes)
        .await;

    let mut frozen = BTreeMap::new();
    for contender in CONTENDERS.repeat(size.rounds.min(3)) {
        let who = contender.name();
        frozen.remove(&who);
        let running = contender.start_work(&arena, "pods").await;
        let (reached, _) = running.reaches(count, Running::successes).await;
        report.add(&time, &who, (reached - running.started).as_secs_f64());
        report.add(&cpu, &who, running.cpu_seconds());
        settle().await;
        assert_eq!(running.syncs().await, count, "{who}");
        report.add(&anonymous, &who, running.memory("status", "RssAnon"));
        if contender == Contender::ControllerRuntime {
            report.add(
                &heap,
                &who,
                running.count("go_gc_heap_live_bytes", &[]).await as f64 / f64::from(1 << 20),
            );
        }
        running.process.signal(Signal::STOP);
        frozen.insert(who, running);
    }

    // A new API server has no history, so each program must list again to learn of the edit.
    arena.scenario.tell("newer-than-any-pod", json!({})).await;
    own.restart_api_server().await;
    pods.merge(&name, json!({"metadata": {"labels": {"edited": "yes"}}}))
        .await;
    for (who, running) in frozen {
        let lists = lists_served(&arena).await;
        running.process.signal(Signal::CONT);
        running.reaches(count + 1, Running::successes).await;
        eventually("a relist", async || lists_served(&arena).await > lists).await;
        // kube-rs syncs the first page's objects while it still lists.
        eventually("the program to rest", async || {
            let before = running.cpu_seconds();
            settle().await;
            running.cpu_seconds() - before < 0.1
        })
        .await;
        report.add(&peak, &who, running.memory("status", "VmHWM"));
    }
    for row in [anonymous, peak, time] {
        report.add_to_plot(&row);
    }
}
