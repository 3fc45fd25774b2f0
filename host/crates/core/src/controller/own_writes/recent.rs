//! Makes a key see its writes after a swap.
//!
//! A sync waits for its writes on the informers of its own spec. The next spec may have other
//! informers, with watches that lag on their own. So the latest writes are remembered, and a swap
//! expects them on each informer that is new.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::Instant;

use super::{
    Expectation, Expected, LIVE_READS_LAST, PendingWrite, UncachedWrites, WriteOutcome, Writes,
};
use crate::{Key, ResourceType, cache::Informer, controller::ControllerSpec};

/// The oldest writes go first, since a new informer is the most likely to show those.
const MAX_RECENT_WRITES: usize = 4096;

pub(super) type RecentWrites = VecDeque<RecentWrite>;

pub(super) struct RecentWrite {
    /// The key whose sync wrote.
    writer: Key,
    resource: ResourceType,
    object: Key,
    state: Expected,
    at: Instant,
}

impl RecentWrite {
    fn expected_on(&self, informers: &[Arc<Informer>]) -> Option<Writes> {
        let affected = informers.iter().filter(|informer| {
            let target = informer.target();
            target.resource.same_objects(&self.resource)
                && target.covers_namespace(self.object.namespace())
        });
        let expected = affected.map(|informer| Expectation {
            informer: informer.clone(),
            key: self.object.clone(),
            state: self.state.clone(),
        });
        let writes = Writes {
            expected: expected.collect(),
            ..Writes::default()
        };
        (!writes.is_empty()).then_some(writes)
    }

    fn is_old(&self) -> bool {
        self.at.elapsed() >= LIVE_READS_LAST
    }
}

impl PendingWrite {
    pub(super) fn remember_for_swaps(&self, outcome: &WriteOutcome) {
        let (object, state) = match outcome {
            WriteOutcome::Refused => return,
            WriteOutcome::Removed(uid) => (&self.key, Expected::Gone(uid.clone())),
            // The object is not kept, so any selector must be assumed to select it.
            WriteOutcome::Stored(object) => {
                let version = object.resource_version().into();
                (
                    object.key(),
                    Expected::Version {
                        version,
                        selected: true,
                    },
                )
            }
        };
        let write = RecentWrite {
            writer: self.cx.key().clone(),
            resource: self.resource.clone(),
            object: object.clone(),
            state,
            at: Instant::now(),
        };
        let controller = self.cx.shared();
        // Read the spec under this lock. A swap then either shows here, or finds the write.
        let mut uncached = controller.lagging.lock();
        let spec = controller.spec.borrow().clone();
        if let Some(writes) = write.expected_on(&added_informers(self.cx.spec(), &spec)) {
            uncached.keep(&write.writer, writes);
        }
        let recent = &mut uncached.recent;
        while recent.len() >= MAX_RECENT_WRITES || recent.front().is_some_and(RecentWrite::is_old) {
            recent.pop_front();
        }
        recent.push_back(write);
    }
}

impl UncachedWrites {
    /// Expects the recent writes on the informers that `new` has and `old` lacks.
    pub(in crate::controller) fn follow_swap(
        &mut self,
        old: &ControllerSpec,
        new: &ControllerSpec,
    ) {
        let (added, recent) = (added_informers(old, new), std::mem::take(&mut self.recent));
        for write in recent.iter().filter(|write| !write.is_old()) {
            if let Some(writes) = write.expected_on(&added) {
                self.keep(&write.writer, writes);
            }
        }
        self.recent = recent;
    }
}

fn added_informers(old: &ControllerSpec, new: &ControllerSpec) -> Vec<Arc<Informer>> {
    fn informers(spec: &ControllerSpec) -> impl Iterator<Item = &Arc<Informer>> {
        spec.watches
            .iter()
            .flat_map(|watch| watch.cache.informers())
    }
    if std::ptr::eq(old, new) {
        return Vec::new();
    }
    informers(new)
        .filter(|informer| !informers(old).any(|known| Arc::ptr_eq(known, informer)))
        .cloned()
        .collect()
}
