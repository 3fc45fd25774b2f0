//! Syncs a controller's keys again when a forbidden or incomplete store becomes readable.
//!
//! Any key may have failed on a read of that store, and may be deep in its backoff or out of
//! retries. The store's list wakes only the keys of objects that have changed.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use tokio::sync::Notify;

use super::{ControllerSpec, watch_set::WatchSet};
use crate::cache::{Store, SyncState};

/// Namespaces often come back together, and one resync serves them all.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn resync_on_regained_stores(
    spec: Arc<ControllerSpec>,
    watch_set: Weak<WatchSet>,
) {
    let regained = Notify::new();
    let mut followers = Vec::new();
    for watch in &spec.watches {
        let fails_if_forbidden = !watch.cache.dispensable_informers().is_empty();
        for informer in watch.cache.informers() {
            followers.push(follow(informer.store(), fails_if_forbidden, &regained));
        }
    }
    if followers.is_empty() {
        return;
    }
    let resync = async {
        loop {
            regained.notified().await;
            if let Some(watch_set) = watch_set.upgrade() {
                watch_set.queue_all_known("resync");
            }
            tokio::time::sleep(SHORTEST_INTERVAL).await;
        }
    };
    tokio::join!(join_all(followers), resync);
}

async fn follow(store: &Store, fails_if_forbidden: bool, regained: &Notify) {
    let reads_fail = |state: SyncState| state.incomplete || (fails_if_forbidden && state.forbidden);
    loop {
        store.wait_until(|store| reads_fail(store.state())).await;
        store.wait_until(|store| !reads_fail(store.state())).await;
        regained.notify_one();
    }
}
