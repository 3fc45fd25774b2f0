//! Informers that follow a real API server, one for each target however many use it.

mod feed;
mod metrics;
mod plan;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use davit_core::{
    cache::{Informer, Target},
    metrics::Metrics,
};
use parking_lot::Mutex;

use self::feed::Feed;
use crate::Client;

/// Hands out shared informers. Clones share them.
#[derive(Clone)]
pub struct Informers(Arc<Shared>);

struct Shared {
    client: Client,
    metrics: Metrics,
    known: Mutex<HashMap<Target, Weak<Informer>>>,
}

impl Informers {
    /// Informers that call through `client`, and run on its runtime.
    pub fn new(client: Client, metrics: &Metrics) -> Self {
        Self(Arc::new(Shared {
            client,
            metrics: metrics.clone(),
            known: Mutex::default(),
        }))
    }

    /// Those that are started.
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
                    Feed::new(shared.client.clone(), target, store, &shared.metrics)
                        .run()
                        .await;
                }
            },
        );
        known.retain(|_, it| it.strong_count() > 0);
        known.insert(target, Arc::downgrade(&informer));
        informer
    }
}
