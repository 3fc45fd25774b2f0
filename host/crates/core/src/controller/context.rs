//! What one sync can see, and the record of what it read and wrote.

use std::{any::Any, collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Action, ControllerSpec, PendingWrite, Shared, Watch,
    admission::KeyAdmission,
    fights::Edits,
    key_history::{Access, Accesses},
    own_writes::Writes,
    readers::{Read, Subject},
};
use crate::{
    Key, ResourceType,
    cache::{Cache, Object, Query},
    event::Recorder,
    gate::Permit,
    guest::imports::ApiError,
    guest::limits::Exceeded,
    queue::{Cause, Queue},
    watchdog::{Guard, WatchdogError, Watchdogs},
};

tokio::task_local! {
    static CURRENT: SyncContext;
}

/// One sync of one key. Clones share it.
#[derive(Clone)]
pub struct SyncContext(Arc<Inner>);

struct Inner {
    controller: Arc<Shared>,
    spec: Arc<ControllerSpec>,
    key: Key,
    cause: Cause,
    permit: Permit,
    stop: CancellationToken,
    /// Kinds whose caches do not show this key's earlier writes yet.
    lagging: Vec<ResourceType>,
    effects: Mutex<SyncEffects>,
    attachment: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Default)]
pub(super) struct SyncEffects {
    pub(super) reads: HashSet<Read>,
    pub(super) own_object_gone: bool,
    pub(super) writes: Writes,
    /// Empty unless the key writes often.
    pub(super) edits: Edits,
    /// For the key's history.
    pub(super) listed_reads: Accesses,
    pub(super) listed_writes: Accesses,
    pub(super) refused_key: Option<Exceeded>,
    pub(super) requeue_reason: String,
    cluster_failed: bool,
    had_unavailable_read: bool,
    /// The latest call got no answer, a 502 or a 503.
    pub(super) server_is_down: bool,
}

impl SyncContext {
    pub(super) fn new(
        controller: Arc<Shared>,
        key: Key,
        cause: Cause,
        permit: impl FnOnce(&ControllerSpec) -> Permit,
        stop: CancellationToken,
        attachment: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        let spec = controller.spec.borrow().clone();
        let lagging = controller.lagging.lock().kinds_behind(&key);
        controller.readers.lock().begin_sync(&key);
        Self(Arc::new(Inner {
            permit: permit(&spec),
            controller,
            spec,
            key,
            cause,
            stop,
            lagging,
            effects: Mutex::default(),
            attachment,
        }))
    }

    /// The sync that the calling task is running, if any.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub(super) async fn scope<T>(&self, future: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), future).await
    }

    /// The controller's name.
    pub fn controller(&self) -> &str {
        &self.0.controller.name
    }

    /// What is to be synced.
    pub fn key(&self) -> &Key {
        &self.0.key
    }

    /// The first of the causes for which the key was queued.
    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    /// The controller's queue.
    pub fn queue(&self) -> &Queue {
        &self.0.controller.queue
    }

    /// Whether the controller's [quota](ControllerSpec::quota) lets this sync queue `key`, at once
    /// or `delayed`. After a refusal the sync counts as failed, so that its retry can queue `key`
    /// again.
    #[doc(hidden)]
    pub fn admit(&self, key: &Key, delayed: bool) -> Result<(), Exceeded> {
        let Some(quota) = &self.0.spec.quota else {
            return Ok(());
        };
        let admission = KeyAdmission {
            quota,
            queue: self.queue(),
            readers: &self.0.controller.readers,
        };
        admission
            .admit(key, delayed)
            .inspect_err(|exceeded| self.effects().refused_key = Some(*exceeded))
    }

    /// The shard of `key`, if another replica holds that shard, so that this one cannot queue `key`.
    pub(crate) fn foreign_shard(&self, key: &Key) -> Option<u32> {
        self.queue()
            .shards()?
            .foreign_shard(key)
            .filter(|_| key != self.key())
    }

    pub(crate) fn count_foreign_key(&self) {
        self.0.controller.metrics.foreign_keys.inc();
    }

    /// [`Action::Requeue`], with a `reason` for the log and for `/status`.
    pub fn requeue(&self, reason: &str) -> Action {
        self.effects().requeue_reason = reason.into();
        Action::Requeue
    }

    /// The reason that was given to [`Self::requeue`].
    #[doc(hidden)]
    pub fn requeue_reason(&self) -> String {
        self.effects().requeue_reason.clone()
    }

    /// What the caller of a [detached](super::detached) sync has attached.
    #[doc(hidden)]
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.0.attachment.as_deref()?.downcast_ref()
    }

    /// Adds a read to the key's history.
    #[doc(hidden)]
    pub fn list_read(&self, read: impl FnOnce() -> Access) {
        self.effects().listed_reads.add(read);
    }

    /// Adds a write to the key's history.
    #[doc(hidden)]
    pub fn list_write(&self, write: impl FnOnce() -> Access) {
        self.effects().listed_writes.add(write);
    }

    /// The controller's recorder.
    pub fn recorder(&self) -> &Arc<dyn Recorder> {
        &self.0.spec.recorder
    }

    /// This sync's right to write, and its deadline.
    pub fn permit(&self) -> &Permit {
        &self.0.permit
    }

    /// Whether the process is stopping, so that a long sync should finish early.
    pub fn should_stop(&self) -> bool {
        self.0.stop.is_cancelled()
    }

    /// Reads one cached object, and subscribes this key to it if the watch triggers its readers.
    pub fn get(&self, cache: &Cache, key: &Key) -> Option<Arc<Object>> {
        let is_own = key == self.key() && self.watches_of(cache).any(Watch::queues_own_key);
        if !is_own {
            self.note_read(cache, || Subject::Object(key.clone()));
        }
        let object = cache.get(key);
        self.list_read(|| Access {
            verb: "cached get",
            resource: cache.shared_name().clone(),
            key: key.clone(),
            note: object.is_none().then(|| "absent".into()),
        });
        if is_own {
            // A key may have an object in more than one watch.
            let mut own_watches = self
                .0
                .spec
                .watches
                .iter()
                .filter(|watch| watch.queues_own_key());
            let gone = object.is_none()
                && !self.must_read_live(cache)
                && own_watches.all(|watch| watch.cache.get(key).is_none());
            self.effects().own_object_gone = gone;
        }
        object
    }

    /// Lists cached objects, and subscribes this key to that set if the watch triggers its readers.
    pub async fn list(&self, cache: &Cache, query: &Query) -> Result<Vec<Arc<Object>>, ApiError> {
        self.note_read(cache, || Subject::of(query));
        self.list_read(|| Access {
            verb: "cached list",
            resource: cache.shared_name().clone(),
            key: Key::new(query.namespace.as_deref().unwrap_or_default(), ""),
            note: match &query.index {
                Some((index, value)) => Some(format!("index {index}={value}").into()),
                None => (!query.labels.is_empty()).then(|| query.labels.to_string().into()),
            },
        });
        cache.list(query).await
    }

    /// Whether `cache` may still lack one of this key's earlier writes, although it was waited for.
    pub fn must_read_live(&self, cache: &Cache) -> bool {
        let lags = |resource: &ResourceType| {
            self.0
                .lagging
                .iter()
                .any(|kind| kind.same_objects(resource))
        };
        cache
            .informers()
            .iter()
            .any(|informer| lags(&informer.target().resource))
    }

    /// Awaits a call to the API server, and notes for [`Self::cluster_failed`] how it went.
    #[doc(hidden)]
    pub async fn call_cluster<T>(
        &self,
        call: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        /// Also runs when the sync is dropped in the middle of the call.
        struct Stopwatch<'a>(&'a SyncContext, Instant);
        impl Drop for Stopwatch<'_> {
            fn drop(&mut self) {
                self.0.effects().cluster_failed |=
                    self.1.elapsed() >= self.0.spec().sync_timeout / 2;
            }
        }

        let _stopwatch = Stopwatch(self, Instant::now());
        let result = call.await;
        let error = result.as_ref().err();
        let is_unreachable = error.is_some_and(|error| error.reason == ApiError::UNREACHABLE);
        let code = error.map(|error| error.code);
        {
            let mut effects = self.effects();
            effects.cluster_failed |= is_unreachable || matches!(code, Some(401 | 429 | 500..));
            effects.server_is_down = is_unreachable || matches!(code, Some(502 | 503));
        }
        result
    }

    /// Whether the cluster failed during this sync: a call got a 5xx, a 401, a 429 or no answer, or
    /// took half of the sync's time.
    #[doc(hidden)]
    pub fn cluster_failed(&self) -> bool {
        self.effects().cluster_failed
    }

    /// Notes that a cached read has failed on a forbidden namespace or an incomplete cache.
    #[doc(hidden)]
    pub fn note_unavailable_read(&self) {
        self.effects().had_unavailable_read = true;
    }

    /// Whether a cached read of this sync has failed on a forbidden namespace or incomplete cache.
    #[doc(hidden)]
    pub fn had_unavailable_read(&self) -> bool {
        self.effects().had_unavailable_read
    }

    /// Announces a write, so that this key's next sync waits until the caches show it.
    pub fn begin_write(&self, resource: &ResourceType, key: &Key) -> PendingWrite {
        PendingWrite::begin(self.clone(), resource, key)
    }

    /// Guards the rest of this sync, as [`Watchdogs::guard`] does. A refused key is synced again
    /// after the watchdog's interval, however this sync ends, so its work resumes when the check
    /// passes.
    pub async fn guard(
        &self,
        watchdogs: &Watchdogs,
        namespace: &str,
        owner: &str,
        work: &str,
    ) -> Result<Guard, WatchdogError> {
        watchdogs
            .guard(namespace, owner, work, self.permit())
            .await
            .inspect_err(|error| {
                if !matches!(
                    error,
                    WatchdogError::NameTooLong(_) | WatchdogError::Interrupted(_)
                ) {
                    self.queue()
                        .add_after(self.key().clone(), watchdogs.interval());
                }
            })
    }

    pub(super) fn lacks_own_object(&self) -> bool {
        self.0.lagging.is_empty() && self.0.spec.lacks_object(self.key())
    }

    /// Whether there are watches with the own-key trigger, and none holds this key's object.
    pub(super) fn is_missing_from_own_watches(&self) -> bool {
        let own_watches = || {
            self.0
                .spec
                .watches
                .iter()
                .filter(|watch| watch.queues_own_key())
        };
        let lacks = |cache: &Cache| !self.must_read_live(cache) && cache.get(self.key()).is_none();
        own_watches().next().is_some() && own_watches().all(|watch| lacks(&watch.cache))
    }

    pub(super) fn has_lagging_cache(&self) -> bool {
        !self.0.lagging.is_empty()
    }

    pub(super) fn writes_often(&self) -> bool {
        self.0.controller.fights.lock().writes_often(self.key())
    }

    /// One cache may be watched more than once, with different triggers.
    fn watches_of(&self, cache: &Cache) -> impl Iterator<Item = &Watch> {
        self.0
            .spec
            .watches
            .iter()
            .filter(|watch| watch.cache.name() == cache.name())
    }

    /// Call this before reading, so that no change is missed between the read and the subscription.
    fn note_read(&self, cache: &Cache, subject: impl FnOnce() -> Subject) {
        if self.watches_of(cache).any(Watch::has_readers) {
            let read = Read {
                watch: cache.shared_name().clone(),
                subject: subject(),
            };
            let read = self.0.controller.readers.lock().add(self.key(), read);
            self.effects().reads.insert(read);
        }
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.controller
    }

    pub(super) fn spec(&self) -> &Arc<ControllerSpec> {
        &self.0.spec
    }

    pub(super) fn effects(&self) -> parking_lot::MutexGuard<'_, SyncEffects> {
        self.0.effects.lock()
    }
}
