//! Connects the watches of one spec to the controller's queue.
//!
//! The built-in triggers are cheap, so they run in the informer and see every state. Filters are
//! other people's code: each gets a mailbox and a task.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tracing::Instrument;

use super::{ControllerSpec, Filter, Trigger, Watch, readers::Readers, room::Room};
use crate::{
    Key,
    cache::{
        Change, Handler, IndexListener, Object, Started, Subscription,
        mailbox::{Mail, Mailbox},
    },
    queue::{Cause, Priority, Queue, Stamp},
    task, text,
};

/// How long the filters of a replaced spec get for the changes that they still hold.
const RETIREMENT: Duration = Duration::from_secs(10);
/// How soon a filter that was refused a key goes through its cache again.
const REFUSAL_RETRY: Duration = Duration::from_secs(10);

pub(super) struct Wiring {
    spec: Arc<ControllerSpec>,
    queue: Queue,
    readers: Arc<Mutex<Readers>>,
    routers: Vec<Arc<Router>>,
    mailboxes: Vec<Arc<Mailbox>>,
    _index_listeners: Vec<Arc<IndexListener>>,
    subscriptions: Mutex<Vec<Subscription>>,
    informers: Arc<[Started]>,
    tasks: Mutex<Vec<task::Task>>,
    /// Each keeps an earlier wiring until its filters have finished.
    predecessors: Mutex<Vec<task::Task>>,
}

impl Wiring {
    pub(super) fn connect(
        spec: Arc<ControllerSpec>,
        queue: Queue,
        readers: Arc<Mutex<Readers>>,
    ) -> Arc<Self> {
        let (mut routers, mut filters, mut subscriptions, mut index_listeners) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for watch in spec
            .watches
            .iter()
            .filter(|watch| !watch.triggers.is_empty())
        {
            let mut mailboxes = Vec::new();
            for trigger in &watch.triggers {
                if let Trigger::Filter(filter) = trigger {
                    let mailbox = Arc::new(Mailbox::default());
                    mailboxes.push(mailbox.clone());
                    filters.push((watch.clone(), filter.clone(), mailbox));
                }
            }
            let router = Arc::new(Router {
                watch: watch.clone(),
                queue: queue.clone(),
                readers: readers.clone(),
                mailboxes,
            });
            subscriptions.extend(
                watch
                    .cache
                    .informers()
                    .iter()
                    .map(|informer| informer.store().subscribe(router.clone())),
            );
            for index in watch.cache.indexes().iter().filter(|_| watch.has_readers()) {
                let (router, name) = (router.clone(), index.name().to_owned());
                let listener: Arc<IndexListener> =
                    Arc::new(move |value, stamps| router.index_changed(&name, value, stamps));
                index.listen(&listener);
                index_listeners.push(listener);
            }
            routers.push(router);
        }
        let wiring = Arc::new(Self {
            informers: spec.start_informers().into(),
            spec,
            queue,
            readers,
            routers,
            mailboxes: filters
                .iter()
                .map(|(.., mailbox)| mailbox.clone())
                .collect(),
            _index_listeners: index_listeners,
            subscriptions: Mutex::new(subscriptions),
            tasks: Mutex::default(),
            predecessors: Mutex::default(),
        });

        let mut tasks = Vec::new();
        for (watch, filter, mailbox) in filters {
            let run = FilterRun {
                watch,
                filter,
                mailbox,
                spec: wiring.spec.clone(),
                queue: wiring.queue.clone(),
                readers: wiring.readers.clone(),
                wiring: Arc::downgrade(&wiring),
                retry: Mutex::default(),
            };
            tasks.push(task::spawn(run.follow().in_current_span()));
        }
        if let Some(period) = wiring.spec.resync {
            let wiring = Arc::downgrade(&wiring);
            tasks.push(task::spawn(async move {
                loop {
                    tokio::time::sleep_until(task::after(period)).await;
                    let Some(wiring) = wiring.upgrade() else {
                        return;
                    };
                    wiring.replay("resync", true, None);
                }
            }));
        }
        *wiring.tasks.lock() = tasks;
        wiring
    }

    /// Keeps the informers running without keeping the triggers connected.
    pub(super) fn informers(&self) -> Arc<[Started]> {
        self.informers.clone()
    }

    /// Disconnects `old`, but lets its filters finish: no replay would bring back a deletion that they hold.
    pub(super) fn succeed(&self, old: Arc<Self>) {
        old.subscriptions.lock().clear();
        let mut tasks = self.predecessors.lock();
        tasks.extend(
            old.predecessors
                .lock()
                .drain(..)
                .filter(|task| !task.is_finished()),
        );
        if old.mailboxes.iter().any(|mailbox| !mailbox.is_caught_up()) {
            tasks.push(task::spawn(async move {
                let finished = futures::future::join_all(
                    old.mailboxes.iter().map(|mailbox| mailbox.caught_up()),
                );
                let _ = tokio::time::timeout(RETIREMENT, finished).await;
            }));
        }
    }

    /// The initial keys, and the cache through the triggers.
    pub(super) fn queue_initial(&self) {
        self.replay("initial", false, None);
    }

    /// The queued, delayed, failing, initial and reader keys, and the cache through the triggers.
    pub(super) fn queue_all_known(&self, cause: Cause) {
        self.queue_all_known_except(cause, None);
    }

    /// `replaying` is the mailbox of a filter that goes through its cache by itself.
    fn queue_all_known_except(&self, cause: Cause, replaying: Option<&Arc<Mailbox>>) {
        self.queue.add_all_known(cause);
        let readers = self.readers.lock().keys();
        readers
            .into_iter()
            .for_each(|key| self.queue.add_because(key, cause, Priority::Low, None));
        self.replay(cause, false, replaying);
    }

    fn replay(&self, cause: Cause, as_updates: bool, replaying: Option<&Arc<Mailbox>>) {
        for key in &self.spec.initial_keys {
            self.queue
                .add_because(key.clone(), cause, Priority::Low, None);
        }
        for router in self
            .routers
            .iter()
            .filter(|router| router.has_direct_triggers())
        {
            for object in cached_objects(&router.watch) {
                router.queue_direct(&Change::Added(object), Some(cause), Priority::Low, None);
            }
        }
        // What an empty cache gains later reaches its filters as changes, and need not do so twice.
        let has_objects = |router: &&Arc<Router>| {
            router
                .watch
                .cache
                .informers()
                .iter()
                .any(|it| !it.store().is_empty())
        };
        for mailbox in self
            .routers
            .iter()
            .filter(has_objects)
            .flat_map(|router| &router.mailboxes)
        {
            if replaying.is_none_or(|it| !Arc::ptr_eq(it, mailbox)) {
                mailbox.request_replay(as_updates);
            }
        }
    }

    /// Waits until the first lists, and the replays asked for so far, have passed the filters.
    pub(super) async fn replayed(&self) {
        for cache in self.spec.awaited_caches() {
            cache.synced().await;
        }
        // A filter that failed or overflowed in the first round has asked for a replay since.
        for _ in 0..2 {
            for mailbox in &self.mailboxes {
                mailbox.caught_up().await;
            }
        }
    }

    /// Waits until the filters and indexes have dealt with every change so far.
    pub(super) async fn caught_up(&self) {
        for index in self
            .spec
            .watches
            .iter()
            .flat_map(|watch| watch.cache.indexes())
        {
            index.caught_up().await;
        }
        for mailbox in &self.mailboxes {
            mailbox.caught_up().await;
        }
    }
}

fn cached_objects(watch: &Watch) -> Vec<Arc<Object>> {
    watch
        .cache
        .informers()
        .iter()
        .flat_map(|informer| informer.store().list(None))
        .collect()
}

fn priority(routine: bool) -> Priority {
    if routine {
        Priority::Low
    } else {
        Priority::Normal
    }
}

struct Router {
    watch: Watch,
    queue: Queue,
    readers: Arc<Mutex<Readers>>,
    mailboxes: Vec<Arc<Mailbox>>,
}

impl Handler for Router {
    fn changed(&self, change: &Change, routine: bool) {
        let stamp = (!routine).then(|| Stamp::of(change));
        if self.watch.has_readers() && !change.is_repeat() {
            let readers = self
                .readers
                .lock()
                .of_change(self.watch.cache.name(), change);
            readers.into_iter().for_each(|key| {
                self.queue
                    .add_because(key, "read", priority(routine), stamp)
            });
        }
        let same_generation = matches!(change, Change::Updated { old, new } if new.generation().is_some() && old.generation() == new.generation());
        if !(self.watch.only_generation_changes && same_generation) {
            self.queue_direct(
                change,
                routine.then_some("initial"),
                priority(routine),
                stamp,
            );
            self.mailboxes
                .iter()
                .for_each(|mailbox| mailbox.changed(change, routine));
        }
    }
}

impl Router {
    fn has_direct_triggers(&self) -> bool {
        self.watch
            .triggers
            .iter()
            .any(|it| !matches!(it, Trigger::Readers | Trigger::Filter(_)))
    }

    fn queue_direct(
        &self,
        change: &Change,
        cause: Option<Cause>,
        priority: Priority,
        stamp: Option<Stamp>,
    ) {
        let add = |key, own_cause| {
            self.queue
                .add_because(key, cause.unwrap_or(own_cause), priority, stamp)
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

    fn index_changed(&self, index: &str, value: &str, stamps: &[Stamp]) {
        let readers = self
            .readers
            .lock()
            .of_index(self.watch.cache.name(), index, value);
        readers.into_iter().for_each(|key| {
            self.queue
                .add_for_changes(key, "read", Priority::Normal, stamps)
        });
    }
}

struct FilterRun {
    watch: Watch,
    filter: Arc<dyn Filter>,
    mailbox: Arc<Mailbox>,
    spec: Arc<ControllerSpec>,
    queue: Queue,
    readers: Arc<Mutex<Readers>>,
    wiring: Weak<Wiring>,
    /// Asks for a replay after a key was refused.
    retry: Mutex<Option<task::Task>>,
}

impl FilterRun {
    async fn follow(self) {
        // A filter may read any of the controller's caches.
        for cache in self.spec.awaited_caches() {
            cache.synced().await;
        }
        // Made good at the next replay, so that a run of failures costs one pass over the keys.
        let mut keys_were_lost = false;
        loop {
            match self.mailbox.next().await {
                Mail::Change {
                    change,
                    routine,
                    stamps,
                } => {
                    keys_were_lost |= !self.offer(&change, priority(routine), &stamps).await;
                }
                // A failure here asks for no further replay, which would only meet it again.
                Mail::Replay { as_updates } => {
                    self.retry.lock().take();
                    if !as_updates
                        && std::mem::take(&mut keys_were_lost)
                        && let Some(wiring) = self.wiring.upgrade()
                    {
                        wiring.queue_all_known_except("filter", Some(&self.mailbox));
                    }
                    for new in cached_objects(&self.watch) {
                        let change = if as_updates {
                            Change::Updated {
                                old: new.clone(),
                                new,
                            }
                        } else {
                            Change::Added(new)
                        };
                        self.offer(&change, Priority::Low, &[]).await;
                    }
                }
                Mail::Overflow => {
                    tracing::warn!(
                        watch = self.watch.cache.name(),
                        "the filter fell too far behind; queueing every known key"
                    );
                    keys_were_lost = true;
                }
            }
            if keys_were_lost {
                self.mailbox.request_replay(false);
            }
        }
    }

    /// Lets the read set of an object's own key end with the object, even if the filter ignores deletions.
    fn tie_read_set(&self, change: &Change, keys: &[Key]) {
        if !self.spec.watches.iter().any(Watch::has_readers) {
            return;
        }
        let (readers, key) = (&self.readers, change.object().key());
        if keys.contains(key) {
            readers.lock().anchor(key);
        } else if matches!(change, Change::Deleted(_))
            && !self.spec.initial_keys.contains(key)
            && self.spec.lacks_object(key)
        {
            let mut readers = readers.lock();
            if readers.is_anchored(key) {
                readers.forget(key);
            }
        }
    }

    fn replay_later(&self) {
        self.retry.lock().get_or_insert_with(|| {
            let mailbox = self.mailbox.clone();
            task::spawn(async move {
                tokio::time::sleep(REFUSAL_RETRY).await;
                mailbox.request_replay(false);
            })
        });
    }

    /// Returns whether the filter gave an answer.
    async fn offer(&self, change: &Change, priority: Priority, stamps: &[Stamp]) -> bool {
        tokio::task::consume_budget().await;
        match task::catch_panic(self.filter.keys(change))
            .await
            .unwrap_or_else(|panic| Err(panic.into()))
        {
            Ok(keys) => {
                self.tie_read_set(change, &keys);
                for key in keys {
                    if let Some(quota) = &self.spec.quota
                        && !(Room {
                            quota,
                            queue: &self.queue,
                            readers: &self.readers,
                        })
                        .wait_for(&key)
                        .await
                    {
                        self.replay_later();
                        continue;
                    }
                    self.queue.add_for_changes(key, "filter", priority, stamps);
                }
                true
            }
            Err(error) => {
                tracing::error!(watch = self.watch.cache.name(), object = %change.object().key(), error = text::chain(&*error), "the filter failed");
                false
            }
        }
    }
}
