//! Where components and keys go, and how that shows.

use davit_core::{Key, shards::shard_of};
use serde_json::{Value, json};

use super::{held, scenario, sharded, start, steps::Steppers, wait_for_spread};
use crate::support::{Answer, Browser, Host, eventually};

#[tokio::test]
async fn components_spread_and_only_an_owner_and_the_next_in_line_keep_their_caches() {
    let Some(scenario) = scenario(|scenario| vec![scenario.component("misbehave")]).await else {
        return;
    };
    let (mut components, names) = (Vec::new(), ["a", "b", "c", "d", "e", "f"]);
    for name in names {
        let mut component = scenario.component("misbehave");
        (component["name"], component["namespaces"]) =
            (json!(name), json!([scenario.cluster.namespace().await]));
        components.push(component);
    }
    scenario.configure(&components);
    scenario.generate_rbac(&components, &["--sharding".into()]);
    let mut replicas = Vec::new();
    for name in ["one", "two", "three"] {
        replicas.push(start(&scenario, name, &["--sharding"]).await);
    }
    eventually(
        "two components on each replica, and two caches of each",
        async || {
            let (mut running, mut caches) = (Vec::new(), Vec::new());
            for replica in &replicas {
                let status = replica.status().await;
                let own = status["components"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|component| component["state"] == "running");
                running.push(own.count());
                caches.push(status["informers"].as_array().unwrap().len());
                if status["verdict"]["level"] != "ok" {
                    return Err(status["verdict"].to_string());
                }
            }
            (running == [2, 2, 2] && caches.iter().sum::<usize>() == 12)
                .then_some(())
                .ok_or(format!("{running:?} {caches:?}"))
        },
    )
    .await;

    let last = replicas.pop().unwrap();
    assert!(last.stop().await.success());
    for name in names {
        wait_for_spread(&[&replicas[0], &replicas[1]], name, &[0, 1]).await;
    }
    let leases = format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases",
        scenario.namespace
    );
    eventually("the stopped replica's Lease to be deleted", async || {
        scenario
            .cluster
            .admin()
            .get::<Value>(&leases)
            .await
            .unwrap()["items"]
            .as_array()
            .unwrap()
            .len()
            == 4
    })
    .await;
}

#[tokio::test]
async fn status_the_command_the_page_and_metrics_show_who_holds_what() {
    let Some(scenario) = scenario(|scenario| vec![scenario.component("stepper")]).await else {
        return;
    };
    let flags = ["--sharding", "--shards=5"];
    let (one, two) = (
        start(&scenario, "one", &flags).await,
        start(&scenario, "two", &flags).await,
    );
    wait_for_spread(&[&one, &two], "stepper", &[2, 3]).await;

    let status = two.status().await;
    assert_eq!(
        (&status["leader"], &status["sharding"]["replicas"]),
        (&json!(false), &json!(["one", "two"]))
    );
    let owners =
        json!([{"identity": "one", "shards": [0, 1, 2]}, {"identity": "two", "shards": [3, 4]}]);
    assert_eq!(
        status["components"][0]["shards"],
        json!({"total": 5, "held": 2, "owners": owners, "unowned": 0})
    );
    for (name, value) in [
        ("davit_shards", 5.0),
        ("davit_shards_held", 2.0),
        ("davit_replicas", 2.0),
        ("leader_election_master_status", 0.0),
    ] {
        assert_eq!(two.metric(name, &[]).await, Some(value), "{name}");
    }
    let address = two.address("metrics").await.to_string();
    let text = Answer::of("status", [&address]).success();
    assert!(
        text.contains("two: one of 2 replicas") && text.contains("one (3), two (2)"),
        "{text}"
    );
    let text = Answer::of("status", [&address, "--key", "(singleton)"]).stdout;
    assert!(text.contains("for stepper, ask one"), "{text}");

    let Some(browser) = Browser::start().await else {
        return;
    };
    browser.open(&format!("http://{address}/")).await;
    browser
        .wait_for_text("main", "2 of 5 shards held here")
        .await;
}

#[tokio::test]
async fn a_key_of_another_replicas_shard_is_refused_loudly() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "stepper", 2)]).await else {
        return;
    };
    let (one, two) = (
        start(&scenario, "one", &["--sharding"]).await,
        start(&scenario, "two", &["--sharding"]).await,
    );
    wait_for_spread(&[&one, &two], "stepper", &[1, 1]).await;
    let names_in = |shard| {
        let namespace = &scenario.namespace;
        (0..)
            .map(|number| format!("k{number}"))
            .filter(move |name| shard_of(&Key::new(namespace, name), 2) == shard)
    };
    let (own, foreign) = (
        Vec::from_iter(names_in(0).take(3)),
        names_in(1).next().unwrap(),
    );
    let objects = scenario.objects("v1", "configmaps");
    for (name, other) in [(&own[0], &own[2]), (&own[1], &foreign)] {
        objects.create(json!({"metadata": {"name": name, "labels": {"stepper": ""}}, "data": {"queue": other, "wanted": "1"}})).await;
    }
    objects
        .until(&own[0], |object| {
            object["metadata"]["annotations"]["done"] == "1"
        })
        .await;
    one.wait_for_log(&["another replica's shard", &foreign, "shards: 1"])
        .await;
    assert!(one.metric("davit_foreign_keys_total", &[]).await >= Some(1.0));

    two.stop().await;
    objects
        .until(&own[1], |object| {
            object["metadata"]["annotations"]["done"] == "1"
        })
        .await;
}

#[tokio::test]
async fn replicas_recover_from_the_deletion_of_all_their_leases() {
    let Some(scenario) = scenario(|scenario| vec![sharded(scenario, "stepper", 4)]).await else {
        return;
    };
    let steppers = Steppers::create(&scenario, 8, 100).await;
    let (one, two) = (
        start(&scenario, "one", &["--sharding"]).await,
        start(&scenario, "two", &["--sharding"]).await,
    );
    wait_for_spread(&[&one, &two], "stepper", &[2, 2]).await;

    scenario
        .objects("coordination.k8s.io/v1", "leases")
        .delete("")
        .await;
    eventually("the terms to end", async || {
        held(&one, "stepper").await + held(&two, "stepper").await == 0
    })
    .await;
    steppers.want_all(super::ENDLESS).await;
    wait_for_spread(&[&one, &two], "stepper", &[2, 2]).await;
    steppers.progress().await;
    super::check_steps(&[&one, &two]);
}

#[tokio::test]
async fn a_replica_without_the_rbac_says_what_is_missing_and_is_not_ready() {
    let Some(scenario) = crate::support::Scenario::for_misbehave().await else {
        return;
    };
    let host = scenario.host(&[scenario.component("misbehave")], ["--sharding"]);
    host.wait_for_log(&["--sharding needs get, list, watch, create, update and delete on leases"])
        .await;
    assert_eq!(host.probe("/readyz").await.status, 500);
    assert_eq!(host.component("misbehave").await["shards"]["unowned"], 1);
}

#[tokio::test]
async fn bad_settings_are_refused_at_the_start() {
    let long_id = format!("--leader-election-id={}", "a".repeat(64));
    for (flags, cause) in [
        (
            &["--shards=4"][..],
            "--shards has no effect without --sharding",
        ),
        (
            &["--sharding", "--shards=0"],
            "--shards is a whole number from 1 to 1024",
        ),
        (
            &["--sharding", "--shards=1025"],
            "--shards is a whole number from 1 to 1024",
        ),
        (&["--sharding", &long_id], "at most 63 characters"),
        (
            &["--sharding", "--leader-election-renew-deadline=20s"],
            "must be greater than the renew deadline",
        ),
        (&["--sharding"], "sharding needs a cluster"),
    ] {
        let host = Host::spawn(flags);
        assert!(
            !host.wait().await.success() && host.log().contains(cause),
            "{flags:?}: {}",
            host.log()
        );
    }
}
