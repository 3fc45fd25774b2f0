//! Fails the liveness probe while work cannot run.

use std::sync::Arc;

use davit_core::{health::Checks, supervisor::StallMonitor};

const CHECK: &str = "stalled-work";

/// Never returns. The check exists only during a stall, so a healthy host's probe lists just the
/// checks that were added to it.
pub(crate) async fn fail_during_stalls(monitor: &StallMonitor, liveness: &Checks) {
    let (mut stalls, mut has_check) = (monitor.subscribe(), false);
    // Cannot fail: `monitor` holds the sender.
    while stalls.changed().await.is_ok() {
        let stall = stalls.borrow_and_update().clone();
        let Some(cause) = stall else {
            if std::mem::take(&mut has_check) {
                liveness.remove(CHECK);
            }
            tracing::info!("work runs again");
            continue;
        };
        if !has_check {
            let stalls = stalls.clone();
            let check = move || stalls.borrow().clone().map_or(Ok(()), Err);
            has_check = liveness.add(CHECK, Arc::new(check)).is_ok();
        }
        tracing::error!(cause, "work cannot run, so the liveness probe fails");
    }
}
