use super::*;

#[tokio::test(start_paused = true)]
async fn a_swap_queues_every_known_key_and_keeps_timers_and_backoff() {
    let failing = || {
        let outcome = |cx: SyncContext, _| async move {
            if cx.key().name() == "failing" {
                failure()
            } else {
                DONE
            }
        };
        spec(outcome).rate_limiter(backoff_from(1000))
    };
    let (rig, maps) = (Rig::start(failing()), informer(vec![object("cached", 1)]));
    let _warm = maps.start();
    rig.add("failing");
    rig.controller.queue().add_after(key("delayed"), ms(2000));
    assert_eq!(rig.until(100).await, "failing@0");

    rig.replace(failing().watch(own_key(&maps)).initial_key(key("initial")));
    rig.add("urgent");
    let syncs = rig.synced().await;
    let mut swapped: Vec<_> = syncs
        .strip_prefix("urgent:queued ")
        .unwrap()
        .split(' ')
        .collect();
    swapped.sort_unstable();
    assert_eq!(
        swapped,
        [
            "cached:swap",
            "delayed:swap",
            "failing:swap",
            "initial:swap"
        ]
    );
    assert_eq!(
        rig.until(6000).await,
        "failing@1000 delayed@2000 failing@5000"
    );
}

#[tokio::test(start_paused = true)]
async fn a_sync_in_flight_ends_on_the_old_spec_with_its_cache_before_its_key_starts_again() {
    let old = informer(vec![object("a", 1)]);
    let cache = Cache::from(old.clone());
    let reads_late = spec(move |cx, _| {
        let cache = cache.clone();
        async move {
            pass(100).await;
            cx.get(&cache, cx.key()).ok_or("the cache was emptied")?;
            Ok(Action::RequeueAfter(ms(2 * HOUR)))
        }
    });
    let rig = Rig::start(reads_late.watch(own_key(&old)).workers(2));
    assert_eq!(rig.until(10).await, "a@0");
    rig.replace(taking(0).workers(2));
    assert_eq!(rig.until(HOUR).await, "a@100");
    assert_eq!(
        [
            rig.results("requeue_after"),
            rig.results("success"),
            rig.results("error")
        ],
        [1.0, 1.0, 0.0]
    );
    assert!(!old.is_running());
}

#[tokio::test(start_paused = true)]
async fn a_swap_changes_the_number_of_workers() {
    let rig = Rig::start(taking(100));
    for (start, workers, expected) in [
        (1000, 3, "a@1000 b@1000 c@1000"),
        (2000, 1, "a@2000 b@2100 c@2200"),
        (3000, 2, "a@3000 b@3000 c@3100"),
    ] {
        rig.until(start).await;
        rig.replace(taking(100).workers(workers));
        rig.add("a b c");
        assert_eq!(rig.until(start + 500).await, expected);
        assert_eq!(rig.metric("max_concurrent_reconciles"), workers as f64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_swap_stops_the_informers_that_it_drops_and_keeps_the_rest_warm() {
    let (dropped, kept) = (informer(vec![]), informer(vec![]));
    let rig = Rig::start(taking(0).watch(own_key(&dropped)).watch(own_key(&kept)));
    settle().await;
    kept.store().apply(object("a", 2));
    rig.synced().await;
    rig.replace(taking(0).watch(Watch::new(kept.clone()).trigger(Trigger::Singleton)));
    assert_eq!(rig.synced().await, ":swap");
    assert!(!dropped.is_running());
    kept.store().apply(object("a", 3));
    assert_eq!(rig.synced().await, ":updated");
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_the_old_filter_still_holds_is_not_lost() {
    for (filter_takes, expected) in [(9999, "a@29999"), (10_001, "")] {
        let maps = informer(vec![]);
        let rig =
            Rig::start(taking(0).watch(Watch::new(maps.clone()).filter(SlowFilter(filter_takes))));
        settle().await;
        maps.store().apply(object("a", 2));
        rig.until(20_000).await;

        maps.store().remove(object("a", 3));
        rig.replace(taking(0));
        rig.replace(taking(0));
        maps.store().apply(object("unwatched", 4));
        assert_eq!(rig.until(HOUR).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_swap_during_the_wait_for_caches_waits_for_the_new_ones() {
    let rig = Rig::start(taking(0).watch(own_key(&never_syncing("things"))));
    pass(10).await;
    rig.replace(taking(0).watch(own_key(&informer(vec![object("a", 1)]))));
    assert_eq!(rig.until(HOUR).await, "a@10");
    assert!(!rig.run.is_finished());
}
