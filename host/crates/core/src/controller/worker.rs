//! One worker: claim a key, sync it, and decide what becomes of it.

use std::{sync::Arc, time::Duration};

use prometheus::IntGauge;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, instrument::WithSubscriber};

use super::{
    Action, ControllerSpec, Shared, SyncContext, SyncError,
    authorship::Update,
    hot_loop::{Verdict, changed_fields},
    own_writes::Writes,
};
use crate::{
    Key,
    event::Event,
    gate::{Gate, Interruption, Permit, Term},
    guest::limits::Limit,
    queue::{Again, Claim, FailureKind, Priority, Setback},
    supervisor::RunContext,
    task, text,
};

const MAX_ERROR_BYTES: usize = 16 << 10;
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(1);
/// How long a worker goes from key to key before the other tasks of its thread get to run.
const STREAK: Duration = Duration::from_micros(500);

pub(super) async fn run(
    controller: Arc<Shared>,
    number: usize,
    cx: RunContext,
    gate: Gate,
    holds: TaskTracker,
) {
    let mut specs = controller.spec.subscribe();
    let mut streak_began = Instant::now();
    loop {
        let wanted = number < specs.borrow_and_update().workers
            && !controller.paused.load(std::sync::atomic::Ordering::SeqCst);
        let next = async {
            let term = gate.opened().await;
            tokio::select! {
                biased;
                claim = controller.queue.claim() => Some((claim, term)),
                () = term.ended() => None,
            }
        };
        let claimed = tokio::select! {
            biased;
            () = cx.stopping() => return,
            _ = specs.changed() => None,
            claimed = next, if wanted => claimed,
        };
        match claimed {
            Some((claim, term)) if term.is_current() => {
                let span =
                    tracing::error_span!("sync", controller = controller.name, key = %claim.key);
                // The embedder's rate limiter and recorder run here too, and must not cost a worker.
                if let Err(panic) =
                    task::catch_panic(work_on(&controller, claim, term, &cx, &holds))
                        .instrument(span)
                        .await
                {
                    tracing::error!(
                        controller = controller.name,
                        panic,
                        "a worker panicked; its key is queued again"
                    );
                    let _ = tokio::time::timeout(PAUSE_AFTER_PANIC, cx.stopping()).await;
                }
                // A sync that never waits would otherwise keep the thread for as long as keys last.
                if streak_began.elapsed() > STREAK {
                    task::step_back().await;
                    streak_began = Instant::now();
                }
                // For a clock that is paused, as in tests.
                tokio::task::consume_budget().await;
            }
            _ => controller.queue.wake_another(),
        }
    }
}

/// Counts a worker as active, until it is dropped.
struct Active<'a>(&'a IntGauge);

impl<'a> Active<'a> {
    fn among(workers: &'a IntGauge) -> Self {
        workers.inc();
        Self(workers)
    }
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

async fn work_on(
    controller: &Arc<Shared>,
    claim: Claim,
    term: Term,
    run: &RunContext,
    holds: &TaskTracker,
) {
    let permit = |spec: &ControllerSpec| Permit::new(term, task::after(spec.sync_timeout));
    // A swap must not empty the caches under a sync, so the sync keeps its spec's informers running.
    let (cx, informers) = {
        let wiring = controller.wiring.lock();
        let cx = SyncContext::new(
            controller.clone(),
            claim.key.clone(),
            claim.cause,
            permit,
            run.stop_token().clone(),
        );
        (cx, wiring.as_ref().map(|wiring| wiring.informers()))
    };
    let started = Instant::now();
    let active = Active::among(&controller.metrics.active_workers);
    let result = tokio::select! {
        biased;
        result = attempt(&cx) => result,
        () = run.interrupted() => {
            cx.permit().revoke(Interruption::Shutdown);
            run.report_interrupted(format!("the sync of {} by {}", claim.key, controller.name));
            Err(SyncError::Interrupted(Interruption::Shutdown))
        }
    };
    cx.permit().revoke(Interruption::Ended);
    drop(active);
    controller
        .metrics
        .duration
        .observe(started.elapsed().as_secs_f64());
    claim.work_done();

    let traces = std::mem::take(&mut *cx.traces());
    let result = match (result, traces.refused_key) {
        (Ok(_) | Err(SyncError::Terminal(_)), Some(exceeded)) => {
            Err(format!("a key was not queued: {exceeded}").into())
        }
        (result, _) => result,
    };
    let clean = matches!(result, Ok(Action::Done | Action::RequeueAfter(_)));
    if clean {
        let is_anchored = controller.readers.lock().is_anchored(&claim.key);
        let gone = if is_anchored {
            cx.lacks_own_object()
        } else {
            traces.own_object_gone
        };
        if gone && !cx.spec().initial_keys.contains(&claim.key) {
            controller.readers.lock().forget(&claim.key);
        } else {
            controller.readers.lock().retain(&claim.key, &traces.reads);
        }
    }
    follow_up(controller, &cx, result, &traces.requeue_reason);

    let spec = cx.spec().clone();
    if traces.writes.is_empty() {
        release(controller, &spec, claim, traces.writes, clean);
    } else {
        let hold = hold_until_echoed(
            controller.clone(),
            spec,
            claim,
            traces.writes,
            clean,
            run.clone(),
        );
        let hold = async move {
            hold.await;
            drop(informers);
        };
        holds.spawn(hold.in_current_span().with_current_subscriber());
    }
}

/// Runs the syncer until it returns, panics or loses its permit.
pub(super) async fn attempt(cx: &SyncContext) -> Result<Action, SyncError> {
    let sync = task::catch_panic(cx.scope(async { cx.spec().syncer.sync(cx.clone()).await }));
    let result = tokio::select! {
        biased;
        result = sync => result.unwrap_or_else(|panic| Err(SyncError::Panicked(format!("panicked: {panic}")))),
        cause = cx.permit().ended() => Err(SyncError::Interrupted(cause)),
    };
    match (result, cx.permit().check()) {
        // The failure is most likely a refused write, and the cause behind that is the better one.
        (Err(SyncError::Failed(_) | SyncError::Terminal(_)), Err(cause)) => {
            Err(SyncError::Interrupted(cause))
        }
        (result, _) => result,
    }
}

/// The retry policy.
fn follow_up(
    controller: &Shared,
    cx: &SyncContext,
    result: Result<Action, SyncError>,
    requeue_reason: &str,
) {
    let (queue, metrics, key) = (&controller.queue, &controller.metrics, cx.key());
    let note = |kind, error: &str, retried| {
        queue.note_setback(
            key,
            &Setback {
                kind,
                error,
                cause: cx.cause(),
                retried,
            },
        )
    };
    let error = match result {
        Ok(Action::Done) => {
            metrics.successes.inc();
            queue.succeeded(key);
            return tracing::debug!(cause = cx.cause(), "synced");
        }
        Ok(Action::RequeueAfter(delay)) => {
            metrics.requeues_after.inc();
            queue.succeeded(key);
            queue.add_after(key.clone(), delay);
            return tracing::debug!(cause = cx.cause(), again_after = ?delay, "synced");
        }
        Ok(Action::Requeue) => {
            metrics.requeues.inc();
            let retried = retry(controller, cx);
            const ASKED: &str = "the sync asked to be requeued";
            note(
                FailureKind::Requeue,
                if requeue_reason.is_empty() {
                    ASKED
                } else {
                    requeue_reason
                },
                retried,
            );
            return tracing::debug!(retried, reason = requeue_reason, "{ASKED}");
        }
        // Neither is the key's fault, so it keeps its retries and waits for the next term.
        Err(SyncError::Interrupted(cause @ (Interruption::NotLeader | Interruption::Shutdown))) => {
            queue.add_because(key.clone(), cx.cause(), Priority::Normal, None);
            return tracing::warn!(%cause, "the sync was interrupted");
        }
        Err(error) => error,
    };
    let was_watchdog = matches!(error, SyncError::Interrupted(Interruption::Watchdog(_)));

    metrics.failures.inc();
    metrics.errors.inc();
    let message = match (&error, &cx.spec().quota) {
        (SyncError::Interrupted(Interruption::Deadline), Some(quota)) => {
            format!("{error}: {}", quota.hit(Limit::SyncTimeout))
        }
        _ => error.to_string(),
    };
    let message = text::truncate(&message, MAX_ERROR_BYTES);
    let kind = match error {
        SyncError::Terminal(_) => {
            metrics.terminal_errors.inc();
            queue.forget(key);
            note(FailureKind::Terminal, message, false);
            return tracing::error!(
                error = message,
                "the sync failed for good; it is not retried"
            );
        }
        SyncError::Panicked(_) => {
            metrics.panics.inc();
            let summary = message.lines().next().unwrap_or_default();
            cx.recorder().record(Event::warning(
                "SyncPanicked",
                format!("{} on {key}: {summary}", controller.name),
            ));
            FailureKind::Panic
        }
        SyncError::Interrupted(Interruption::Deadline) => {
            metrics.timeouts.inc();
            FailureKind::Timeout
        }
        SyncError::Interrupted(_) => FailureKind::Interrupted,
        SyncError::Failed(_) => FailureKind::Error,
    };
    let attempt = queue.requeues(key).saturating_add(1);
    // A watchdog's verdict is not the key's fault either, so it never uses the last retry up.
    if was_watchdog {
        queue.add_rate_limited(key.clone());
    }
    let retried = was_watchdog || retry(controller, cx);
    note(kind, message, retried);
    if retried {
        tracing::error!(
            error = message,
            attempt,
            "the sync failed; it will be retried"
        );
    } else {
        tracing::error!(
            error = message,
            attempt,
            "the sync failed; its retries are used up"
        );
    }
}

fn retry(controller: &Shared, cx: &SyncContext) -> bool {
    let (queue, key) = (&controller.queue, cx.key());
    let allowed = cx
        .spec()
        .max_retries
        .is_none_or(|max| queue.requeues(key) < max);
    if allowed {
        queue.add_rate_limited(key.clone());
    } else {
        queue.forget(key);
    }
    allowed
}

async fn hold_until_echoed(
    controller: Arc<Shared>,
    spec: Arc<ControllerSpec>,
    claim: Claim,
    mut writes: Writes,
    clean: bool,
    run: RunContext,
) {
    let echoed = async {
        writes.echoed().await;
        // Only once the filters have seen the echoes can the queue tell them from other changes.
        if let Some(wiring) = controller.wiring() {
            wiring.caught_up().await;
        }
    };
    tokio::select! {
        () = echoed => {}
        () = run.stopping() => {}
        () = tokio::time::sleep_until(task::after(spec.own_writes_timeout)) => {
            tracing::warn!(waited = ?spec.own_writes_timeout, "the cache does not show this key's writes; it reads live until it does");
        }
    }
    release(&controller, &spec, claim, writes, clean);
}

fn release(
    controller: &Shared,
    spec: &ControllerSpec,
    claim: Claim,
    mut writes: Writes,
    clean: bool,
) {
    let key = claim.key.clone();
    let (stamps, updates) = (
        std::mem::take(&mut writes.stamps),
        std::mem::take(&mut writes.updates),
    );
    // After a failure an echo is dropped, or writing a status would cut the backoff short. One that
    // may be somebody else's edit is not, and only the throttle of hot loops bounds those.
    let drops_echoes = !clean && !updates.are_in_doubt();
    if !writes.is_empty() {
        if drops_echoes {
            claim.expect_late_echoes(&stamps);
        }
        controller.lagging.lock().keep(&key, writes);
    }
    let mut hot_loops = controller.hot_loops.lock();
    match claim.release(&stamps) {
        Again::Queued => hot_loops.interrupted(&key),
        Again::Echo if !drops_echoes => {
            match hot_loops.echoed(&key, spec.hot_loop_threshold, Instant::now()) {
                Verdict::Go => {
                    controller
                        .queue
                        .add_because(key, "own-write", Priority::Normal, None)
                }
                Verdict::Throttle { delay, is_news } => {
                    drop(hot_loops);
                    controller
                        .queue
                        .add_after_because(key.clone(), delay, "own-write");
                    if is_news {
                        report_hot_loop(controller, spec, &key, updates.last());
                    }
                }
            }
        }
        Again::Echo | Again::Nothing => hot_loops.settled(&key),
    }
}

fn report_hot_loop(
    controller: &Shared,
    spec: &ControllerSpec,
    key: &Key,
    last_update: Option<&Update>,
) {
    let what = last_update.map_or(
        "it keeps creating or deleting objects".into(),
        |Update { before, after, .. }| match changed_fields(before, after).join(", ").as_str() {
            "" => format!("it keeps rewriting {}", after.key()),
            fields => format!("it keeps changing {fields} of {}", after.key()),
        },
    );
    controller.metrics.hot_loops.inc();
    tracing::warn!(cause = what, "the key is in a hot loop and is throttled");
    spec.recorder.record(Event::warning(
        "HotLoop",
        format!("{} is throttled on {key}: {what}", controller.name),
    ));
}
