//! With sharding: tells the coordinator what this host can run, and follows what it is given.

use std::{sync::Arc, time::Duration};

use davit_cluster::sharding::{Placement, Unready};
use davit_core::{
    cache::Cache,
    guest::imports::ApiError,
    shards::Snapshot,
    task::{self, Task},
};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::Instrument;

use super::Driver;
use crate::{
    components::{
        revision::Revision,
        rollout::{messages::Event, shards::HeldShards},
    },
    environment::Environment,
};

const CONCURRENT_CHECKS: usize = 8;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Sharing {
    pub(super) placement: Arc<Placement>,
    keeps_caches: watch::Receiver<bool>,
    shard_changes: watch::Receiver<()>,
    /// What the driver has acted on.
    is_caching: bool,
    held: Option<Snapshot>,
    opener: Option<(Arc<Revision>, Task)>,
}

impl Sharing {
    pub(super) fn new(placement: Arc<Placement>) -> Self {
        Self {
            keeps_caches: placement.keeps_caches(),
            shard_changes: placement.shards.changes(),
            is_caching: false,
            held: None,
            opener: None,
            placement,
        }
    }

    pub(super) async fn changed(&mut self) {
        tokio::select! {
            _ = self.keeps_caches.changed() => {}
            _ = self.shard_changes.changed() => {}
        }
    }
}

impl Driver {
    pub(super) fn is_caching(&self) -> bool {
        self.sharing
            .as_ref()
            .is_none_or(|sharing| sharing.is_caching)
    }

    pub(super) async fn follow_placement(&mut self) {
        let Some(sharing) = &mut self.sharing else {
            return;
        };
        let (caching, held) = (
            *sharing.keeps_caches.borrow_and_update(),
            sharing.placement.shards.held(),
        );
        let has_other_shards = sharing.held.replace(held.clone()).as_ref() != Some(&held);
        if std::mem::replace(&mut sharing.is_caching, caching) != caching {
            tracing::debug!(caching, "the need for caches has changed");
            let built = self
                .loads
                .values()
                .filter_map(|slot| slot.revision.as_ref());
            built.for_each(|(revision, _)| revision.set_caching(caching));
            self.controllers.stop_all_but(|_| caching);
            self.resync();
            self.publish();
        }
        if has_other_shards {
            let (total, shards) = (held.total, held.shards());
            if total > 0 {
                tracing::info!(
                    held = shards.len(),
                    total,
                    "its shards on this replica have changed"
                );
            }
            self.context
                .health_checks
                .set_awaits_reports(shards.len() == total as usize);
            self.handle(Event::ShardsChanged(HeldShards { total, shards }))
                .await;
        }
    }

    pub(super) fn publish_placement(&mut self) {
        let Some(sharing) = &mut self.sharing else {
            return;
        };
        let environment = &self.context.services.environment;
        let shards = self.config.shard_count(&environment.options);
        sharing
            .placement
            .offer(shards.filter(|_| self.serving.is_some()));
        let Some(serving) = self.serving.clone().filter(|_| sharing.is_caching) else {
            sharing.opener = None;
            return sharing.placement.set_unready(Some(Unready::Starting));
        };
        if sharing
            .opener
            .as_ref()
            .is_none_or(|(revision, _)| !Arc::ptr_eq(revision, &serving))
        {
            let open = open_shards(
                serving.clone(),
                sharing.placement.clone(),
                environment.clone(),
            );
            sharing.opener = Some((serving, task::spawn(open.in_current_span())));
        }
    }
}

/// Opens each granted shard, once the caches show all that its last owner can have written.
async fn open_shards(
    revision: Arc<Revision>,
    placement: Arc<Placement>,
    environment: Arc<Environment>,
) {
    let patience = environment.options.cache_sync_timeout;
    let synced = || join_all(revision.awaited().iter().map(Cache::synced));
    if timeout(patience, synced()).await.is_err() {
        placement.set_unready(Some(Unready::Stuck));
        synced().await;
    }
    placement.set_unready(None);
    let (mut pause, mut failing_since) = (FIRST_RETRY, None);
    loop {
        let pending = placement.shards.pending().await;
        let began = tokio::time::Instant::now();
        let error = match timeout(patience, catch_up(&revision, &environment)).await {
            Ok(Ok(())) => {
                (pause, failing_since) = (FIRST_RETRY, None);
                placement.set_unready(None);
                placement.shards.open(&pending);
                continue;
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("they are still behind after {patience:?}"),
        };
        if failing_since.is_none() {
            tracing::warn!(
                error,
                "new shards wait until the caches are known to be current"
            );
        }
        if failing_since.get_or_insert(began).elapsed() >= patience {
            placement.set_unready(Some(Unready::Stuck));
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

async fn catch_up(revision: &Revision, environment: &Environment) -> Result<(), ApiError> {
    let Some(cluster) = &environment.cluster else {
        return Ok(());
    };
    let mut informers: Vec<_> = revision.controller_informers().collect();
    informers.sort_by_key(|informer| Arc::as_ptr(informer));
    informers.dedup_by_key(|informer| Arc::as_ptr(informer));
    let checks: Vec<_> = informers
        .into_iter()
        .map(|informer| cluster.informers.catch_up(informer))
        .collect();
    stream::iter(checks)
        .buffer_unordered(CONCURRENT_CHECKS)
        .try_collect()
        .await
}
