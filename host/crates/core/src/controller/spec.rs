//! The replaceable part of a controller.

use std::{sync::Arc, time::Duration};

use super::{ControllerError, Filter, Syncer, Writers};
use crate::{
    Key, ResourceType,
    cache::{Cache, Started},
    event::{LogRecorder, Recorder},
    guest::limits::{Limit, Quota},
    queue::{DefaultLimiter, RateLimiter},
};

/// The default of [`ControllerSpec::hot_loop_threshold`].
#[doc(hidden)]
pub const DEFAULT_HOT_LOOP_THRESHOLD: u32 = 20;

/// Which keys a change queues.
#[derive(Clone)]
#[non_exhaustive]
pub enum Trigger {
    /// The object's own key.
    OwnKey,
    /// The key of the object's controlling owner, if that is of this kind.
    Owner(ResourceType),
    /// The singleton.
    Singleton,
    /// Every key whose last sync read the object through its [`SyncContext`](super::SyncContext),
    /// found it absent, or listed a set that it enters, leaves or changes in.
    Readers,
    /// Whatever a filter returns.
    Filter(Arc<dyn Filter>),
}

/// A cache, and what its changes queue. Without a trigger it only fills the cache.
#[derive(Clone)]
#[must_use]
pub struct Watch {
    pub(super) cache: Cache,
    pub(super) triggers: Vec<Trigger>,
    pub(super) only_generation_changes: bool,
    skip_sync: bool,
}

impl Watch {
    /// Watches a [`Cache`], or an informer.
    pub fn new(cache: impl Into<Cache>) -> Self {
        Self {
            cache: cache.into(),
            triggers: Vec::new(),
            only_generation_changes: false,
            skip_sync: false,
        }
    }

    /// Adds a trigger.
    pub fn trigger(mut self, trigger: Trigger) -> Self {
        self.triggers.push(trigger);
        self
    }

    /// Adds a filter as a trigger.
    pub fn filter(self, filter: impl Filter + 'static) -> Self {
        self.trigger(Trigger::Filter(Arc::new(filter)))
    }

    /// Lets syncs start before this cache has its first list.
    pub fn skip_sync(self) -> Self {
        Self {
            skip_sync: true,
            ..self
        }
    }

    /// Updates that leave `metadata.generation` unchanged trigger nothing but readers. Kinds that
    /// have no generation are not affected, and nor are changes that a relist finds.
    pub fn only_generation_changes(self) -> Self {
        Self {
            only_generation_changes: true,
            ..self
        }
    }

    pub(super) fn has_readers(&self) -> bool {
        self.triggers
            .iter()
            .any(|trigger| matches!(trigger, Trigger::Readers))
    }

    pub(super) fn queues_own_key(&self) -> bool {
        self.triggers
            .iter()
            .any(|trigger| matches!(trigger, Trigger::OwnKey))
    }
}

/// A syncer, its watches and its options.
#[derive(Clone)]
#[must_use]
pub struct ControllerSpec {
    pub(super) syncer: Arc<dyn Syncer>,
    pub(super) workers: usize,
    pub(super) watches: Vec<Watch>,
    pub(super) initial_keys: Vec<Key>,
    pub(super) max_retries: Option<u32>,
    pub(super) rate_limiter: Arc<dyn RateLimiter>,
    pub(super) recorder: Arc<dyn Recorder>,
    pub(super) resync: Option<Duration>,
    pub(super) sync_timeout: Duration,
    pub(super) cache_sync_timeout: Duration,
    pub(super) own_writes_timeout: Duration,
    pub(super) hot_loop_threshold: u32,
    pub(super) quota: Option<Arc<Quota>>,
    pub(super) writers: Writers,
    pub(super) revision: Option<Arc<str>>,
}

impl ControllerSpec {
    /// One worker, no watches, and the defaults that the setters name.
    pub fn new(syncer: impl Syncer + 'static) -> Self {
        Self {
            syncer: Arc::new(syncer),
            workers: 1,
            watches: Vec::new(),
            initial_keys: Vec::new(),
            max_retries: None,
            rate_limiter: Arc::new(DefaultLimiter::default()),
            recorder: Arc::new(LogRecorder),
            resync: None,
            sync_timeout: Duration::from_secs(60),
            cache_sync_timeout: Duration::from_secs(60),
            own_writes_timeout: Duration::from_secs(10),
            hot_loop_threshold: DEFAULT_HOT_LOOP_THRESHOLD,
            quota: None,
            writers: Writers::default(),
            revision: None,
        }
    }

    /// How many keys are synced at once. Zero is refused.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Adds a watch.
    pub fn watch(mut self, watch: Watch) -> Self {
        self.watches.push(watch);
        self
    }

    /// Queues `key` at the start, after a swap, on gaining leadership and at each resync.
    pub fn initial_key(mut self, key: Key) -> Self {
        self.initial_keys.push(key);
        self
    }

    /// Drops a key after `retries + 1` attempts. By default retries never end.
    pub fn max_retries(self, retries: u32) -> Self {
        Self {
            max_retries: Some(retries),
            ..self
        }
    }

    /// Replaces the [`DefaultLimiter`].
    pub fn rate_limiter(self, limiter: impl RateLimiter + 'static) -> Self {
        Self {
            rate_limiter: Arc::new(limiter),
            ..self
        }
    }

    /// Where its events go. By default, to the log.
    pub fn recorder(self, recorder: Arc<dyn Recorder>) -> Self {
        Self { recorder, ..self }
    }

    /// Replays the cache through the triggers, as updates, this often. At least 1 s; off by
    /// default.
    pub fn resync(self, period: Duration) -> Self {
        Self {
            resync: Some(period),
            ..self
        }
    }

    /// The deadline of one sync; 1 min by default.
    pub fn sync_timeout(self, sync_timeout: Duration) -> Self {
        Self {
            sync_timeout,
            ..self
        }
    }

    /// Applies a component's sync deadline, and its limits on keys, timers and reads.
    #[doc(hidden)]
    pub fn quota(self, quota: Arc<Quota>) -> Self {
        Self {
            sync_timeout: quota.limits().duration(Limit::SyncTimeout),
            quota: Some(quota),
            ..self
        }
    }

    /// How long the controller waits for its caches; 1 min by default.
    pub fn cache_sync_timeout(self, cache_sync_timeout: Duration) -> Self {
        Self {
            cache_sync_timeout,
            ..self
        }
    }

    /// How long a key waits for the caches to show its writes, before it reads live; 10 s by
    /// default.
    pub fn own_writes_timeout(self, own_writes_timeout: Duration) -> Self {
        Self {
            own_writes_timeout,
            ..self
        }
    }

    /// A key is throttled once its own writes alone have queued it this many times in a row within
    /// 10 s, or once another writer has reverted its writes as often. Zero is refused.
    pub fn hot_loop_threshold(self, hot_loop_threshold: u32) -> Self {
        Self {
            hot_loop_threshold,
            ..self
        }
    }

    /// Where the name of the other writer in a fight is looked up.
    #[doc(hidden)]
    pub fn writers(self, writers: Writers) -> Self {
        Self { writers, ..self }
    }

    /// The digest of the syncer's code, for the histories of its keys.
    #[doc(hidden)]
    pub fn revision(self, digest: &str) -> Self {
        Self {
            revision: Some(digest.into()),
            ..self
        }
    }

    /// Replaces the syncer by one made from it, to observe or alter it in a test.
    pub fn wrap_syncer<S: Syncer + 'static>(self, wrap: impl FnOnce(Arc<dyn Syncer>) -> S) -> Self {
        Self {
            syncer: Arc::new(wrap(self.syncer)),
            ..self
        }
    }

    /// Starts its informers, which run for as long as the result is kept.
    pub(crate) fn start_informers(&self) -> Vec<Started> {
        self.watches
            .iter()
            .flat_map(|watch| watch.cache.informers())
            .map(|informer| informer.start())
            .collect()
    }

    /// The caches that must have synced before its first sync.
    #[doc(hidden)]
    pub fn awaited_caches(&self) -> Vec<Cache> {
        self.watches
            .iter()
            .filter(|watch| !watch.skip_sync)
            .map(|watch| watch.cache.clone())
            .collect()
    }

    /// Whether a line about one key or object is within the quota's log rate.
    pub(super) fn allows_log_line(&self, message: &'static str, details: &str) -> bool {
        (self.quota.as_ref()).is_none_or(|quota| quota.allows_host_line(message, details))
    }

    pub(super) fn has_readers(&self) -> bool {
        self.watches.iter().any(Watch::has_readers)
    }

    /// The kinds that have the own-key trigger, or none if no key can have a read set.
    pub(super) fn tied_kinds(&self) -> Vec<ResourceType> {
        let own =
            (self.watches.iter()).filter(|watch| watch.queues_own_key() && self.has_readers());
        let informers = own.flat_map(|watch| watch.cache.informers().first());
        informers
            .map(|informer| informer.target().resource.clone())
            .collect()
    }

    /// Whether no watch that could queue `key` as an object's own holds such an object.
    pub(super) fn lacks_object(&self, key: &Key) -> bool {
        let may_own = |watch: &&Watch| {
            watch
                .triggers
                .iter()
                .any(|trigger| matches!(trigger, Trigger::OwnKey | Trigger::Filter(_)))
        };
        self.watches
            .iter()
            .filter(may_own)
            .all(|watch| watch.cache.get(key).is_none())
    }

    pub(super) fn validate(&self, name: &str) -> Result<(), ControllerError> {
        let problem = if self.workers == 0 {
            "it needs at least one worker"
        } else if self
            .watches
            .iter()
            .any(|watch| watch.skip_sync && watch.triggers.is_empty())
        {
            "a watch that is not awaited needs a trigger"
        } else if self
            .resync
            .is_some_and(|period| period < Duration::from_secs(1))
        {
            "the resync period is at least 1 s"
        } else if self.sync_timeout.is_zero() {
            "the sync timeout must not be zero"
        } else if self.hot_loop_threshold == 0 {
            "the hot loop threshold is at least 1"
        } else {
            return Ok(());
        };
        Err(ControllerError::Invalid {
            name: name.into(),
            problem,
        })
    }
}
