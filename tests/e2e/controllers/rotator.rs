//! The rotator.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{sample_component, settle, writes};
use crate::support::{Fault, Host, Objects, Proxy, Scenario, args, eventually};

const NAME: &str = "session-key";
const ROTATED_AT: &str = "davit.example/rotated-at";

async fn scenario() -> Option<(Scenario, Proxy, Objects)> {
    let scenario = Scenario::with_generated_rbac().await?;
    let (proxy, secrets) = (
        Proxy::start(scenario.user.kubeconfig()).await,
        scenario.objects("v1", "secrets"),
    );
    Some((scenario, proxy, secrets))
}

fn start(scenario: &Scenario, proxy: &Proxy, period: &str, overlap: &str) -> Host {
    let mut component = sample_component(scenario, "guests/rotator", "rotator");
    for (field, value) in [
        ("namespace", &*scenario.namespace),
        ("period", period),
        ("overlap", overlap),
        ("grace", "2s"),
    ] {
        component["config"][field] = value.into();
    }
    scenario.host(&[component], args!["--kubeconfig", proxy.kubeconfig()])
}

fn rotated_at(secret: &Value) -> Timestamp {
    secret["metadata"]["annotations"][ROTATED_AT]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

async fn wait_until_stale(host: &Host) {
    eventually("the check to fail", async || {
        let reply = host.probe("/readyz?verbose").await;
        let failed = reply
            .body
            .lines()
            .any(|line| line.starts_with("[-]") && line.contains("fresh"));
        if reply.status != 200 && failed {
            Ok(())
        } else {
            Err(reply.body)
        }
    })
    .await;
}

#[tokio::test]
async fn the_schedule_and_the_overlap_survive_a_restart() {
    let Some((scenario, proxy, secrets)) = scenario().await else {
        return;
    };
    let host = start(&scenario, &proxy, "1h", "10m");
    host.ready().await;
    let first = secrets.get(NAME).await;
    assert!(first["data"]["current"].is_string() && first["data"]["previous"].is_null());
    assert_eq!(
        host.metric("rotator_rotations_total", &[("component", "rotator")])
            .await,
        Some(1.0)
    );
    assert_eq!(
        scenario.event("Rotated").await["involvedObject"]["name"],
        NAME
    );
    assert!(host.stop().await.success());

    // The annotation is the whole schedule, so the test sets it back instead of waiting.
    let due_soon = async |minutes| {
        let due = Timestamp::now() + Duration::from_secs(8);
        let since = due - Duration::from_mins(minutes);
        secrets
            .merge(
                NAME,
                json!({"metadata": {"annotations": {ROTATED_AT: since.to_string()}}}),
            )
            .await;
        due
    };
    let due = due_soon(60).await;
    let host = start(&scenario, &proxy, "1h", "10m");
    let second = secrets
        .until(NAME, |secret| {
            secret["data"]["current"] != first["data"]["current"]
        })
        .await;
    assert!(rotated_at(&second) >= due);
    assert_eq!(second["data"]["previous"], first["data"]["current"]);
    eventually("the time of the rotation", async || {
        let seconds = host
            .metric("rotator_last_rotation_timestamp_seconds", &[])
            .await;
        seconds == Some(rotated_at(&second).as_duration().as_secs_f64())
    })
    .await;
    assert!(host.stop().await.success());

    let due = due_soon(10).await;
    let host = start(&scenario, &proxy, "1h", "10m");
    let third = secrets
        .until(NAME, |secret| secret["data"]["previous"].is_null())
        .await;
    assert!(Timestamp::now() >= due);
    assert_eq!(third["data"]["current"], second["data"]["current"]);
    settle(&host, 2.0).await;
    assert_eq!(writes(&proxy).len(), 3);
}

#[tokio::test]
async fn the_check_fails_for_a_foreign_secret_and_for_an_overdue_rotation() {
    let Some((scenario, proxy, secrets)) = scenario().await else {
        return;
    };
    let foreign = secrets
        .create(json!({"metadata": {"name": NAME}, "stringData": {"current": "theirs"}}))
        .await;
    let host = start(&scenario, &proxy, "2s", "1s");
    scenario.event("NotManaged").await;
    wait_until_stale(&host).await;
    assert_eq!(secrets.get(NAME).await, foreign);

    secrets.delete(NAME).await;
    host.ready().await;
    eventually("a timer to rotate it", async || {
        host.metric("rotator_rotations_total", &[]).await >= Some(2.0)
    })
    .await;
    let outage = proxy.on(
        |request| request.is("patch", "secrets"),
        Fault::status(500, "InternalError"),
    );
    outage.hit().await;
    wait_until_stale(&host).await;
    drop(outage);
    host.ready().await;
}
