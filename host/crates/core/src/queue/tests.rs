use futures::FutureExt;

use super::*;
use crate::{
    cache::fixtures::key,
    task,
    test_support::{metric, ms, pass, settle},
};

fn queue() -> (Queue, Metrics) {
    let metrics = Metrics::default();
    (
        Queue::new("q", Arc::new(DefaultLimiter::default()), &metrics),
        metrics,
    )
}

fn ready(queue: &Queue) -> String {
    queue.ready_keys().iter().map(Key::name).collect()
}

fn add(queue: &Queue, names: &str) {
    names
        .chars()
        .for_each(|name| queue.add(key(&name.to_string())));
}

#[tokio::test(start_paused = true)]
async fn keys_come_in_order_of_priority_then_arrival_without_duplicates() {
    let (queue, _) = queue();
    for name in ["x", "y", "z"] {
        queue.add_because(key(name), "initial", Priority::Low, None);
    }
    add(&queue, "abay");
    queue.add_because(key("a"), "initial", Priority::Low, None);
    assert_eq!(ready(&queue), "abyxz");
}

#[tokio::test(start_paused = true)]
async fn after_three_changes_a_timer_and_a_first_list_take_turns() {
    let (queue, _) = queue();
    for (listed, timer) in [("x", "1"), ("y", "2"), ("z", "3")] {
        queue.add_because(key(listed), "initial", Priority::Low, None);
        queue.add_after(key(timer), Duration::ZERO);
    }
    add(&queue, "abcdefg");
    assert_eq!(ready(&queue), "abc1defxg2y3z");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_gains_priority_keeps_its_old_place_too() {
    let (queue, _) = queue();
    queue.add_because(key("x"), "initial", Priority::Low, None);
    add(&queue, "abcdefx");
    assert_eq!(ready(&queue), "abcxdef");
}

#[tokio::test(start_paused = true)]
async fn a_key_added_while_claimed_goes_to_the_tail_at_its_release() {
    let (queue, _) = queue();
    add(&queue, "a");
    let claim = queue.claim().await;
    add(&queue, "aa");
    assert!(queue.claim().now_or_never().is_none());
    add(&queue, "b");
    assert_eq!(claim.release(&[]), AfterRelease::Queued);
    assert_eq!(ready(&queue), "ba");
}

#[tokio::test(start_paused = true)]
async fn a_released_key_is_forgotten_and_a_dropped_claim_is_queued_again() {
    let (queue, _) = queue();
    add(&queue, "a");
    drop(queue.claim().await);
    assert_eq!(ready(&queue), "a");
    assert_eq!(queue.claim().await.release(&[]), AfterRelease::Idle);
    assert_eq!(queue.known_len(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_earliest_timer_wins_and_neither_add_nor_forget_cancels_it() {
    let (queue, _) = queue();
    for delay in [300, 100, 200] {
        queue.add_after(key("a"), ms(delay));
    }
    add(&queue, "a");
    queue.claim().await.release(&[]);
    queue.forget(&key("a"));
    pass(99).await;
    assert_eq!(ready(&queue), "");
    pass(1).await;
    assert_eq!(ready(&queue), "a");
    queue.claim().await.release(&[]);
    assert_eq!(queue.known_len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_delay_of_zero_adds_now_and_the_longest_saturates() {
    let (queue, _) = queue();
    queue.add_after(key("a"), Duration::ZERO);
    queue.add_after(key("b"), Duration::MAX);
    assert_eq!(ready(&queue), "a");
    tokio::time::advance(task::LONGEST_DELAY - ms(1)).await;
    assert_eq!(ready(&queue), "a");
    tokio::time::advance(ms(1)).await;
    assert_eq!(ready(&queue), "ab");
}

#[tokio::test(start_paused = true)]
async fn idle_workers_pass_keys_and_timers_on_to_each_other() {
    let (queue, _) = queue();
    let start = Instant::now();
    let workers = [(); 4].map(|()| {
        let queue = queue.clone();
        task::spawn(async move {
            queue.claim().await.release(&[]);
            start.elapsed().as_millis()
        })
    });
    settle().await;
    queue.add_after(key("c"), ms(50));
    queue.add_after(key("d"), ms(20));
    add(&queue, "ab");
    let mut times = futures::future::try_join_all(workers).await.unwrap();
    times.sort_unstable();
    assert_eq!(times, [1, 1, 21, 51]);
}

#[tokio::test(start_paused = true)]
async fn only_a_change_that_is_not_an_own_write_queues_a_claimed_key() {
    let (own, foreign) = (
        ChangeId::new("uid", Some("2")),
        ChangeId::new("uid", Some("3")),
    );
    for (changes, expected) in [
        (vec![own, own], AfterRelease::OwnWritesOnly),
        (vec![own, foreign], AfterRelease::Queued),
        (vec![], AfterRelease::Queued),
    ] {
        let (queue, _) = queue();
        add(&queue, "a");
        let claim = queue.claim().await;
        queue.add_for_changes(key("a"), "updated", Priority::Normal, &changes);
        assert_eq!(claim.release(&[own]), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn requeues_count_rate_limited_adds_until_forget() {
    let (queue, _) = queue();
    queue.add_rate_limited(key("a"));
    queue.add_rate_limited(key("a"));
    queue.add_after(key("a"), ms(1));
    assert_eq!(
        (queue.requeues(&key("a")), queue.requeues(&key("b"))),
        (2, 0)
    );
    queue.forget(&key("a"));
    assert_eq!(queue.requeues(&key("a")), 0);
}

#[tokio::test(start_paused = true)]
async fn metrics_follow_the_queue() {
    let (queue, metrics) = queue();
    let value = |name: &str| metric(&metrics, &format!("workqueue_{name}"));
    let depths = || {
        ["0", "-100"].map(|priority| {
            value(&format!(
                r#"depth{{controller="q",name="q",priority="{priority}"}}"#
            ))
        })
    };
    add(&queue, "aab");
    queue.add_because(key("c"), "initial", Priority::Low, None);
    queue.add_after(key("d"), ms(60_000));
    assert_eq!(
        (depths(), value("adds_total"), value("retries_total")),
        ([2.0, 1.0], 3.0, 1.0)
    );
    add(&queue, "c");
    assert_eq!((depths(), value("adds_total")), ([3.0, 0.0], 3.0));

    pass(1000).await;
    let first = queue.claim().await;
    pass(2000).await;
    let second = queue.claim().await;
    pass(1000).await;
    assert_eq!(value("queue_duration_seconds_sum"), 4.0);
    assert_eq!(
        (
            value("unfinished_work_seconds"),
            value("longest_running_processor_seconds")
        ),
        (4.0, 3.0)
    );
    second.release(&[]);
    assert_eq!(
        (
            value("unfinished_work_seconds"),
            value("longest_running_processor_seconds")
        ),
        (3.0, 3.0)
    );
    first.release(&[]);
    assert_eq!(
        (
            value("work_duration_seconds_sum"),
            value("unfinished_work_seconds")
        ),
        (4.0, 0.0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_queue_takes_back_only_its_own_depth() {
    let (old, metrics) = queue();
    let new = Queue::new("q", Arc::new(DefaultLimiter::default()), &metrics);
    add(&old, "ab");
    add(&new, "c");
    drop(old);
    assert_eq!(metric(&metrics, "workqueue_depth"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn the_default_backoff_doubles_from_5_ms_and_saturates_at_1000_s() {
    let limiter = DefaultLimiter::default();
    let delays = [0, 1, 2, 17, 18, 100, u32::MAX]
        .map(|retries| limiter.delay(&key("a"), retries).as_millis());
    assert_eq!(
        delays,
        [5, 10, 20, 655_360, 1_000_000, 1_000_000, 1_000_000]
    );
    assert_eq!(
        Exponential {
            base: Duration::MAX,
            max: Duration::MAX
        }
        .delay(&key("a"), 99),
        Duration::MAX
    );
}

#[tokio::test(start_paused = true)]
async fn other_keys_failures_do_not_lengthen_a_keys_delay() {
    let (queue, _) = queue();
    (0..50_000).for_each(|name| queue.add_rate_limited(key(&name.to_string())));
    queue.add_rate_limited(key("fresh"));
    pass(4).await;
    assert_eq!(queue.ready_keys().len(), 0);
    pass(1).await;
    assert_eq!(queue.ready_keys().len(), 50_001);
}

#[tokio::test(start_paused = true)]
async fn callers_that_give_up_waiting_for_a_token_leave_no_debt() {
    let (bucket, start) = (TokenBucket::new(ms(100), 1), Instant::now());
    bucket.take(|| {}).await;
    for _ in 0..1000 {
        assert!(bucket.take(|| {}).now_or_never().is_none());
    }
    bucket.take(|| {}).await;
    assert_eq!(start.elapsed(), ms(100));
}

#[tokio::test(start_paused = true)]
async fn a_bucket_gains_a_token_each_interval_up_to_its_burst() {
    let bucket = TokenBucket::new(ms(100), 2);
    let take_all = || {
        std::iter::repeat_with(|| bucket.try_take())
            .take_while(|taken| *taken)
            .count()
    };
    assert_eq!(take_all(), 2);
    for (wait, tokens) in [(99, 0), (1, 1), (10_000, 2)] {
        pass(wait).await;
        assert_eq!(take_all(), tokens);
    }
}

#[tokio::test(start_paused = true)]
async fn timers_count_the_time_that_the_machine_sleeps() {
    const HOUR: Duration = Duration::from_secs(3600);
    let ((queue, _), start) = (queue(), Instant::now());
    queue.add_after(key("overdue"), HOUR);
    queue.add_after(key("shortened"), 3 * HOUR);
    let (first, ()) = tokio::join!(queue.claim(), async {
        tokio::task::yield_now().await;
        clock::tests::pretend_to_sleep(2 * HOUR);
    });
    assert_eq!((first.key.name(), start.elapsed()), ("overdue", ms(0)));

    queue.add_after(key("later"), 2 * HOUR);
    let second = queue.claim().await;
    assert_eq!((second.key.name(), start.elapsed()), ("shortened", HOUR));
    let third = queue.claim().await;
    assert_eq!((third.key.name(), start.elapsed()), ("later", 2 * HOUR));
}
