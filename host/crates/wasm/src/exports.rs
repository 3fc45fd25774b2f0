//! A guest's exports, as the traits that the controller loop calls.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use davit_core::{
    BoxError, Key,
    cache::{Change, Indexer, Object},
    controller::{Action, Filter, SyncContext, SyncError, Syncer},
    gate::Interruption,
    guest::imports::{Export, Imports},
    guest::limits::Limit,
    memory::MailboxAccount,
    text::truncate,
    watchdog::{Checker, CheckerFactory, Watchdogs},
};

use crate::{
    Guest,
    bindings::exported::{filter, reconciler::Outcome},
    instance::{InvocationError, call_handle},
    pool::{BoundedPool, InstancePool},
};

const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_INDEX_VALUE_BYTES: usize = 1024;
pub(crate) const CONCURRENT_CHECKS: usize = 8;

/// One declared controller or webhook of a guest, with the stack of imports that serves it.
#[derive(Clone)]
pub struct GuestController {
    pub(crate) guest: Guest,
    pub(crate) name: Arc<str>,
    pub(crate) imports: Arc<dyn Imports>,
    /// Whether it starts instances of its own, even if the guest shares them.
    pub(crate) is_apart: bool,
}

impl GuestController {
    /// The controller that `guest` declared as `name`. Every call of its instances goes to
    /// `imports`, from their `setup` on.
    pub fn new(guest: &Guest, name: &str, imports: Arc<dyn Imports>) -> Self {
        Self {
            guest: guest.clone(),
            name: name.into(),
            imports,
            is_apart: false,
        }
    }

    /// The same controller with another layer on top of its imports, and so with other instances,
    /// unless the guest keeps state in a single one.
    #[must_use]
    pub fn with_layer<I: Imports + 'static>(
        &self,
        layer: impl FnOnce(Arc<dyn Imports>) -> I,
    ) -> Self {
        Self {
            imports: Arc::new(layer(self.imports.clone())),
            is_apart: true,
            ..self.clone()
        }
    }

    /// The guest that declared this controller.
    pub fn guest(&self) -> &Guest {
        &self.guest
    }

    /// The controller's declared name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `sync` export. `watchdogs` serve the `watchdog` import.
    pub fn syncer(&self, watchdogs: Option<Watchdogs>) -> impl Syncer + use<> {
        GuestSyncer {
            pool: InstancePool::new(self, |lanes| Some(&lanes.syncs)),
            watchdogs,
        }
    }

    /// The `filter` export, for one watch.
    pub fn filter(&self, watch: &str) -> impl Filter + use<> {
        GuestFilter {
            pool: BoundedPool::new(
                InstancePool::new(self, |lanes| Some(&lanes.filters)),
                1,
                Limit::FilterTimeout,
            ),
            watch: watch.into(),
        }
    }

    /// The `checker` export. Each check may take `timeout`.
    pub fn checkers(&self, timeout: Duration) -> impl CheckerFactory + use<> {
        let pool = BoundedPool::new(
            InstancePool::new(self, |_| None),
            CONCURRENT_CHECKS,
            Limit::CheckerTimeout,
        );
        GuestCheckers {
            pool: Arc::new(pool.within(timeout)),
        }
    }
}

impl Guest {
    /// The `indexer` export, for one index. An indexer is made before the caches are, and cannot
    /// reach outside the guest, so [`Self::host_imports`] alone serve it.
    pub fn indexer(&self, controller: &str, watch: &str, index: &str) -> impl Indexer + use<> {
        let controller = GuestController::new(self, controller, self.host_imports());
        GuestIndexer {
            pool: BoundedPool::new(
                InstancePool::new(&controller, |lanes| Some(&lanes.indexes)),
                1,
                Limit::IndexerTimeout,
            ),
            watch: watch.into(),
            index: index.into(),
        }
    }
}

/// `Guest::set_up` has already checked that the guest has every export that its declaration needs.
pub(crate) fn exported<T>(export: &Option<T>) -> wasmtime::Result<&T> {
    export
        .as_ref()
        .ok_or_else(|| wasmtime::format_err!("the component lacks this export"))
}

pub(crate) fn guest_error(message: String) -> BoxError {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message.into();
    }
    // The rest is not in the log either, so nobody should go looking for it.
    let note = format!("… (the host dropped the rest of {} bytes)", message.len());
    let start = truncate(&message, MAX_MESSAGE_BYTES - note.len());
    format!("{start}{note}").into()
}

struct GuestSyncer {
    pool: Arc<InstancePool>,
    watchdogs: Option<Watchdogs>,
}

#[async_trait]
impl Syncer for GuestSyncer {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        let (key, permit) = (cx.key().into(), cx.permit());
        let export = Export::Sync(cx.clone(), self.watchdogs.clone());
        let outcome = async {
            let instance = permit
                .not_counting(self.pool.instance(Some(permit.term().clone())))
                .await?;
            let deadline = permit.deadline();
            let call = self.pool.call(instance, export, deadline, move |instance| {
                Box::pin(async move {
                    exported(&instance.exports.reconciler)?
                        .call_sync(&mut instance.store, call_handle(), &key)
                        .await
                })
            });
            call.await
        };
        match outcome.await {
            Ok(Outcome::Done) => Ok(Action::Done),
            Ok(Outcome::AgainAfter(ms)) => Ok(Action::RequeueAfter(Duration::from_millis(ms))),
            Ok(Outcome::Requeue(reason)) => Ok(cx.requeue(truncate(&reason, MAX_MESSAGE_BYTES))),
            Ok(Outcome::Failed(message)) => Err(SyncError::Failed(guest_error(message))),
            Ok(Outcome::Terminal(message)) => Err(SyncError::Terminal(guest_error(message))),
            Err(InvocationError::Deadline) => Err(SyncError::Interrupted(Interruption::Deadline)),
            Err(InvocationError::Interrupted(cause)) => Err(SyncError::Interrupted(cause)),
            Err(InvocationError::Trapped(explanation)) => Err(SyncError::Panicked(explanation)),
        }
    }
}

struct GuestFilter {
    pool: BoundedPool,
    watch: Arc<str>,
}

#[async_trait]
impl Filter for GuestFilter {
    fn mailbox_account(&self) -> MailboxAccount {
        self.pool.new_mailbox_account()
    }

    async fn keys(&self, change: &Change) -> Result<Vec<Key>, BoxError> {
        let watch = self.watch.clone();
        let change = match change {
            Change::Added(object) => filter::Change::Added(object.to_json().into()),
            Change::Updated { old, new } => {
                filter::Change::Updated((old.to_json().into(), new.to_json().into()))
            }
            Change::Deleted(object) => filter::Change::Deleted(object.to_json().into()),
        };
        let change = Arc::new(change);
        let keys = self.pool.call(
            || Export::Filter,
            move |instance| {
                Box::pin(async move {
                    exported(&instance.exports.filter)?
                        .call_filter(&mut instance.store, call_handle(), &watch, &change)
                        .await
                })
            },
        );
        let keys = keys.await?.map_err(guest_error)?;
        Ok(keys
            .iter()
            .map(|key| key.checked())
            .collect::<Result<_, _>>()?)
    }
}

struct GuestIndexer {
    pool: BoundedPool,
    watch: Arc<str>,
    index: Arc<str>,
}

#[async_trait]
impl Indexer for GuestIndexer {
    fn mailbox_account(&self) -> MailboxAccount {
        self.pool.new_mailbox_account()
    }

    fn allows_log_line(&self, message: &'static str, details: &str) -> bool {
        self.pool.quota().allows_host_line(message, details)
    }

    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError> {
        let (watch, index, object) = (self.watch.clone(), self.index.clone(), object.clone());
        let values = self.pool.call(
            || Export::Indexer,
            move |instance| {
                Box::pin(async move {
                    let json = object.to_json().into_owned();
                    exported(&instance.exports.indexer)?
                        .call_index(&mut instance.store, call_handle(), &watch, &index, &json)
                        .await
                })
            },
        );
        let values = values.await?.map_err(guest_error)?;
        if values.len() > self.pool.quota().limits().count(Limit::IndexValues) {
            return Err(self.pool.quota().hit(Limit::IndexValues).into());
        }
        if values
            .iter()
            .any(|value| value.len() > MAX_INDEX_VALUE_BYTES)
        {
            return Err(format!(
                "the indexer returned a value of more than {MAX_INDEX_VALUE_BYTES} bytes"
            )
            .into());
        }
        Ok(values)
    }
}

#[derive(Clone)]
struct GuestCheckers {
    pool: Arc<BoundedPool>,
}

struct GuestChecker {
    checkers: GuestCheckers,
    namespace: Arc<str>,
    owner: Arc<str>,
}

#[derive(Clone, Copy)]
enum CheckerFunction {
    Applies,
    Check,
}

impl GuestChecker {
    async fn call(&self, function: CheckerFunction) -> Result<bool, BoxError> {
        let (namespace, owner) = (self.namespace.clone(), self.owner.clone());
        let answer = self.checkers.pool.call(
            || Export::Checker,
            move |instance| {
                Box::pin(async move {
                    let checker = exported(&instance.exports.checker)?;
                    match function {
                        CheckerFunction::Applies => {
                            checker
                                .call_applies(
                                    &mut instance.store,
                                    call_handle(),
                                    &namespace,
                                    &owner,
                                )
                                .await
                        }
                        CheckerFunction::Check => {
                            checker
                                .call_check(&mut instance.store, call_handle(), &namespace, &owner)
                                .await
                        }
                    }
                })
            },
        );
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
            .call(CheckerFunction::Applies)
            .await?
            .then(|| Arc::new(checker) as _))
    }
}

#[async_trait]
impl Checker for GuestChecker {
    async fn check(&self) -> Result<bool, BoxError> {
        self.call(CheckerFunction::Check).await
    }
}
