//! Where a host's components and its coordinator meet.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use davit_core::{
    gate::Term,
    shards::{Grant, Shards},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{
    replica::{Duties, Local},
    table::{Table, Unready},
};

/// One host's view of the replicas.
#[derive(Default)]
pub struct Fleet {
    placements: Mutex<BTreeMap<String, Weak<Placement>>>,
    /// Wakes the coordinator.
    pub(super) changed: Arc<Notify>,
    pub(super) view: Mutex<View>,
}

/// What the coordinator last saw.
#[derive(Clone, Default)]
pub struct View {
    /// Who holds what.
    pub table: Option<Arc<Table>>,
    /// Whether this host has been in the table, with the caches that the table asked for.
    pub has_joined: bool,
    /// The holder of the election's Lease, while that keeps the replicas from working.
    pub other_leader: Option<String>,
}

/// One component's place on this host. Its shards stay held until its last syncs have ended.
pub struct Placement {
    /// The shards that this host holds.
    pub shards: Shards,
    keeps_caches: watch::Sender<bool>,
    owns_first: AtomicBool,
    state: Mutex<PlacementState>,
    changed: Arc<Notify>,
}

#[derive(Clone, Copy, PartialEq)]
struct PlacementState {
    offer: Option<u32>,
    unready: Option<Unready>,
    is_optional: bool,
}

impl Fleet {
    /// The placement of `component`: the same one for as long as anyone holds it.
    pub fn placement(&self, component: &str) -> Arc<Placement> {
        let mut placements = self.placements.lock();
        placements.retain(|_, placement| placement.strong_count() > 0);
        placements
            .get(component)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let placement = Arc::new(Placement {
                    shards: Shards::new(self.changed.clone()),
                    keeps_caches: watch::Sender::new(false),
                    owns_first: AtomicBool::new(false),
                    state: Mutex::new(PlacementState {
                        offer: None,
                        unready: Some(Unready::Starting),
                        is_optional: false,
                    }),
                    changed: self.changed.clone(),
                });
                placements.insert(component.into(), Arc::downgrade(&placement));
                placement
            })
    }

    /// What the coordinator last saw.
    pub fn view(&self) -> View {
        self.view.lock().clone()
    }

    /// Gives each component what `duties` say, and returns how things stand then.
    pub(super) fn apply(&self, duties: Option<&Duties>, term: Option<&Term>) -> Local {
        let (mut local, mut offer) = (Local::default(), BTreeMap::new());
        for (name, placement) in self.placements.lock().iter() {
            let Some(placement) = placement.upgrade() else {
                continue;
            };
            let state = *placement.state.lock();
            let duties = duties.filter(|_| state.offer.is_some());
            let granted = duties
                .map(|duties| duties.member.granted(name))
                .unwrap_or_default();
            let total = duties.and_then(|duties| duties.table.totals.get(name));
            let grant = total.zip(term).map(|(total, term)| Grant {
                total: *total,
                shards: &granted,
                term,
            });
            placement
                .owns_first
                .store(grant.is_some() && granted.contains(&0), Relaxed);
            let draining = placement.shards.assign(grant);
            let keeps_caches =
                !draining.is_empty() || duties.is_some_and(|duties| duties.member.caches(name));
            placement.set_keeps_caches(keeps_caches);
            if !draining.is_empty() {
                local.draining.insert(name.clone(), draining);
            }
            let unready = placement.state.lock().unready.filter(|_| keeps_caches);
            local.is_starting |= !state.is_optional && unready == Some(Unready::Starting);
            local
                .unready
                .extend(unready.map(|unready| (name.clone(), unready)));
            offer.extend(state.offer.map(|total| (name.clone(), total)));
        }
        local.offer = Arc::new(offer);
        local
    }
}

impl Placement {
    /// Whether this host runs the component or is next in line for it.
    pub fn keeps_caches(&self) -> watch::Receiver<bool> {
        self.keeps_caches.subscribe()
    }

    fn set_keeps_caches(&self, keeps: bool) {
        self.keeps_caches
            .send_if_modified(|kept| std::mem::replace(kept, keeps) != keeps);
    }

    /// Whether shard 0 is granted to this host, even if it cannot sync that yet.
    pub fn owns_first(&self) -> bool {
        self.owns_first.load(Relaxed)
    }

    /// The host's readiness does not wait for the caches of an optional component.
    pub fn set_optional(&self, is_optional: bool) {
        self.change(|state| state.is_optional = is_optional);
    }

    /// Says that this host can run the component, with this many shards, or that it cannot.
    pub fn offer(&self, total: Option<u32>) {
        self.change(|state| state.offer = total);
    }

    /// What [`Self::set_unready`] last said.
    pub fn unready(&self) -> Option<Unready> {
        self.state.lock().unready
    }

    /// Says why the component's caches cannot be used, or that they can.
    pub fn set_unready(&self, unready: Option<Unready>) {
        self.change(|state| state.unready = unready);
    }

    fn change(&self, edit: impl FnOnce(&mut PlacementState)) {
        let state = &mut *self.state.lock();
        let before = *state;
        edit(state);
        if *state != before {
            self.changed.notify_one();
        }
    }
}
