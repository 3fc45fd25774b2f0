//! The shards of one component that this process holds.
//!
//! ```text
//! granted → pending → open → draining → gone
//! ```
//!
//! A shard is pending until the caches show what its last owner wrote. Only an open shard starts
//! syncs. A draining one is gone when its last sync ends, and only then may another process have it.
//!
//! The next owner may have filled its caches after a deletion, and then cannot know that key. So a
//! shard that is asked back stays open for a while, until the deletions queued in it are synced.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::{
    Key,
    gate::{Gate, Term},
};

/// How long a shard that is asked back may stay open for its deletions.
pub(crate) const LONGEST_WAIT_FOR_DELETIONS: Duration = Duration::from_secs(30);

/// The shard of `key`, among `total`. The singleton is always in shard 0.
///
/// Replicas of different versions must agree on this, so it can never change.
pub fn shard_of(key: &Key, total: u32) -> u32 {
    if key.namespace().is_empty() && key.name().is_empty() {
        return 0;
    }
    let bytes = (key.namespace().bytes().chain([b'/'])).chain(key.name().bytes());
    let fnv = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    // FNV-1a alone spreads names that differ only at their end badly.
    let mixed = (fnv ^ (fnv >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((mixed * u64::from(total)) >> 32) as u32
}

/// What a process may hold of one component.
pub struct Grant<'a> {
    /// How many shards the component has.
    pub total: u32,
    /// Which of them are granted.
    pub shards: &'a BTreeSet<u32>,
    /// The process's own term, within which all its shards' terms lie.
    pub term: &'a Term,
}

/// Some shards at one moment. A shard that was lost and granted again counts as another.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Snapshot {
    /// How many shards the component has.
    pub total: u32,
    /// The number of each shard's grant.
    grants: BTreeMap<u32, u64>,
}

impl Snapshot {
    /// The shards.
    pub fn shards(&self) -> BTreeSet<u32> {
        self.grants.keys().copied().collect()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    /// Whether `key` is in one of them.
    pub fn contains(&self, key: &Key) -> bool {
        self.grants.contains_key(&shard_of(key, self.total))
    }

    /// Those that `other` lacks.
    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest.grants
            .retain(|shard, grant| other.grants.get(shard) != Some(grant));
        rest
    }
}

/// Clones share one state.
#[derive(Clone)]
pub struct Shards(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: watch::Sender<()>,
    drained: Arc<Notify>,
    any: Gate,
    first: Gate,
}

#[derive(Default)]
struct State {
    total: u32,
    slots: BTreeMap<u32, Slot>,
    grants: u64,
    term: Option<Term>,
}

struct Slot {
    grant: u64,
    term: Term,
    phase: Phase,
    syncs: usize,
    deletions: usize,
    /// When it was first missing from a grant.
    asked_back: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Pending,
    Open,
    Draining,
}

impl State {
    fn open_slot(&mut self, key: &Key) -> Option<(u32, &mut Slot)> {
        let shard = shard_of(key, self.total);
        let slot = self.slots.get_mut(&shard)?;
        (slot.phase == Phase::Open && slot.term.is_current()).then_some((shard, slot))
    }

    fn snapshot(&self, phase: Phase) -> Snapshot {
        let slots = self.slots.iter();
        let slots = slots.filter(|(_, slot)| slot.phase == phase && slot.term.is_current());
        Snapshot {
            total: self.total,
            grants: slots.map(|(shard, slot)| (*shard, slot.grant)).collect(),
        }
    }
}

impl Shards {
    /// No shards. `drained` is notified when the last sync of a draining shard ends.
    pub fn new(drained: Arc<Notify>) -> Self {
        Self(Arc::new(Shared {
            state: Mutex::default(),
            changed: watch::Sender::new(()),
            drained,
            any: Gate::closed(),
            first: Gate::closed(),
        }))
    }

    /// Takes the shards of `grant`, and gives up all others. Returns those that it cannot release yet.
    pub fn assign(&self, grant: Option<Grant<'_>>) -> BTreeSet<u32> {
        let state = &mut *self.0.state.lock();
        let (mut has_changed, mut has_lost) = (false, false);
        let kept = grant.as_ref().filter(|grant| grant.total == state.total);
        state.slots.retain(|shard, slot| {
            let is_kept =
                slot.asked_back.is_none() && kept.is_some_and(|kept| kept.shards.contains(shard));
            if slot.phase != Phase::Draining && !is_kept {
                let since = *slot.asked_back.get_or_insert_with(Instant::now);
                if kept.is_none()
                    || slot.deletions == 0
                    || since.elapsed() >= LONGEST_WAIT_FOR_DELETIONS
                {
                    has_lost |= slot.phase == Phase::Open;
                    (slot.phase, has_changed) = (Phase::Draining, true);
                }
            }
            let stays = slot.term.is_current() && (slot.phase != Phase::Draining || slot.syncs > 0);
            if !stays {
                slot.term.end();
                has_changed = true;
            }
            stays
        });
        let draining = state
            .slots
            .iter()
            .filter(|(_, slot)| slot.asked_back.is_some());
        let draining: BTreeSet<_> = draining.map(|(shard, _)| *shard).collect();
        if let Some(grant) = grant.filter(|grant| grant.term.is_current())
            && (grant.total == state.total || state.slots.is_empty())
        {
            (state.total, state.term) = (grant.total, Some(grant.term.clone()));
            for shard in grant.shards {
                state.slots.entry(*shard).or_insert_with(|| {
                    (state.grants, has_changed) = (state.grants + 1, true);
                    Slot {
                        grant: state.grants,
                        term: grant.term.child(),
                        phase: Phase::Pending,
                        syncs: 0,
                        deletions: 0,
                        asked_back: None,
                    }
                });
            }
        }
        if has_lost {
            self.0.any.close();
        }
        if has_changed {
            self.announce(state);
        }
        draining
    }

    fn announce(&self, state: &State) {
        let is_any_open = state.slots.values().any(|slot| slot.phase == Phase::Open);
        if let Some(term) = state
            .term
            .as_ref()
            .filter(|_| is_any_open && self.0.any.term().is_none())
        {
            self.0.any.admit(term.child());
        }
        self.0.changed.send_replace(());
    }

    /// Waits until there are pending shards, and returns them.
    pub async fn pending(&self) -> Snapshot {
        let mut changes = self.changes();
        loop {
            let pending = self.0.state.lock().snapshot(Phase::Pending);
            if !pending.is_empty() {
                return pending;
            }
            // Cannot fail: `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    /// Opens those of `pending` that have not been taken away since.
    pub fn open(&self, pending: &Snapshot) {
        let state = &mut *self.0.state.lock();
        for (shard, slot) in &mut state.slots {
            if slot.phase == Phase::Pending && pending.grants.get(shard) == Some(&slot.grant) {
                slot.phase = Phase::Open;
                if *shard == 0 {
                    self.0.first.admit(slot.term.clone());
                }
            }
        }
        self.announce(state);
    }

    /// The open shards.
    pub fn held(&self) -> Snapshot {
        self.0.state.lock().snapshot(Phase::Open)
    }

    /// Signals each change of [`Self::held`] and [`Self::pending`].
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changed.subscribe()
    }

    /// Open while any shard is. The loss of a shard ends its term and begins another.
    pub fn gate_of_any(&self) -> &Gate {
        &self.0.any
    }

    /// Open while this process may write for shard 0.
    pub fn gate_of_first(&self) -> &Gate {
        &self.0.first
    }

    pub(crate) fn holds(&self, key: &Key) -> bool {
        self.0.state.lock().open_slot(key).is_some()
    }

    /// The shard of `key`, if that is neither held nor draining here.
    pub(crate) fn foreign_shard(&self, key: &Key) -> Option<u32> {
        let state = self.0.state.lock();
        let shard = shard_of(key, state.total);
        (!state.slots.contains_key(&shard)).then_some(shard)
    }

    /// Keeps the shard of `key` from being handed over. `None` if that shard is not open.
    pub(crate) fn begin_sync(&self, key: &Key) -> Option<SyncGuard> {
        let mut state = self.0.state.lock();
        let (shard, slot) = state.open_slot(key)?;
        slot.syncs += 1;
        Some(SyncGuard {
            shards: self.clone(),
            shard,
            grant: slot.grant,
            term: slot.term.clone(),
        })
    }

    /// Keeps the shard of `key` open. `None` once it is asked back: its next owner has caches by then.
    pub(crate) fn await_deletion(&self, key: &Key) -> Option<DeletionGuard> {
        let mut state = self.0.state.lock();
        let (shard, slot) = state
            .open_slot(key)
            .filter(|(_, slot)| slot.asked_back.is_none())?;
        slot.deletions += 1;
        Some(DeletionGuard {
            shards: self.clone(),
            shard,
            grant: slot.grant,
        })
    }

    /// `edit` returns whether the shard may have become free.
    fn edit_slot(&self, shard: u32, grant: u64, edit: impl FnOnce(&mut Slot) -> bool) {
        let mut state = self.0.state.lock();
        let slot = state
            .slots
            .get_mut(&shard)
            .filter(|slot| slot.grant == grant);
        if slot.is_some_and(|slot| edit(slot) && slot.asked_back.is_some()) {
            self.0.drained.notify_one();
        }
    }
}

pub(crate) struct DeletionGuard {
    shards: Shards,
    shard: u32,
    grant: u64,
}

impl Drop for DeletionGuard {
    fn drop(&mut self) {
        self.shards.edit_slot(self.shard, self.grant, |slot| {
            slot.deletions -= 1;
            slot.deletions == 0
        });
    }
}

pub(crate) struct SyncGuard {
    shards: Shards,
    shard: u32,
    grant: u64,
    pub(crate) term: Term,
}

impl Drop for SyncGuard {
    fn drop(&mut self) {
        self.shards.edit_slot(self.shard, self.grant, |slot| {
            slot.syncs -= 1;
            slot.syncs == 0
        });
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use super::*;
    use crate::task::after;

    /// Makes exactly `held` the open shards. Returns those that are draining.
    pub(crate) fn hold(shards: &Shards, total: u32, held: &[u32], term: &Term) -> Vec<u32> {
        let held = held.iter().copied().collect();
        let draining = shards.assign(Some(Grant {
            total,
            shards: &held,
            term,
        }));
        let pending = shards.0.state.lock().snapshot(Phase::Pending);
        shards.open(&pending);
        draining.into_iter().collect()
    }

    pub(crate) fn key_in(shard: u32, total: u32, prefix: &str) -> Key {
        let mut keys = (0..).map(|number| Key::new("ns", &format!("{prefix}{number}")));
        keys.find(|key| shard_of(key, total) == shard).unwrap()
    }

    #[test]
    fn the_hash_is_fixed_and_spreads_similar_names_evenly() {
        let keys = [
            ("", ""),
            ("", "node-1"),
            ("default", "web"),
            ("team-a", "web-0"),
        ];
        let shards = keys.map(|(namespace, name)| shard_of(&Key::new(namespace, name), 1024));
        assert_eq!(shards, [0, 238, 107, 396]);
        let mut counts = [0; 16];
        for number in 0..16_000 {
            counts[shard_of(&Key::new("ns", &format!("object-{number}")), 16) as usize] += 1;
        }
        assert!(
            counts.iter().all(|count| (900..1100).contains(count)),
            "{counts:?}"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_shard_drains_until_its_last_sync_ends_and_starts_no_other() {
        let (drained, term) = (
            Arc::new(Notify::new()),
            Gate::closed().open(after(Duration::from_secs(9))),
        );
        let (shards, key) = (Shards::new(drained.clone()), key_in(1, 2, "a"));
        hold(&shards, 2, &[0, 1], &term);
        let sync = shards.begin_sync(&key).unwrap();
        let shard_term = sync.term.clone();

        assert_eq!(hold(&shards, 2, &[0], &term), [1]);
        assert!(shards.begin_sync(&key).is_none() && shard_term.is_current());
        drop(sync);
        drained.notified().await;
        assert_eq!(hold(&shards, 2, &[0], &term), [0; 0]);
        assert!(!shard_term.is_current() && shards.gate_of_first().term().is_some());

        tokio::time::advance(Duration::from_secs(9)).await;
        assert!(shards.held().is_empty() && shards.gate_of_first().term().is_none());
    }

    #[tokio::test]
    async fn a_check_of_the_caches_does_not_open_a_later_grant() {
        let (shards, term) = (
            Shards::new(Arc::default()),
            Gate::always_open().opened().await,
        );
        let first = BTreeSet::from([0]);
        let grant = || {
            Some(Grant {
                total: 1,
                shards: &first,
                term: &term,
            })
        };
        shards.assign(grant());
        let earlier = shards.pending().await;
        shards.assign(None);
        shards.assign(grant());
        shards.open(&earlier);
        assert!(shards.held().is_empty());
    }
}
