//! Releasing a key after its sync, once the caches show what the sync wrote.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    Writes,
    authorship::Update,
    hot_loop::{Pace, changed_fields},
};
use crate::{
    Key,
    controller::{ControllerSpec, Shared},
    event::Event,
    queue::{AfterRelease, Claim, Priority},
    supervisor::RunContext,
    task,
};

/// Keeps the key claimed until the caches show its writes, and then releases it.
pub(in crate::controller) async fn release_when_cached(
    controller: Arc<Shared>,
    spec: Arc<ControllerSpec>,
    claim: Claim,
    mut writes: Writes,
    succeeded: bool,
    run: RunContext,
) {
    let cached = async {
        writes.wait_until_cached().await;
        // The filters must see the watch events while the key is still claimed. Only then can the
        // queue tell those events from other changes.
        if let Some(watch_set) = controller.watch_set() {
            watch_set.caught_up().await;
        }
    };
    tokio::select! {
        () = cached => {}
        () = run.stopping() => {}
        () = tokio::time::sleep_until(task::after(spec.own_writes_timeout)) => {
            const MESSAGE: &str = "the cache does not show this key's writes yet, so it reads live";
            if spec.allows_log_line(MESSAGE, claim.key.name()) {
                tracing::warn!(waited = ?spec.own_writes_timeout, "{MESSAGE}");
            }
        }
    }
    release(&controller, &spec, claim, writes, succeeded);
}

/// Ends the claim, and queues the key again if the watch events of its own writes call for that.
pub(in crate::controller) fn release(
    controller: &Shared,
    spec: &ControllerSpec,
    claim: Claim,
    mut writes: Writes,
    succeeded: bool,
) {
    let key = claim.key.clone();
    let (change_ids, updates) = (
        std::mem::take(&mut writes.change_ids),
        std::mem::take(&mut writes.updates),
    );
    // A failed sync often writes a status. Ignore the watch event for that write, or it would
    // requeue the key and skip the backoff. An event that may be somebody else's edit is never
    // ignored, so only the hot-loop throttle slows such a key.
    let ignores_own_events = !succeeded && !updates.may_be_foreign();
    if !writes.is_empty() {
        if ignores_own_events {
            claim.ignore_late_events(&change_ids);
        }
        controller.lagging.lock().keep(&key, writes);
    }
    let mut hot_loops = controller.hot_loops.lock();
    match claim.release(&change_ids) {
        AfterRelease::Queued => hot_loops.note_outside_change(&key),
        AfterRelease::OwnWritesOnly if !ignores_own_events => {
            match hot_loops.count_round(&key, spec.hot_loop_threshold, Instant::now()) {
                Pace::Immediate => {
                    controller
                        .queue
                        .add_because(key, "own-write", Priority::Repeat, None)
                }
                Pace::Throttle { delay, is_first } => {
                    drop(hot_loops);
                    controller
                        .queue
                        .add_after_because(key.clone(), delay, "own-write");
                    if is_first {
                        report_hot_loop(controller, spec, &key, updates.last());
                    }
                }
            }
        }
        AfterRelease::OwnWritesOnly | AfterRelease::Idle => hot_loops.forget(&key),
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
    const MESSAGE: &str = "the key is in a hot loop and is throttled";
    if spec.allows_log_line(MESSAGE, &what) {
        tracing::warn!(cause = what, "{MESSAGE}");
    }
    spec.recorder.record(Event::warning(
        "HotLoop",
        format!("{} is throttled on {key}: {what}", controller.name),
    ));
}
