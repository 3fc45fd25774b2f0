//! Which calls share instances, as a guest's `instances` declares.

use std::sync::Arc;

use davit_core::{gate::Term, guest::declaration::InstanceSharing};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::{Usage, pool::Instances};

/// Where one kind of call gets its instances.
#[derive(Clone)]
pub(crate) struct Lane {
    pub(crate) instances: Arc<Instances>,
    /// Set if the calls run one at a time.
    pub(crate) turns: Option<Arc<Semaphore>>,
    /// Set if the instance holds state.
    pub(crate) state: Option<Arc<KeptState>>,
}

impl Lane {
    pub(crate) fn separate(usage: &Usage) -> Self {
        Self::of(Instances::new(usage, false))
    }

    fn of(instances: Arc<Instances>) -> Self {
        Self {
            instances,
            turns: None,
            state: None,
        }
    }

    fn in_turns(&self) -> Self {
        Self {
            turns: Some(Arc::new(Semaphore::new(1))),
            ..self.clone()
        }
    }
}

pub(crate) struct SharedLanes {
    pub(crate) syncs: Lane,
    pub(crate) filters: Lane,
    pub(crate) indexes: Lane,
    pub(crate) webhooks: Lane,
}

impl SharedLanes {
    pub(crate) fn new(sharing: InstanceSharing, usage: &Usage) -> Option<Self> {
        if sharing == InstanceSharing::Separate {
            return None;
        }
        let warm = || Lane::of(Instances::new(usage, true));
        // A filter that lists by an index waits for the indexer, so the two cannot share turns.
        let helpers = warm();
        let (syncs, filters) = if sharing == InstanceSharing::Single {
            let single = Lane {
                state: Some(Arc::default()),
                ..warm().in_turns()
            };
            (single.clone(), single)
        } else {
            (warm(), helpers.in_turns())
        };
        Some(Self {
            syncs,
            filters,
            indexes: helpers.in_turns(),
            webhooks: warm(),
        })
    }
}

/// Tracks the life of the one instance that holds a guest's state.
#[derive(Default)]
pub(crate) struct KeptState {
    life: Mutex<Life>,
    pub(crate) restarts: watch::Sender<()>,
}

#[derive(Default)]
struct Life {
    has_started: bool,
    is_outdated: bool,
    /// The terms of the instance's syncs. Each shard has its own.
    terms: Vec<Term>,
}

impl KeptState {
    /// Whether the instance must go before the next call. `term` is that of a sync. After a term
    /// has ended, another leader may have done what the state does not know of.
    pub(crate) fn take_outdated(&self, term: Option<Term>) -> bool {
        let life = &mut *self.life.lock();
        let has_ended = term.is_some() && !life.terms.iter().all(Term::is_current);
        if has_ended {
            life.terms.clear();
        }
        let new = term.filter(|term| !life.terms.iter().any(|known| known.is(term)));
        life.terms.extend(new);
        std::mem::take(&mut life.is_outdated) || has_ended
    }

    pub(crate) fn note_start(&self) {
        if std::mem::replace(&mut self.life.lock().has_started, true) {
            self.restarts.send_replace(());
        }
    }

    /// Makes the next instance count as the first.
    pub(crate) fn forget(&self) {
        *self.life.lock() = Life {
            is_outdated: true,
            ..Life::default()
        };
    }
}
