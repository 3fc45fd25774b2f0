//! A guest that asks its imports for too much hits a documented limit, and loses no work.

use serde_json::{Value, json};

use super::Exercise;
use crate::support::{WebServer, eventually};

const FAILED: &str = "the sync failed; it will be retried";

/// With one worker, so that nothing leaves the queue during a sync.
async fn limited(limits: Value) -> Option<Exercise> {
    Some(
        Exercise::start_in(
            Exercise::scenario("create", &[]).await?,
            json!({"limits": limits, "workers": 1}),
            &[],
        )
        .await,
    )
}

impl Exercise {
    /// Asks for `count` of `what`, and checks that `limit` lets `expected` through.
    async fn flood(&self, what: &str, count: u32, limit: &str, expected: u32) {
        let result = self.run("flood", json!([{"flood": [what, count]}])).await[0].take();
        let refusal = result["refusal"].as_str().unwrap_or_default();
        assert!(
            result["got"] == expected && refusal.contains(&format!("`limits.{limit}`")),
            "{result}"
        );
        assert!(self.host.limit_hits(limit).await >= f64::from(count - expected));
    }
}

#[tokio::test]
async fn keys_past_the_limit_are_refused_and_their_sync_is_retried_until_they_fit() {
    let Some(exercise) = limited(json!({"queuedKeys": 50})).await else {
        return;
    };
    exercise.flood("keys", 200, "queuedKeys", 49).await;
    exercise
        .host
        .wait_for_log(&[FAILED, "a key was not queued", "queuedKeys limit of 50"])
        .await;
    exercise.run("bystander", json!([])).await;

    exercise
        .scenario
        .configure(&[exercise.scenario.component("exercise")]);
    exercise
        .until("flood", |results| results[0]["got"] == 200)
        .await;
}

#[tokio::test]
async fn a_filter_waits_for_room_in_the_queue_and_loses_no_key() {
    let Some(exercise) = limited(json!({"queuedKeys": 50})).await else {
        return;
    };
    exercise.run("last", json!([])).await;
    let keys: String = (0..500).map(|number| format!("key-{number},")).collect();
    exercise
        .put(
            "signal",
            json!({"signal": ""}),
            json!({"wake": keys + "last"}),
        )
        .await;
    assert_eq!(exercise.report("last", 1).await["cause"], "filter");
    exercise.host.wait_for_successes("exercise/main", 502).await;
    exercise
        .host
        .wait_for_log(&["a filter waits for room", "queuedKeys limit of 50"])
        .await;
}

#[tokio::test]
async fn timers_past_the_limit_are_refused_and_their_sync_is_retried() {
    let Some(exercise) = limited(json!({"timers": 20})).await else {
        return;
    };
    exercise.flood("timers", 200, "timers", 20).await;
    exercise
        .host
        .wait_for_log(&[FAILED, "timers limit of 20"])
        .await;
    assert_eq!(
        exercise.report("flood", 1).await["results"][0]["got"],
        20,
        "the timers that it has can be set again"
    );
}

#[tokio::test]
async fn label_values_past_the_limit_make_no_series() {
    let Some(exercise) = limited(json!({"metricSeries": 30})).await else {
        return;
    };
    exercise.flood("series", 200, "metricSeries", 30).await;
    assert_eq!(
        exercise
            .host
            .metrics()
            .await
            .lines()
            .filter(|line| line.starts_with("exercise_"))
            .count(),
        30
    );
    exercise
        .host
        .wait_for_log(&["a call was refused", "metricSeries limit of 30"])
        .await;
}

#[tokio::test]
async fn listings_past_the_limit_are_refused() {
    let Some(exercise) = limited(json!({"listings": 5})).await else {
        return;
    };
    exercise.flood("listings", 20, "listings", 5).await;
}

#[tokio::test]
async fn a_key_with_too_many_reads_still_hears_of_every_change() {
    for limit in ["readsPerKey", "reads"] {
        let Some(exercise) = limited(json!({limit: 10})).await else {
            return;
        };
        assert_eq!(
            exercise
                .run("reader", json!([{"flood": ["reads", 30]}]))
                .await[0]["got"],
            30
        );
        assert_eq!(exercise.host.limit_hits(limit).await, 20.0);
        exercise
            .put("flood-29", json!({"input": ""}), json!({}))
            .await;
        assert_eq!(exercise.report("reader", 1).await["cause"], "read");
    }
}

#[tokio::test]
async fn an_object_with_too_many_index_values_is_left_out_and_reported() {
    let Some(exercise) = limited(json!({"indexValues": 2})).await else {
        return;
    };
    exercise
        .put(
            "many",
            json!({"input": ""}),
            json!({"colour": "red,green,blue"}),
        )
        .await;
    exercise
        .put("two", json!({"input": ""}), json!({"colour": "red,green"}))
        .await;
    exercise
        .host
        .wait_for_log(&["the indexer failed", "/many", "indexValues limit of 2"])
        .await;
    exercise
        .run("lister", json!([{"list": ["inputs", "", "red"]}]))
        .await;
    exercise
        .until("lister", |results| *results == json!([["two"]]))
        .await;
}

#[tokio::test]
async fn a_huge_argument_ends_at_the_value_limit() {
    let Some(exercise) = limited(json!({"valueSize": "1Mi"})).await else {
        return;
    };
    exercise
        .order(
            "main",
            "big",
            json!([{"call": {"verb": "create", "name": "copy", "pad": 2 << 20}}]),
        )
        .await;
    exercise
        .host
        .wait_for_log(&[FAILED, "valueSize limit of 1Mi"])
        .await;
    assert_eq!(exercise.count("create"), 0);
}

#[tokio::test]
async fn the_host_keeps_no_long_http_method() {
    let Some(scenario) = Exercise::scenario("", &[]).await else {
        return;
    };
    let server = WebServer::start(|_| Some(Default::default())).await;
    let exercise = Exercise::start_in(
        scenario,
        json!({"config": {"hosts": [server.address]}}),
        &[],
    )
    .await;
    let steps = [64, 65].map(|length| json!({"http": ["M".repeat(length), server.url("/")]}));
    let results = exercise.run("a", json!(steps)).await;
    assert_eq!(
        (&results[0]["status"], &results[1]["status"]),
        (&json!(200), &Value::Null),
        "{results}"
    );
}

#[tokio::test]
async fn a_trap_after_a_flood_of_output_is_logged_with_the_end_of_stderr() {
    let Some(exercise) = limited(json!({})).await else {
        return;
    };
    exercise
        .order("main", "loud", json!([{"abort": "out of cheese"}]))
        .await;
    exercise
        .host
        .wait_for_log(&[
            FAILED,
            "the end of its stderr",
            "out of cheese",
            "backtrace",
        ])
        .await;
    eventually("the cut to be counted", async || {
        exercise.host.limit_hits("logPerCall").await >= 1.0
    })
    .await;
}
