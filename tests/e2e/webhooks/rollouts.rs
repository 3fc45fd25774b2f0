//! Swaps, probation and shadow runs of webhooks.

use http::Method;
use serde_json::json;

use super::{Rig, order, traffic::Traffic};
use crate::{
    rollback::{first_revision, push, tagged, wait_for_rollback},
    support::{Host, eventually},
};

#[tokio::test]
async fn a_hundred_swaps_drop_no_request() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig.admitting("a", &[rig.misbehave(json!({}))], &[]).await;
    let traffic = Traffic::start(&rig).await;
    for tag in ["b", "c", "d"].into_iter().cycle().take(100) {
        host.wait_for_revision("misbehave", &push(&rig.scenario, tag))
            .await;
    }
    assert_eq!(
        traffic.finish().await,
        [first_revision(), tagged("b"), tagged("c"), tagged("d")].into()
    );
}

async fn wait_until_good(host: &Host, revision: &str) {
    eventually("the revision to be good", async || {
        host.component("misbehave").await["rollout"]["lastGood"] == revision
    })
    .await;
}

#[tokio::test]
async fn traps_roll_a_revision_back_unless_the_previous_one_traps_too() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig
        .admitting("a", &[rig.misbehave(json!({}))], &["--probation=10m"])
        .await;
    let bad = push(&rig.scenario, "b");
    host.wait_for_revision("misbehave", &bad).await;
    for _ in 0..6 {
        assert_eq!(rig.dry_run(json!({"admit": "panic"})).await.status, 500);
    }

    let only_new = json!({"admit": "panic", "only": bad});
    let mut failures = 0;
    eventually("the request to be answered again", async || {
        let status = rig.dry_run(only_new.clone()).await.status;
        failures += usize::from(status == 500);
        status == 201
    })
    .await;
    assert!(failures >= 3, "the first traps were counted");
    let status = wait_for_rollback(&host).await;
    assert_eq!(status["revision"], first_revision());
    assert!(
        status["error"].as_str().unwrap().contains("obey"),
        "{status}"
    );
}

#[tokio::test]
async fn missed_deadlines_on_a_standby_roll_back_every_replica() {
    let Some(rig) = Rig::new().await else { return };
    let (components, flags) = (
        [rig.misbehave(json!({"timeoutSeconds": 4}))],
        ["--leader-elect", "--probation=10m"],
    );
    let leader = rig.admitting("a", &components, &flags).await;
    wait_until_good(&leader, &first_revision()).await;
    rig.service.remove(&leader).await;
    let standby = rig.admitting("b", &components, &flags).await;

    let bad = push(&rig.scenario, "b");
    for host in [&leader, &standby] {
        host.wait_for_revision("misbehave", &bad).await;
    }
    eventually("the request to be answered again", async || {
        rig.dry_run(json!({"admit": "spin", "only": bad}))
            .await
            .status
            == 201
    })
    .await;
    for host in [&leader, &standby] {
        host.wait_for_revision("misbehave", &first_revision()).await;
    }
    let failed = [("code", "500")];
    assert_eq!(
        leader
            .metric("controller_runtime_webhook_requests_total", &failed)
            .await,
        Some(0.0)
    );
}

#[tokio::test]
async fn a_shadow_run_and_a_diff_report_the_objects_that_a_candidate_would_deny_or_change() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig
        .admitting("a", &[rig.misbehave(json!({}))], &["--shadow"])
        .await;
    for (name, data) in [
        ("doomed", json!({"admit": "deny", "only": tagged("b")})),
        ("fine", json!({})),
    ] {
        assert_eq!(
            rig.send(Method::POST, &rig.config_maps(), &order(name, data))
                .await
                .status,
            201
        );
    }
    let diff = async || {
        rig.scenario
            .diff(rig.scenario.cluster.kubeconfig(), &["--output=json"])
            .await
    };
    assert_eq!(diff().await.code, Some(0));

    let candidate = push(&rig.scenario, "b");
    let status = eventually("a hold", async || {
        Some(host.component("misbehave").await)
            .filter(|status| status["held"]["revision"] == candidate)
    })
    .await;
    assert_eq!(status["revision"], first_revision());
    let answer = diff().await;
    assert_eq!(answer.code, Some(1));
    for findings in [&status["held"], &answer.json()] {
        assert_eq!(
            [
                &findings["counts"]["denied"],
                &findings["counts"]["changed"]
            ],
            [1, 1],
            "{findings}"
        );
        assert_eq!(
            findings["denied"][0]["key"],
            format!("{}/doomed", rig.scenario.namespace)
        );
        assert!(
            findings["changes"][0]["diff"]
                .as_str()
                .unwrap()
                .contains(&candidate),
            "{findings}"
        );
    }
    assert_eq!(
        rig.dry_run(json!({"admit": "deny", "only": candidate}))
            .await
            .status,
        201
    );
}

#[tokio::test]
async fn a_renamed_webhook_goes_on_denying_while_its_new_registration_is_refused() {
    let Some(rig) = Rig::new().await else { return };
    let host = rig
        .admitting("a", &[rig.misbehave(json!({}))], &["--probation=0s"])
        .await;
    rig.scenario
        .configure(&[rig.misbehave(json!({"obeyAs": "renamed", "matchCondition": "1 +"}))]);
    host.wait_for_trouble(
        "misbehave",
        "running",
        &["the API server refuses its webhooks"],
    )
    .await;
    assert_eq!(rig.dry_run(json!({"admit": "deny"})).await.status, 403);

    rig.scenario
        .configure(&[rig.misbehave(json!({"obeyAs": "renamed"}))]);
    eventually("the new name to deny", async || {
        rig.dry_run(json!({"admit": "deny"}))
            .await
            .body
            .contains("renamed.misbehave")
    })
    .await;
}
