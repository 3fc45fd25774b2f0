use serde_json::Value;

use super::*;

fn activity(rig: &Rig) -> Value {
    serde_json::to_value(rig.controller.activity_reader().read().unwrap()).unwrap()
}

fn pick<const N: usize>(value: &Value, fields: [&str; N]) -> Value {
    fields
        .iter()
        .map(|field| value.get(field).unwrap().clone())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_shows_its_last_error_attempts_retry_and_first_cause_until_it_succeeds() {
    let outcome = |_, number| async move {
        if number < 3 {
            Err(format!("no {number}").into())
        } else {
            DONE
        }
    };
    let rig = Rig::start(
        spec(outcome)
            .rate_limiter(backoff_from(1000))
            .initial_key(key("a")),
    );
    rig.until(3500).await;
    let expected = json!([{
        "key": "ns/a", "kind": "error", "lastError": "no 2", "attempts": 3,
        "failingSeconds": 3.5, "retryInSeconds": 3.5, "cause": "initial",
        "errorCut": false, "lastFailureSeconds": 0.5,
    }]);
    assert_eq!(
        pick(&activity(&rig), ["failing", "failingTotal", "delayed"]),
        json!([expected, 1, 1])
    );
    rig.until(7001).await;
    assert_eq!(
        pick(&activity(&rig), ["failing", "failingTotal", "delayed"]),
        json!([[], 0, 0])
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_that_will_not_be_retried_stays_listed_and_says_so() {
    let outcome = |cx: SyncContext, _| async move {
        match cx.key().name() {
            "terminal" => Err(SyncError::terminal("never")),
            "panic" => panic!("boom"),
            "requeue" => Ok(Action::Requeue),
            "timeout" => std::future::pending().await,
            _ => failure(),
        }
    };
    for (name, attempts) in [
        ("terminal", 1),
        ("panic", 3),
        ("requeue", 3),
        ("timeout", 3),
        ("error", 3),
    ] {
        let rig = Rig::start(spec(outcome).max_retries(2).sync_timeout(ms(100)));
        rig.add(name);
        rig.until(HOUR).await;
        let shown = pick(
            &activity(&rig)["failing"][0],
            ["kind", "attempts", "retryInSeconds"],
        );
        assert_eq!(shown, json!([name, attempts, null]));
    }
}

#[tokio::test(start_paused = true)]
async fn failing_keys_and_their_errors_are_listed_in_part_and_the_rest_can_be_asked_for() {
    let outcome = |_, number| async move {
        if number < 70 {
            Err(SyncError::terminal("é".repeat(9000)))
        } else {
            DONE
        }
    };
    let rig = Rig::start(spec(outcome));
    (0..70).for_each(|number| rig.add(&format!("{number:02}")));
    settle().await;
    let shown = activity(&rig);
    assert_eq!(
        (
            shown["failing"].as_array().unwrap().len(),
            &shown["failingTotal"]
        ),
        (50, &json!(70))
    );
    assert_eq!(shown["failing"][49]["lastError"], "é".repeat(1024) + "…");

    rig.add("00");
    settle().await;
    let shown = activity(&rig);
    assert_eq!(shown["failingTotal"], 69);
    assert_eq!(
        pick(&shown["failing"][49], ["key", "lastError", "errorCut"]),
        json!(["ns/50", "é".repeat(1024) + "…", true])
    );

    let query = crate::queue::KeyQuery::parse("filter=ns/69").unwrap();
    let found = serde_json::to_value(rig.controller.activity_reader().search(&query)).unwrap();
    assert_eq!(found["failingMatched"], 1);
    let error = found["failing"][0]["lastError"].as_str().unwrap();
    assert!(error.starts_with(&"é".repeat(8000)));
}

#[tokio::test(start_paused = true)]
async fn syncs_in_flight_show_their_age_and_a_due_timer_counts_as_queued() {
    let rig = Rig::start(taking(10_000));
    rig.add("a b");
    rig.controller.queue().add_after(key("due"), ms(1000));
    rig.controller.queue().add_after(key("later"), ms(HOUR));
    rig.until(2500).await;
    let in_flight = json!([{"key": "ns/a", "cause": "queued", "seconds": 2.5}]);
    assert_eq!(
        pick(
            &activity(&rig),
            ["inFlight", "queueDepth", "delayed", "workers"]
        ),
        json!([in_flight, 2, 1, 1])
    );
}

#[tokio::test(start_paused = true)]
async fn the_timeline_holds_what_happened_unwatched_and_forgets_it_after_ten_minutes() {
    let outcome = |cx: SyncContext, _| async move {
        pass(if cx.key().name() == "slow" {
            12_000
        } else {
            1000
        })
        .await;
        if cx.key().name() == "bad" {
            Err(SyncError::terminal("no"))
        } else {
            DONE
        }
    };
    let rig = Rig::start(spec(outcome));
    rig.add("a slow bad");
    rig.until(20_000).await;
    let shown = activity(&rig);
    let series = pick(&shown["timeline"], ["syncs", "errors", "queueDepth"]);
    assert_eq!(
        series,
        json!([[1, 0, 2, 0, 0], [0, 0, 1, 0, 0], [3, 1, 1, 0, 0]])
    );
    let recent = [
        "syncsPerSecond",
        "errorsPerSecond",
        "meanSyncSeconds",
        "longestSyncSeconds",
    ];
    assert_eq!(pick(&shown, recent), json!([0.15, 0.05, 4.666667, 12.0]));

    rig.until(599_000).await;
    let shown = activity(&rig);
    assert_eq!(
        (&shown["timeline"]["syncs"][0], pick(&shown, recent)),
        (&json!(1), json!([0.0, 0.0, null, null]))
    );
    rig.until(HOUR).await;
    assert_eq!(activity(&rig)["timeline"]["syncs"], json!(vec![0; 120]));
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_has_ended_shows_nothing() {
    let rig = Rig::start(taking(0));
    let reader = rig.controller.activity_reader();
    settle().await;
    assert!(reader.read().is_some());
    rig.stop.cancel();
    settle().await;
    assert!(reader.read().is_none());
}
