//! The controller loop.
//!
//! ```text
//! informer → trigger → queue → worker → Syncer
//!               ↑                         │
//!            readers ←── what it read ────┤
//!            the key's claim ←── what it wrote
//! ```
//!
//! A [`Controller`] owns what belongs to its name: the queue, backoff counts, timers and read sets.
//! Its [`ControllerSpec`] (the syncer, watches and options) can be replaced while it runs.

mod activity;
mod admission;
mod context;
#[doc(hidden)]
pub mod detached;
mod fights;
mod filter;
mod filter_task;
mod key_history;
mod own_writes;
mod readers;
mod regained;
mod replays;
mod retry;
mod spec;
mod subscriptions;
mod syncer;
pub mod testing;
#[cfg(test)]
mod tests;
mod triggers;
mod watch_set;
mod worker;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

pub use activity::{Activity, ActivityReader, KeyQuery};
pub use context::SyncContext;
pub use fights::Writers;
pub use filter::{Filter, FilterFuncs};
use futures::future::OptionFuture;
pub use key_history::{Access, OutcomeKind};
pub use own_writes::{PendingWrite, WriteOutcome};
use parking_lot::Mutex;
pub use spec::{ControllerSpec, DEFAULT_HOT_LOOP_THRESHOLD, Trigger, Watch};
pub use syncer::{Action, SyncError, Syncer};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use self::{
    fights::Fights,
    key_history::KeyHistories,
    own_writes::{HotLoops, UncachedWrites},
    readers::Readers,
    replays::Replays,
    watch_set::WatchSet,
};
use crate::{
    Key,
    cache::Started,
    gate::Gate,
    metrics::{ControllerMetrics, Metrics},
    queue::Queue,
    shards::{Shards, Snapshot},
    startup::{PrepareError, wait_for_caches},
    supervisor::RunContext,
    task,
};

/// Why a controller cannot be made or run.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ControllerError {
    /// The controller's spec is not valid.
    #[error("controller {name}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The controller.
        name: String,
        /// What is wrong.
        problem: &'static str,
    },
    /// The controller has been run before.
    #[error("controller {0} has already been run")]
    AlreadyRun(String),
    /// The controller's caches did not sync in time.
    #[error("controller {name}: {cause}")]
    #[non_exhaustive]
    Caches {
        /// The controller.
        name: String,
        /// Which caches.
        cause: PrepareError,
    },
}

/// A named queue and the workers that drain it. Clones share one controller.
#[derive(Clone)]
pub struct Controller(Arc<Shared>);

struct Shared {
    name: String,
    spec: watch::Sender<Arc<ControllerSpec>>,
    queue: Queue,
    readers: Arc<Mutex<Readers>>,
    lagging: Mutex<UncachedWrites>,
    hot_loops: Mutex<HotLoops>,
    fights: Mutex<Fights>,
    histories: Mutex<KeyHistories>,
    watch_set: Mutex<Option<Arc<WatchSet>>>,
    replays: Replays,
    metrics: ControllerMetrics,
    has_run: AtomicBool,
    paused: AtomicBool,
}

impl Controller {
    /// A controller whose metrics carry `controller="name"`.
    pub fn new(
        name: &str,
        spec: ControllerSpec,
        metrics: &Metrics,
    ) -> Result<Self, ControllerError> {
        spec.validate(name)?;
        Ok(Self(Arc::new(Shared {
            name: name.into(),
            queue: Queue::new(name, spec.rate_limiter.clone(), metrics),
            readers: Arc::new(Mutex::new(Readers::within(spec.quota.clone()))),
            spec: watch::Sender::new(Arc::new(spec)),
            lagging: Mutex::default(),
            hot_loops: Mutex::default(),
            fights: Mutex::default(),
            histories: Mutex::default(),
            watch_set: Mutex::default(),
            replays: Replays::default(),
            metrics: ControllerMetrics::new(metrics, name),
            has_run: AtomicBool::new(false),
            paused: AtomicBool::new(false),
        })))
    }

    /// Syncs only the keys of `shards`, and writes within their terms instead of the gate's. Call
    /// this before [`Self::run`].
    #[doc(hidden)]
    pub fn set_shards(&self, shards: Shards) {
        self.0.queue.set_shards(shards);
    }

    /// The controller's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The controller's queue.
    pub fn queue(&self) -> &Queue {
        &self.0.queue
    }

    /// Switches to `spec`, whose caches should have synced, and queues every known key at low
    /// priority. A sync in flight ends on the old spec before its key starts on the new one.
    pub fn replace(&self, spec: ControllerSpec) -> Result<(), ControllerError> {
        spec.validate(self.name())?;
        let _swap = self.0.replays.begin_swap();
        self.0.queue.set_limiter(spec.rate_limiter.clone());
        self.0.readers.lock().set_quota(spec.quota.clone());
        let spec = Arc::new(spec);
        let mut current = self.0.watch_set.lock();
        let replaced = self.0.spec.send_replace(spec.clone());
        self.0.lagging.lock().follow_swap(&replaced, &spec);
        let Some(watch_set) = &mut *current else {
            return Ok(());
        };
        // The new watches are connected before the old ones go, so no change is missed.
        let old = std::mem::replace(watch_set, self.0.connect(spec));
        watch_set.take_over_from(old);
        let watch_set = watch_set.clone();
        // Release the lock first: it keeps syncs from starting, and queueing a large cache is slow.
        drop(current);
        watch_set.queue_all_known("swap");
        Ok(())
    }

    /// Queues every known key, and shows the filters every object again, as after a restart.
    #[doc(hidden)]
    pub fn start_over(&self) {
        if let Some(watch_set) = self.0.watch_set() {
            watch_set.queue_all_known("restart");
        }
    }

    /// A paused controller takes no keys. Syncs in flight finish, and triggers go on queueing.
    pub fn set_paused(&self, paused: bool) {
        self.0.paused.store(paused, Ordering::SeqCst);
        // Workers read the flag whenever the spec's channel signals a change.
        self.0.spec.send_modify(|_| {});
    }

    pub(crate) fn spec(&self) -> Arc<ControllerSpec> {
        self.0.spec.borrow().clone()
    }

    /// Starts its informers, waits for them, and syncs keys whenever the gate of `cx` is open. Once
    /// `cx` stops it takes no more keys, and returns when the syncs in flight have ended.
    pub async fn run(&self, cx: RunContext) -> Result<(), ControllerError> {
        self.run_prepared(cx, Vec::new()).await
    }

    /// Drops `prepared` once the controller holds its own informers, so that a swap can stop them.
    pub(crate) async fn run_prepared(
        &self,
        cx: RunContext,
        prepared: Vec<Started>,
    ) -> Result<(), ControllerError> {
        let shards = self.0.queue.shards();
        let (mut shard_changes, mut held) = (
            shards.map(Shards::changes),
            shards.map(Shards::held).unwrap_or_default(),
        );
        let Some(_connected) = self.connect_and_sync(&cx).await? else {
            return Ok(());
        };
        drop(prepared);
        let mut specs = self.0.spec.subscribe();
        let pending_releases = TaskTracker::new();
        let mut workers = Vec::new();
        let leadership = shards.map_or_else(|| cx.gate().clone(), |_| Gate::always_open());
        let mut term = leadership.term();
        // Workers get a gate of their own, which opens once a term's keys are queued. Otherwise
        // they would sync the first keys twice.
        let gate = Gate::closed();
        term.iter().for_each(|term| gate.admit(term.clone()));
        loop {
            let wanted = specs.borrow_and_update().workers;
            self.0
                .metrics
                .max_workers
                .set(wanted.try_into().unwrap_or(i64::MAX));
            while workers.len() < wanted {
                workers.push(task::spawn(worker::run(
                    self.0.clone(),
                    workers.len(),
                    cx.clone(),
                    gate.clone(),
                    pending_releases.clone(),
                )));
            }
            let next_term = async {
                if let Some(term) = &term {
                    term.ended().await;
                }
                leadership.opened().await
            };
            tokio::select! {
                biased;
                () = cx.stopping() => break,
                _ = specs.changed() => {}
                next = next_term => {
                    self.0.watch_set().inspect(|watch_set| watch_set.queue_all_known("elected"));
                    gate.admit(next.clone());
                    term = Some(next);
                }
                Some(_) = OptionFuture::from(shard_changes.as_mut().map(watch::Receiver::changed)) => {
                    self.0.follow_shards(&mut held);
                }
                request = self.0.replays.next_request() => self.0.replays.confirm(request),
            }
        }
        self.0.replays.stop();
        futures::future::join_all(workers).await;
        pending_releases.close();
        pending_releases.wait().await;
        Ok(())
    }

    /// Returns `None` if a stop came before the caches had synced.
    async fn connect_and_sync(
        &self,
        cx: &RunContext,
    ) -> Result<Option<Connected>, ControllerError> {
        if self.0.has_run.swap(true, Ordering::SeqCst) {
            return Err(ControllerError::AlreadyRun(self.name().into()));
        }
        let connected = Connected(self.0.clone());
        {
            let mut watch_set = self.0.watch_set.lock();
            watch_set
                .insert(self.0.connect(self.spec()))
                .queue_initial();
        }
        let mut specs = self.0.spec.subscribe();
        loop {
            let spec = specs.borrow_and_update().clone();
            let caches = spec.awaited_caches();
            let waited = tokio::select! {
                biased;
                // The informers of a replaced spec stop, and would never sync.
                _ = specs.changed() => continue,
                waited = wait_for_caches(&caches, spec.cache_sync_timeout, cx) => waited,
            };
            return match waited {
                Ok(()) => Ok(Some(connected)),
                Err(PrepareError::Stopped) => Ok(None),
                Err(cause) => Err(ControllerError::Caches {
                    name: self.name().into(),
                    cause,
                }),
            };
        }
    }
}

/// Keeps a controller's informers and triggers running.
struct Connected(Arc<Shared>);

impl Drop for Connected {
    fn drop(&mut self) {
        self.0.watch_set.lock().take();
        self.0.replays.stop();
        self.0.metrics.max_workers.set(0);
    }
}

impl Shared {
    fn connect(&self, spec: Arc<ControllerSpec>) -> Arc<WatchSet> {
        let _span = tracing::error_span!("watch", controller = self.name).entered();
        WatchSet::connect(spec, self.queue.clone(), self.readers.clone())
    }

    /// `held` is what the queue last knew to be held.
    fn follow_shards(&self, held: &mut Snapshot) {
        let Some(shards) = self.queue.shards() else {
            return;
        };
        let before = std::mem::replace(held, shards.held());
        self.queue.follow_shards();
        if !before.without(held).is_empty() {
            let keys = self.readers.lock().keys();
            keys.iter().for_each(|key| self.forget_if_foreign(key));
        }
        let gained = held.without(&before);
        if let Some(watch_set) = self.watch_set().filter(|_| !gained.is_empty()) {
            watch_set.queue_gained(&gained);
        }
    }

    /// Drops what is known of a key that another replica syncs from now on.
    fn forget_if_foreign(&self, key: &Key) {
        if self.queue.is_foreign(key) {
            self.queue.succeeded(key);
            self.fights.lock().forget(key);
            self.readers.lock().forget(key, false);
        }
    }

    fn watch_set(&self) -> Option<Arc<WatchSet>> {
        self.watch_set.lock().clone()
    }
}
