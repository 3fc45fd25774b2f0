//! A watch of some Leases, which wakes the coordinator.

use std::{collections::HashMap, sync::Arc};

use davit_core::cache::{
    Change, Handler, Informer, Object, Problem, Started, Subscription, Target,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Informers;

/// Collects the latest state of each Lease that changes.
pub(super) struct LeaseWatch {
    informer: Arc<Informer>,
    changes: Arc<Changes>,
    _subscription: Subscription,
    _started: Started,
}

struct Changes {
    latest: Mutex<HashMap<String, Option<Arc<Object>>>>,
    changed: Arc<Notify>,
}

impl Handler for Changes {
    fn changed(&self, change: &Change, _routine: bool) {
        let object = (!matches!(change, Change::Deleted(_))).then(|| change.object().clone());
        self.latest
            .lock()
            .insert(change.object().key().name().into(), object);
        self.changed.notify_one();
    }
}

impl LeaseWatch {
    pub(super) fn start(informers: &Informers, target: Target, changed: &Arc<Notify>) -> Self {
        let informer = informers.informer(target);
        let changes = Arc::new(Changes {
            latest: Default::default(),
            changed: changed.clone(),
        });
        Self {
            _subscription: informer.store().subscribe(changes.clone()),
            _started: informer.start(),
            informer,
            changes,
        }
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        self.informer.store().state().problem
    }

    pub(super) fn take_changes(&self) -> HashMap<String, Option<Arc<Object>>> {
        std::mem::take(&mut self.changes.latest.lock())
    }
}
