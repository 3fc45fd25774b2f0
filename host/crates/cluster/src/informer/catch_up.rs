//! Waits until a cache shows everything that was written before the wait began.
//!
//! A store's version moves only with events of its own kind, so on a quiet kind it stays behind the
//! server's. The store is then compared with a list of names and versions.

use std::{collections::HashMap, time::Duration};

use davit_core::{
    Key,
    cache::{Informer, Store},
    guest::imports::ApiError,
};
use tokio::time::timeout;

use super::Informers;

/// How long a busy kind gets to reach the server's version, which saves the list.
const PATIENCE: Duration = Duration::from_millis(20);

impl Informers {
    /// Returns when `informer` is at least as new as the API server was at the call. The caller
    /// sets the deadline.
    pub async fn catch_up(&self, informer: &Informer) -> Result<(), ApiError> {
        let (client, store) = (&self.0.client, informer.store());
        let state = store.state();
        // Reads of such a store fail, or its kind has no objects.
        if !state.synced || state.forbidden || state.incomplete {
            return Ok(());
        }
        // Without numbers as versions, as in some aggregated APIs, nothing tells what is newer.
        let Ok(newest @ 1..) = client.newest_version(informer.target()).await?.parse() else {
            return Ok(());
        };
        if timeout(
            PATIENCE,
            store.wait_until(|store| store.has_reached(newest)),
        )
        .await
        .is_ok()
        {
            return Ok(());
        }
        let hidden = self.hidden_in(informer.target());
        let mut listed = client.versions(informer.target()).await?;
        listed.retain(|key, _| !hidden.contains(key));
        wait_for(store, &listed, newest).await;
        Ok(())
    }
}

/// `listed` holds the version of each object, as listed at `newest` or later.
async fn wait_for(store: &Store, listed: &HashMap<Key, u64>, newest: u64) {
    let last_write = listed.values().copied().max().unwrap_or(0).min(newest);
    store
        .wait_until(|store| store.has_reached(last_write))
        .await;
    for deleted in store
        .list(None)
        .iter()
        .filter(|object| !listed.contains_key(object.key()))
    {
        let is_cached = |store: &Store| {
            store
                .get(deleted.key())
                .is_some_and(|object| object.uid() == deleted.uid())
        };
        store
            .wait_until(|store| store.has_reached(newest) || !is_cached(store))
            .await;
    }
}

#[cfg(test)]
mod tests {
    use davit_core::{ResourceType, cache::Object};
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    fn object(name: &str, version: u64) -> Object {
        let json = json!({"metadata": {"name": name, "uid": name, "resourceVersion": version.to_string()}});
        let nodes = ResourceType::cluster_scoped("v1", "Node", "nodes");
        Object::parse(json.to_string().as_bytes(), &nodes, false).unwrap()
    }

    #[test]
    fn a_quiet_store_has_caught_up_once_it_shows_the_last_write_and_the_last_deletion() {
        let store = Store::default();
        store.replace(
            vec![object("edited", 1).into(), object("deleted", 2).into()],
            "2",
        );
        let listed = HashMap::from([(Key::new("", "edited"), 5)]);
        let has_caught_up = || wait_for(&store, &listed, 900).now_or_never().is_some();
        assert!(!has_caught_up());
        store.apply(object("edited", 5));
        assert!(!has_caught_up());
        store.remove(object("deleted", 6));
        assert!(has_caught_up());
    }
}
