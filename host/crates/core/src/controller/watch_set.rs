//! Connects the watches of one spec to the controller's queue.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tracing::Instrument;

use super::{
    ControllerSpec, Trigger,
    filter_task::FilterTask,
    readers::Readers,
    regained,
    triggers::{Router, cached_objects},
};
use crate::{
    Key,
    cache::{Change, IndexListener, Started, Subscription, mailbox::Mailbox},
    queue::{Cause, Priority, Queue},
    shards::Snapshot,
    task,
};

/// How long the filters of a replaced spec get for the changes that they still hold.
const OLD_FILTER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct WatchSet {
    spec: Arc<ControllerSpec>,
    queue: Queue,
    readers: Arc<Mutex<Readers>>,
    routers: Vec<Arc<Router>>,
    mailboxes: Vec<Arc<Mailbox>>,
    _index_listeners: Vec<Arc<IndexListener>>,
    subscriptions: Mutex<Vec<Subscription>>,
    informers: Arc<[Started]>,
    tasks: Mutex<Vec<task::Task>>,
    /// Each task keeps a replaced `WatchSet` alive until its filters have finished.
    old_filters: Mutex<Vec<task::Task>>,
}

impl WatchSet {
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
                    let mailbox = Arc::new(Mailbox::new(filter.mailbox_account()));
                    mailboxes.push(mailbox.clone());
                    filters.push((watch.clone(), filter.clone(), mailbox));
                }
            }
            let router = Arc::new(Router {
                watch: watch.clone(),
                queue: queue.clone(),
                readers: readers.clone(),
                mailboxes,
                tied_kinds: spec.tied_kinds(),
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
                let listener: Arc<IndexListener> = Arc::new(move |value, change_ids| {
                    router.index_changed(&name, value, change_ids)
                });
                index.listen(&listener);
                index_listeners.push(listener);
            }
            routers.push(router);
        }
        let watch_set = Arc::new(Self {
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
            old_filters: Mutex::default(),
        });

        let mut tasks = Vec::new();
        for (watch, filter, mailbox) in filters {
            let filter_task = FilterTask {
                watch,
                filter,
                mailbox,
                spec: watch_set.spec.clone(),
                queue: watch_set.queue.clone(),
                readers: watch_set.readers.clone(),
                watch_set: Arc::downgrade(&watch_set),
                retry: Mutex::default(),
            };
            tasks.push(task::spawn(filter_task.run().in_current_span()));
        }
        if let Some(period) = watch_set.spec.resync {
            let watch_set = Arc::downgrade(&watch_set);
            tasks.push(task::spawn(async move {
                loop {
                    crate::clock::Expiry::after(period).passed().await;
                    let Some(watch_set) = watch_set.upgrade() else {
                        return;
                    };
                    watch_set.replay("resync", true, None, |_| true);
                }
            }));
        }
        tasks.push(task::spawn(regained::resync_on_regained_stores(
            watch_set.spec.clone(),
            Arc::downgrade(&watch_set),
        )));
        *watch_set.tasks.lock() = tasks;
        watch_set
    }

    /// Keeps the informers running without keeping the triggers connected.
    pub(super) fn informers(&self) -> Arc<[Started]> {
        self.informers.clone()
    }

    /// Disconnects `old`, but lets its filters finish. Their mailboxes may hold deletions, which a
    /// replay cannot recover.
    pub(super) fn take_over_from(&self, old: Arc<Self>) {
        old.subscriptions.lock().clear();
        let mut tasks = self.old_filters.lock();
        tasks.extend(
            old.old_filters
                .lock()
                .drain(..)
                .filter(|task| !task.is_finished()),
        );
        if old.mailboxes.iter().any(|mailbox| !mailbox.is_caught_up()) {
            tasks.push(task::spawn(async move {
                let finished = futures::future::join_all(
                    old.mailboxes.iter().map(|mailbox| mailbox.caught_up()),
                );
                let _ = tokio::time::timeout(OLD_FILTER_TIMEOUT, finished).await;
            }));
        }
    }

    /// Queues the initial keys, and passes every cached object through the triggers.
    pub(super) fn queue_initial(&self) {
        self.replay("initial", false, None, |_| true);
    }

    /// As [`Self::queue_initial`], for the keys of shards that were just gained. Filters see every
    /// object, since only they know its keys.
    pub(super) fn queue_gained(&self, gained: &Snapshot) {
        self.replay("elected", false, None, |key| gained.contains(key));
    }

    /// As [`Self::queue_initial`], and also queues delayed and claimed keys and those with a read
    /// set.
    pub(super) fn queue_all_known(&self, cause: Cause) {
        self.queue_all_known_except(cause, None);
    }

    /// `replaying` is the mailbox of a filter that goes through its cache by itself.
    pub(super) fn queue_all_known_except(&self, cause: Cause, replaying: Option<&Arc<Mailbox>>) {
        self.queue.add_all_known(cause);
        let readers = self.readers.lock().keys();
        readers
            .into_iter()
            .for_each(|key| self.queue.add_because(key, cause, Priority::Low, None));
        self.replay(cause, false, replaying, |_| true);
    }

    fn replay(
        &self,
        cause: Cause,
        as_updates: bool,
        replaying: Option<&Arc<Mailbox>>,
        is_wanted: impl Fn(&Key) -> bool,
    ) {
        for key in self.spec.initial_keys.iter().filter(|key| is_wanted(key)) {
            self.queue
                .add_because(key.clone(), cause, Priority::Low, None);
        }
        for router in self
            .routers
            .iter()
            .filter(|router| router.has_direct_triggers())
        {
            for object in cached_objects(&router.watch) {
                router.queue_direct(
                    &Change::Added(object),
                    Some(cause),
                    Priority::Low,
                    None,
                    &is_wanted,
                );
            }
        }
        // Skip empty caches. Their objects will reach the filters as changes, and a replay would
        // repeat those.
        let has_objects = |router: &&Arc<Router>| {
            router
                .watch
                .cache
                .informers()
                .iter()
                .any(|informer| !informer.store().is_empty())
        };
        for mailbox in self
            .routers
            .iter()
            .filter(has_objects)
            .flat_map(|router| &router.mailboxes)
        {
            if replaying.is_none_or(|replaying| !Arc::ptr_eq(replaying, mailbox)) {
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
