//! The verdict covers the API server and the health checks.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::command::succeeds;
use crate::support::{Fault, Host, Proxy, Scenario, args, eventually};

async fn status_with(host: &Host, summary: &str) -> Value {
    eventually(summary, async || {
        let status = host.status().await;
        match status["verdict"]["summary"] == summary {
            true => Ok(status),
            false => Err(status["verdict"].clone()),
        }
    })
    .await
}

#[tokio::test]
async fn a_silent_or_draining_api_server_shows_everywhere_but_in_the_probes() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = (scenario.misbehave(args!["--kubeconfig", proxy.kubeconfig()])).await;
    let address = host.address("metrics").await.to_string();
    let healthy = "Nothing is failing · 1 component running";
    let metrics = async || {
        [
            host.metric("davit_api_server_usable", &[]).await,
            host.metric("davit_verdict", &[("level", "failing")]).await,
        ]
    };
    let status = status_with(&host, healthy).await;
    assert_eq!(status.get("clusterError"), Some(&Value::Null));

    // The open watch stays open and quiet, as on a healthy server.
    let drain = Fault::status(500, "InternalError");
    for (fault, cause) in [(Fault::Stall, "did not answer"), (drain, "not ready")] {
        let (outage, began) = (proxy.on(|_| true, fault), Instant::now());
        eventually(cause, async || {
            (host.status().await["clusterError"].to_string()).contains(cause)
        })
        .await;
        assert!(began.elapsed() < Duration::from_secs(30));
        assert_eq!(metrics().await, [Some(0.0), Some(1.0)]);
        let text = succeeds([&address]).await;
        assert!(
            text.contains("FAILING: The API server cannot be used") && text.contains(cause),
            "{text}"
        );
        assert_eq!(host.probe("/readyz").await.status, 200);
        drop(outage);
    }
    status_with(&host, healthy).await;
    assert_eq!(metrics().await, [Some(1.0), Some(0.0)]);
}

#[tokio::test]
async fn a_failing_check_is_in_the_verdict_of_its_component_and_a_paused_one_is_no_standby() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let (running, mut paused) = (
        scenario.component("misbehave"),
        scenario.component("misbehave"),
    );
    (paused["name"], paused["paused"]) = ("resting".into(), true.into());
    let host = scenario.host(&[running, paused], [""; 0]);
    let healthy = "Nothing is failing · 1 component running · 1 component paused";
    assert_eq!(
        status_with(&host, healthy).await["failingChecks"],
        json!([])
    );

    scenario.tell("mood", json!({"do": "unready"})).await;
    let status = status_with(&host, "1 check failing").await;
    assert_eq!(
        status["failingChecks"],
        json!([{"name": "misbehave/mood", "probe": "readiness", "reason": "told to be unready"}])
    );
    let levels = [0, 1].map(|index| status["components"][index]["verdict"]["level"].clone());
    assert_eq!(levels, ["failing", "ok"]);
    let text = succeeds([host.address("metrics").await.to_string()]).await;
    assert!(
        text.contains("misbehave/mood: the readiness check fails: told to be unready"),
        "{text}"
    );

    scenario.tell("mood", json!({"do": "ready"})).await;
    scenario.tell("waiter", json!({"do": "wait"})).await;
    let status = status_with(&host, "1 key requeued").await;
    assert_eq!(status["verdict"]["level"], "warning");

    scenario.put("misbehave.wasm", "broken");
    let status = status_with(&host, "2 components with an error · 1 key requeued").await;
    assert_eq!(
        status["components"][0]["verdict"],
        json!({"level": "failing", "summary": "Has an error · 1 key requeued"})
    );
}
