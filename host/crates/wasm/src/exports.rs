//! A guest's exports, as the traits that the controller loop calls. Each has instances of its own.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use davit_core::{
    BoxError, Key,
    cache::{Change, Indexer, Object},
    controller::{Action, Filter, SyncContext, SyncError, Syncer},
    gate::Interruption,
    guest::imports::Effects,
    guest::limits::Limit,
    text::truncate,
    watchdog::{Checker, CheckerFactory, Watchdogs},
};

use crate::{
    Guest,
    bindings::exported::{filter, reconciler::Outcome},
    instance::{CallError, Scope, call_handle},
    pool::{BoundedPool, Pool},
};

const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_INDEX_VALUE_BYTES: usize = 1024;
pub(crate) const CONCURRENT_CHECKS: usize = 8;

/// One declared controller of a guest.
pub struct GuestController {
    guest: Guest,
    scope: Scope,
}

impl GuestController {
    /// The controller that `guest` declared as `name`, acting through `effects`.
    pub fn new(guest: &Guest, name: &str, effects: Arc<dyn Effects>) -> Self {
        Self {
            guest: guest.clone(),
            scope: Scope {
                controller: Some(name.into()),
                effects: Some(effects),
                ..Scope::default()
            },
        }
    }

    /// Its `sync`. `watchdogs` serve the `watchdog` import.
    pub fn syncer(&self, watchdogs: Option<Watchdogs>) -> impl Syncer + use<> {
        GuestSyncer {
            pool: Pool::new(self.guest.clone()),
            scope: Scope {
                watchdogs,
                ..self.scope.clone()
            },
        }
    }

    /// Its `filter` for one watch.
    pub fn filter(&self, watch: &str) -> impl Filter + use<> {
        GuestFilter {
            pool: BoundedPool::new(&self.guest, 1, Limit::FilterTimeout),
            scope: self.scope.clone(),
            watch: watch.into(),
        }
    }

    /// Its `checker`, each call of which may take `timeout`.
    pub fn checkers(&self, timeout: Duration) -> impl CheckerFactory + use<> {
        let pool =
            BoundedPool::new(&self.guest, CONCURRENT_CHECKS, Limit::CheckerTimeout).within(timeout);
        GuestCheckers {
            pool: Arc::new(pool),
            scope: self.scope.clone(),
        }
    }
}

impl Guest {
    /// Its `indexer` for one index. It has no effects, so it can be made before the caches are.
    pub fn indexer(&self, controller: &str, watch: &str, index: &str) -> impl Indexer + use<> {
        let scope = Scope {
            controller: Some(controller.into()),
            ..Scope::default()
        };
        GuestIndexer {
            pool: BoundedPool::new(self, 1, Limit::IndexerTimeout),
            scope,
            watch: watch.into(),
            index: index.into(),
        }
    }
}

/// `Guest::set_up` has checked that what is declared is exported.
fn exported<T>(export: &Option<T>) -> wasmtime::Result<&T> {
    export
        .as_ref()
        .ok_or_else(|| wasmtime::format_err!("the component lacks this export"))
}

fn guest_error(message: String) -> BoxError {
    truncate(&message, MAX_MESSAGE_BYTES).into()
}

struct GuestSyncer {
    pool: Arc<Pool>,
    scope: Scope,
}

#[async_trait]
impl Syncer for GuestSyncer {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        let (key, deadline) = (cx.key().into(), cx.permit().deadline());
        let scope = Scope {
            sync: Some(cx.clone()),
            ..self.scope.clone()
        };
        let outcome = self.pool.call(scope, deadline, move |it| {
            Box::pin(async move {
                it.exports
                    .reconciler
                    .call_sync(&mut it.store, call_handle(), &key)
                    .await
            })
        });
        match outcome.await {
            Ok(Outcome::Done) => Ok(Action::Done),
            Ok(Outcome::AgainAfter(ms)) => Ok(Action::RequeueAfter(Duration::from_millis(ms))),
            Ok(Outcome::Requeue(reason)) => Ok(cx.requeue(truncate(&reason, MAX_MESSAGE_BYTES))),
            Ok(Outcome::Failed(message)) => Err(SyncError::Failed(guest_error(message))),
            Ok(Outcome::Terminal(message)) => Err(SyncError::Terminal(guest_error(message))),
            Err(CallError::Deadline) => Err(SyncError::Interrupted(Interruption::Deadline)),
            Err(CallError::Interrupted(cause)) => Err(SyncError::Interrupted(cause)),
            Err(CallError::Trapped(explanation)) => Err(SyncError::Panicked(explanation)),
        }
    }
}

struct GuestFilter {
    pool: BoundedPool,
    scope: Scope,
    watch: Arc<str>,
}

#[async_trait]
impl Filter for GuestFilter {
    async fn keys(&self, change: &Change) -> Result<Vec<Key>, BoxError> {
        let watch = self.watch.clone();
        let change = match change {
            Change::Added(object) => filter::Change::Added(object.json().into()),
            Change::Updated { old, new } => {
                filter::Change::Updated((old.json().into(), new.json().into()))
            }
            Change::Deleted(object) => filter::Change::Deleted(object.json().into()),
        };
        let keys = self.pool.call(self.scope.clone(), move |it| {
            Box::pin(async move {
                exported(&it.exports.filter)?
                    .call_filter(&mut it.store, call_handle(), &watch, &change)
                    .await
            })
        });
        let keys = keys.await?.map_err(guest_error)?;
        Ok(keys
            .iter()
            .map(|key| key.checked())
            .collect::<Result<_, _>>()?)
    }
}

struct GuestIndexer {
    pool: BoundedPool,
    scope: Scope,
    watch: Arc<str>,
    index: Arc<str>,
}

#[async_trait]
impl Indexer for GuestIndexer {
    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError> {
        let (watch, index, json) = (
            self.watch.clone(),
            self.index.clone(),
            object.json().to_vec(),
        );
        let values = self.pool.call(self.scope.clone(), move |it| {
            Box::pin(async move {
                exported(&it.exports.indexer)?
                    .call_index(&mut it.store, call_handle(), &watch, &index, &json)
                    .await
            })
        });
        let values = values.await?.map_err(guest_error)?;
        if values.len() > self.pool.quota().limits().count(Limit::IndexValues) {
            return Err(self.pool.quota().hit(Limit::IndexValues).into());
        }
        if values
            .iter()
            .any(|value| value.len() > MAX_INDEX_VALUE_BYTES)
        {
            return Err(
                format!("it returned a value of more than {MAX_INDEX_VALUE_BYTES} bytes").into(),
            );
        }
        Ok(values)
    }
}

#[derive(Clone)]
struct GuestCheckers {
    pool: Arc<BoundedPool>,
    scope: Scope,
}

struct GuestChecker {
    checkers: GuestCheckers,
    namespace: Arc<str>,
    owner: Arc<str>,
}

#[derive(Clone, Copy)]
enum Question {
    Applies,
    Check,
}

impl GuestChecker {
    async fn ask(&self, question: Question) -> Result<bool, BoxError> {
        let GuestCheckers { pool, scope } = &self.checkers;
        let (namespace, owner) = (self.namespace.clone(), self.owner.clone());
        let answer = pool.call(scope.clone(), move |it| {
            Box::pin(async move {
                let checker = exported(&it.exports.checker)?;
                match question {
                    Question::Applies => {
                        checker
                            .call_applies(&mut it.store, call_handle(), &namespace, &owner)
                            .await
                    }
                    Question::Check => {
                        checker
                            .call_check(&mut it.store, call_handle(), &namespace, &owner)
                            .await
                    }
                }
            })
        });
        answer.await?.map_err(guest_error)
    }
}

#[async_trait]
impl CheckerFactory for GuestCheckers {
    async fn checker(
        &self,
        namespace: &str,
        owner: &str,
    ) -> Result<Option<Arc<dyn Checker>>, BoxError> {
        let checker = GuestChecker {
            checkers: self.clone(),
            namespace: namespace.into(),
            owner: owner.into(),
        };
        Ok(checker
            .ask(Question::Applies)
            .await?
            .then(|| Arc::new(checker) as _))
    }
}

#[async_trait]
impl Checker for GuestChecker {
    async fn check(&self) -> Result<bool, BoxError> {
        self.ask(Question::Check).await
    }
}
