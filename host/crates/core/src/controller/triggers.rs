//! The built-in triggers. They are cheap, so they run in the informer and see every state.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Trigger, Watch, readers::Readers};
use crate::{
    Key,
    cache::{Change, Handler, Object, mailbox::Mailbox},
    queue::{Cause, ChangeId, Priority, Queue},
};

pub(super) fn cached_objects(watch: &Watch) -> Vec<Arc<Object>> {
    watch
        .cache
        .informers()
        .iter()
        .flat_map(|informer| informer.store().list(None))
        .collect()
}

pub(super) fn priority(routine: bool) -> Priority {
    if routine {
        Priority::Low
    } else {
        Priority::Normal
    }
}

/// Passes the changes of one watch to its triggers.
pub(super) struct Router {
    pub(super) watch: Watch,
    pub(super) queue: Queue,
    pub(super) readers: Arc<Mutex<Readers>>,
    pub(super) mailboxes: Vec<Arc<Mailbox>>,
}

impl Handler for Router {
    fn changed(&self, change: &Change, routine: bool) {
        let change_id = (!routine).then(|| ChangeId::of(change));
        if self.watch.has_readers() && !change.is_repeat() {
            let readers = self
                .readers
                .lock()
                .of_change(self.watch.cache.name(), change);
            readers.into_iter().for_each(|key| {
                self.queue
                    .add_because(key, "read", priority(routine), change_id)
            });
        }
        let same_generation = match change {
            Change::Updated { old, new } => {
                new.generation().is_some() && old.generation() == new.generation()
            }
            Change::Added(_) | Change::Deleted(_) => false,
        };
        if !(self.watch.only_generation_changes && same_generation) {
            self.queue_direct(
                change,
                routine.then_some("initial"),
                priority(routine),
                change_id,
            );
            self.mailboxes
                .iter()
                .for_each(|mailbox| mailbox.changed(change, routine));
        }
    }
}

impl Router {
    pub(super) fn has_direct_triggers(&self) -> bool {
        self.watch
            .triggers
            .iter()
            .any(|trigger| !matches!(trigger, Trigger::Readers | Trigger::Filter(_)))
    }

    pub(super) fn queue_direct(
        &self,
        change: &Change,
        cause: Option<Cause>,
        priority: Priority,
        change_id: Option<ChangeId>,
    ) {
        let add = |key, own_cause| {
            self.queue
                .add_because(key, cause.unwrap_or(own_cause), priority, change_id)
        };
        let what_happened = match change {
            Change::Added(_) => "added",
            Change::Updated { .. } => "updated",
            Change::Deleted(_) => "deleted",
        };
        for trigger in &self.watch.triggers {
            match trigger {
                Trigger::OwnKey => add(change.object().key().clone(), what_happened),
                Trigger::Singleton => add(Key::singleton(), what_happened),
                Trigger::Owner(kind) => {
                    for state in change.states() {
                        if let Some(owner) = state
                            .owner()
                            .filter(|owner| owner.group == kind.group && owner.kind == kind.kind)
                        {
                            add(
                                Key::new(
                                    if kind.namespaced {
                                        state.key().namespace()
                                    } else {
                                        ""
                                    },
                                    &owner.name,
                                ),
                                "owned",
                            );
                        }
                    }
                }
                Trigger::Readers | Trigger::Filter(_) => {}
            }
        }
    }

    pub(super) fn index_changed(&self, index: &str, value: &str, change_ids: &[ChangeId]) {
        let readers = self
            .readers
            .lock()
            .of_index(self.watch.cache.name(), index, value);
        readers.into_iter().for_each(|key| {
            self.queue
                .add_for_changes(key, "read", Priority::Normal, change_ids)
        });
    }
}
