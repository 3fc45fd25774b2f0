//! Watches, readers, filters, indexes and lists.

use serde_json::{Value, json};

use super::{Exercise, assert_refused, create_widget};
use crate::support::{eventually, rule};

#[tokio::test]
async fn a_key_is_synced_again_for_what_it_read_missed_or_listed_and_for_nothing_else() {
    let Some(exercise) = Exercise::start("").await else {
        return;
    };
    exercise
        .run(
            "bystander",
            json!([{"get": ["inputs", "other"]}, {"list": ["inputs", "input=other", null]}]),
        )
        .await;
    assert_eq!(
        exercise
            .run("getter", json!([{"get": ["inputs", "a"]}]))
            .await,
        json!([null])
    );
    assert_eq!(
        exercise
            .run("lister", json!([{"list": ["inputs", "input=x", null]}]))
            .await,
        json!([[]])
    );

    exercise
        .put("a", json!({"input": "x"}), json!({"v": "1"}))
        .await;
    assert_eq!(
        exercise
            .until("getter", |results| results[0]["data"]["v"] == "1")
            .await["cause"],
        "read"
    );
    exercise
        .until("lister", |results| results[0] == json!(["a"]))
        .await;
    let listed = exercise.reports("lister").len();
    exercise
        .config_maps
        .merge("a", json!({"data": {"v": "2"}}))
        .await;
    exercise
        .until("getter", |results| results[0]["data"]["v"] == "2")
        .await;
    exercise.report("lister", listed).await;
    exercise
        .config_maps
        .merge("a", json!({"metadata": {"labels": {"input": "y"}}}))
        .await;
    exercise
        .until("lister", |results| results[0] == json!([]))
        .await;
    exercise.config_maps.delete("a").await;
    exercise
        .until("getter", |results| results[0].is_null())
        .await;
    assert_eq!(exercise.reports("bystander").len(), 1);
}

#[tokio::test]
async fn a_filter_sees_each_change_reads_but_cannot_write_and_queues_its_keys() {
    let Some(exercise) = Exercise::start("delete").await else {
        return;
    };
    for order in ["a", "b"] {
        exercise.run(order, json!([])).await;
    }
    exercise
        .put("signal", json!({"signal": ""}), json!({"wake": "a"}))
        .await;
    exercise
        .host
        .wait_for_log(&["filtered: added a; 2 orders; a write is Interrupted"])
        .await;
    assert_eq!(exercise.report("a", 1).await["cause"], "filter");
    exercise
        .config_maps
        .merge("signal", json!({"data": {"wake": "b"}}))
        .await;
    exercise
        .host
        .wait_for_log(&["filtered: updated a to b"])
        .await;
    exercise.report("b", 1).await;
    exercise.config_maps.delete("signal").await;
    exercise.host.wait_for_log(&["filtered: deleted b"]).await;
    exercise.report("b", 2).await;
    assert_eq!(
        (exercise.reports("a").len(), exercise.count("delete")),
        (2, 0)
    );
}

#[tokio::test]
async fn an_index_follows_its_objects_and_wakes_its_readers() {
    let Some(exercise) = Exercise::start("").await else {
        return;
    };
    exercise
        .run(
            "red",
            json!([{"list": ["inputs", "", "red"]}, {"list": ["inputs", "input=y", "red"]}]),
        )
        .await;
    for (name, label, colour) in [
        ("c", "x", "blue"),
        ("b", "y", "red,blue"),
        ("a", "x", "red"),
    ] {
        exercise
            .put(name, json!({"input": label}), json!({"colour": colour}))
            .await;
    }
    exercise
        .until("red", |results| *results == json!([["a", "b"], ["b"]]))
        .await;
    exercise
        .config_maps
        .merge("b", json!({"data": {"colour": "blue"}}))
        .await;
    exercise
        .until("red", |results| *results == json!([["a"], []]))
        .await;
    exercise.config_maps.delete("a").await;
    exercise
        .until("red", |results| *results == json!([[], []]))
        .await;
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
    let Some(exercise) = with_short_deadline().await else {
        return;
    };
    exercise.run("a", json!([])).await;
    exercise
        .put("trapper", json!({"signal": ""}), json!({"wake": "trap"}))
        .await;
    exercise
        .host
        .wait_for_log(&["the filter failed", "trapper", "told to trap"])
        .await;
    exercise.report("a", 1).await;

    exercise
        .put("spinner", json!({"signal": ""}), json!({"wake": "spin"}))
        .await;
    exercise.order("second", "other", json!([])).await;
    assert_eq!(exercise.report("other", 0).await["controller"], "second");
    // The guest loops twice: on the change, and in the replay that follows the failure.
    assert!(
        exercise
            .host
            .logged(&["the filter failed", "spinner"])
            .len()
            < 2
    );
    exercise
        .host
        .wait_for_log(&["the filter failed", "spinner", "filterTimeout limit of 5s"])
        .await;
    exercise.report("a", 2).await;
    exercise
        .put("sound", json!({"signal": ""}), json!({"wake": "a"}))
        .await;
    exercise.host.wait_for_log(&["filtered: added a"]).await;
}

#[tokio::test]
async fn an_object_that_traps_or_loops_the_indexer_is_left_out_and_reported() {
    let Some(exercise) = with_short_deadline().await else {
        return;
    };
    exercise
        .run(
            "lister",
            json!([{"list": ["inputs", "", "red"]}, {"list": ["inputs", "", null]}]),
        )
        .await;
    for colour in ["trap", "spin", "red"] {
        exercise
            .put(colour, json!({"input": ""}), json!({"colour": colour}))
            .await;
    }
    exercise.order("second", "other", json!([])).await;
    exercise.report("other", 0).await;
    assert!(
        exercise
            .host
            .logged(&["the indexer failed", "/spin"])
            .is_empty()
    );
    exercise
        .host
        .wait_for_log(&[
            "the indexer failed",
            "/trap",
            "told to trap",
            r#":"exercise""#,
        ])
        .await;
    exercise
        .host
        .wait_for_log(&["the indexer failed", "/spin", "indexerTimeout limit of 5s"])
        .await;
    exercise
        .until("lister", |results| {
            *results == json!([["red"], ["red", "spin", "trap"]])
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
    let exercise = Exercise::start_in(scenario, json!({"limits": {"memory": "8Mi"}}), &[]).await;
    assert_eq!(
        exercise.run("scale", json!(["weigh"])).await,
        json!([OBJECTS * BYTES])
    );
    // Delete these objects, or they would slow down tests that list all namespaces.
    let params = (
        kube::api::DeleteParams::default(),
        kube::api::ListParams::default(),
    );
    exercise
        .scenario
        .config_maps()
        .delete_collection(&params.0, &params.1)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_metadata_watch_asks_for_and_holds_nothing_else() {
    let Some(exercise) = Exercise::start("").await else {
        return;
    };
    exercise
        .put("a", json!({"input": "x"}), json!({"v": "1"}))
        .await;
    exercise
        .run(
            "both",
            json!([{"get": ["names", "a"]}, {"get": ["inputs", "a"]}]),
        )
        .await;
    let results = exercise
        .until("both", |results| {
            results[0].is_object() && results[1].is_object()
        })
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
        exercise
            .proxy
            .open(|request| request.is("watch", "configmaps")
                && request.headers.get("accept").is_some_and(wants_metadata)),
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
    let exercise = Exercise::start_in(scenario, json!({"config": {"group": GROUP}}), &[]).await;
    assert_eq!(
        exercise
            .run("a", json!(["serves", {"list": ["widgets", "", null]}]))
            .await,
        json!([false, []])
    );
    create_widget(&exercise.scenario, GROUP).await;
    exercise
        .until("a", |results| *results == json!([true, ["w"]]))
        .await;
}

#[tokio::test]
async fn each_controller_has_its_own_watches_and_bad_reads_are_errors_that_the_guest_handles() {
    let Some(exercise) = Exercise::start("").await else {
        return;
    };
    exercise.order(
        "second",
        "b",
        json!([{"rawList": ["inputs", []]}, {"get": ["inputs", "a"]}, {"rawList": ["orders", []]}]),
    )
    .await;
    let results = exercise.report("b", 0).await["results"].take();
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
    let results = exercise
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
            exercise
                .host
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
    let Some(exercise) = Exercise::start("").await else {
        return;
    };
    exercise
        .put(
            "misfit",
            json!({"order": "main"}),
            json!({"steps": "[]", "end": "never"}),
        )
        .await;
    for number in 0..9 {
        exercise.run(&format!("fit-{number}"), json!([])).await;
    }
    exercise
        .host
        .wait_for_log(&["misfit does not fit", "`data.end`", r#""attempt":2"#])
        .await;
    exercise
        .config_maps
        .merge("misfit", json!({"data": {"end": null}}))
        .await;
    exercise.report("misfit", 0).await;
}
