//! Hooks for testing a controller. See also [`ControllerSpec::wrap_syncer`].

use tokio_util::sync::CancellationToken;

use super::{
    Action, Connected, Controller, ControllerError, ControllerSpec, SyncContext, SyncError, worker,
};
use crate::{
    Key,
    gate::{Gate, Interruption, Permit},
    supervisor::RunContext,
    task,
};

/// Calls the syncer for `key` once, bypassing the queue and the retry policy.
pub async fn sync_once(controller: &Controller, key: Key) -> Result<Action, SyncError> {
    let term = Gate::always_open().opened().await;
    let permit = |spec: &ControllerSpec| Permit::new(term, task::after(spec.sync_timeout));
    let cx = SyncContext::new(
        controller.0.clone(),
        key,
        "queued",
        permit,
        CancellationToken::new(),
    );
    let result = worker::attempt(&cx).await;
    cx.permit().revoke(Interruption::Ended);
    result
}

/// Keeps a controller's informers and triggers running while nobody drains its queue.
#[must_use]
pub struct WithoutWorkers {
    _connected: Option<Connected>,
}

/// Starts `controller` without workers, and returns once its caches have synced and their keys are
/// queued.
pub async fn run_without_workers(
    controller: &Controller,
) -> Result<WithoutWorkers, ControllerError> {
    let connected = controller
        .connect_and_sync(&RunContext::standalone(
            CancellationToken::new(),
            Gate::closed(),
        ))
        .await?;
    if let Some(watch_set) = controller.0.watch_set() {
        watch_set.caught_up().await;
    }
    Ok(WithoutWorkers {
        _connected: connected,
    })
}
