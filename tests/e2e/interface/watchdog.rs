//! The `watchdog` import, with the DNS owner check.

use serde_json::json;

use super::{Exercise, assert_refused};
use crate::{
    dns::DnsServer,
    owner_check::create_owner_record,
    support::{Fault, eventually, rule},
};

const NAME: &str = "owner.shoot.test";

async fn owned_by_us(verbs: &str) -> Option<(Exercise, DnsServer)> {
    let scenario = Exercise::scenario(
        verbs,
        &[rule("extensions.gardener.cloud", "dnsrecords", "get")],
    )
    .await?;
    create_owner_record(
        scenario.cluster,
        &scenario.namespace,
        "shoot",
        NAME,
        &["us"],
    )
    .await;
    let dns = DnsServer::start().await.unwrap();
    dns.set_txt(NAME, &["us"]);
    let flags = [
        "--watchdog-name-server",
        &dns.address.to_string(),
        "--sync-timeout=10m",
    ];
    Some((Exercise::start_in(scenario, json!({}), &flags).await, dns))
}

#[tokio::test]
async fn a_change_of_owner_cancels_guarded_syncs_and_their_writes_and_refuses_new_work() {
    let Some((exercise, dns)) = owned_by_us("patch").await else {
        return;
    };
    for step in ["spin", "scribble"] {
        exercise
            .order("second", step, json!([{"guard": "shoot"}, step]))
            .await;
        exercise
            .host
            .wait_for_log(&[&format!("guarded {step}")])
            .await;
    }
    eventually("writes", async || exercise.count("patch") >= 3).await;
    // With one write held, none is on its way to the proxy when the sync is cancelled.
    let held = exercise.proxy.once(
        |request| request.is("patch", "configmaps"),
        Fault::HoldReply,
    );
    held.hit().await;
    let writes = exercise.count("patch");

    dns.set_txt(NAME, &["them"]);
    for order in ["/spin", "/scribble"] {
        exercise
            .host
            .wait_for_log(&["the sync failed", order, "its check is false"])
            .await;
    }
    drop(held);
    // The guard refuses the retries of those syncs.
    for order in ["spin", "scribble"] {
        assert_refused(
            &exercise.report(order, 0).await["results"][0],
            "WatchdogRefused",
            "its check is false",
        );
        exercise.config_maps.delete(order).await;
    }
    exercise
        .order("second", "new", json!([{"guard": "shoot"}, "stamp"]))
        .await;
    assert_refused(
        &exercise.report("new", 0).await["results"][0],
        "WatchdogRefused",
        "its check is false",
    );
    assert_eq!(exercise.count("patch"), writes);

    dns.set_txt(NAME, &["us"]);
    // The refused sync reported success, and nothing about its object has changed.
    eventually("the refused work to resume", async || {
        exercise.count("patch") > writes
    })
    .await;
}

#[tokio::test]
async fn a_sync_that_has_released_its_guard_goes_on() {
    let Some((exercise, dns)) = owned_by_us("get").await else {
        return;
    };
    let held = exercise
        .proxy
        .once(|request| request.is("get", "configmaps"), Fault::HoldReply);
    let read = json!({"call": {"verb": "get", "name": "released", "show": "/kind"}});
    exercise
        .order(
            "second",
            "released",
            json!([{"guard": "shoot"}, "release", read]),
        )
        .await;
    held.hit().await;
    exercise
        .order("second", "guarded", json!([{"guard": "shoot"}, "spin"]))
        .await;
    exercise.host.wait_for_log(&["guarded guarded"]).await;

    dns.set_txt(NAME, &["them"]);
    exercise
        .host
        .wait_for_log(&["the sync failed", "/guarded", "its check is false"])
        .await;
    drop(held);
    assert_eq!(
        exercise.report("released", 0).await["results"],
        json!([null, null, "ConfigMap"])
    );
}
