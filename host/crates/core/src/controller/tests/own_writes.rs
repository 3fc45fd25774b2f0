use super::*;
use crate::cache::Target;

/// Stands in for the API server: it numbers versions, and its watch is `lag` ms behind.
#[derive(Clone)]
struct Server {
    informer: Arc<Informer>,
    version: Arc<AtomicU64>,
    lag: u64,
}

impl Server {
    /// It holds `a`, at version 1.
    fn new(lag: u64) -> Self {
        Self {
            informer: informer(vec![object("a", 1)]),
            version: Arc::new(AtomicU64::new(1)),
            lag,
        }
    }

    /// A controller of its objects, whose backoff starts at 1 min.
    fn spec<R: Future<Output = SyncResult> + Send>(
        &self,
        sync: impl Fn(Self, SyncContext, u64) -> R + Send + Sync + 'static,
    ) -> ControllerSpec {
        self.unwatched_spec(sync).watch(own_key(&self.informer))
    }

    fn unwatched_spec<R: Future<Output = SyncResult> + Send>(
        &self,
        sync: impl Fn(Self, SyncContext, u64) -> R + Send + Sync + 'static,
    ) -> ControllerSpec {
        let server = self.clone();
        spec(move |cx, number| sync(server.clone(), cx, number)).rate_limiter(backoff_from(60_000))
    }

    fn cache(&self) -> Cache {
        self.informer.clone().into()
    }

    /// With no lag, the event comes before the reply.
    fn deliver(&self, event: impl FnOnce(&crate::cache::Store) + Send + 'static) {
        let (store, lag) = (self.informer.store().clone(), self.lag);
        if lag == 0 {
            return event(&store);
        }
        tokio::spawn(async move {
            pass(lag).await;
            event(&store);
        });
    }

    fn next_version(&self) -> u64 {
        self.version.fetch_add(1, SeqCst) + 1
    }

    fn edit(&self, name: &str) -> Object {
        let version = self.next_version();
        let state = || {
            object_with(
                name,
                version,
                json!({"annotations": {"at": format!("secret-{version}")}}),
            )
        };
        let event = state();
        self.deliver(|store| store.apply(event));
        state()
    }

    fn write(&self, cx: &SyncContext, name: &str) {
        begin(cx, name).settle(WriteOutcome::Stored(self.edit(name)));
    }
}

fn begin(cx: &SyncContext, name: &str) -> PendingWrite {
    cx.begin_write(&config_maps(), &key(name))
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_its_watch_event_without_holding_a_worker() {
    let rig = Rig::start(Server::new(3000).spec(|server, cx, number| async move {
        if number == 0 {
            server.write(&cx, "a");
        }
        DONE
    }));
    settle().await;
    rig.add("a b");
    assert_eq!(rig.until(HOUR).await, "a@0 b@1 a@3000");
}

#[tokio::test(start_paused = true)]
async fn children_with_generated_names_are_made_once_behind_a_slow_watch() {
    let server = Server::new(3000);
    let spec = server.unwatched_spec(|server, cx, number| async move {
        if cx.list(&server.cache(), &Default::default()).await?.len() < 4 {
            begin(&cx, "").settle(WriteOutcome::Stored(
                server.edit(&format!("child-{number}")),
            ));
            return Ok(Action::RequeueAfter(Duration::ZERO));
        }
        DONE
    });
    let rig = Rig::start(spec.watch(Watch::new(server.cache())).initial_key(key("k")));
    assert_eq!(rig.until(HOUR).await, "k@0 k@3000 k@6000 k@9000");
    assert_eq!(server.version.load(SeqCst), 4);
}

/// The syncs of `a` when the first makes one write that ends like this, and asks for another sync.
async fn after_write(server: Server, write: fn(&Server) -> WriteOutcome) -> String {
    let rig = Rig::start(server.spec(move |server, cx, number| async move {
        assert!(!cx.must_read_live(&server.cache()));
        if number == 0 {
            begin(&cx, "a").settle(write(&server));
            cx.queue().add(key("a"));
        }
        DONE
    }));
    let syncs = rig.until(HOUR).await;
    assert_eq!(rig.results("error"), 0.0);
    syncs
}

#[tokio::test(start_paused = true)]
async fn a_write_that_causes_no_watch_event_is_not_waited_for() {
    assert_eq!(
        after_write(Server::new(3000), |_| WriteOutcome::Refused).await,
        "a@0 a@0"
    );
    assert_eq!(
        after_write(Server::new(3000), |_| WriteOutcome::Stored(object("a", 1))).await,
        "a@0 a@0"
    );
    let selective = informer_of(
        Target::new(config_maps()).with_labels("!app".parse().unwrap()),
        vec![object("a", 1)],
    );
    let server = Server {
        informer: selective,
        ..Server::new(3000)
    };
    assert_eq!(
        after_write(server, |_| WriteOutcome::Stored(labelled(
            "outside", 2, "web"
        )))
        .await,
        "a@0 a@0"
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_until_the_cache_has_lost_what_it_deleted_finalized_or_deselected() {
    fn removing(server: &Server, outcome: WriteOutcome) -> WriteOutcome {
        server.deliver(|store| store.remove(object("a", 2)));
        outcome
    }
    let deleted = |server: &Server| removing(server, WriteOutcome::Removed("uid-a".into()));
    assert_eq!(after_write(Server::new(3000), deleted).await, "a@0 a@3000");

    let finalized = |server: &Server| {
        let last = object_with(
            "a",
            1,
            json!({"deletionTimestamp": "now", "deletionGracePeriodSeconds": 0}),
        );
        removing(server, WriteOutcome::Stored(last))
    };
    assert_eq!(
        after_write(Server::new(3000), finalized).await,
        "a@0 a@3000"
    );

    let selective = informer_of(
        Target::new(config_maps()).with_labels("!app".parse().unwrap()),
        vec![object("a", 1)],
    );
    let deselected =
        |server: &Server| removing(server, WriteOutcome::Stored(labelled("a", 2, "web")));
    assert_eq!(
        after_write(
            Server {
                informer: selective,
                ..Server::new(3000)
            },
            deselected
        )
        .await,
        "a@0 a@3000"
    );
}

/// Notes for each sync whether it had to read live. The first also calls `write`.
fn noting_live_reads(
    server: &Server,
    write: fn(&Server, &SyncContext),
) -> (Rig, Arc<Mutex<Vec<bool>>>) {
    let live = Arc::new(Mutex::new(Vec::new()));
    let noted = live.clone();
    let spec = server.spec(move |server, cx, number| {
        noted.lock().push(cx.must_read_live(&server.cache()));
        if number == 0 {
            write(&server, &cx);
            cx.queue().add(key("a"));
        }
        async { DONE }
    });
    (Rig::start(spec), live)
}

#[tokio::test(start_paused = true)]
async fn after_the_timeout_a_key_reads_live_until_its_watch_event_comes() {
    for (lag, syncs, expected) in [
        (9999, "a@0 a@9999", &[false, false][..]),
        (10_001, "a@0 a@10000 a@10001", &[false, true, false]),
    ] {
        let (rig, live) = noting_live_reads(&Server::new(lag), |server, cx| server.write(cx, "a"));
        assert_eq!(rig.until(HOUR).await, syncs);
        assert_eq!(*live.lock(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn after_an_unknown_outcome_that_key_alone_reads_live_for_two_minutes() {
    let (rig, live) = noting_live_reads(&Server::new(0), |_, cx| drop(begin(cx, "a")));
    assert_eq!(rig.until(119_999).await, "a@0 a@0");
    rig.add("a other");
    settle().await;
    rig.add("a");
    settle().await;
    assert_eq!(*live.lock(), [false, true, true, false, false]);
}

async fn write_twice_and_fail(server: Server, cx: SyncContext, _: u64) -> SyncResult {
    server.write(&cx, "a");
    server.write(&cx, "a");
    failure()
}

#[tokio::test(start_paused = true)]
async fn an_own_watch_event_never_cuts_backoff_short_whether_it_is_early_late_or_overdue() {
    for lag in [0, 3000, 20_000] {
        let rig = Rig::start(Server::new(lag).spec(write_twice_and_fail));
        assert_eq!(
            rig.until(500_000).await,
            "a@0 a@60000 a@180000 a@420000",
            "lag {lag}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn own_events_that_merge_before_a_filter_or_an_index_do_not_cut_backoff_short() {
    let server = Server::new(0);
    let spec = server
        .unwatched_spec(write_twice_and_fail)
        .watch(Watch::new(server.cache()).filter(SlowFilter(100)));
    assert_eq!(
        Rig::start(spec).until(200_000).await,
        "a@100 a@60100 a@180100"
    );

    let server = Server::new(0);
    let cache = server
        .cache()
        .with_index("app", |_: &Object| Ok(vec!["web".into()]));
    let watch = Watch::new(cache.clone()).trigger(Trigger::Readers);
    let spec = server.unwatched_spec(move |server, cx, number| {
        let cache = cache.clone();
        async move {
            cx.list(&cache, &with_app("web")).await?;
            write_twice_and_fail(server, cx, number).await
        }
    });
    assert_eq!(
        Rig::start(spec.watch(watch).initial_key(key("k")))
            .until(200_000)
            .await,
        "k@0 k@60000 k@180000"
    );
}

#[tokio::test(start_paused = true)]
async fn a_foreign_edit_cuts_backoff_short_even_among_own_events() {
    let server = Server::new(0);
    let rig = Rig::start(server.spec(|server, cx, number| async move {
        if number == 0 {
            server.edit("a");
        }
        write_twice_and_fail(server, cx, number).await
    }));
    assert_eq!(rig.until(1000).await, "a@0 a@0");
    server.edit("a");
    assert_eq!(rig.until(2000).await, "a@1000");
}

#[tokio::test(start_paused = true)]
async fn a_write_that_changes_nothing_does_not_pass_a_foreign_edit_off_as_its_own() {
    let rig = Rig::start(Server::new(0).spec(|server, cx, number| async move {
        if number == 0 {
            let foreign = server.edit("a");
            begin(&cx, "a").settle(WriteOutcome::Stored(foreign));
        }
        Err(SyncError::terminal("never"))
    }));
    assert_eq!(rig.until(HOUR).await, "a@0 a@0");
}

#[tokio::test(start_paused = true)]
async fn a_patch_that_changes_nothing_does_not_hide_an_edit_that_the_cache_has_yet_to_show() {
    for lag in [0, 3000, 20_000] {
        for fail in [failure, || Err(SyncError::terminal("never"))] {
            let rig = Rig::start(Server::new(lag).spec(move |server, cx, number| async move {
                if number == 0 {
                    let write = begin(&cx, "a").patching(r#"{"status": null}"#.into());
                    write.settle(WriteOutcome::Stored(server.edit("a")));
                }
                fail()
            }));
            assert_eq!(rig.until(59_000).await, format!("a@0 a@{lag}"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failing_patches_whose_results_may_always_be_foreign_are_throttled_as_a_hot_loop() {
    let spec = Server::new(0).spec(|server, cx, _| async move {
        begin(&cx, "a")
            .patching("{}".into())
            .settle(WriteOutcome::Stored(server.edit("a")));
        failure()
    });
    assert_eq!(
        Rig::start(spec.hot_loop_threshold(3)).until(8000).await,
        "a@0 a@0 a@0 a@1000 a@3000 a@7000"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stop_does_not_wait_for_watch_events() {
    let rig = Rig::start(Server::new(3000).spec(write_twice_and_fail));
    settle().await;
    rig.stop.cancel();
    assert_eq!(
        (rig.run.await.unwrap(), rig.sync_log.start.elapsed()),
        (Ok(()), ms(1))
    );
}

/// Rewrites `a` in each of its first `rounds` syncs.
fn rewriting(server: &Server, rounds: u64) -> ControllerSpec {
    server.spec(move |server, cx, number| async move {
        if number < rounds {
            server.write(&cx, "a");
        }
        DONE
    })
}

#[tokio::test(start_paused = true)]
async fn a_hot_loop_is_throttled_and_reported_once_with_its_fields() {
    let server = Server::new(0);
    let rig = Rig::start(rewriting(&server, u64::MAX).hot_loop_threshold(3));
    assert_eq!(rig.until(8000).await, "a@0 a@0 a@0 a@1000 a@3000 a@7000");
    server.edit("a");
    assert_eq!(rig.until(9000).await, "a@8000");
    assert_eq!(
        rig.events(),
        [
            "Warning HotLoop: c is throttled on ns/a: it keeps changing metadata.annotations.at \
             of ns/a"
        ]
    );
    assert_eq!(metric(&rig.metrics, "davit_hot_loops_total"), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_short_burst_or_a_slow_series_of_writes_is_no_hot_loop() {
    for (lag, rounds, reports) in [(0, 2, 0), (0, 3, 1), (5001, 100, 0), (4999, 100, 1)] {
        let rig = Rig::start(rewriting(&Server::new(lag), rounds).hot_loop_threshold(3));
        pass(HOUR).await;
        assert_eq!(rig.events().len(), reports, "{rounds} rounds of {lag} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn answering_many_foreign_edits_is_no_hot_loop() {
    let server = Server::new(0);
    let spec = server.spec(|server, cx, _| async move {
        if cx.cause() != "own-write" {
            server.write(&cx, "a");
        }
        DONE
    });
    let rig = Rig::start(spec.hot_loop_threshold(2));
    rig.synced().await;
    for _ in 0..50 {
        server.edit("a");
        assert_eq!(rig.synced().await, "a:updated a:own-write");
    }
    assert_eq!(rig.events(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn after_a_swap_a_key_reads_live_until_the_new_informer_shows_its_writes() {
    // The swap comes during the sync that writes, during the wait for its watch event, or later.
    for swap_at in [50, 500, 5000] {
        for old_spec_watches in [true, false] {
            let server = Server::new(1000);
            let old = server.unwatched_spec(|server, cx, _| async move {
                pass(100).await;
                server.write(&cx, "a");
                DONE
            });
            let old = match old_spec_watches {
                true => old.watch(Watch::new(server.cache())),
                false => old,
            };
            let rig = Rig::start(old.initial_key(key("k")));
            pass(swap_at).await;

            let (lagging, reads) = (informer(vec![object("a", 1)]), Arc::new(Mutex::new(vec![])));
            let (cache, seen) = (Cache::from(lagging.clone()), reads.clone());
            let new = spec(move |cx, _| {
                seen.lock().push(cx.must_read_live(&cache));
                async { DONE }
            });
            rig.replace(new.watch(Watch::new(lagging.clone())).initial_key(key("k")));
            pass(10_000).await;
            rig.add("other");
            settle().await;
            lagging.store().apply(object("a", 2));
            rig.add("k");
            settle().await;
            assert_eq!(
                *reads.lock(),
                [true, false, false],
                "{swap_at} {old_spec_watches}"
            );
        }
    }
}
