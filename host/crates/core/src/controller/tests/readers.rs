use super::{super::readers::MAX_READS, *};
use crate::cache::Query;

/// A controller of the one object `k`, which has synced once. Its syncs also get a cache of
/// `objects` that triggers its readers.
struct Reader {
    rig: Rig,
    own: Arc<Informer>,
    read: Arc<Informer>,
}

impl Reader {
    async fn start<R: Future<Output = SyncResult> + Send + 'static>(
        objects: Vec<Object>,
        sync: impl Fn(SyncContext, Cache, u64) -> R + Send + Sync + 'static,
    ) -> Self {
        let (own, read) = (informer(vec![object("k", 1)]), informer(objects));
        let own_cache = Cache::new("own", vec![own.clone()]);
        let cache = Cache::new("read", vec![read.clone()]).with_index("app", by_app);
        let watches = (
            Watch::new(own_cache.clone()).trigger(Trigger::OwnKey),
            Watch::new(cache.clone()).trigger(Trigger::Readers),
        );
        let spec = spec(move |cx, number| {
            cx.get(&own_cache, cx.key());
            sync(cx, cache.clone(), number)
        });
        let rig = Rig::start(
            spec.watch(watches.0)
                .watch(watches.1)
                .rate_limiter(backoff_from(HOUR)),
        );
        assert_eq!(rig.synced().await, "k:initial");
        Self { rig, own, read }
    }

    async fn listing(objects: Vec<Object>, query: Query) -> Self {
        Self::start(objects, move |cx, cache, _| {
            let query = query.clone();
            async move {
                cx.list(&cache, &query).await?;
                DONE
            }
        })
        .await
    }

    async fn is_woken_by(&self, object: Object) -> bool {
        self.read.store().apply(object);
        self.was_woken().await
    }

    async fn was_woken(&self) -> bool {
        let syncs = self.rig.synced().await;
        assert!(["", "k:read"].contains(&&*syncs), "{syncs}");
        !syncs.is_empty()
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_synced_when_what_it_read_or_missed_changes() {
    let reader = Reader::start(vec![object("a", 1)], |cx, cache, _| async move {
        cx.get(&cache, &key("a"));
        cx.get(&cache, &key("missing"));
        DONE
    })
    .await;
    reader
        .read
        .store()
        .replace(vec![Arc::new(object("a", 1))], "1");
    assert!(!reader.was_woken().await);
    assert!(reader.is_woken_by(object("a", 2)).await);
    assert!(reader.is_woken_by(object("missing", 3)).await);
    assert!(!reader.is_woken_by(object("unread", 4)).await);
    reader.read.store().remove(object("a", 5));
    assert!(reader.was_woken().await);
}

#[tokio::test(start_paused = true)]
async fn a_key_is_synced_when_an_object_enters_changes_in_or_leaves_a_set_that_it_listed() {
    for query in [
        Query {
            labels: "app=web".parse().unwrap(),
            ..Query::default()
        },
        with_app("web"),
    ] {
        let reader = Reader::listing(vec![], query).await;
        for (version, (app, woken)) in (2..).zip([
            ("db", false),
            ("web", true),
            ("web", true),
            ("db", true),
            ("db", false),
            ("web", true),
        ]) {
            assert_eq!(
                reader.is_woken_by(labelled("a", version, app)).await,
                woken,
                "version {version}"
            );
        }
        reader.read.store().remove(labelled("a", 9, "web"));
        assert!(reader.was_woken().await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_of_one_namespace_ignores_the_others() {
    let reader = Reader::listing(
        vec![],
        Query {
            namespace: Some("ns".into()),
            ..Query::default()
        },
    )
    .await;
    assert!(
        !reader
            .is_woken_by(object_with("a", 2, json!({"namespace": "other"})))
            .await
    );
    assert!(reader.is_woken_by(object("a", 3)).await);
}

#[tokio::test(start_paused = true)]
async fn a_change_between_a_read_and_the_end_of_the_sync_is_not_lost() {
    let reader = Reader::start(vec![], |cx, cache, _| async move {
        cx.get(&cache, &key("a"));
        pass(100).await;
        DONE
    })
    .await;
    reader.read.store().apply(object("a", 2));
    assert_eq!(reader.rig.until(HOUR).await, "k@100");
}

#[tokio::test(start_paused = true)]
async fn a_clean_sync_replaces_the_read_set_and_a_failed_one_adds_to_it() {
    for fails in [false, true] {
        let reader = Reader::start(vec![], move |cx, cache, number| async move {
            cx.get(&cache, &key(if number == 0 { "first" } else { "later" }));
            if fails && number > 0 { failure() } else { DONE }
        })
        .await;
        assert!(reader.is_woken_by(object("first", 2)).await);
        assert_eq!(reader.is_woken_by(object("first", 3)).await, fails);
        assert!(reader.is_woken_by(object("later", 4)).await);
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_cap_a_key_depends_on_the_whole_watch() {
    for (reads, whole) in [(MAX_READS, false), (MAX_READS + 1, true)] {
        let reader = Reader::start(vec![], move |cx, cache, _| async move {
            (0..reads).for_each(|name| drop(cx.get(&cache, &key(&name.to_string()))));
            DONE
        })
        .await;
        assert_eq!(reader.is_woken_by(object("unread", 2)).await, whole);
    }
    let reader = Reader::listing(vec![], with_app(&"x".repeat(1 << 20))).await;
    assert!(reader.is_woken_by(object("unread", 2)).await);
}

#[tokio::test(start_paused = true)]
async fn the_read_set_goes_when_a_clean_sync_finds_the_own_object_gone() {
    for fails in [false, true] {
        let reader = Reader::start(vec![], move |cx, cache, number| async move {
            cx.get(&cache, &key("a"));
            if fails && number > 0 { failure() } else { DONE }
        })
        .await;
        reader.own.store().remove(object("k", 2));
        assert_eq!(reader.rig.synced().await, "k:deleted");
        assert_eq!(
            reader.rig.controller.0.readers.lock().keys().len(),
            usize::from(fails)
        );
        assert_eq!(reader.is_woken_by(object("a", 3)).await, fails);
    }
}

/// Whether the key `k`, which reads `a`, is still known once its object has been deleted.
async fn outlives_its_object(
    spec_of: impl FnOnce(ControllerSpec, Watch) -> ControllerSpec,
) -> bool {
    let (own, read) = (informer(vec![object("k", 1)]), informer(vec![]));
    let caches = (
        Cache::new("own", vec![own.clone()]),
        Cache::new("read", vec![read.clone()]),
    );
    let watches = (
        Watch::new(caches.0.clone()),
        Watch::new(caches.1.clone()).trigger(Trigger::Readers),
    );
    let spec = spec(move |cx, _| {
        cx.get(&caches.0, cx.key());
        cx.get(&caches.1, &key("a"));
        async { DONE }
    });
    let rig = Rig::start(spec_of(spec.watch(watches.1), watches.0));
    rig.synced().await;
    read.store().apply(object("a", 2));
    assert_eq!(rig.synced().await, "k:read");
    own.store().remove(object("k", 3));
    rig.synced().await;
    !rig.controller.0.readers.lock().keys().is_empty()
}

#[tokio::test(start_paused = true)]
async fn the_read_set_of_a_filtered_object_goes_with_it_but_that_of_an_initial_key_stays() {
    let all = || FilterFuncs::simple(|_| true);
    assert!(!outlives_its_object(|spec, own| spec.watch(own.filter(all()))).await);
    assert!(
        !outlives_its_object(|spec, own| spec.watch(own.filter(all()).trigger(Trigger::Readers)))
            .await
    );
    assert!(
        !outlives_its_object(
            |spec, own| spec.watch(own.filter(FilterFuncs::default().on_add(|_| true)))
        )
        .await
    );
    assert!(
        outlives_its_object(|spec, own| spec.watch(own.filter(all())).initial_key(key("k"))).await
    );
    assert!(
        outlives_its_object(|spec, own| spec
            .watch(own.trigger(Trigger::OwnKey))
            .initial_key(key("k")))
        .await
    );

    let namesake =
        Watch::new(Cache::new("other", vec![informer(vec![object("k", 1)])])).filter(all());
    assert!(
        outlives_its_object(|spec, own| spec.watch(own.trigger(Trigger::OwnKey)).watch(namesake))
            .await
    );
}

#[tokio::test(start_paused = true)]
async fn readers_work_on_a_cache_that_is_watched_twice_and_outlive_a_swap() {
    let maps = informer(vec![]);
    let cache = Cache::from(maps.clone());
    let spec = spec(move |cx, _| {
        cx.get(&cache, &key("a"));
        async { DONE }
    });
    let spec = spec
        .watch(Watch::new(maps.clone()))
        .watch(Watch::new(maps.clone()).trigger(Trigger::Readers));
    let rig = Rig::start(spec.clone());
    rig.add("k");
    rig.synced().await;
    maps.store().apply(object("a", 2));
    assert_eq!(rig.synced().await, "k:read");
    rig.replace(spec);
    assert_eq!(rig.synced().await, "k:swap");
}

#[tokio::test(start_paused = true)]
async fn a_filters_key_that_read_sets_leave_no_room_for_holds_up_no_deletion_and_comes_later() {
    use crate::guest::limits::{Limit, Limits, Quota};
    let (own, read) = (informer(vec![object("old", 1)]), informer(vec![]));
    let caches = (
        Cache::new("own", vec![own.clone()]),
        Cache::new("read", vec![read]),
    );
    let watches = (
        Watch::new(caches.0.clone()),
        Watch::new(caches.1.clone()).trigger(Trigger::Readers),
    );
    let mut limits = Limits::default();
    limits.set(Limit::QueuedKeys, 1).unwrap();
    let spec = spec(move |cx, _| {
        cx.get(&caches.0, cx.key());
        cx.get(&caches.1, &key("a"));
        async { DONE }
    });
    let spec = spec
        .watch(watches.0.filter(FilterFuncs::simple(|_| true)))
        .watch(watches.1);
    let rig = Rig::start(spec.quota(Quota::new("c", limits, &Metrics::default())));
    assert_eq!(rig.until(1000).await, "old@0");
    own.store().apply(object("new", 2));
    assert_eq!(rig.until(2000).await, "");
    own.store().remove(object("old", 3));
    assert_eq!(rig.until(60_000).await, "old@2000 new@11000");
}

#[test]
fn a_long_selector_is_not_kept_in_a_read_set() {
    use crate::controller::readers::Subject;
    let subject = |values: usize| {
        let values: Vec<_> = (0..values).map(|value| value.to_string()).collect();
        Subject::of(&Query {
            labels: format!("a in ({})", values.join(",")).parse().unwrap(),
            ..Query::default()
        })
    };
    assert_ne!(subject(15), Subject::of(&Query::default()));
    assert_eq!(subject(16), Subject::of(&Query::default()));
}
