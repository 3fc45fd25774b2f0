//! What a key's writes mean for its next sync.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Exercise, create_widget};
use crate::support::{Fault, Rule, Seen, eventually, rule};

fn watches_inputs(request: &Seen) -> bool {
    request.is("watch", "configmaps") && request.parameter("labelSelector") == Some("input")
}

/// Makes the host open its watches of the inputs again, with `fault`.
async fn disturb_inputs(exercise: &Exercise, fault: Fault) -> Rule {
    eventually("both watches", async || {
        exercise.proxy.open(watches_inputs) == 2
    })
    .await;
    let rule = exercise.proxy.on(watches_inputs, fault);
    exercise.proxy.cut(watches_inputs).await;
    eventually("both watches to be back", async || rule.hits() >= 2).await;
    rule
}

/// Has the order synced again, and waits until it finds three children.
async fn assert_three_children(exercise: &Exercise) {
    exercise
        .config_maps
        .merge("parent", json!({"data": {"poke": "1"}}))
        .await;
    assert_eq!(exercise.report("parent", 1).await["results"], json!([3]));
    assert_eq!((exercise.count("create"), exercise.count("delete")), (3, 0));
}

#[tokio::test]
async fn late_watch_events_cause_no_second_create() {
    let Some(scenario) = Exercise::scenario("create delete", &[]).await else {
        return;
    };
    let exercise = Exercise::start_in(scenario, json!({}), &["--own-writes-timeout=1m"]).await;
    let _late = disturb_inputs(&exercise, Fault::DelayEvents(Duration::from_secs(3))).await;
    let lists = exercise.count("list");
    assert_eq!(
        exercise.run("parent", json!([{"children": 3}])).await,
        json!([0])
    );
    assert_three_children(&exercise).await;
    assert_eq!(exercise.count("list"), lists);
}

#[tokio::test]
async fn a_key_reads_live_when_its_writes_do_not_show_in_time() {
    let Some(scenario) = Exercise::scenario("create delete", &[]).await else {
        return;
    };
    let exercise = Exercise::start_in(scenario, json!({}), &["--own-writes-timeout=500ms"]).await;
    let _frozen = disturb_inputs(&exercise, Fault::Freeze).await;
    exercise.run("parent", json!([{"children": 3}])).await;
    assert_three_children(&exercise).await;
    exercise.host.wait_for_log(&["it reads live"]).await;
}

#[tokio::test]
async fn a_key_reads_live_after_a_write_whose_answer_was_lost() {
    let Some(exercise) = Exercise::start("create delete").await else {
        return;
    };
    let _frozen = disturb_inputs(&exercise, Fault::Freeze).await;
    let held = exercise.proxy.once(
        |request| request.is("create", "configmaps"),
        Fault::HoldReply,
    );
    exercise
        .order("main", "parent", json!([{"children": 1}]))
        .await;
    held.hit().await;
    exercise
        .proxy
        .cut(|request| request.is("create", "configmaps"))
        .await;
    assert_eq!(
        exercise.report("parent", 0).await["results"][0]["error"],
        "Unreachable"
    );

    exercise
        .config_maps
        .merge("parent", json!({"data": {"poke": "1"}}))
        .await;
    assert_eq!(exercise.report("parent", 1).await["results"], json!([1]));
    assert_eq!((exercise.count("create"), exercise.count("delete")), (1, 0));
}

#[tokio::test]
async fn a_failing_syncs_own_write_does_not_cut_its_backoff_short_but_an_edit_does() {
    let Some(exercise) = Exercise::start("patch").await else {
        return;
    };
    exercise
        .put(
            "a",
            json!({"order": "main"}),
            json!({"steps": r#"["stamp"]"#, "end": "fail"}),
        )
        .await;
    exercise.report("a", 7).await;
    exercise
        .config_maps
        .merge("a", json!({"data": {"steps": "[]", "end": null}}))
        .await;
    // The next retry would be 12.8 s away.
    assert_eq!(
        exercise.until("a", |results| *results == json!([])).await["cause"],
        "updated"
    );

    let stamps = exercise
        .proxy
        .requests(|request| request.is("patch", "configmaps"));
    for (retry, pair) in stamps.windows(2).enumerate() {
        let gap = pair[1].at - pair[0].at;
        assert!(
            gap >= Duration::from_millis(100 << retry),
            "retry {retry} came after {gap:?}"
        );
    }
}

#[tokio::test]
async fn an_edit_is_synced_even_if_a_failing_syncs_idle_patch_returns_its_version() {
    let Some(exercise) = Exercise::start("get patch").await else {
        return;
    };
    exercise
        .put("a", json!({"input": ""}), json!({"ours": "1"}))
        .await;
    let idle = json!({"verb": "merge", "name": "a", "body": {"data": {"ours": "1"}}});
    let steps =
        json!([{"get": ["inputs", "a"]}, {"call": {"verb": "get", "name": "a"}}, {"call": idle}]);
    exercise
        .put(
            "failing",
            json!({"order": "main"}),
            json!({"steps": steps.to_string(), "end": "fail"}),
        )
        .await;
    // The retry after the next one is 12.8 s away.
    exercise.report("failing", 6).await;
    let held = exercise
        .proxy
        .once(|request| request.is("get", "configmaps"), Fault::HoldReply);
    let _late = disturb_inputs(&exercise, Fault::DelayEvents(Duration::from_secs(2))).await;
    held.hit().await;
    exercise
        .config_maps
        .merge("a", json!({"data": {"theirs": "1"}}))
        .await;
    drop(held);
    assert_ne!(
        exercise
            .until("failing", |results| results[0]["data"]["theirs"] == "1")
            .await["cause"],
        "retry"
    );
}

#[tokio::test]
async fn a_hot_loop_is_throttled_and_reported_once_with_its_fields() {
    let Some(scenario) = Exercise::scenario("patch", &[]).await else {
        return;
    };
    let exercise = Exercise::start_in(scenario, json!({}), &["--hot-loop-threshold=4"]).await;
    // Each edit by somebody else causes a write too, and is no loop.
    exercise.put("a", json!({"input": ""}), json!({})).await;
    // Each is to another field, or the two writers would be in a fight.
    let fields = Vec::from_iter((0..8).map(|round| format!("v{round}")));
    let ours = Value::from_iter(fields.iter().map(|field| (field, "ours")));
    let copy = json!({"verb": "merge", "name": "a", "body": {"data": ours}});
    exercise
        .run("busy", json!([{"get": ["inputs", "a"]}, {"call": copy}]))
        .await;
    for field in &fields {
        exercise
            .config_maps
            .merge("a", json!({"data": {field: "theirs"}}))
            .await;
        exercise
            .config_maps
            .until("a", |object| object["data"][field] == "ours")
            .await;
        // An edit that comes while the key waits in the queue would pass for the key's own.
        crate::rollback::wait_until_idle(&exercise.host).await;
    }

    exercise.run("hot", json!(["stamp"])).await;
    let event = exercise.scenario.event("HotLoop").await;
    let message = event["message"].as_str().unwrap();
    assert!(
        message.contains("/hot") && message.contains("metadata.annotations.stamp"),
        "{message}"
    );
    exercise.report("hot", 5).await;
    let stamps = exercise
        .proxy
        .requests(|request| request.verb() == "patch" && request.path.ends_with("/hot"));
    let gaps: Vec<_> = stamps
        .windows(2)
        .map(|pair| pair[1].at - pair[0].at)
        .collect();
    assert!(
        gaps[3] >= Duration::from_secs(1) && gaps[4] >= Duration::from_secs(2),
        "{gaps:?}"
    );
    assert_eq!(
        exercise.host.metric("davit_hot_loops_total", &[]).await,
        Some(1.0)
    );
}

#[tokio::test]
async fn writes_for_a_deleted_object_do_not_reach_a_new_one_of_the_same_name() {
    const GROUP: &str = "namesake.exercise.test";
    let rules = [
        rule(GROUP, "widgets", "list watch patch"),
        rule(GROUP, "widgets/status", "patch"),
    ];
    let Some(scenario) = Exercise::scenario("get", &rules).await else {
        return;
    };
    create_widget(&scenario, GROUP).await;
    let widgets = scenario.objects(&format!("{GROUP}/v1"), "widgets");
    let exercise = Exercise::start_in(scenario, json!({"config": {"group": GROUP}}), &[]).await;
    exercise
        .run("awaits", json!([{"get": ["widgets", "w"]}]))
        .await;
    exercise
        .until("awaits", |results| results[0].is_object())
        .await;

    let slow = exercise
        .proxy
        .once(|request| request.is("get", "configmaps"), Fault::HoldReply);
    let wait = json!({"call": {"verb": "get", "name": "a"}});
    exercise
        .order(
            "main",
            "a",
            json!([{"get": ["widgets", "w"]}, wait, "status", "finalize"]),
        )
        .await;
    slow.hit().await;
    widgets.delete("w").await;
    create_widget(&exercise.scenario, GROUP).await;
    exercise.config_maps.delete("a").await;
    let (widget, order) = (
        widgets.get("w").await,
        exercise.order("main", "a", json!([])).await,
    );
    exercise.run("after-it", json!([])).await;
    drop(slow);

    let stale = exercise.report("a", 0).await["results"].take();
    assert_eq!(
        [&stale[2]["error"], &stale[3]["error"]],
        ["Conflict"; 2],
        "{stale}"
    );
    assert_eq!(
        exercise.report("a", 1).await["uid"],
        order["metadata"]["uid"]
    );
    assert_eq!(widgets.get("w").await, widget);

    exercise
        .until("awaits", |results| {
            results[0]["metadata"]["uid"] == widget["metadata"]["uid"]
        })
        .await;
    exercise
        .run(
            "b",
            json!([{"get": ["widgets", "w"]}, "status", "finalize"]),
        )
        .await;
    let widget: Value = widgets.get("w").await;
    assert_eq!(
        (
            &widget["status"]["seen"],
            &widget["metadata"]["finalizers"][0]
        ),
        (&json!(true), &json!("davit.example/exercise"))
    );
}
