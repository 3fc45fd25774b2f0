//! Objects by a value that is computed from each.
//!
//! An index follows its informers from a task of its own and catches up before it answers. An
//! object for which the indexer fails is tried again, since the cause may be a busy machine.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tracing::Instrument;

use super::{
    Change, Informer, Object, Subscription,
    mailbox::{Mail, Mailbox},
};
use crate::{BoxError, Key, queue::ChangeId, task, text};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Computes the index values of an object, from that object alone.
#[async_trait]
pub trait Indexer: Send + Sync {
    /// An object for which this fails is reported, and left out until a retry succeeds.
    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError>;

    /// Where the changes that wait for this indexer are counted.
    #[doc(hidden)]
    fn mailbox_account(&self) -> crate::memory::MailboxAccount {
        Default::default()
    }

    /// Whether a failure is logged, which a guest's log rate may forbid.
    #[doc(hidden)]
    fn allows_log_line(&self, _message: &'static str, _details: &str) -> bool {
        true
    }
}

#[async_trait]
impl<F: Fn(&Object) -> Result<Vec<String>, BoxError> + Send + Sync> Indexer for F {
    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError> {
        self(object)
    }
}

/// Called with each index value whose objects changed, and with the IDs of those changes if known.
pub(crate) type IndexListener = dyn Fn(&str, &[ChangeId]) + Send + Sync;

pub(crate) struct Index {
    shared: Arc<Shared>,
    _subscriptions: Vec<Subscription>,
    _task: task::Task,
}

struct Shared {
    name: String,
    indexer: Arc<dyn Indexer>,
    informers: Vec<Arc<Informer>>,
    mailbox: Arc<Mailbox>,
    table: Mutex<Table>,
    retries: Mutex<BTreeMap<Key, Retry>>,
    has_retries: Notify,
}

/// An object that is left out of the index because the indexer failed.
struct Retry {
    object: Arc<Object>,
    delay: Duration,
    due: Instant,
}

impl Retry {
    fn after(delay: Duration, object: Arc<Object>) -> Self {
        Self {
            object,
            delay,
            due: task::after(delay),
        }
    }
}

#[derive(Default)]
struct Table {
    objects: HashMap<String, BTreeMap<Key, Arc<Object>>>,
    values: HashMap<Key, Vec<String>>,
    listeners: Vec<std::sync::Weak<IndexListener>>,
}

impl Index {
    pub(super) fn start(
        name: &str,
        informers: &[Arc<Informer>],
        indexer: Arc<dyn Indexer>,
    ) -> Self {
        let mailbox = Arc::new(Mailbox::new(indexer.mailbox_account()));
        let subscriptions = informers
            .iter()
            .map(|informer| informer.store().subscribe(mailbox.clone()))
            .collect();
        if informers
            .iter()
            .any(|informer| !informer.store().is_empty())
        {
            mailbox.request_replay(false);
        }
        let shared = Arc::new(Shared {
            name: name.into(),
            indexer,
            informers: informers.into(),
            mailbox,
            table: Mutex::default(),
            retries: Mutex::default(),
            has_retries: Notify::new(),
        });
        let work = futures::future::join(shared.clone().follow(), shared.clone().retry());
        Self {
            _task: task::spawn(async { _ = work.await }.in_current_span()),
            shared,
            _subscriptions: subscriptions,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.shared.name
    }

    /// Tells `listener` of changes for as long as the caller keeps it alive.
    pub(crate) fn listen(&self, listener: &Arc<IndexListener>) {
        let listeners = &mut self.shared.table.lock().listeners;
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(listener));
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        self.shared.mailbox.is_caught_up()
    }

    pub(crate) async fn caught_up(&self) {
        self.shared.mailbox.caught_up().await;
    }

    pub(super) async fn lookup(&self, value: &str) -> Vec<Arc<Object>> {
        self.caught_up().await;
        self.shared
            .table
            .lock()
            .objects
            .get(value)
            .map(|objects| objects.values().cloned().collect())
            .unwrap_or_default()
    }

    pub(super) async fn values_of(&self, object: &Arc<Object>) -> Vec<String> {
        self.shared
            .values_or_report(object)
            .await
            .unwrap_or_default()
    }
}

impl Shared {
    async fn follow(self: Arc<Self>) {
        loop {
            tokio::task::consume_budget().await;
            match self.mailbox.next().await {
                Mail::Change { change, .. } if change.is_repeat() => {}
                Mail::Change {
                    change, change_ids, ..
                } => {
                    let object = change.object();
                    match change {
                        Change::Deleted(_) => self.set(object.key(), None, &change_ids),
                        _ => self.index(object, &change_ids).await,
                    }
                }
                Mail::Replay { .. } | Mail::Overflow => self.rebuild().await,
            }
        }
    }

    async fn rebuild(&self) {
        self.retries.lock().clear();
        let mut vanished = self.table.lock().values.clone();
        for object in self
            .informers
            .iter()
            .flat_map(|informer| informer.store().list(None))
            .collect::<Vec<_>>()
        {
            vanished.remove(object.key());
            self.index(&object, &[]).await;
            tokio::task::consume_budget().await;
        }
        vanished.keys().for_each(|key| self.set(key, None, &[]));
    }

    async fn index(&self, object: &Arc<Object>, change_ids: &[ChangeId]) {
        let Some(values) = self.values_or_report(object).await else {
            self.set(object.key(), None, change_ids);
            let retry = Retry::after(FIRST_RETRY, object.clone());
            self.retries.lock().insert(object.key().clone(), retry);
            return self.has_retries.notify_one();
        };
        self.set(object.key(), Some((object, values)), change_ids);
    }

    /// Runs beside [`Self::follow`], so that a lookup does not wait for retries.
    async fn retry(self: Arc<Self>) {
        loop {
            self.has_retries.notified().await;
            while !self.retries.lock().is_empty() {
                tokio::time::sleep(FIRST_RETRY).await;
                for key in self.due_retries() {
                    let began = Instant::now();
                    self.retry_one(&key).await;
                    // Leave the indexer at least half of its time for new changes.
                    tokio::time::sleep(began.elapsed()).await;
                }
            }
        }
    }

    fn due_retries(&self) -> Vec<Key> {
        let (retries, now) = (self.retries.lock(), Instant::now());
        let due = retries.iter().filter(|(_, retry)| retry.due <= now);
        due.map(|(key, _)| key.clone()).collect()
    }

    async fn retry_one(&self, key: &Key) {
        let waiting = || {
            let retries = self.retries.lock();
            (retries.get(key)).map(|retry| (retry.object.clone(), retry.delay))
        };
        let Some((object, delay)) = waiting() else {
            return;
        };
        let values = self.values(&object).await;
        // The object may have changed or gone meanwhile.
        if !waiting().is_some_and(|(newest, _)| Arc::ptr_eq(&newest, &object)) {
            return;
        }
        match values {
            Ok(values) => {
                tracing::info!(index = self.name, object = %key, "the object is indexed after all");
                self.set(key, Some((&object, values)), &[]);
            }
            Err(_) => {
                let retry = Retry::after((delay * 2).min(LONGEST_RETRY), object);
                self.retries.lock().insert(key.clone(), retry);
            }
        }
    }

    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError> {
        task::catch_panic(self.indexer.values(object))
            .await
            .unwrap_or_else(|panic| Err(panic.into()))
    }

    async fn values_or_report(&self, object: &Arc<Object>) -> Option<Vec<String>> {
        let report = |error: &BoxError| {
            const MESSAGE: &str =
                "the indexer failed; the object is left out until a retry succeeds";
            let error = text::chain(&**error);
            if self.indexer.allows_log_line(MESSAGE, &error) {
                tracing::error!(index = self.name, object = %object.key(), error, "{MESSAGE}");
            }
        };
        self.values(object).await.inspect_err(report).ok()
    }

    fn set(&self, key: &Key, entry: Option<(&Arc<Object>, Vec<String>)>, change_ids: &[ChangeId]) {
        self.retries.lock().remove(key);
        let table = &mut *self.table.lock();
        let mut touched = table.values.remove(key).unwrap_or_default();
        for value in &touched {
            if let Some(objects) = table.objects.get_mut(value) {
                objects.remove(key);
                if objects.is_empty() {
                    table.objects.remove(value);
                }
            }
        }
        if let Some((object, values)) = entry.filter(|(_, values)| !values.is_empty()) {
            for value in &values {
                table
                    .objects
                    .entry(value.clone())
                    .or_default()
                    .insert(key.clone(), object.clone());
            }
            touched.extend_from_slice(&values);
            table.values.insert(key.clone(), values);
        }
        for listener in table.listeners.iter().filter_map(std::sync::Weak::upgrade) {
            touched.iter().for_each(|value| listener(value, change_ids));
        }
    }
}
