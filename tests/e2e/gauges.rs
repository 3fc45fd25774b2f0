//! A guest's gauges across a change of leader.

use serde_json::json;

use crate::support::{Fault, Proxy, Scenario, args, eventually, rule};

const GAUGE: &str = "rotator_last_rotation_timestamp_seconds";

#[tokio::test]
async fn a_former_leader_stops_exporting_its_guests_gauges() {
    let rules = [
        rule("", "secrets", "get list watch create update patch"),
        rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        ),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let mut rotator = scenario.component("rotator");
    rotator["config"] = json!({"namespace": scenario.namespace, "period": "1h"});
    let flags = args![
        "--kubeconfig",
        proxy.kubeconfig(),
        "--leader-elect",
        "--leader-election-lease-duration=5s",
        "--leader-election-renew-deadline=4s",
        "--leader-election-retry-period=1s"
    ];
    let host = scenario.host(&[rotator], flags);
    let is_exported = async || host.metric(GAUGE, &[]).await.is_some();
    eventually("the gauge", is_exported).await;

    let cut = proxy.on(|request| request.resource() == "leases", Fault::Stall);
    eventually("the gauge to end", async || !is_exported().await).await;
    assert_eq!(host.metric("rotator_rotations_total", &[]).await, Some(1.0));

    drop(cut);
    eventually("the gauge of the next term", is_exported).await;
}
