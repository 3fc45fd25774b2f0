//! Objects by a value that is computed from each.
//!
//! An index follows its informers from a task of its own and catches up before it answers.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tracing::Instrument;

use super::{
    Change, Informer, Object, Subscription,
    mailbox::{Mail, Mailbox},
};
use crate::{BoxError, Key, queue::ChangeId, task, text};

/// Computes the index values of an object, from that object alone.
#[async_trait]
pub trait Indexer: Send + Sync {
    /// An object for which this fails is left out of the index, and reported.
    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError>;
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
        let mailbox = Arc::new(Mailbox::default());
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
        });
        Self {
            _task: task::spawn(shared.clone().follow().in_current_span()),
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
        self.shared.values_of(object).await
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
                        _ => self.set(
                            object.key(),
                            Some((object, self.values_of(object).await)),
                            &change_ids,
                        ),
                    }
                }
                Mail::Replay { .. } | Mail::Overflow => self.rebuild().await,
            }
        }
    }

    async fn rebuild(&self) {
        let mut vanished = self.table.lock().values.clone();
        for object in self
            .informers
            .iter()
            .flat_map(|informer| informer.store().list(None))
            .collect::<Vec<_>>()
        {
            vanished.remove(object.key());
            self.set(
                object.key(),
                Some((&object, self.values_of(&object).await)),
                &[],
            );
            tokio::task::consume_budget().await;
        }
        vanished.keys().for_each(|key| self.set(key, None, &[]));
    }

    async fn values_of(&self, object: &Arc<Object>) -> Vec<String> {
        let values = task::catch_panic(self.indexer.values(object))
            .await
            .unwrap_or_else(|panic| Err(panic.into()));
        values.unwrap_or_else(|error| {
            tracing::error!(
                index = self.name,
                object = %object.key(),
                error = text::chain(&*error),
                "the indexer failed; the object is left out"
            );
            Vec::new()
        })
    }

    fn set(&self, key: &Key, entry: Option<(&Arc<Object>, Vec<String>)>, change_ids: &[ChangeId]) {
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
