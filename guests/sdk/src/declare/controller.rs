//! Declaring a controller and its watchdog.

use std::{cell::Cell, time::Duration};

use serde::Serialize;

use super::watch::{Trigger, WatchSpec};
use crate::{
    Action, Context, Error, Key, Object, Permission, Result, Typed, Verb, Watch, context::millis,
};

type SyncFn = Box<dyn Fn(&Context, &Key) -> Result<Action>>;
type CheckFn = Box<dyn Fn(&Context, &str, &str) -> Result<bool>>;

/// A work queue, the watches that add keys to the queue, and the sync that handles each key.
///
/// [`manages`](Self::manages), [`owns`](Self::owns) and [`reads`](Self::reads) reuse an earlier
/// watch of the same type, unless that watch was [renamed](Watch::alias). To narrow what they
/// watch, call [`watch`](Self::watch) first.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
#[must_use]
pub struct Controller {
    pub(crate) name: String,
    workers: u32,
    pub(crate) watches: Vec<WatchSpec>,
    initial_keys: Vec<Key>,
    max_retries: Option<u32>,
    resync_ms: Option<u64>,
    backoff: Option<Backoff>,
    watchdog: Option<Watchdog>,
    #[serde(skip)]
    pub(super) permissions: Vec<Permission>,
    #[serde(skip)]
    pub(super) mistake: Option<&'static str>,
    #[serde(skip)]
    pub(crate) sync: SyncFn,
    /// Whether this instance has warned that `blockOwnerDeletion` is forbidden.
    #[serde(skip)]
    pub(crate) warned_of_blocking: Cell<bool>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Backoff {
    base_ms: u64,
    max_ms: u64,
}

impl Controller {
    /// A controller that calls `sync` for each queued key. The queue survives a swap, as long as
    /// the controller keeps its name.
    pub fn new(name: &str, sync: impl Fn(&Context, &Key) -> Result<Action> + 'static) -> Self {
        Self {
            name: name.into(),
            workers: 1,
            watches: vec![],
            initial_keys: vec![],
            max_retries: None,
            resync_ms: None,
            backoff: None,
            watchdog: None,
            permissions: vec![],
            mistake: None,
            sync: Box::new(sync),
            warned_of_blocking: Cell::new(false),
        }
    }

    /// A controller that calls `sync` with each cached object of `watch`. Objects that no longer
    /// exist are not synced.
    pub fn for_each<T: Object>(
        name: &str,
        watch: Watch<T>,
        sync: impl Fn(&Context, T) -> Result<Action> + 'static,
    ) -> Self {
        let source = watch.spec.name.clone();
        Self::new(name, move |cx, key| {
            cx.cache_named(&source)
                .get(key)?
                .map_or(Ok(Action::Done), |object| sync(cx, object))
        })
        .watch(watch.triggers_own_key())
    }

    /// Holds the name, watches and permissions of a webhook or a conversion. It is never synced.
    pub(super) fn scope(name: &str) -> Self {
        Self::new(name, |_, _| Err(Error::new("this is no controller")))
    }

    /// Adds a watch.
    pub fn watch<T>(mut self, watch: Watch<T>) -> Self {
        if self
            .watches
            .iter()
            .any(|known| known.name == watch.spec.name)
        {
            self.mistake = Some(
                "has two watches of one name; merge them, or tell them apart with `Watch::alias`",
            );
        }
        self.watches.push(watch.spec);
        self
    }

    fn trigger(mut self, mut watch: WatchSpec, trigger: Trigger) -> Self {
        match self
            .watches
            .iter_mut()
            .find(|known| known.name == watch.name)
        {
            Some(earlier) => earlier.trigger(trigger),
            None => {
                watch.trigger(trigger);
                self.watches.push(watch);
            }
        }
        self
    }

    /// Makes `T` the main kind: a change to a `T` queues that object's key.
    pub fn manages<T: Typed>(self) -> Self {
        self.trigger(Watch::<T>::all().spec, Trigger::OwnKey)
    }

    /// A change to a `T` queues its controlling owner of the main kind. Allows creating, changing
    /// and deleting a `T`.
    pub fn owns<T: Typed>(self) -> Self {
        self.owns_with::<T>([Verb::Create, Verb::Update, Verb::Patch, Verb::Delete])
    }

    /// Like [`Self::owns`], but allows only these calls on a `T`.
    pub fn owns_with<T: Typed>(self, verbs: impl Into<Vec<Verb>>) -> Self {
        let Some(main) = self
            .watches
            .iter()
            .find(|watch| watch.triggers.contains(&Trigger::OwnKey))
        else {
            return Self {
                mistake: Some("calls `owns` before it has a main kind; call `manages` first"),
                ..self
            };
        };
        let owner = Trigger::Owner(main.resource.clone());
        let controller = self.trigger(Watch::<T>::all().spec, owner);
        match verbs.into() {
            verbs if verbs.is_empty() => controller,
            verbs => controller.may::<T>(verbs),
        }
    }

    /// A change to a `T` queues every key whose last sync read or listed that object, or found it
    /// absent.
    pub fn reads<T: Typed>(self) -> Self {
        self.trigger(Watch::<T>::all().spec, Trigger::Readers)
    }

    /// Allows these calls on a `T`.
    pub fn may<T: Typed>(self, verbs: impl Into<Vec<Verb>>) -> Self {
        self.permit(Permission::on::<T>(verbs))
    }

    /// Allows patching the status of a `T`.
    pub fn writes_status<T: Typed>(self) -> Self {
        self.permit(Permission::on::<T>([Verb::Patch]).subresource("status"))
    }

    /// Adds a [`Permission`], which can be narrowed by name, namespace or subresource.
    pub fn permit(mut self, permission: Permission) -> Self {
        self.permissions.push(permission);
        self
    }

    /// How many keys are synced at once, from 1, the default, to 256.
    pub fn workers(self, workers: u32) -> Self {
        Self { workers, ..self }
    }

    /// Queues a key at the start, after a swap, on gaining leadership and at each resync.
    pub fn initial_key(mut self, key: Key) -> Self {
        self.initial_keys.push(key);
        self
    }

    /// Drops a key after this many retries. By default there is no limit.
    pub fn max_retries(self, retries: u32) -> Self {
        Self {
            max_retries: Some(retries),
            ..self
        }
    }

    /// Runs the triggers for every cached object once in each `period`, which must be at least a
    /// second. Off by default.
    pub fn resync(self, period: Duration) -> Self {
        Self {
            resync_ms: Some(millis(period)),
            ..self
        }
    }

    /// A failing key's delay doubles from `base` to `max`; by default from 5 ms to 1000 s.
    pub fn backoff(self, base: Duration, max: Duration) -> Self {
        Self {
            backoff: Some(Backoff {
                base_ms: millis(base),
                max_ms: millis(max),
            }),
            ..self
        }
    }

    /// Sets the watchdog that [`Context::guard`] asks.
    pub fn watchdog(self, watchdog: Watchdog) -> Self {
        Self {
            watchdog: Some(watchdog),
            ..self
        }
    }

    pub(crate) fn watch_named(&self, name: &str) -> Result<&WatchSpec> {
        let unknown =
            || Error::not_granted(format!("this controller declares no watch named `{name}`"));
        self.watches
            .iter()
            .find(|watch| watch.name == name)
            .ok_or_else(unknown)
    }

    pub(crate) fn watchdog_applies(
        &self,
        cx: &Context,
        namespace: &str,
        owner: &str,
    ) -> Result<bool> {
        let applies = self
            .watchdog
            .as_ref()
            .and_then(|watchdog| watchdog.applies.as_ref());
        applies.map_or(Ok(true), |applies| applies(cx, namespace, owner))
    }

    pub(crate) fn watchdog_check(
        &self,
        cx: &Context,
        namespace: &str,
        owner: &str,
    ) -> Result<bool> {
        match self
            .watchdog
            .as_ref()
            .and_then(|watchdog| watchdog.check.as_ref())
        {
            Some(check) => check(cx, namespace, owner),
            None => Err(Error::new(
                "this controller declares no watchdog with a check of its own",
            )),
        }
    }
}

/// A check that the host repeats for each namespace in which a sync asks for a
/// [guard](Context::guard).
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
#[must_use]
pub struct Watchdog {
    checker: &'static str,
    interval_ms: Option<u64>,
    timeout_ms: Option<u64>,
    idle_timeout_ms: Option<u64>,
    #[serde(skip)]
    check: Option<CheckFn>,
    #[serde(skip)]
    applies: Option<CheckFn>,
}

impl Watchdog {
    /// `check` is given a namespace and an owner, and returns whether work may continue. An error
    /// also stops the work. `check` may read the cache and the cluster, and send HTTP GET and HEAD.
    pub fn new(check: impl Fn(&Context, &str, &str) -> Result<bool> + 'static) -> Self {
        Self {
            checker: "guest",
            check: Some(Box::new(check)),
            ..Self::dns_owner()
        }
    }

    /// Uses the host's built-in check, which follows Gardener: read the DNSRecord `OWNER-owner`,
    /// then look up its TXT record.
    pub fn dns_owner() -> Self {
        let (interval_ms, timeout_ms, idle_timeout_ms) = Default::default();
        Self {
            checker: "dnsOwner",
            interval_ms,
            timeout_ms,
            idle_timeout_ms,
            check: None,
            applies: None,
        }
    }

    /// Skips the check, and lets work continue, wherever `applies` returns false. Only for a
    /// watchdog made with [`Self::new`].
    pub fn applies(self, applies: impl Fn(&Context, &str, &str) -> Result<bool> + 'static) -> Self {
        Self {
            applies: Some(Box::new(applies)),
            ..self
        }
    }

    /// The time between checks; 30 s by default, and at least 100 ms.
    pub fn interval(self, interval: Duration) -> Self {
        Self {
            interval_ms: Some(millis(interval)),
            ..self
        }
    }

    /// How long a check may take; 2 min by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout_ms: Some(millis(timeout)),
            ..self
        }
    }

    /// How long an unused watchdog is kept; 10 min by default.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self {
            idle_timeout_ms: Some(millis(timeout)),
            ..self
        }
    }
}
