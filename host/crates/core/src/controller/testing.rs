//! Hooks for testing a controller. See also [`ControllerSpec::wrap_syncer`].
//!
//! [`ControllerSpec::wrap_syncer`]: super::ControllerSpec::wrap_syncer

use super::{
    Action, Connected, Controller, ControllerError, SyncError,
    detached::{self, KeyCollector},
};
use crate::Key;

/// Calls the syncer for `key` once, bypassing the queue and the retry policy.
pub async fn sync_once(controller: &Controller, key: Key) -> Result<Action, SyncError> {
    detached::sync(controller, key, "queued", None).await.0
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
    let collector = KeyCollector::start(controller).await?;
    if let Some(watch_set) = controller.0.watch_set() {
        watch_set.caught_up().await;
    }
    Ok(WithoutWorkers {
        _connected: collector.connected,
    })
}
