//! One worker: claim a key, sync it, and pass the result to the retry policy.

use std::{mem::take, sync::Arc, time::Duration};

use prometheus::IntGauge;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, instrument::WithSubscriber};

use super::{
    Action, ControllerSpec, Shared, SyncContext, SyncError, context::SyncEffects, fights,
    key_history::PastSync, own_writes, readers::Tie, retry,
};
use crate::{
    gate::{Gate, Interruption, Permit, Term},
    guest::limits::{Limit, Limits},
    queue::Claim,
    supervisor::{RunContext, WatchedWorker},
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
    let watched = cx.stall_monitor().watch_worker(&controller.name);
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
                let shard = match controller.queue.shards() {
                    Some(shards) => match shards.begin_sync(&claim.key) {
                        // The shard was lost a moment ago. Dropping the claim parks its key.
                        None => continue,
                        guard => guard,
                    },
                    None => None,
                };
                let term = shard.as_ref().map_or(term, |shard| shard.term.clone());
                let span =
                    tracing::error_span!("sync", controller = controller.name, key = %claim.key);
                // The embedder's rate limiter and recorder run here too, and their panics must not
                // end the worker.
                let work = work_on(&controller, claim, term, &cx, &pending_releases, &watched);
                let ended = task::catch_panic(work).instrument(span).await;
                drop(shard);
                if let Err(panic) = ended {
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
    watched: &WatchedWorker,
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
            None,
        );
        (
            cx,
            watch_set.as_ref().map(|watch_set| watch_set.informers()),
        )
    };
    let _watched = watched.begin_sync(cx.permit().clone());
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
    let took = started.elapsed();
    controller.metrics.duration.observe(took.as_secs_f64());
    claim.work_done();

    let mut effects = take(&mut *cx.effects());
    let result = match (result, effects.refused_key) {
        (Ok(_) | Err(SyncError::Terminal(_)), Some(exceeded)) => {
            Err(format!("a key was not queued: {exceeded}").into())
        }
        (result, _) => result,
    };
    let succeeded = matches!(result, Ok(Action::Done | Action::RequeueAfter(_)));
    add_to_history(&cx, took, &result, &mut effects);
    retry::handle_result(controller, &cx, &effects, result);
    update_read_set(controller, &cx, &claim, &effects, succeeded);
    controller.forget_if_foreign(&claim.key);

    let spec = cx.spec().clone();
    if effects.writes.is_empty() {
        return own_writes::release(controller, &spec, claim, effects.writes, succeeded);
    }
    claim.set_own_writes(effects.writes.change_ids());
    let throttle = fights::judge(controller, &cx, &effects);
    let (controller, run, writes) = (controller.clone(), run.clone(), effects.writes);
    let release = async move {
        if let Some(throttle) = throttle {
            // Boxed, or every release would have the size of this rare wait.
            Box::pin(throttle.wait(&controller, &spec, &claim.key, &run)).await;
        }
        own_writes::release_when_cached(controller, spec, claim, writes, succeeded, run).await;
        drop(informers);
    };
    pending_releases.spawn(release.in_current_span().with_current_subscriber());
}

fn add_to_history(
    cx: &SyncContext,
    took: Duration,
    result: &Result<Action, SyncError>,
    effects: &mut SyncEffects,
) {
    let (reads, writes) = (
        take(&mut effects.listed_reads),
        take(&mut effects.listed_writes),
    );
    let (spec, reason) = (cx.spec(), &effects.requeue_reason);
    let sync = PastSync::new(
        cx.cause(),
        spec.revision.clone(),
        took,
        result,
        reason,
        writes,
    );
    let max_bytes = match &spec.quota {
        Some(quota) => quota.limits().count(Limit::KeyHistory),
        None => Limits::default().count(Limit::KeyHistory),
    };
    let mut histories = cx.shared().histories.lock();
    histories.add(cx.key(), sync, reads, max_bytes);
}

/// A clean sync replaces the key's read set, and a failed one adds to it. Nothing is kept of a key
/// whose object is gone, once that key has succeeded or will not be retried.
fn update_read_set(
    controller: &Shared,
    cx: &SyncContext,
    claim: &Claim,
    effects: &SyncEffects,
    succeeded: bool,
) {
    let key = &claim.key;
    let tie = controller.readers.lock().tie_of(key);
    let is_missing = match tie {
        Some(Tie::Filter) => cx.lacks_own_object(),
        Some(Tie::OwnKey) => cx.is_missing_from_own_watches(),
        None => effects.own_object_gone,
    };
    if is_missing && !cx.spec().initial_keys.contains(key) {
        controller.fights.lock().forget(key);
        let mut readers = controller.readers.lock();
        let will_sync_again = claim.is_wanted_again();
        if succeeded || !will_sync_again {
            readers.forget(key, will_sync_again);
        }
    } else if succeeded {
        controller.readers.lock().retain(key, &effects.reads);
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
