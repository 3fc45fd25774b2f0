//! Informers that follow a real API server, one for each target however many use it.

mod catch_up;
mod feed;
mod metrics;
mod outage;
mod plan;
#[cfg(test)]
mod properties;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
};

use davit_core::{
    Key,
    cache::{Informer, Target},
    memory::Budget,
    metrics::Metrics,
};
use parking_lot::Mutex;

use self::{feed::Feed, outage::Outages};
use crate::Client;

/// Hands out shared informers. Clones share them.
#[derive(Clone)]
pub struct Informers(Arc<Shared>);

struct Shared {
    client: Client,
    metrics: Metrics,
    budget: Budget,
    outages: Arc<Outages>,
    known: Mutex<HashMap<Target, Weak<Informer>>>,
    hidden_config_map: OnceLock<Key>,
}

/// Objects that are left out of a store.
#[derive(Default)]
struct Hidden(Option<Key>);

impl Hidden {
    fn contains(&self, key: &Key) -> bool {
        let own = self
            .0
            .as_ref()
            .filter(|own| own.namespace() == key.namespace());
        let rest = own.and_then(|own| key.name().strip_prefix(own.name()));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(Informers::TENANT_INFIX))
    }
}

impl Informers {
    /// Stands between the name of the host's ConfigMap and the namespace of a tenant.
    pub const TENANT_INFIX: &str = ".tenant.";

    /// Informers that call through `client`, and run on its runtime.
    pub fn new(client: Client, metrics: &Metrics) -> Self {
        Self::within(&Budget::default(), client, metrics)
    }

    /// As [`Self::new`], with the caches counted against `budget`.
    pub fn within(budget: &Budget, client: Client, metrics: &Metrics) -> Self {
        Self(Arc::new(Shared {
            outages: Arc::new(Outages::new(&client)),
            client,
            metrics: metrics.clone(),
            budget: budget.clone(),
            known: Mutex::default(),
            hidden_config_map: OnceLock::new(),
        }))
    }

    /// Keeps the host's own ConfigMaps out of every cache that starts from now on: the one with this
    /// key, and those whose names go on with [`Self::TENANT_INFIX`].
    pub fn hide_config_map(&self, key: Key) {
        self.0.hidden_config_map.get_or_init(|| key);
    }

    fn hidden_in(&self, target: &Target) -> Hidden {
        let is_config_maps =
            target.resource.group.is_empty() && target.resource.plural == "configmaps";
        Hidden(
            self.0
                .hidden_config_map
                .get()
                .filter(|_| is_config_maps)
                .cloned(),
        )
    }

    /// The informers that are running.
    pub fn running(&self) -> Vec<Arc<Informer>> {
        let known: Vec<_> = self
            .0
            .known
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        known
            .into_iter()
            .filter(|informer| informer.is_running())
            .collect()
    }

    /// The informer of `target`: the same one for as long as anyone holds it or keeps it started.
    /// It does nothing until [`Informer::start`].
    pub fn informer(&self, target: Target) -> Arc<Informer> {
        let mut known = self.0.known.lock();
        if let Some(informer) = known.get(&target).and_then(Weak::upgrade) {
            return informer;
        }
        let (shared, followed) = (self.0.clone(), target.clone());
        let informer = Informer::new(
            target.clone(),
            self.0.client.runtime().clone(),
            move |store| {
                let (shared, target) = (shared.clone(), followed.clone());
                let itself = shared.known.lock().get(&target).and_then(Weak::upgrade);
                async move {
                    let _stays_shared = itself;
                    let hidden = Self(shared.clone()).hidden_in(&target);
                    let outages = shared.outages.clone();
                    Feed::new(
                        shared.client.clone(),
                        outages,
                        target,
                        store,
                        &shared.metrics,
                        &shared.budget,
                    )
                    .hiding(hidden)
                    .run()
                    .await;
                }
            },
        );
        known.retain(|_, informer| informer.strong_count() > 0);
        known.insert(target, Arc::downgrade(&informer));
        informer
    }
}
