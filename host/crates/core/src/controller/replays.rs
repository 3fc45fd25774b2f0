//! Waiting until a controller has queued the keys of its start, a swap or an election.

use std::sync::Arc;

use tokio::sync::watch;

use super::{Controller, Shared, admission};
use crate::Key;

/// Tells a waiting caller how far the controller's replays have come.
#[derive(Default)]
pub(super) struct Replays(watch::Sender<ReplayState>);

#[derive(Default)]
struct ReplayState {
    /// Only the run loop knows of an election whose keys are not queued yet. So a caller counts a
    /// request here, and the loop confirms the request when it has nothing else to do.
    requested: u64,
    confirmed: u64,
    /// How many calls of [`Controller::replace`] are still queueing keys.
    swaps: usize,
    stopped: bool,
}

/// Counts a swap as under way, until dropped.
pub(super) struct SwapGuard<'a>(&'a Replays);

impl Drop for SwapGuard<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| state.swaps -= 1);
    }
}

impl Replays {
    pub(super) fn begin_swap(&self) -> SwapGuard<'_> {
        self.0.send_modify(|state| state.swaps += 1);
        SwapGuard(self)
    }

    /// Waits for a request that is not confirmed yet, and returns its number.
    pub(super) async fn next_request(&self) -> u64 {
        self.wait_until(|state| state.requested > state.confirmed)
            .await;
        self.0.borrow().requested
    }

    pub(super) fn confirm(&self, request: u64) {
        self.0.send_modify(|state| state.confirmed = request);
    }

    pub(super) fn stop(&self) {
        self.0.send_modify(|state| state.stopped = true);
    }

    async fn wait_until(&self, condition: impl FnMut(&ReplayState) -> bool) {
        // Cannot fail: `self` holds the sender.
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

impl Controller {
    /// Waits until the controller runs and every replay asked for so far has queued its keys.
    /// Then returns every key that is queued, delayed or being synced.
    ///
    /// The wait also ends when the controller stops, and when the queue reaches its quota, since
    /// filters can then add no key. Dropping the future loses nothing.
    #[doc(hidden)]
    pub async fn keys_after_replay(&self) -> Vec<Key> {
        tokio::select! {
            biased;
            () = self.0.replays.wait_until(|state| state.stopped) => {}
            () = replayed(&self.0) => {}
        }
        self.0.queue.known_keys()
    }
}

async fn replayed(controller: &Arc<Shared>) {
    let mut request = 0;
    controller.replays.0.send_modify(|state| {
        state.requested += 1;
        request = state.requested;
    });
    let is_confirmed = |state: &ReplayState| state.confirmed >= request && state.swaps == 0;
    controller.replays.wait_until(is_confirmed).await;
    filters_finished(controller).await;
}

/// Waits until the filters have queued their keys, or have filled the queue.
pub(super) async fn filters_finished(controller: &Shared) {
    let Some(watch_set) = controller.watch_set() else {
        return;
    };
    let quota = controller.spec.borrow().quota.clone();
    let Some(quota) = quota else {
        return watch_set.replayed().await;
    };
    tokio::select! {
        biased;
        () = watch_set.replayed() => {}
        () = admission::queue_filled(&quota, &controller.queue) => {}
    }
}
