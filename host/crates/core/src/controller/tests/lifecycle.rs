use futures::StreamExt;

use super::*;

#[tokio::test(start_paused = true)]
async fn workers_share_the_keys_but_never_one_key() {
    let rig = Rig::start(taking(100).workers(2));
    rig.add("a");
    assert_eq!(rig.until(10).await, "a@0");
    rig.add("a b c");
    assert_eq!(rig.until(50).await, "b@10");
    assert_eq!(
        (
            rig.metric("active_workers"),
            rig.metric("max_concurrent_reconciles")
        ),
        (2.0, 2.0)
    );
    assert_eq!(rig.until(HOUR).await, "c@100 a@110");
    assert_eq!(
        (rig.metric("active_workers"), rig.results("success")),
        (0.0, 4.0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_spec_that_makes_no_sense_is_refused() {
    let rig = Rig::start(taking(0));
    for (spec, problem) in [
        (taking(0).workers(0), "at least one worker"),
        (
            taking(0).watch(Watch::new(informer(vec![])).skip_sync()),
            "needs a trigger",
        ),
        (taking(0).resync(ms(999)), "at least 1 s"),
        (taking(0).sync_timeout(Duration::ZERO), "must not be zero"),
        (taking(0).hot_loop_threshold(0), "at least 1"),
    ] {
        let error = Controller::new("c", spec.clone(), &rig.metrics)
            .err()
            .unwrap();
        assert!(error.to_string().contains(problem), "{error}");
        assert_eq!(rig.controller.replace(spec), Err(error));
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_run_is_refused_and_leaves_the_first_alone() {
    let maps = informer(vec![]);
    let rig = Rig::start(taking(0).watch(own_key(&maps)));
    settle().await;
    let cx = RunContext::standalone(CancellationToken::new(), Gate::always_open());
    assert_eq!(
        rig.controller.run(cx).await,
        Err(ControllerError::AlreadyRun("c".into()))
    );
    maps.store().apply(object("a", 2));
    assert_eq!(rig.synced().await, "a:added");
}

#[tokio::test(start_paused = true)]
async fn a_stop_hands_out_no_more_keys_and_awaits_the_sync_in_flight() {
    let rig = Rig::start(spec(|cx, _| async move {
        pass(100).await;
        if cx.should_stop() { DONE } else { failure() }
    }));
    rig.add("a b");
    assert_eq!(rig.until(10).await, "a@0");
    rig.stop.cancel();
    rig.until(99).await;
    assert!(!rig.run.is_finished());
    assert_eq!(rig.until(101).await, "");
    assert!(rig.run.is_finished());
    assert_eq!(rig.results("success"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn an_initial_key_waits_for_the_caches_except_those_that_skip_sync() {
    let (late, skipped) = (never_syncing("late"), never_syncing("skipped"));
    let rig = Rig::start(
        taking(0)
            .initial_key(key("a"))
            .watch(Watch::new(late.clone()))
            .watch(own_key(&skipped).skip_sync()),
    );
    assert_eq!(rig.until(59_999).await, "");
    late.store().replace(Vec::new(), "1");
    assert_eq!(rig.synced().await, "a:initial");
    skipped.store().replace(vec![Arc::new(object("b", 1))], "1");
    assert_eq!(rig.synced().await, "b:initial");
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_caches_is_bounded() {
    let things = never_syncing("things");
    let rig = Rig::start(
        taking(0)
            .watch(own_key(&things))
            .cache_sync_timeout(ms(5000)),
    );
    let error = rig.run.await.unwrap().unwrap_err();
    assert_eq!(
        error.to_string(),
        "controller c: informers did not sync within 5s: things/v1"
    );
    assert_eq!(
        (rig.sync_log.start.elapsed(), things.is_running()),
        (ms(5000), false)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stop_cancels_the_wait_for_caches() {
    let rig = Rig::start(taking(0).watch(own_key(&never_syncing("things"))));
    pass(10).await;
    rig.stop.cancel();
    assert_eq!(
        (rig.run.await.unwrap(), rig.sync_log.start.elapsed()),
        (Ok(()), ms(10))
    );
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_is_dropped_in_mid_sync_leaves_nothing_behind() {
    let maps = informer(vec![object("a", 1)]);
    let cache = Cache::from(maps.clone()).with_index("app", by_app);
    let watch = Watch::new(cache)
        .trigger(Trigger::Readers)
        .filter(FilterFuncs::simple(|_| true));
    let rig = Rig::start(taking(HOUR).watch(watch).resync(ms(1000)));
    assert_eq!(rig.synced().await, "a:filter");
    let (shared, metrics) = (Arc::downgrade(&rig.controller.0), rig.metrics.clone());
    drop(rig);
    settle().await;
    assert_eq!(
        (
            shared.strong_count(),
            Arc::strong_count(&maps),
            maps.is_running()
        ),
        (0, 1, false)
    );
    assert_eq!(metrics.encode().unwrap(), "");
}

#[tokio::test(start_paused = true)]
async fn a_standby_queues_without_syncing_and_each_term_syncs_every_known_key() {
    let (gate, maps) = (Gate::closed(), informer(vec![object("a", 1)]));
    let rig = Rig::behind(
        gate.clone(),
        taking(0).watch(own_key(&maps)).initial_key(key("first")),
    );
    settle().await;
    maps.store().apply(object("b", 2));
    assert_eq!(rig.until(1000).await, "");
    assert_eq!(
        rig.controller.queue().ready_keys(),
        ["b", "first", "a"].map(key)
    );
    gate.open(task::after(ms(1000)));
    assert_eq!(rig.until(1999).await, "b@1000 first@1000 a@1000");
    rig.add("in-time");
    assert_eq!(rig.until(2001).await, "in-time@1999");
    rig.add("late");
    assert_eq!(rig.until(3000).await, "");
    gate.open(task::after(ms(1000)));
    assert_eq!(
        rig.synced().await,
        "late:queued first:elected a:elected b:elected"
    );
}

#[tokio::test(start_paused = true)]
async fn losing_the_lead_interrupts_a_sync_without_spending_its_retries() {
    let gate = Gate::closed();
    gate.open(task::after(ms(500)));
    let rig = Rig::behind(gate.clone(), taking(1000).max_retries(0));
    rig.add("a");
    assert_eq!(rig.until(499).await, "a@0");
    assert_eq!(rig.metric("active_workers"), 1.0);
    rig.until(501).await;
    assert_eq!(
        (
            rig.metric("active_workers"),
            rig.results("error"),
            rig.results("success")
        ),
        (0.0, 0.0, 0.0)
    );
    gate.open(task::after(ms(HOUR)));
    assert_eq!(rig.until(5000).await, "a@501");
    assert_eq!(rig.results("success"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_permit_ends_with_its_sync() {
    let (sender, mut contexts) = tokio::sync::mpsc::unbounded_channel();
    let rig = Rig::start(spec(move |_, _| {
        sender.send(SyncContext::current().unwrap()).unwrap();
        async { DONE }
    }));
    rig.add("a");
    settle().await;
    assert_eq!(
        contexts.try_recv().unwrap().permit().check(),
        Err(crate::gate::Interruption::Ended)
    );
}

#[tokio::test(start_paused = true)]
async fn a_test_can_call_and_wrap_the_syncer_past_the_queue() {
    let wrapped = spec(|_, _| async { failure() }).wrap_syncer(|inner| {
        move |cx: SyncContext| {
            let inner = inner.clone();
            async move {
                Err(format!(
                    "{} said {}",
                    cx.key().clone(),
                    inner.sync(cx).await.unwrap_err()
                )
                .into())
            }
        }
    });
    let controller = Controller::new("c", wrapped, &Metrics::default()).unwrap();
    assert_eq!(
        testing::sync_once(&controller, key("a"))
            .await
            .unwrap_err()
            .to_string(),
        "ns/a said no"
    );
    assert_eq!(controller.queue().known_len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_test_can_run_the_triggers_without_workers() {
    let maps = informer(vec![object("a", 1)]);
    let spec = taking(0).watch(Watch::new(maps.clone()).filter(SlowFilter(100)));
    let controller = Controller::new("c", spec, &Metrics::default()).unwrap();
    let running = testing::run_without_workers(&controller).await.unwrap();
    assert_eq!(controller.queue().ready_keys(), [key("a")]);
    pass(HOUR).await;
    assert_eq!(controller.queue().ready_keys(), [key("a")]);
    drop(running);
    assert!(!maps.is_running());
}

#[test]
fn a_worker_that_never_waits_lets_other_tasks_of_its_thread_run() {
    const SYNCS_AT_MOST: u64 = 500_000;
    // This mimics the guests' runtime, where the other task is a guest call that was preempted.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .event_interval(1)
        .enable_time()
        .build()
        .unwrap();
    let other = Mutex::new(None);
    let (ended, mut ends) = tokio::sync::mpsc::channel(1);
    let busy = spec(move |_, number| {
        let mut other = other.lock();
        let other = other.get_or_insert_with(|| {
            task::spawn(futures::stream::iter(0..10).for_each(|_| task::step_back()))
        });
        let goes_on = !other.is_finished() && number < SYNCS_AT_MOST;
        if !goes_on {
            ended.try_send(number).unwrap();
        }
        async move {
            Ok(if goes_on {
                Action::RequeueAfter(Duration::ZERO)
            } else {
                Action::Done
            })
        }
    });
    let syncs = runtime.block_on(async {
        let rig = Rig::start(busy);
        rig.add("a");
        tokio::time::timeout(Duration::from_secs(60), ends.recv())
            .await
            .unwrap()
            .unwrap()
    });
    assert!(syncs < SYNCS_AT_MOST, "the other task was starved");
}
