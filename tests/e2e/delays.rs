//! The shortest and longest delays that a guest can ask for.

use serde_json::json;

use crate::support::{Host, args, eventually, wat_guests::WatGuest};

/// Fails 100 times, asks for a delay of 0, fails, and asks for the longest delay. It counts at
/// address 32, and writes its outcome's case at 0 and the delay, or an empty message, at 8.
const SCRIPT: &str = "
    (i32.store (i32.const 32) (i32.add (i32.load (i32.const 32)) (i32.const 1)))
    (i32.store (i32.const 0) (i32.const 3))
    (if (i32.eq (i32.load (i32.const 32)) (i32.const 101)) (then (i32.store (i32.const 0) \
    (i32.const 1))))
    (if (i32.ge_u (i32.load (i32.const 32)) (i32.const 103))
        (then (i32.store (i32.const 0) (i32.const 1)) (i64.store (i32.const 8) (i64.const -1))))";

#[tokio::test]
async fn a_guests_extreme_delays_saturate_and_a_success_after_a_hundred_failures_resets_the_backoff()
 {
    let controller = |backoff: [u64; 2]| {
        let backoff = json!({"baseMs": backoff[0], "maxMs": backoff[1]});
        json!({
            "controllers": [{"name": "main", "initialKeys": [{"name": "a"}], "backoff": backoff}],
        })
    };
    let folder = tempfile::tempdir().unwrap();
    for (name, backoff) in [("quick.wasm", [1, 2]), ("slow.wasm", [u64::MAX; 2])] {
        let wasm = WatGuest::declaring(controller(backoff))
            .on_sync(SCRIPT)
            .build();
        std::fs::write(folder.path().join(name), wasm).unwrap();
    }
    let host = Host::spawn(args!["--component", folder.path()]);
    let ended = async |controller, result| {
        host.metric(
            "controller_runtime_reconcile_total",
            &[("controller", controller), ("result", result)],
        )
        .await
    };
    eventually("both delays", async || {
        ended("quick/main", "requeue_after").await >= Some(2.0)
    })
    .await;
    host.wait_for_log(&["slow/main", "it will be retried"])
        .await;
    assert_eq!(ended("quick/main", "requeue_after").await, Some(2.0));
    assert_eq!(
        (
            ended("quick/main", "error").await,
            ended("slow/main", "error").await
        ),
        (Some(101.0), Some(1.0))
    );

    assert_eq!(host.stop().await.code(), Some(0));
    let failures = host.logged(&["quick/main", "it will be retried"]);
    let attempts: Vec<_> = failures
        .iter()
        .map(|failure| failure["attempt"].as_u64().unwrap())
        .collect();
    assert_eq!(attempts, Vec::from_iter((1..=100).chain([1])));
}
