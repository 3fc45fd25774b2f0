//! Runs each controller that Davit ships as its README and samples say, under the least RBAC.

mod labeler;
mod mirror;
mod reloader;
mod replicator;
mod rotator;
mod webapp;

use davit_testkit::{LocalClusterError, Testbed, apply_yaml};
use http::Method;
use serde_json::Value;

use crate::support::{Host, Proxy, Scenario, Seen, eventually, metric_in, repository, skip};

pub(crate) fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

/// Applies a sample in the scenario's namespace.
pub(crate) async fn apply_sample(scenario: &Scenario, path: &str) {
    let yaml = read(path).replace(
        "namespace: default",
        &format!("namespace: {}", scenario.namespace),
    );
    apply_yaml(&scenario.cluster.client(), &yaml).await.unwrap();
}

/// The component in a sample configuration, moved into the scenario.
pub(crate) fn sample_component(scenario: &Scenario, folder: &str, name: &str) -> Value {
    let config: Value =
        serde_saphyr::from_str(&read(&format!("{folder}/samples/config.yaml"))).unwrap();
    let mut component = config["components"][0].clone();
    assert_eq!(
        component["source"],
        format!("../../../target/wasm32-wasip2/release/{name}.wasm")
    );
    for field in ["source", "namespaces"] {
        component[field] = scenario.component(name)[field].take();
    }
    component
}

/// A cluster that no other test shares, for a controller that runs in all namespaces.
pub(crate) async fn own_cluster() -> Option<Testbed> {
    match Testbed::start().await {
        Err(davit_testkit::Error::Cluster(missing @ LocalClusterError::Missing(_))) => {
            skip(&missing.to_string())
        }
        other => return Some(other.unwrap()),
    }
    None
}

/// The writes that have gone through the proxy, apart from events.
fn writes(proxy: &Proxy) -> Vec<Seen> {
    proxy.requests(|request| request.method != Method::GET && request.resource() != "events")
}

async fn syncs(host: &Host) -> f64 {
    host.metric("controller_runtime_reconcile_total", &[])
        .await
        .unwrap_or_default()
}

/// Waits until the host has ended this many syncs, and has none queued or running.
async fn settle(host: &Host, syncs: f64) {
    eventually(&format!("{syncs} syncs and an empty queue"), async || {
        let metrics = host.metrics().await;
        let sum = |name| metric_in(&metrics, name, &[]).unwrap_or_default();
        let (ended, open) = (
            sum("controller_runtime_reconcile_total"),
            sum("workqueue_depth") + sum("controller_runtime_active_workers"),
        );
        if ended >= syncs && open == 0.0 {
            Ok(())
        } else {
            Err((ended, open))
        }
    })
    .await;
}
