use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::time::{Instant, sleep};

use super::*;
use crate::{gate::Gate, task::after};

const TICK: Duration = Duration::from_millis(1);
const INTERVAL: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(120);
const IDLE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Default)]
enum Answer {
    #[default]
    Yes,
    No,
    Error,
    Panic,
    YesAfter(Duration),
}

/// A checker that answers as it is told.
#[derive(Default)]
struct Script {
    answer: Mutex<Answer>,
    checks: AtomicUsize,
}

#[async_trait]
impl Checker for Script {
    async fn check(&self) -> Result<bool, BoxError> {
        self.checks.fetch_add(1, SeqCst);
        let answer = *self.answer.lock();
        match answer {
            Answer::Yes => {}
            Answer::No => return Ok(false),
            Answer::Error => return Err("no route".into()),
            Answer::Panic => panic!("oh dear"),
            Answer::YesAfter(delay) => sleep(delay).await,
        }
        Ok(true)
    }
}

/// A factory that treats some namespaces as their names say.
#[derive(Default)]
struct Factory {
    script: Arc<Script>,
    calls: AtomicUsize,
}

#[async_trait]
impl CheckerFactory for Factory {
    async fn checker(
        &self,
        namespace: &str,
        _: &str,
    ) -> Result<Option<Arc<dyn Checker>>, BoxError> {
        self.calls.fetch_add(1, SeqCst);
        match namespace {
            "unguarded" => Ok(None),
            "failing" => Err("denied".into()),
            "panicking" => panic!("oh dear"),
            "hanging" => std::future::pending().await,
            _ => Ok(Some(self.script.clone())),
        }
    }
}

#[derive(Clone)]
struct Rig {
    watchdogs: Watchdogs,
    factory: Arc<Factory>,
}

impl Rig {
    fn new() -> Self {
        let factory = Arc::new(Factory::default());
        Self {
            watchdogs: Watchdogs::new(factory.clone(), WatchdogOptions::default()),
            factory,
        }
    }

    async fn work(&self, namespace: &str) -> Result<(Guard, Permit), WatchdogError> {
        let permit = permit(Duration::MAX);
        Ok((
            self.watchdogs
                .guard(namespace, "shoot", "key", &permit)
                .await?,
            permit,
        ))
    }

    fn answer(&self, answer: Answer) {
        *self.factory.script.answer.lock() = answer;
    }

    fn checks(&self) -> usize {
        self.factory.script.checks.load(SeqCst)
    }

    fn factory_calls(&self) -> usize {
        self.factory.calls.load(SeqCst)
    }

    fn size(&self) -> usize {
        self.watchdogs.0.0.state.lock().len()
    }
}

fn permit(lifetime: Duration) -> Permit {
    Permit::new(Gate::always_open().term().unwrap(), after(lifetime))
}

async fn revocation(permit: &Permit) -> String {
    match tokio::time::timeout(10 * IDLE, permit.ended()).await {
        Ok(Interruption::Watchdog(message)) => message,
        other => panic!("no watchdog revoked the permit: {other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_is_reused_for_one_interval_even_if_it_is_an_error() {
    let rig = Rig::new();
    rig.answer(Answer::Error);
    let refusal = WatchdogError::CheckFailed {
        namespace: "a".into(),
        cause: "no route".into(),
    };
    assert_eq!(rig.work("a").await.err(), Some(refusal.clone()));
    rig.answer(Answer::Yes);
    sleep(INTERVAL - TICK).await;
    assert_eq!(rig.work("a").await.err(), Some(refusal));
    sleep(TICK).await;
    assert!(rig.work("a").await.is_ok());
    assert!(rig.work("a").await.is_ok());
    assert_eq!((rig.checks(), rig.factory_calls()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_bad_check_revokes_guarded_work_after_one_interval() {
    for (answer, cause) in [
        (Answer::No, "is false"),
        (Answer::Error, "no route"),
        (Answer::Panic, "panicked: oh dear"),
    ] {
        let (rig, start) = (Rig::new(), Instant::now());
        let (_guard, guarded) = rig.work("a").await.unwrap();
        let (_, released) = rig.work("a").await.unwrap();
        rig.answer(answer);
        assert!(revocation(&guarded).await.contains(cause));
        assert_eq!(start.elapsed(), INTERVAL);
        assert_eq!(released.check(), Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn checks_run_only_while_work_is_guarded() {
    let rig = Rig::new();
    let work = rig.work("a").await.unwrap();
    sleep(3 * INTERVAL + TICK).await;
    assert_eq!(rig.checks(), 4);
    drop(work);
    sleep(3 * INTERVAL).await;
    assert_eq!(rig.checks(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_check_fails_at_its_timeout() {
    let rig = Rig::new();
    rig.answer(Answer::YesAfter(TIMEOUT - TICK));
    let (_guard, permit) = rig.work("a").await.unwrap();
    rig.answer(Answer::YesAfter(TIMEOUT + TICK));
    let start = Instant::now();
    assert!(revocation(&permit).await.contains("no answer within 120s"));
    assert_eq!(start.elapsed(), INTERVAL + TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn callers_share_one_check_which_outlives_the_one_who_began_it() {
    let (rig, start) = (Rig::new(), Instant::now());
    rig.answer(Answer::YesAfter(2 * INTERVAL));
    let short = permit(INTERVAL);
    let (first, second) = tokio::join!(
        rig.watchdogs.guard("a", "shoot", "key", &short),
        rig.work("a")
    );
    assert_eq!(
        first.err(),
        Some(WatchdogError::Interrupted(Interruption::Deadline))
    );
    assert!(second.is_ok());
    assert_eq!((rig.checks(), start.elapsed()), (1, 2 * INTERVAL));
}

#[tokio::test(start_paused = true)]
async fn neither_none_needed_nor_a_factory_failure_is_remembered() {
    let rig = Rig::new();
    for _ in 0..2 {
        assert!(rig.work("unguarded").await.is_ok());
        for namespace in ["failing", "panicking"] {
            assert!(matches!(
                rig.work(namespace).await,
                Err(WatchdogError::FactoryFailed { .. })
            ));
        }
    }
    assert_eq!((rig.factory_calls(), rig.size()), (6, 0));
}

#[tokio::test(start_paused = true)]
async fn an_idle_watchdog_expires_and_leaves_nothing_behind() {
    let rig = Rig::new();
    drop(rig.work("a").await.unwrap());
    sleep(IDLE - TICK).await;
    assert_eq!(rig.size(), 1);
    sleep(2 * TICK).await;
    assert_eq!(rig.size(), 0);
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    assert_eq!(Arc::strong_count(&rig.factory.script), 1);
}

#[tokio::test(start_paused = true)]
async fn work_that_joins_at_the_moment_of_expiry_is_guarded() {
    for pause in [IDLE - TICK, IDLE, IDLE + TICK] {
        let rig = Rig::new();
        drop(rig.work("a").await.unwrap());
        sleep(pause).await;
        rig.answer(Answer::YesAfter(10 * TICK));
        let (_guard, permit) = rig.work("a").await.unwrap();
        rig.answer(Answer::No);
        assert!(revocation(&permit).await.contains("is false"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_watchdog_never_expires_under_work_that_joins_as_the_last_leaves() {
    let rig = Rig::new();
    drop(rig.work("a").await.unwrap());
    let (_guard, permit) = rig.work("a").await.unwrap();
    sleep(3 * IDLE).await;
    rig.answer(Answer::No);
    assert!(revocation(&permit).await.contains("is false"));
    assert_eq!(rig.factory_calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn guards_with_the_same_key_do_not_displace_each_other() {
    let rig = Rig::new();
    let works = [rig.work("a").await.unwrap(), rig.work("a").await.unwrap()];
    drop(rig.work("a").await.unwrap());
    rig.answer(Answer::No);
    for (_, permit) in &works {
        assert!(revocation(permit).await.contains("is false"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_reaches_work_that_has_not_yet_heard_of_its_admission() {
    let (rig, permit) = (Rig::new(), permit(Duration::MAX));
    let mut admission = std::pin::pin!(rig.watchdogs.guard("a", "shoot", "key", &permit));
    assert!(futures::poll!(&mut admission).is_pending());
    sleep(TICK).await;
    rig.answer(Answer::No);
    sleep(INTERVAL).await;
    let _guard = admission.await.unwrap();
    assert!(matches!(permit.check(), Err(Interruption::Watchdog(_))));
}

#[tokio::test(start_paused = true)]
async fn a_hanging_factory_holds_up_only_its_namespace_and_only_until_the_timeout() {
    let (rig, start) = (Rig::new(), Instant::now());
    let timed = |namespace| {
        let work = rig.work(namespace);
        async move { (work.await.err(), start.elapsed()) }
    };
    let (hanging, other) = tokio::join!(timed("hanging"), timed("a"));
    assert_eq!(other, (None, Duration::ZERO));
    assert!(matches!(
        hanging,
        (Some(WatchdogError::FactoryFailed { .. }), TIMEOUT)
    ));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_refuses_new_and_waiting_work() {
    let rig = Rig::new();
    drop(rig.work("a").await.unwrap());
    let (waiting, ()) = tokio::join!(rig.work("hanging"), async {
        sleep(TICK).await;
        rig.watchdogs.shut_down();
    });
    assert_eq!(waiting.err(), Some(WatchdogError::ShutDown));
    assert_eq!(rig.work("a").await.err(), Some(WatchdogError::ShutDown));
    sleep(TICK).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_guard_outlives_the_last_clone() {
    let rig = Rig::new();
    drop(rig.work("idle").await.unwrap());
    let (guard, permit) = rig.work("a").await.unwrap();
    rig.answer(Answer::No);
    drop(rig);
    assert!(revocation(&permit).await.contains("is false"));
    drop(guard);
    sleep(TICK).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn one_owners_check_never_answers_for_another() {
    let (rig, permit) = (Rig::new(), permit(Duration::MAX));
    let work = rig.work("a").await.unwrap();
    let other = || rig.watchdogs.guard("a", "other", "key", &permit);
    assert!(
        matches!(other().await, Err(WatchdogError::OtherOwner { owner, .. }) if owner == "shoot")
    );
    drop(work);
    rig.answer(Answer::No);
    assert!(matches!(
        other().await,
        Err(WatchdogError::CheckFalse { .. })
    ));
    assert_eq!((rig.factory_calls(), permit.check()), (2, Ok(())));
}

#[tokio::test(start_paused = true)]
async fn the_number_of_watchdogs_is_bounded_and_idle_ones_give_way() {
    let rig = Rig::new();
    let mut works = Vec::new();
    for namespace in 0..MAX_WATCHDOGS {
        works.push(rig.work(&namespace.to_string()).await.unwrap());
    }
    assert_eq!(rig.work("a").await.err(), Some(WatchdogError::TooMany));
    works.pop();
    assert!(rig.work("a").await.is_ok());
    assert_eq!(rig.size(), MAX_WATCHDOGS);
    assert!(matches!(
        rig.work(&"a".repeat(254)).await,
        Err(WatchdogError::NameTooLong(_))
    ));
}

#[tokio::test(start_paused = true)]
async fn a_pass_from_before_the_machine_slept_is_not_reused() {
    let rig = Rig::new();
    assert!(rig.work("a").await.is_ok());
    rig.answer(Answer::No);
    assert!(rig.work("a").await.is_ok());
    crate::clock::tests::pretend_to_sleep(INTERVAL);
    assert!(rig.work("a").await.is_err());
}
