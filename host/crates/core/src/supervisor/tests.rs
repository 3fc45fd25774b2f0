use super::*;
use crate::{
    Key,
    controller::{Action, Controller, ControllerSpec, SyncContext},
    metrics::Metrics,
    test_support::{Log, ms, pass, settle},
};

const GRACE: u64 = 30_000;

struct Rig {
    supervisor: Supervisor,
    gate: Gate,
    log: Log,
    start: Instant,
    notes: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    fn new(grace: u64) -> Self {
        Self::with_base(grace, BaseContext::default())
    }

    fn with_base(grace: u64, base: BaseContext) -> Self {
        let (gate, log) = (Gate::always_open(), Log::default());
        let supervisor = Supervisor::new(ms(grace), gate.clone(), base, log.dispatch());
        Self {
            supervisor,
            gate,
            log,
            start: Instant::now(),
            notes: Arc::default(),
        }
    }

    /// Adds a runnable that notes when it is told to stop, and then takes `lingers` ms to end.
    fn add(&self, name: &'static str, stage: Stage, lingers: u64) -> Result<(), Refused> {
        let (notes, start) = (self.notes.clone(), self.start);
        self.supervisor
            .add(name, stage, move |cx: RunContext| async move {
                cx.stopping().await;
                let gate = if cx.gate().term().is_some() {
                    "open"
                } else {
                    "closed"
                };
                notes
                    .lock()
                    .push(format!("{name} {} {gate}", start.elapsed().as_millis()));
                pass(lingers).await;
                Ok(())
            })
    }

    fn add_failing(&self, name: &'static str, after: u64) {
        let fail = move |_| async move {
            pass(after).await;
            Err(format!("{name} broke").into())
        };
        self.supervisor.add(name, Stage::Work, fail).unwrap();
    }

    fn spawn(&self) -> task::Task<Result<(), RunError>> {
        let supervisor = self.supervisor.clone();
        task::spawn(async move { supervisor.run().await })
    }

    /// Runs and stops at once, and returns how that ended and how many ms it took.
    async fn stop_at_once(&self) -> (Result<(), String>, u128) {
        self.supervisor.stop();
        (
            self.supervisor
                .run()
                .await
                .map_err(|error| error.to_string()),
            self.start.elapsed().as_millis(),
        )
    }
}

#[tokio::test(start_paused = true)]
async fn runnables_are_taken_before_and_after_the_start_but_not_during_a_stop() {
    let rig = Rig::new(GRACE);
    rig.add("early", Stage::Work, 100).unwrap();
    let run = rig.spawn();
    settle().await;
    rig.add("late", Stage::Work, 100).unwrap();
    settle().await;
    rig.supervisor.stop();
    assert_eq!(rig.add("refused", Stage::Work, 0), Err(Refused::Stopping));
    run.await.unwrap().unwrap();
    assert_eq!(rig.add("refused", Stage::Work, 0), Err(Refused::Stopping));
    rig.notes.lock().sort();
    assert_eq!(*rig.notes.lock(), ["early 2 open", "late 2 open"]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_second_start_nor_an_early_return_ends_the_run() {
    let rig = Rig::new(GRACE);
    rig.supervisor
        .add("brief", Stage::Work, |_| async { Ok(()) })
        .unwrap();
    let run = rig.spawn();
    settle().await;
    assert!(matches!(
        rig.supervisor.run().await,
        Err(RunError::Refused(Refused::AlreadyStarted))
    ));
    pass(2 * GRACE).await;
    assert!(!run.is_finished());
}

#[tokio::test(start_paused = true)]
async fn one_error_stops_the_rest_and_later_errors_are_logged() {
    let rig = Rig::new(GRACE);
    rig.add("other", Stage::Work, 0).unwrap();
    rig.add_failing("first", 10);
    rig.add_failing("second", 20);
    rig.add_failing("third", 30);
    assert_eq!(
        rig.supervisor.run().await.unwrap_err().to_string(),
        "first: first broke"
    );
    assert_eq!(*rig.notes.lock(), ["other 10 open"]);
    assert_eq!(
        (
            rig.log.count("ERROR", "second broke"),
            rig.log.count("ERROR", "third broke")
        ),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_a_runnables_error() {
    let rig = Rig::new(GRACE);
    rig.supervisor
        .add("wild", Stage::Servers, |_| async { panic!("boom") })
        .unwrap();
    assert_eq!(
        rig.supervisor.run().await.unwrap_err().to_string(),
        "wild: panicked: boom"
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_error_and_a_stop_error_are_both_returned() {
    let rig = Rig::new(GRACE);
    rig.add_failing("first", 10);
    rig.add("stuck", Stage::Work, 2 * GRACE).unwrap();
    let error = rig.supervisor.run().await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "first: first broke; then the grace period of 30s ran out; had to stop stuck"
    );
}

#[tokio::test(start_paused = true)]
async fn the_grace_period_applies_to_the_millisecond() {
    for (lingers, clean) in [(GRACE - 1, true), (GRACE + 1, false)] {
        let rig = Rig::new(GRACE);
        rig.add("slow", Stage::Work, lingers).unwrap();
        let (result, took) = rig.stop_at_once().await;
        assert_eq!((result.is_ok(), took), (clean, lingers.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn stages_stop_in_order_and_the_servers_last_and_are_awaited() {
    let rig = Rig::new(GRACE);
    for (name, stage) in ["work", "lease", "events", "servers"]
        .into_iter()
        .zip(STAGES)
        .rev()
    {
        rig.add(name, stage, 1000).unwrap();
    }
    assert_eq!(rig.stop_at_once().await, (Ok(()), 4000));
    assert_eq!(
        *rig.notes.lock(),
        [
            "work 0 open",
            "lease 1000 closed",
            "events 2000 closed",
            "servers 3000 closed"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_missed_grace_period_ends_within_half_a_second_whatever_is_stuck() {
    let rig = Rig::new(GRACE);
    STAGES
        .into_iter()
        .for_each(|stage| rig.add("stuck", stage, 10 * GRACE).unwrap());
    let (result, took) = rig.stop_at_once().await;
    assert!(
        result.is_err() && (30_000..30_500).contains(&took),
        "{result:?} after {took} ms"
    );
    settle().await;
    assert_eq!(
        Arc::strong_count(&rig.notes),
        1,
        "a runnable is still alive"
    );
}

#[tokio::test(start_paused = true)]
async fn a_grace_period_of_zero_does_not_wait_and_is_no_failure() {
    let rig = Rig::new(0);
    rig.add("stuck", Stage::Work, GRACE).unwrap();
    let (result, took) = rig.stop_at_once().await;
    assert!(result.is_ok() && took < 500, "{result:?} after {took} ms");
}

#[tokio::test(start_paused = true)]
async fn a_sync_keeps_its_permit_through_the_grace_period_and_is_named_if_it_outlasts_it() {
    let missed = "the grace period of 30s ran out; had to stop the sync of (singleton) by c";
    for (takes, expected, wrote) in [
        (GRACE, Ok(()), true),
        (GRACE + 2, Err(missed.to_owned()), false),
    ] {
        let rig = Rig::new(GRACE);
        let notes = rig.notes.clone();
        let spec = ControllerSpec::new(move |cx: SyncContext| {
            let notes = notes.clone();
            async move {
                pass(takes).await;
                cx.permit().check()?;
                notes.lock().push("wrote".into());
                Ok(Action::Done)
            }
        });
        let controller =
            Controller::new("c", spec.initial_key(Key::singleton()), &Metrics::default()).unwrap();
        rig.supervisor
            .add("controller", Stage::Work, |cx| async move {
                Ok(controller.run(cx).await?)
            })
            .unwrap();
        let run = rig.spawn();
        settle().await;
        rig.supervisor.stop();
        assert_eq!(
            run.await.unwrap().map_err(|error| error.to_string()),
            expected
        );
        assert_eq!(!rig.notes.lock().is_empty(), wrote);
    }
}

#[tokio::test(start_paused = true)]
async fn runnables_get_the_embedders_values_logger_and_cancellation() {
    let mut base = BaseContext::default();
    base.values.insert(42_u32);
    let rig = Rig::with_base(GRACE, base.clone());
    let report = |cx: RunContext| async move {
        tracing::info!(value = cx.value::<u32>(), "given");
        Ok(())
    };
    rig.supervisor.add("reporter", Stage::Work, report).unwrap();
    let run = rig.spawn();
    settle().await;
    assert_eq!(rig.log.count("INFO", "value=42"), 1);
    base.cancel.cancel();
    run.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn dropping_the_run_ends_its_runnables_and_closes_the_gate() {
    let rig = Rig::new(GRACE);
    rig.add("stuck", Stage::Work, GRACE).unwrap();
    let run = rig.spawn();
    settle().await;
    drop(run);
    settle().await;
    assert_eq!(
        Arc::strong_count(&rig.notes),
        1,
        "a runnable is still alive"
    );
    assert!(rig.gate.term().is_none());
}
