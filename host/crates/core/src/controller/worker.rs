//! One worker: claim a key, sync it, and pass the result to the retry policy.

use std::{sync::Arc, time::Duration};

use prometheus::IntGauge;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, instrument::WithSubscriber};

use super::{Action, ControllerSpec, Shared, SyncContext, SyncError, own_writes, retry};
use crate::{
    gate::{Gate, Interruption, Permit, Term},
    queue::Claim,
    supervisor::RunContext,
    task,
};

const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(1);
/// How long a worker goes from key to key before the other tasks of its thread get to run.
const TIME_SLICE: Duration = Duration::from_micros(500);

pub(super) async fn run(
    controller: Arc<Shared>,
    number: usize,
    cx: RunContext,
    gate: Gate,
    pending_releases: TaskTracker,
) {
    let mut specs = controller.spec.subscribe();
    let mut slice_began = Instant::now();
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
                // The embedder's rate limiter and recorder run here too, and their panics must not
                // end the worker.
                if let Err(panic) =
                    task::catch_panic(work_on(&controller, claim, term, &cx, &pending_releases))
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
                if slice_began.elapsed() > TIME_SLICE {
                    task::step_back().await;
                    slice_began = Instant::now();
                }
                // For a clock that is paused, as in tests.
                tokio::task::consume_budget().await;
            }
            _ => controller.queue.wake_another(),
        }
    }
}

/// Counts a worker as active, until it is dropped.
struct ActiveWorker<'a>(&'a IntGauge);

impl<'a> ActiveWorker<'a> {
    fn count_in(workers: &'a IntGauge) -> Self {
        workers.inc();
        Self(workers)
    }
}

impl Drop for ActiveWorker<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

async fn work_on(
    controller: &Arc<Shared>,
    claim: Claim,
    term: Term,
    run: &RunContext,
    pending_releases: &TaskTracker,
) {
    let permit = |spec: &ControllerSpec| Permit::new(term, task::after(spec.sync_timeout));
    // The sync keeps its spec's informers running, so that a swap cannot empty their caches.
    let (cx, informers) = {
        let watch_set = controller.watch_set.lock();
        let cx = SyncContext::new(
            controller.clone(),
            claim.key.clone(),
            claim.cause,
            permit,
            run.stop_token().clone(),
        );
        (
            cx,
            watch_set.as_ref().map(|watch_set| watch_set.informers()),
        )
    };
    let started = Instant::now();
    let active = ActiveWorker::count_in(&controller.metrics.active_workers);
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

    let effects = std::mem::take(&mut *cx.effects());
    let result = match (result, effects.refused_key) {
        (Ok(_) | Err(SyncError::Terminal(_)), Some(exceeded)) => {
            Err(format!("a key was not queued: {exceeded}").into())
        }
        (result, _) => result,
    };
    let succeeded = matches!(result, Ok(Action::Done | Action::RequeueAfter(_)));
    if succeeded {
        let is_tied_to_object = controller.readers.lock().is_tied_to_object(&claim.key);
        let gone = if is_tied_to_object {
            cx.lacks_own_object()
        } else {
            effects.own_object_gone
        };
        if gone && !cx.spec().initial_keys.contains(&claim.key) {
            controller.readers.lock().forget(&claim.key);
        } else {
            controller.readers.lock().retain(&claim.key, &effects.reads);
        }
    }
    retry::handle_result(controller, &cx, &effects, result);

    let spec = cx.spec().clone();
    if effects.writes.is_empty() {
        own_writes::release(controller, &spec, claim, effects.writes, succeeded);
    } else {
        let release = own_writes::release_when_cached(
            controller.clone(),
            spec,
            claim,
            effects.writes,
            succeeded,
            run.clone(),
        );
        let release = async move {
            release.await;
            drop(informers);
        };
        pending_releases.spawn(release.in_current_span().with_current_subscriber());
    }
}

/// Runs the syncer until it returns, panics or loses its permit.
pub(super) async fn attempt(cx: &SyncContext) -> Result<Action, SyncError> {
    let sync = task::catch_panic(cx.scope(async { cx.spec().syncer.sync(cx.clone()).await }));
    let result = tokio::select! {
        biased;
        result = sync => result.unwrap_or_else(|panic| {
            Err(SyncError::Panicked(format!("panicked: {panic}")))
        }),
        cause = cx.permit().ended() => Err(SyncError::Interrupted(cause)),
    };
    match (result, cx.permit().check()) {
        // The sync probably failed because its permit had ended, so report why the permit ended.
        (Err(SyncError::Failed(_) | SyncError::Terminal(_)), Err(cause)) => {
            Err(SyncError::Interrupted(cause))
        }
        (result, _) => result,
    }
}
