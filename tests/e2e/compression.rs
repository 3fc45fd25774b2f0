//! Cached objects that are alike take little memory, and guests still get each one whole.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::{
    Host, Scenario, eventually,
    pod_samples::{replica, workload},
    rule,
    wat_guests::WatGuest,
};

const WORKLOADS: usize = 4;
const REPLICAS: usize = 100;

/// The bytes of the host's one cache, once that has `count` objects.
async fn cache_bytes(host: &Host, count: usize) -> f64 {
    eventually("the cache to be full", async || {
        let informer = host.status().await["informers"][0].clone();
        informer["memoryBytes"]
            .as_f64()
            .filter(|_| informer["objects"] == count)
    })
    .await
}

#[tokio::test]
async fn pods_are_compressed_whether_they_come_in_a_list_or_start_under_a_watch() {
    let Some(scenario) = Scenario::new(&[rule("", "pods", "list watch")]).await else {
        return;
    };
    let (pods, components, count) = (
        scenario.objects("v1", "pods"),
        [scenario.component("pods")],
        WORKLOADS * REPLICAS,
    );
    let watching = scenario.host(&components, [""; 0]);
    watching.ready().await;
    let start = async |number: usize| {
        let (mut sample, status) = workload(number / REPLICAS);
        json_patch::merge(
            &mut sample,
            &json!({"metadata": {"name": "NAME!", "uid": "UID!", "creationTimestamp": "TIME!"}, "status": status["status"]}),
        );
        let (name, text) = replica(
            &sample,
            &sample.to_string(),
            &mut fastrand::Rng::with_seed(number as u64),
        );
        let mut pod: Value = serde_json::from_str(&text).unwrap();
        let status = json!({"status": pod["status"].take()});
        pods.create(pod).await;
        pods.merge(&format!("{name}/status"), status).await;
        let mut stored = pods.get(&name).await;
        stored["metadata"]["managedFields"].take();
        stored.to_string().len() as f64
    };
    let plain: f64 = stream::iter(0..count)
        .map(start)
        .buffered(4)
        .collect::<Vec<_>>()
        .await
        .iter()
        .sum();
    // The guest fails on a Pod that it cannot decode, or that has no status yet.
    watching.wait_for_successes("pods/pods", count as u32).await;
    let listing = scenario.host(&components, [""; 0]);
    listing.wait_for_successes("pods/pods", count as u32).await;

    let [watched, listed] = [
        cache_bytes(&watching, count).await,
        cache_bytes(&listing, count).await,
    ]
    .map(|bytes| bytes / plain);
    println!(
        "{:.0} bytes of JSON a Pod; the cache counts {listed:.2} of that after a list, and {watched:.2} after a watch",
        plain / count as f64
    );
    assert!(listed < 0.4 && watched < 0.6, "{listed} {watched}");
}

#[tokio::test]
async fn secrets_are_not_compressed() {
    let Some(scenario) = Scenario::new(&[rule("", "secrets", "list watch")]).await else {
        return;
    };
    for number in 0..10 {
        let secret = json!({"metadata": {"name": format!("same-{number}")}, "stringData": {"key": "x".repeat(6000)}});
        scenario.objects("v1", "secrets").create(secret).await;
    }
    scenario.put(
        "watcher.wasm",
        WatGuest::watching("", "Secret", "secrets").build(),
    );
    let host = scenario.host(&[scenario.component("watcher")], [""; 0]);
    assert!(cache_bytes(&host, 10).await > 80_000.0);
}
