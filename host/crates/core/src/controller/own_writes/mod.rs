//! Makes a key's next sync see that key's writes.
//!
//! Each write leaves an expectation on every informer that could show it. The key stays claimed,
//! without a worker, until the expectations are met. If some are not met in time, the key is
//! released, and its syncs read those kinds from the API server.

mod authorship;
mod hot_loop;
mod recent;
mod release;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;

use self::{
    authorship::{Update, Updates},
    recent::RecentWrites,
};
pub(super) use self::{
    hot_loop::HotLoops,
    release::{release, release_when_cached},
};
use super::SyncContext;
use crate::{
    Key, ResourceType,
    cache::{Informer, Object, Store},
    queue::ChangeId,
    task,
};

/// A sync that writes more than this reads live afterwards.
const MAX_TRACKED_WRITES: usize = 4096;
/// How long a key reads live after a write that no informer has confirmed.
const LIVE_READS_LAST: Duration = Duration::from_secs(120);

/// What a write did.
#[derive(Debug)]
#[non_exhaustive]
pub enum WriteOutcome {
    /// The server holds this state now.
    Stored(Object),
    /// The object with this UID is gone.
    Removed(String),
    /// Nothing changed.
    Refused,
}

/// A write that has been sent. Unless it is settled, its outcome counts as unknown.
#[must_use]
pub struct PendingWrite {
    cx: SyncContext,
    resource: ResourceType,
    key: Key,
    /// Each informer that could show the write, and the state that it held before.
    informers: Vec<(Arc<Informer>, Option<Arc<Object>>)>,
    patch: Option<Bytes>,
}

impl PendingWrite {
    pub(super) fn begin(cx: SyncContext, resource: &ResourceType, key: &Key) -> Self {
        let mut informers: Vec<(Arc<Informer>, _)> = Vec::new();
        for informer in cx
            .spec()
            .watches
            .iter()
            .flat_map(|watch| watch.cache.informers())
        {
            let target = informer.target();
            let affected =
                target.resource.same_objects(resource) && target.covers_namespace(key.namespace());
            if affected
                && !informers
                    .iter()
                    .any(|(known, _)| Arc::ptr_eq(known, informer))
            {
                informers.push((informer.clone(), informer.store().get(key)));
            }
        }
        if let Some((informer, _)) = informers.first() {
            *cx.effects()
                .writes
                .unsettled
                .entry(informer.target().resource.clone())
                .or_default() += 1;
        }
        Self {
            cx,
            resource: resource.clone(),
            key: key.clone(),
            informers,
            patch: None,
        }
    }

    /// Says that the write is this patch, of any type, in JSON. A patch that changes nothing may
    /// return somebody else's version, and the patch's content shows whether that happened.
    pub fn patching(self, patch: Bytes) -> Self {
        Self {
            patch: Some(patch),
            ..self
        }
    }

    /// Says what the write did.
    pub fn settle(self, outcome: WriteOutcome) {
        // Removing the last finalizer is answered with an object that no cache will ever hold.
        let outcome = match outcome {
            WriteOutcome::Stored(object) if object.is_finalized() => {
                WriteOutcome::Removed(object.uid().into())
            }
            other => other,
        };
        self.remember_for_swaps(&outcome);
        let Some((first, _)) = self.informers.first() else {
            return;
        };
        if self.cx.writes_often() {
            let edits = &mut self.cx.effects().edits;
            edits.note(&self.key, &self.informers, &outcome);
        }
        let writes = &mut self.cx.effects().writes;
        if writes.expected.len() >= MAX_TRACKED_WRITES {
            return;
        }
        writes.unsettled.retain(|resource, count| {
            *count -= usize::from(*resource == first.target().resource);
            *count > 0
        });
        let mut expect = |informer: &Arc<Informer>, key: &Key, state| {
            writes.expected.push_back(Expectation {
                informer: informer.clone(),
                key: key.clone(),
                state,
            });
        };
        match outcome {
            WriteOutcome::Refused => {}
            WriteOutcome::Removed(uid) => {
                self.informers.iter().for_each(|(informer, _)| {
                    expect(informer, &self.key, Expected::Gone(uid.clone()))
                });
                writes.change_ids.push(ChangeId::new(&uid, None));
            }
            WriteOutcome::Stored(object) => {
                let (uid, version) = (object.uid(), object.resource_version());
                let mut leaves_a_cache = false;
                for (informer, before) in &self.informers {
                    let selected = informer.target().selects(&object);
                    leaves_a_cache |= before.is_some() && !selected;
                    expect(
                        informer,
                        object.key(),
                        Expected::Version {
                            version: version.into(),
                            selected,
                        },
                    );
                }
                // A write that changed nothing returns somebody else's version.
                let states_before = self.informers.iter().filter_map(|(informer, before)| {
                    Some((informer.target().metadata_only, before.clone()?))
                });
                if !states_before
                    .clone()
                    .any(|(_, before)| before.same_version(&object))
                {
                    writes.change_ids.push(ChangeId::new(uid, Some(version)));
                    writes
                        .change_ids
                        .extend(leaves_a_cache.then(|| ChangeId::new(uid, None)));
                    if let Some((metadata_only, before)) =
                        states_before.min_by_key(|(metadata_only, _)| *metadata_only)
                    {
                        writes.updates.push(Update {
                            before,
                            after: Arc::new(object),
                            metadata_only,
                            patch: self.patch,
                        });
                    }
                }
            }
        }
    }
}

/// The writes of one sync.
#[derive(Default)]
pub(super) struct Writes {
    expected: VecDeque<Expectation>,
    unsettled: HashMap<ResourceType, usize>,
    /// The IDs that the watch events of these writes will have.
    change_ids: Vec<ChangeId>,
    updates: Updates,
}

impl Writes {
    pub(super) fn is_empty(&self) -> bool {
        self.expected.is_empty() && self.unsettled.is_empty()
    }

    pub(super) fn change_ids(&self) -> &[ChangeId] {
        &self.change_ids
    }

    /// Whether one of the versions that the writes returned may be somebody else's.
    pub(super) fn may_be_foreign(&self) -> bool {
        self.updates.may_be_foreign()
    }

    /// Waits until every cache shows the writes. The order matters: a deletion may only count as
    /// seen once the creation before it has been.
    async fn wait_until_cached(&mut self) {
        while let Some(expectation) = self.expected.front() {
            expectation
                .informer
                .store()
                .wait_until(|store| expectation.is_met(store))
                .await;
            self.expected.pop_front();
        }
    }
}

struct Expectation {
    informer: Arc<Informer>,
    key: Key,
    state: Expected,
}

#[derive(Clone)]
enum Expected {
    /// `selected` says whether this informer keeps the object in that state.
    Version {
        version: String,
        selected: bool,
    },
    Gone(String),
}

impl Expectation {
    fn is_met(&self, store: &Store) -> bool {
        let cached = store.get(&self.key);
        match &self.state {
            Expected::Gone(uid) => cached.is_none_or(|object| object.uid() != uid),
            Expected::Version { version, selected } => {
                let reached = version
                    .parse()
                    .is_ok_and(|version| store.has_reached(version));
                reached || cached.map_or(!selected, |object| object.resource_version() == version)
            }
        }
    }
}

/// Writes that the caches had not shown when their key was released.
#[derive(Default)]
pub(super) struct UncachedWrites {
    by_key: HashMap<Key, (Writes, Instant)>,
    recent: RecentWrites,
}

impl UncachedWrites {
    pub(super) fn keep(&mut self, key: &Key, writes: Writes) {
        if self.by_key.len().is_power_of_two() {
            self.by_key.retain(|_, (_, until)| Instant::now() < *until);
        }
        let (kept, until) = self
            .by_key
            .entry(key.clone())
            .or_insert_with(|| (Writes::default(), Instant::now()));
        *until = task::after(LIVE_READS_LAST);
        kept.unsettled.extend(writes.unsettled);
        for expectation in writes.expected {
            if kept.expected.len() < MAX_TRACKED_WRITES {
                kept.expected.push_back(expectation);
            } else {
                kept.unsettled
                    .insert(expectation.informer.target().resource.clone(), 1);
            }
        }
    }

    /// The kinds that `key` must read live.
    pub(super) fn kinds_behind(&mut self, key: &Key) -> Vec<ResourceType> {
        let Some((writes, until)) = self.by_key.get_mut(key) else {
            return Vec::new();
        };
        while writes
            .expected
            .pop_front_if(|expectation| expectation.is_met(expectation.informer.store()))
            .is_some()
        {}
        if writes.is_empty() || Instant::now() >= *until {
            self.by_key.remove(key);
            return Vec::new();
        }
        let mut kinds: Vec<_> = writes
            .expected
            .iter()
            .map(|expectation| &expectation.informer.target().resource)
            .chain(writes.unsettled.keys())
            .collect();
        kinds.dedup();
        kinds.into_iter().cloned().collect()
    }
}
