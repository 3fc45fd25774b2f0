//! The retry policy: what the result of a sync means for its key.

use super::{Action, Shared, SyncContext, SyncError, context::SyncEffects};
use crate::{
    event::Event,
    gate::Interruption,
    guest::limits::Limit,
    queue::{FailureKind, Priority, SyncFailure},
    text,
};

const MAX_ERROR_BYTES: usize = 16 << 10;

/// Counts and logs the result of a sync, and queues the key again if the result calls for that.
pub(super) fn handle_result(
    controller: &Shared,
    cx: &SyncContext,
    effects: &SyncEffects,
    result: Result<Action, SyncError>,
) {
    let (queue, metrics, key) = (&controller.queue, &controller.metrics, cx.key());
    match result {
        Ok(Action::Done) => {
            metrics.successes.inc();
            queue.succeeded(key);
            tracing::debug!(cause = cx.cause(), "synced");
        }
        Ok(Action::RequeueAfter(delay)) => {
            metrics.requeues_after.inc();
            queue.succeeded(key);
            queue.add_after(key.clone(), delay);
            tracing::debug!(cause = cx.cause(), again_after = ?delay, "synced");
        }
        Ok(Action::Requeue) => {
            const ASKED: &str = "the sync asked to be requeued";
            metrics.requeues.inc();
            let retried = retry(cx, effects);
            let reason = effects.requeue_reason.as_str();
            let shown = if reason.is_empty() { ASKED } else { reason };
            note_failure(cx, FailureKind::Requeue, shown, retried);
            tracing::debug!(retried, reason, "{ASKED}");
        }
        // The key is not at fault, so it spends no retry and waits for the next term.
        Err(SyncError::Interrupted(cause @ (Interruption::NotLeader | Interruption::Shutdown))) => {
            queue.add_because(key.clone(), cx.cause(), Priority::Normal, None);
            const MESSAGE: &str = "the sync was interrupted";
            if cx.spec().allows_log_line(MESSAGE, key.name()) {
                tracing::warn!(%cause, "{MESSAGE}");
            }
        }
        Err(error) => handle_error(controller, cx, effects, &error),
    }
}

fn handle_error(controller: &Shared, cx: &SyncContext, effects: &SyncEffects, error: &SyncError) {
    let (queue, metrics, key) = (&controller.queue, &controller.metrics, cx.key());
    metrics.failures.inc();
    metrics.errors.inc();
    let message = match (error, &cx.spec().quota) {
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
            note_failure(cx, FailureKind::Terminal, message, false);
            const MESSAGE: &str = "the sync failed for good; it is not retried";
            return log_failure(cx, MESSAGE, message, None);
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
    // A failed watchdog check or a lack of memory is not the key's fault, so `max_retries` does not
    // apply.
    let retried = if matches!(
        error,
        SyncError::Interrupted(Interruption::Watchdog(_) | Interruption::Memory(_))
    ) {
        queue.add_rate_limited(key.clone());
        true
    } else {
        retry(cx, effects)
    };
    note_failure(cx, kind, message, retried);
    let outcome = match retried {
        true => "the sync failed; it will be retried",
        false => "the sync failed; its retries are used up",
    };
    log_failure(cx, outcome, message, Some(attempt));
}

fn log_failure(cx: &SyncContext, message: &'static str, error: &str, attempt: Option<u32>) {
    let details = format!("{}: {error}", cx.key());
    if cx.spec().allows_log_line(message, &details) {
        tracing::error!(error, attempt, "{message}");
    }
}

/// Queues the key after its backoff. Returns false if its retries are used up.
fn retry(cx: &SyncContext, effects: &SyncEffects) -> bool {
    let (queue, key) = (cx.queue(), cx.key());
    match cx.spec().max_retries {
        Some(max) if queue.requeues(key) >= max => {
            queue.forget(key);
            return false;
        }
        // Only without a limit: shorter delays would use up limited retries before the outage ends.
        None if effects.server_is_down => queue.add_rate_limited_in_outage(key.clone()),
        _ => queue.add_rate_limited(key.clone()),
    }
    true
}

fn note_failure(cx: &SyncContext, kind: FailureKind, error: &str, retried: bool) {
    let failure = SyncFailure {
        kind,
        error,
        cause: cx.cause(),
        retried,
    };
    cx.queue().note_failure(cx.key(), &failure);
}
