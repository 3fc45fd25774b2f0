//! The built-in triggers. They are cheap, so they run in the informer and see every state.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Trigger, Watch,
    readers::{Read, Readers, Subject, Tie, Wake},
};
use crate::{
    Key, ResourceType,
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
    /// The kinds whose objects have keys with read sets. See [`Tie::OwnKey`].
    pub(super) tied_kinds: Vec<ResourceType>,
}

impl Handler for Router {
    fn changed(&self, change: &Change, routine: bool) {
        let change_id = (!routine).then(|| ChangeId::of(change));
        if self.watch.has_readers() && !change.is_repeat() {
            let wake = Wake {
                queue: &self.queue,
                priority: priority(routine),
                change_ids: change_id.as_slice(),
            };
            let watch = self.watch.cache.shared_name();
            self.readers.lock().wake_for_change(watch, change, &wake);
        }
        if !(self.watch.only_generation_changes && change.keeps_generation()) {
            self.queue_direct(
                change,
                routine.then_some("initial"),
                priority(routine),
                change_id,
                |_| true,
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
        is_wanted: impl Fn(&Key) -> bool,
    ) {
        let add = |key: Key, own_cause, is_tied: bool| {
            if !is_wanted(&key) {
                return;
            }
            // Only a sync ends a tie, and this replica may never sync a foreign key.
            let is_tied = is_tied && !self.queue.is_foreign(&key);
            let mut readers = is_tied.then(|| self.readers.lock());
            if let Some(readers) = &mut readers {
                readers.tie_to_object(&key, Tie::OwnKey);
            }
            self.queue
                .add_because(key, cause.unwrap_or(own_cause), priority, change_id)
        };
        let what_happened = match change {
            Change::Added(_) => "added",
            Change::Updated { .. } => "updated",
            Change::Deleted(_) => crate::queue::deletions::DELETED,
        };
        for trigger in &self.watch.triggers {
            match trigger {
                Trigger::OwnKey => {
                    let key = change.object().key().clone();
                    add(key, what_happened, !self.tied_kinds.is_empty())
                }
                Trigger::Singleton => add(Key::singleton(), what_happened, false),
                Trigger::Owner(kind) => {
                    // The deletion of a child queues its owner after the owner's last sync.
                    let is_tied = self.tied_kinds.iter().any(|tied| tied.same_objects(kind));
                    for state in change.states() {
                        if let Some(owner) = state
                            .owner()
                            .filter(|owner| owner.group == kind.group && owner.kind == kind.kind)
                        {
                            let namespace = match kind.namespaced {
                                true => state.key().namespace(),
                                false => "",
                            };
                            add(Key::new(namespace, &owner.name), "owned", is_tied);
                        }
                    }
                }
                Trigger::Readers | Trigger::Filter(_) => {}
            }
        }
    }

    pub(super) fn index_changed(&self, index: &str, value: &str, change_ids: &[ChangeId]) {
        let read = Read {
            watch: self.watch.cache.shared_name().clone(),
            subject: Subject::Indexed(index.into(), value.into()),
        };
        let wake = Wake {
            queue: &self.queue,
            priority: Priority::Normal,
            change_ids,
        };
        self.readers.lock().wake(&read, &wake);
    }
}
