use super::*;
use crate::{guest::imports::ApiError, queue::RateLimiter};

#[tokio::test(start_paused = true)]
async fn max_retries_allows_one_attempt_more_and_then_starts_afresh() {
    let rig = Rig::start(
        spec(|_, _| async { failure() })
            .max_retries(3)
            .initial_key(key("a")),
    );
    assert_eq!(rig.until(1000).await, "a@0 a@5 a@15 a@35");
    assert_eq!(
        (rig.results("error"), rig.metric("reconcile_errors_total")),
        (4.0, 4.0)
    );
    rig.add("a");
    assert_eq!(rig.until(HOUR).await, "a@1000 a@1005 a@1015 a@1035");
}

#[tokio::test(start_paused = true)]
async fn backoff_saturates_and_one_success_resets_it() {
    let outcome = |_, number| async move {
        if number == 100 {
            Ok(Action::RequeueAfter(ms(1)))
        } else {
            failure()
        }
    };
    let rig = Rig::start(spec(outcome).initial_key(key("a")));
    pass(24 * HOUR).await;
    let times: Vec<_> = rig
        .sync_log
        .syncs
        .lock()
        .iter()
        .map(|(_, time, _)| *time)
        .collect();
    let gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(gaps[98..103], [1_000_000, 1_000_000, 1, 5, 10]);
}

#[tokio::test(start_paused = true)]
async fn again_after_takes_any_delay() {
    let delays = [Duration::ZERO, ms(100), Duration::MAX];
    let rig = Rig::start(spec(move |_, number| async move {
        Ok(Action::RequeueAfter(delays[number as usize]))
    }));
    rig.add("a");
    assert_eq!(rig.until(1000 * HOUR).await, "a@0 a@0 a@100");
    assert_eq!(rig.results("requeue_after"), 3.0);
}

#[tokio::test(start_paused = true)]
async fn a_synthetic_requeue_backs_off_by_ones_own_limiter_spends_retries_and_logs_at_debug() {
    let log = Log::default();
    let _logger = tracing::dispatcher::set_default(&log.dispatch());
    let rig = Rig::start(
        spec(|_, _| async { Ok(Action::Requeue) })
            .max_retries(2)
            .rate_limiter(backoff_from(1000)),
    );
    rig.add("a");
    assert_eq!(rig.until(HOUR).await, "a@0 a@1000 a@3000");
    assert_eq!(
        (rig.results("requeue"), rig.metric("reconcile_errors_total")),
        (3.0, 0.0)
    );
    assert_eq!(
        (log.count("DEBUG", "requeued"), log.count("ERROR", "")),
        (3, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_terminal_error_is_not_retried() {
    let rig = Rig::start(spec(|_, _| async { Err(SyncError::terminal("never")) }));
    rig.add("a");
    assert_eq!(rig.until(HOUR).await, "a@0");
    assert_eq!(rig.metric("terminal_reconcile_errors_total"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_panic_costs_one_sync_and_reaches_the_recorder() {
    let rig = Rig::start(spec(|cx, number| async move {
        assert!(number > 0, "boom");
        cx.recorder()
            .record(Event::normal("Synced", cx.key().name()));
        DONE
    }));
    rig.add("a b");
    assert_eq!(rig.until(HOUR).await, "a@0 b@0 a@5");
    assert_eq!(
        rig.events(),
        [
            "Warning SyncPanicked: c on ns/a: panicked: boom",
            "Normal Synced: b",
            "Normal Synced: a"
        ]
    );
    assert_eq!(rig.metric("reconcile_panics_total"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_rate_limiter_that_panics_costs_neither_the_worker_nor_the_key() {
    struct Wild;
    impl RateLimiter for Wild {
        fn delay(&self, _: &Key, _: u32) -> Duration {
            panic!("boom")
        }
    }
    let rig = Rig::start(
        spec(|_, number| async move { if number == 0 { failure() } else { DONE } })
            .rate_limiter(Wild),
    );
    rig.add("a");
    assert_eq!(rig.until(HOUR).await, "a@0 a@1000");
}

#[tokio::test(start_paused = true)]
async fn a_sync_ends_at_its_deadline_and_spends_a_retry() {
    for (takes, syncs, timeouts) in [(999, "a@0", 0.0), (1001, "a@0 a@1005", 2.0)] {
        let rig = Rig::start(taking(takes).sync_timeout(ms(1000)).max_retries(1));
        rig.add("a");
        assert_eq!(rig.until(HOUR).await, syncs);
        assert_eq!(rig.metric("reconcile_timeouts_total"), timeouts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_synced_within_30_s_of_the_end_of_an_outage_but_other_errors_back_off_in_full() {
    for (code, recovers) in [(503, true), (500, false), (429, false)] {
        let outage_ends = task::after(ms(HOUR / 4));
        let rig = Rig::start(spec(move |cx, _| async move {
            let refusal = ApiError {
                code,
                ..ApiError::host("Refused", "no")
            };
            let answer = if Instant::now() < outage_ends {
                Err(refusal)
            } else {
                Ok(())
            };
            cx.call_cluster(async { answer }).await?;
            DONE
        }));
        rig.add("a");
        rig.until(HOUR / 4 + 30_001).await;
        assert_eq!(rig.results("success") == 1.0, recovers, "{code}");
    }
}
