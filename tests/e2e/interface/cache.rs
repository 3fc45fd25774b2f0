//! Watches, readers, filters, indexes and lists.

use serde_json::{Value, json};

use super::{Exercise, assert_refused, create_widget};
use crate::support::{eventually, rule};

#[tokio::test]
async fn a_key_is_synced_again_for_what_it_read_missed_or_listed_and_for_nothing_else() {
    let Some(it) = Exercise::start("").await else {
        return;
    };
    it.run(
        "bystander",
        json!([{"get": ["inputs", "other"]}, {"list": ["inputs", "input=other", null]}]),
    )
    .await;
    assert_eq!(
        it.run("getter", json!([{"get": ["inputs", "a"]}])).await,
        json!([null])
    );
    assert_eq!(
        it.run("lister", json!([{"list": ["inputs", "input=x", null]}]))
            .await,
        json!([[]])
    );

    it.put("a", json!({"input": "x"}), json!({"v": "1"})).await;
    assert_eq!(
        it.until("getter", |it| it[0]["data"]["v"] == "1").await["cause"],
        "read"
    );
    it.until("lister", |it| it[0] == json!(["a"])).await;
    let listed = it.reports("lister").len();
    it.config_maps.merge("a", json!({"data": {"v": "2"}})).await;
    it.until("getter", |it| it[0]["data"]["v"] == "2").await;
    it.report("lister", listed).await;
    it.config_maps
        .merge("a", json!({"metadata": {"labels": {"input": "y"}}}))
        .await;
    it.until("lister", |it| it[0] == json!([])).await;
    it.config_maps.delete("a").await;
    it.until("getter", |it| it[0].is_null()).await;
    assert_eq!(it.reports("bystander").len(), 1);
}

#[tokio::test]
async fn a_filter_sees_each_change_reads_but_cannot_write_and_queues_its_keys() {
    let Some(it) = Exercise::start("delete").await else {
        return;
    };
    for order in ["a", "b"] {
        it.run(order, json!([])).await;
    }
    it.put("signal", json!({"signal": ""}), json!({"wake": "a"}))
        .await;
    it.host
        .wait_for_log(&["filtered: added a; 2 orders; a write is Interrupted"])
        .await;
    assert_eq!(it.report("a", 1).await["cause"], "filter");
    it.config_maps
        .merge("signal", json!({"data": {"wake": "b"}}))
        .await;
    it.host.wait_for_log(&["filtered: updated a to b"]).await;
    it.report("b", 1).await;
    it.config_maps.delete("signal").await;
    it.host.wait_for_log(&["filtered: deleted b"]).await;
    it.report("b", 2).await;
    assert_eq!((it.reports("a").len(), it.count("delete")), (2, 0));
}

#[tokio::test]
async fn an_index_follows_its_objects_and_wakes_its_readers() {
    let Some(it) = Exercise::start("").await else {
        return;
    };
    it.run(
        "red",
        json!([{"list": ["inputs", "", "red"]}, {"list": ["inputs", "input=y", "red"]}]),
    )
    .await;
    for (name, label, colour) in [
        ("c", "x", "blue"),
        ("b", "y", "red,blue"),
        ("a", "x", "red"),
    ] {
        it.put(name, json!({"input": label}), json!({"colour": colour}))
            .await;
    }
    it.until("red", |it| *it == json!([["a", "b"], ["b"]]))
        .await;
    it.config_maps
        .merge("b", json!({"data": {"colour": "blue"}}))
        .await;
    it.until("red", |it| *it == json!([["a"], []])).await;
    it.config_maps.delete("a").await;
    it.until("red", |it| *it == json!([[], []])).await;
}

async fn with_short_deadline() -> Option<Exercise> {
    Some(
        Exercise::start_in(
            Exercise::scenario("", &[]).await?,
            json!({"limits": {"syncTimeout": "5s"}}),
            &[],
        )
        .await,
    )
}

#[tokio::test]
async fn a_filter_that_traps_or_loops_queues_every_key_and_holds_up_no_other_controller() {
    let Some(it) = with_short_deadline().await else {
        return;
    };
    it.run("a", json!([])).await;
    it.put("trapper", json!({"signal": ""}), json!({"wake": "trap"}))
        .await;
    it.host
        .wait_for_log(&["the filter failed", "trapper", "told to trap"])
        .await;
    it.report("a", 1).await;

    it.put("spinner", json!({"signal": ""}), json!({"wake": "spin"}))
        .await;
    it.order("second", "other", json!([])).await;
    assert_eq!(it.report("other", 0).await["controller"], "second");
    // The loop is met twice: as a change, and in the replay that follows the failure.
    assert!(it.host.logged(&["the filter failed", "spinner"]).len() < 2);
    it.host
        .wait_for_log(&["the filter failed", "spinner", "filterTimeout limit of 5s"])
        .await;
    it.report("a", 2).await;
    it.put("sound", json!({"signal": ""}), json!({"wake": "a"}))
        .await;
    it.host.wait_for_log(&["filtered: added a"]).await;
}

#[tokio::test]
async fn an_object_that_traps_or_loops_the_indexer_is_left_out_and_reported() {
    let Some(it) = with_short_deadline().await else {
        return;
    };
    it.run(
        "lister",
        json!([{"list": ["inputs", "", "red"]}, {"list": ["inputs", "", null]}]),
    )
    .await;
    for colour in ["trap", "spin", "red"] {
        it.put(colour, json!({"input": ""}), json!({"colour": colour}))
            .await;
    }
    it.order("second", "other", json!([])).await;
    it.report("other", 0).await;
    assert!(it.host.logged(&["the indexer failed", "/spin"]).is_empty());
    it.host
        .wait_for_log(&[
            "the indexer failed",
            "/trap",
            "told to trap",
            r#":"exercise""#,
        ])
        .await;
    it.host
        .wait_for_log(&["the indexer failed", "/spin", "indexerTimeout limit of 5s"])
        .await;
    it.until("lister", |it| {
        *it == json!([["red"], ["red", "spin", "trap"]])
    })
    .await;
}

#[tokio::test]
async fn a_list_may_be_larger_than_the_guests_memory() {
    const OBJECTS: usize = 120;
    const BYTES: usize = 100 << 10;
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    let config_maps = scenario.objects("v1", "configmaps");
    for number in 0..OBJECTS {
        let metadata = json!({"name": format!("big-{number}"), "labels": {"input": ""}});
        config_maps
            .create(json!({"metadata": metadata, "data": {"pad": "x".repeat(BYTES)}}))
            .await;
    }
    let it = Exercise::start_in(scenario, json!({"limits": {"memory": "8Mi"}}), &[]).await;
    assert_eq!(
        it.run("scale", json!(["weigh"])).await,
        json!([OBJECTS * BYTES])
    );
    // Tests that list all namespaces should not pay for these.
    let params = (
        kube::api::DeleteParams::default(),
        kube::api::ListParams::default(),
    );
    it.scenario
        .config_maps()
        .delete_collection(&params.0, &params.1)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_metadata_watch_asks_for_and_holds_nothing_else() {
    let Some(it) = Exercise::start("").await else {
        return;
    };
    it.put("a", json!({"input": "x"}), json!({"v": "1"})).await;
    it.run(
        "both",
        json!([{"get": ["names", "a"]}, {"get": ["inputs", "a"]}]),
    )
    .await;
    let results = it
        .until("both", |it| it[0].is_object() && it[1].is_object())
        .await["results"]
        .take();
    assert_eq!(
        (&results[0]["data"], &results[1]["data"]),
        (&Value::Null, &json!({"v": "1"}))
    );
    assert_eq!(results[0]["metadata"], results[1]["metadata"]);
    let wants_metadata =
        |accept: &http::HeaderValue| accept.to_str().unwrap().contains("PartialObjectMetadata");
    assert_eq!(
        it.proxy.open(|it| it.is("watch", "configmaps")
            && it.headers.get("accept").is_some_and(wants_metadata)),
        1
    );
}

#[tokio::test]
async fn an_optional_watch_is_empty_until_its_kind_is_served() {
    const GROUP: &str = "optional.exercise.test";
    let Some(scenario) = Exercise::scenario("", &[rule(GROUP, "widgets", "list watch")]).await
    else {
        return;
    };
    let it = Exercise::start_in(scenario, json!({"config": {"group": GROUP}}), &[]).await;
    assert_eq!(
        it.run("a", json!(["serves", {"list": ["widgets", "", null]}]))
            .await,
        json!([false, []])
    );
    create_widget(&it.scenario, GROUP).await;
    it.until("a", |it| *it == json!([true, ["w"]])).await;
}

#[tokio::test]
async fn each_controller_has_its_own_watches_and_bad_reads_are_errors_that_the_guest_handles() {
    let Some(it) = Exercise::start("").await else {
        return;
    };
    it.order(
        "second",
        "b",
        json!([{"rawList": ["inputs", []]}, {"get": ["inputs", "a"]}, {"rawList": ["orders", []]}]),
    )
    .await;
    let results = it.report("b", 0).await["results"].take();
    assert_refused(&results[0], "NotGranted", "declares no watch \"inputs\"");
    assert_refused(&results[1], "NotGranted", "declares no watch");
    assert_eq!(results[2], 1);

    let cases = [
        (
            json!([["colour", "red"]]),
            "InvalidArgument",
            "unknown option \"colour\"",
        ),
        (
            json!([["namespace", "a"], ["namespace", "b"]]),
            "InvalidArgument",
            "twice",
        ),
        (
            json!([["labelSelector", "a in b"]]),
            "InvalidArgument",
            "selector",
        ),
        (
            json!([["index", "size"], ["indexValue", "1"]]),
            "InvalidArgument",
            "size",
        ),
        (
            json!([["labelSelector", "a".repeat(20_000)]]),
            "LimitExceeded",
            "labelSelector",
        ),
    ];
    let results = it
        .run(
            "a",
            cases
                .iter()
                .map(|(options, ..)| json!({"rawList": ["inputs", options]}))
                .collect(),
        )
        .await;
    for (position, (_, reason, complaint)) in cases.iter().enumerate() {
        assert_refused(&results[position], reason, complaint);
    }
    for controller in ["exercise/main", "exercise/second"] {
        let syncs = async || {
            it.host
                .metric(
                    "controller_runtime_reconcile_total",
                    &[("controller", controller)],
                )
                .await
        };
        eventually("one sync by each", async || syncs().await == Some(1.0)).await;
    }
}

#[tokio::test]
async fn an_object_that_does_not_fit_fails_only_its_own_key_and_names_the_field() {
    let Some(it) = Exercise::start("").await else {
        return;
    };
    it.put(
        "misfit",
        json!({"order": "main"}),
        json!({"steps": "[]", "end": "never"}),
    )
    .await;
    for number in 0..9 {
        it.run(&format!("fit-{number}"), json!([])).await;
    }
    it.host
        .wait_for_log(&["misfit does not fit", "`data.end`", r#""attempt":2"#])
        .await;
    it.config_maps
        .merge("misfit", json!({"data": {"end": null}}))
        .await;
    it.report("misfit", 0).await;
}
