//! Runs a controller's triggers and syncs without its workers, as a shadow run does.

use std::{any::Any, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{
    Action, Connected, Controller, ControllerError, ControllerSpec, SyncContext, SyncError,
    replays, worker,
};
use crate::{
    Key,
    gate::{Gate, Interruption, Permit},
    queue::Cause,
    supervisor::RunContext,
    task,
};

/// Keeps a controller's triggers queueing keys that nobody syncs.
pub struct KeyCollector {
    controller: Controller,
    pub(super) connected: Option<Connected>,
}

impl KeyCollector {
    /// Connects `controller`, which must not have run, and waits for its caches.
    pub async fn start(controller: &Controller) -> Result<Self, ControllerError> {
        let cx = RunContext::standalone(CancellationToken::new(), Gate::closed());
        Ok(Self {
            controller: controller.clone(),
            connected: controller.connect_and_sync(&cx).await?,
        })
    }

    /// Waits for the filters, and returns the keys that have been queued.
    pub async fn finish(self) -> Vec<Key> {
        replays::filters_finished(&self.controller.0).await;
        self.controller.queue().known_keys()
    }
}

/// Calls the syncer for `key` once, bypassing the queue and the retry policy. The sync has a
/// permit to write whoever leads. The syncer finds `attachment` in its context.
pub async fn sync(
    controller: &Controller,
    key: Key,
    cause: Cause,
    attachment: Option<Arc<dyn Any + Send + Sync>>,
) -> (Result<Action, SyncError>, SyncContext) {
    let term = Gate::always_open().opened().await;
    let permit = |spec: &ControllerSpec| Permit::new(term, task::after(spec.sync_timeout));
    let (shared, stop) = (controller.0.clone(), CancellationToken::new());
    let cx = SyncContext::new(shared, key, cause, permit, stop, attachment);
    let result = worker::attempt(&cx).await;
    cx.permit().revoke(Interruption::Ended);
    (result, cx)
}
