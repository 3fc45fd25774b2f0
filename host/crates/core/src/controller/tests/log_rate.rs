use super::*;
use crate::guest::limits::{Limit, Limits, Quota};

const SUMMARY: &str = "similar lines were left out";

fn with_log_rate(spec: ControllerSpec, bytes: u64) -> ControllerSpec {
    let mut limits = Limits::default();
    limits.set(Limit::LogRate, bytes).unwrap();
    spec.quota(Quota::new("noisy", limits, &Metrics::default()))
}

#[tokio::test(start_paused = true)]
async fn the_hosts_lines_about_failing_keys_keep_to_the_log_rate_and_the_rest_are_summed_up() {
    let log = Log::default();
    let _logger = tracing::dispatcher::set_default(&log.dispatch());
    let failing = spec(|_, _| async { Err("x".repeat(3800).into()) });
    let rig = Rig::start(with_log_rate(
        failing.rate_limiter(backoff_from(HOUR)),
        4096,
    ));
    (1000..2000).for_each(|number| rig.add(&number.to_string()));
    pass(9_000).await;
    assert_eq!(log.count("ERROR", "the sync failed"), 10);
    assert_eq!(log.count("WARN", SUMMARY), 0);

    pass(2_000).await;
    assert_eq!(log.count("WARN", SUMMARY), 1);
    let summary = concat!(
        r#"component="noisy" line="the sync failed; it will be retried" "#,
        r#"count=990 last="ns/1999: xx"#
    );
    assert_eq!(log.count("WARN", summary), 1);
    rig.add("later");
    settle().await;
    assert_eq!(log.count("ERROR", "the sync failed"), 11);
}

#[tokio::test(start_paused = true)]
async fn a_failing_filters_lines_are_limited_too_and_even_a_line_above_the_burst_is_logged_once() {
    struct Failing;
    #[async_trait::async_trait]
    impl Filter for Failing {
        async fn keys(&self, _: &Change) -> Result<Vec<Key>, BoxError> {
            Err("x".repeat(50_000).into())
        }
    }

    let log = Log::default();
    let _logger = tracing::dispatcher::set_default(&log.dispatch());
    let objects = (0..100).map(|number| object(&number.to_string(), 1));
    let watch = Watch::new(informer(objects.collect())).filter(Failing);
    let _rig = Rig::start(with_log_rate(taking(0).watch(watch), 4096));
    pass(11_000).await;
    assert_eq!(log.count("ERROR", "the filter failed"), 1);
    assert_eq!(log.count("WARN", SUMMARY), 1);
}
