//! Syncs a controller's keys again when a forbidden namespace becomes readable.
//!
//! Any key may have failed on a read of that namespace, and may be deep in its backoff or out of
//! retries. The namespace's list wakes only the keys of objects that have changed.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use tokio::sync::Notify;

use super::{ControllerSpec, watch_set::WatchSet};
use crate::cache::Store;

/// Namespaces often come back together, and one resync serves them all.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn resync_on_regained_namespaces(
    spec: Arc<ControllerSpec>,
    watch_set: Weak<WatchSet>,
) {
    let regained = Notify::new();
    let mut followers = Vec::new();
    for watch in &spec.watches {
        for informer in watch.cache.dispensable_informers() {
            followers.push(follow(informer.store(), &regained));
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

async fn follow(store: &Store, regained: &Notify) {
    loop {
        store.wait_until(|store| store.state().forbidden).await;
        store.wait_until(|store| !store.state().forbidden).await;
        regained.notify_one();
    }
}
