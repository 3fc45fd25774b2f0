use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::{
    BoxError,
    cache::{Indexer, Object, Target, fixtures::*},
    controller::{Action, ControllerSpec, Trigger, Watch},
    gate::Gate,
    metrics::Metrics,
    test_support::{ms, pass, settle},
};

const TIMEOUT: Duration = ms(60_000);

fn context() -> (RunContext, CancellationToken) {
    let stop = CancellationToken::new();
    (
        RunContext::standalone(stop.clone(), Gate::always_open()),
        stop,
    )
}

/// Each sync takes a second.
fn spec(cache: impl Into<Cache>) -> ControllerSpec {
    let syncer = |_| async {
        pass(1000).await;
        Ok(Action::Done)
    };
    ControllerSpec::new(syncer).watch(Watch::new(cache).trigger(Trigger::OwnKey))
}

fn controller(cache: impl Into<Cache>) -> Controller {
    Controller::new("c", spec(cache), &Metrics::default()).unwrap()
}

fn syncing_after(delay: u64) -> Arc<Informer> {
    Informer::new(
        Target::new(config_maps()),
        tokio::runtime::Handle::current(),
        move |store| async move {
            pass(delay).await;
            store.replace(Vec::new(), "1");
        },
    )
}

#[tokio::test(start_paused = true)]
async fn informers_start_together_and_share_one_deadline() {
    for (delay, synced, took) in [(59_999, true, 59_999), (60_001, false, 60_000)] {
        let start = Instant::now();
        let controllers = vec![
            controller(syncing_after(50_000)),
            controller(syncing_after(delay)),
        ];
        let prepared = prepare(controllers, &[syncing_after(50_000)], TIMEOUT, &context().0).await;
        assert_eq!((prepared.is_ok(), start.elapsed()), (synced, ms(took)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_names_the_unsynced_in_order_and_stops_only_what_it_started() {
    let (zebras, ants, synced, shared) = (
        never_syncing("zebras"),
        never_syncing("ants"),
        informer(vec![]),
        never_syncing("moles"),
    );
    let _someone_else = shared.start();
    shared.store().set_failure(Some("forbidden".into()));
    let controllers = [&zebras, &synced, &ants, &zebras]
        .map(|informer| controller(informer.clone()))
        .into();
    let error = prepare(
        controllers,
        std::slice::from_ref(&shared),
        TIMEOUT,
        &context().0,
    )
    .await
    .err()
    .unwrap();
    assert_eq!(
        error.to_string(),
        "informers did not sync within 60s: ants/v1; moles/v1: forbidden; zebras/v1"
    );
    assert_eq!(
        [zebras, ants, synced, shared].map(|informer| informer.is_running()),
        [false, false, false, true]
    );
}

#[tokio::test(start_paused = true)]
async fn an_index_that_is_not_built_in_time_is_named() {
    struct Stuck;
    #[async_trait::async_trait]
    impl Indexer for Stuck {
        async fn values(&self, _: &Arc<Object>) -> Result<Vec<String>, BoxError> {
            std::future::pending().await
        }
    }
    let cache = Cache::new("maps", vec![informer(vec![object("a", 1)])]).with_index("app", Stuck);
    let error = prepare(vec![controller(cache)], &[], TIMEOUT, &context().0)
        .await
        .err()
        .unwrap();
    assert_eq!(
        error.to_string(),
        "informers did not sync within 60s: the index app of maps"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stop_ends_the_wait_at_once_and_is_not_a_sync_failure() {
    let ((cx, stop), things, start) = (context(), [never_syncing("things")], Instant::now());
    let (prepared, ()) = tokio::join!(prepare(vec![], &things, TIMEOUT, &cx), async {
        pass(10).await;
        stop.cancel();
    });
    assert_eq!(
        (prepared.err(), start.elapsed()),
        (Some(PrepareError::Stopped), ms(10))
    );
    assert!(!things[0].is_running());
}

#[tokio::test(start_paused = true)]
async fn a_runner_keeps_caches_warm_for_its_owner_and_returns_after_the_last_sync() {
    let ((cx, stop), maps) = (context(), informer(vec![object("a", 1)]));
    let runner = prepare(vec![controller(maps.clone())], &[], TIMEOUT, &cx)
        .await
        .unwrap();
    maps.store().apply(object("since-the-list", 2));
    pass(5000).await;
    let (start, run) = (Instant::now(), task::spawn(runner.run(cx)));
    pass(1500).await;
    stop.cancel();
    run.await.unwrap().unwrap();
    assert_eq!(start.elapsed(), ms(2000));
    assert!(!maps.is_running());
}

#[tokio::test(start_paused = true)]
async fn one_controllers_error_ends_the_others() {
    let ((cx, stop), twice) = (context(), controller(informer(vec![])));
    let runner = prepare(vec![twice.clone(), twice], &[], TIMEOUT, &cx)
        .await
        .unwrap();
    assert_eq!(
        runner.run(cx).await,
        Err(ControllerError::AlreadyRun("c".into()))
    );
    assert!(!stop.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn a_runner_does_not_keep_the_informers_of_a_replaced_spec() {
    let (cx, old, extra) = (context().0, informer(vec![]), [informer(vec![])]);
    let controller = controller(old.clone());
    let _run = task::spawn(
        prepare(vec![controller.clone()], &extra, TIMEOUT, &cx)
            .await
            .unwrap()
            .run(cx),
    );
    settle().await;
    assert!(old.is_running());
    controller.replace(spec(informer(vec![]))).unwrap();
    assert_eq!((old.is_running(), extra[0].is_running()), (false, true));
}
