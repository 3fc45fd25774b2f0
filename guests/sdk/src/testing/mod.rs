//! Runs a guest's real `setup` and syncs under plain `cargo test`, against objects held in memory.
//!
//! As in the host, a call outside the declared watches, permissions, hosts, checks or metrics
//! fails, only a sync may write, and a sync's cache does not show its own writes. The store keeps
//! UIDs, versions, generations, creation times, preconditions, finalizers and the status
//! subresource.
//!
//! The harness is not a real API server. It does not validate objects, set defaults or collect
//! garbage. It treats strategic patches and applies as merge patches, and only records writes to
//! subresources other than `status`. Triggers do not fire: the test says which key to sync, and
//! [`Harness::filter`] says which keys a change would queue.
//!
//! [`Harness::admit`] and [`Harness::convert`] run webhooks. Neither [`Harness::put`] nor the writes
//! of a sync pass through them.
//!
//! [`Harness::from_recording`] turns a sync that a host has recorded into a test.

#[cfg(test)]
mod harness_tests;
pub(crate) mod host;
mod logs;
mod recording;
mod selector;
mod store;
#[cfg(test)]
mod tests;
mod triggers;
#[cfg(test)]
mod webhook_tests;
mod webhooks;

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use k8s_openapi::{
    api::{authentication::v1::UserInfo, core::v1::ObjectReference},
    jiff::Timestamp,
};
use serde::Serialize;
use serde_json::Value;

use self::{
    host::Host,
    recording::Recording,
    store::Store,
    triggers::{Read, Reads},
};
pub use self::{logs::LogLine, webhooks::Admitted};
use crate::{
    Action, Change, Check, Component, EventType, Key, Kind, Metric, Result, Setup, Typed, Verb,
};
use crate::{http, json};

/// A write that the API server was asked for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Write {
    /// The verb. An apply counts as a patch.
    pub verb: Verb,
    /// Such as `ConfigMap`.
    pub kind: String,
    /// The key of the object, also for a create.
    pub key: Key,
    /// Empty for the object itself.
    pub subresource: String,
    /// The object or the patch; null for a delete.
    pub body: Value,
    /// The options, by their names in the API, such as `fieldManager`.
    pub options: BTreeMap<String, String>,
}

/// An event that a sync recorded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// None for the host's own workload.
    pub subject: Option<ObjectReference>,
    /// Normal or Warning.
    pub type_: EventType,
    /// The reason.
    pub reason: String,
    /// The message.
    pub message: String,
}

/// A report on a health check.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// Why the check fails, or `None` if the check passes.
    pub failure: Option<String>,
    /// How long the report stays valid.
    pub lifetime: Option<Duration>,
}

/// All that one sync did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Synced {
    /// What the sync returned.
    pub outcome: Result<Action>,
    /// The writes in order, including those that the store refused.
    pub writes: Vec<Write>,
    /// The events in order.
    pub events: Vec<Event>,
    /// The keys that the sync queued, each with its delay.
    pub queued: Vec<(Key, Option<Duration>)>,
}

type Interceptor = Box<dyn FnMut(&Write) -> Result<()>>;
type Server = Box<dyn FnMut(&http::Request) -> Result<http::Response>>;

#[derive(Default)]
struct State {
    config: Vec<u8>,
    secrets: HashMap<String, Vec<u8>>,
    now: Timestamp,
    user: UserInfo,
    live: Store,
    cached: Store,
    cache_frozen: bool,
    interceptor: Option<Interceptor>,
    server: Option<Server>,
    recording: Option<Recording>,
    writes: Vec<Write>,
    events: Vec<Event>,
    queued: Vec<(Key, Option<Duration>)>,
    reads: Vec<(String, Read)>,
    requeues: HashMap<(String, Key), u32>,
    reports: HashMap<String, Report>,
    series: HashMap<(String, Vec<String>), f64>,
}

/// A component, and a cluster in memory. The methods panic on a mistake in the test itself.
///
/// The host's namespace is `default`, and the clock stands still until it is
/// [advanced](Self::advance) or [set](Self::set_now).
pub struct Harness {
    component: Component,
    state: RefCell<State>,
    /// By controller.
    reads: HashMap<String, Reads>,
    logs: Vec<LogLine>,
}

impl Harness {
    /// Runs `setup` with no configuration.
    pub fn new(setup: impl FnOnce(&Setup) -> Result<Component>) -> Result<Self> {
        Self::with_config(setup, serde_json::json!({}))
    }

    /// Runs `setup` with this as the operator's `config`.
    pub fn with_config(
        setup: impl FnOnce(&Setup) -> Result<Component>,
        config: impl Serialize,
    ) -> Result<Self> {
        let now = Timestamp::from_second(Timestamp::now().as_second())?;
        let state = State {
            config: json::encode(&config)?,
            now,
            ..State::default()
        };
        Self::start(setup, state)
    }

    /// Runs `setup` as it ran in a recording of the host's, for [`Self::replay`]. The store holds
    /// the objects that the recorded sync read, and the clock shows the recording's time.
    pub fn from_recording(
        setup: impl FnOnce(&Setup) -> Result<Component>,
        recording: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let recording = Recording::parse(recording.as_ref())?;
        let mut state = State {
            config: recording.config.clone().into(),
            now: recording.time,
            ..State::default()
        };
        for object in recording.objects_read() {
            state.live.restore(object);
        }
        state.recording = Some(recording);
        Self::start(setup, state)
    }

    /// Runs the recorded sync again. Each call gets its recorded reply, and the store answers a
    /// call that the recording lacks. Random bytes and [`std::time`] are this machine's own.
    #[track_caller]
    pub fn replay(&mut self) -> Synced {
        let recording = self.recording();
        recording.rewind();
        recording.is_playing = true;
        let (controller, key) = (recording.controller.clone(), recording.key());
        let synced = self.sync(&controller, &key);
        self.recording().finish();
        synced
    }

    /// Where the last [replay](Self::replay) first departed from the recording, if it did.
    pub fn departure(&self) -> Option<String> {
        self.state.borrow().recording.as_ref()?.departure.clone()
    }

    #[track_caller]
    fn recording(&mut self) -> &mut Recording {
        let recording = self.state.get_mut().recording.as_mut();
        recording.expect("make the harness with `Harness::from_recording`")
    }

    fn start(setup: impl FnOnce(&Setup) -> Result<Component>, state: State) -> Result<Self> {
        let state = RefCell::new(state);
        let mut logs = vec![];
        let component = logs::capture(&mut logs, || {
            Component::build(setup, Host::new(&state, &Component::new(), ""))
        })?;
        Ok(Self {
            component,
            state,
            reads: HashMap::new(),
            logs,
        })
    }

    /// The declaration that the host would receive.
    pub fn declaration(&self) -> Value {
        json::tree(&self.component).expect("a declaration is JSON")
    }

    /// Stores an object, including its status. An existing object of the same name is replaced, and
    /// its UID is kept. Plain JSON with `apiVersion` and `kind` is accepted, even if it matches no
    /// Rust type. A new object without a `creationTimestamp` gets the clock's time.
    #[track_caller]
    pub fn put(&mut self, object: &impl Serialize) {
        let object = json::tree(object).expect("the object must be JSON");
        let state = self.state.get_mut();
        state
            .live
            .put(object, state.now)
            .expect("the object cannot be stored");
    }

    /// A stored object.
    #[track_caller]
    pub fn get<T: Typed>(&self, key: &Key) -> Option<T> {
        let object = self
            .state
            .borrow()
            .live
            .get(&Kind::of::<T>(), key)?
            .to_string();
        Some(json::decode(object.as_bytes()).expect("the stored object must fit its type"))
    }

    /// All stored objects of one kind, sorted by namespace and name.
    #[track_caller]
    pub fn list<T: Typed>(&self) -> Vec<T> {
        let objects = self.state.borrow().live.list(&Kind::of::<T>(), "", "", "");
        objects
            .and_then(|objects| json::decode(&json::encode(&objects)?))
            .expect("the stored objects must fit their type")
    }

    /// Changes a stored object, as a user would.
    #[track_caller]
    pub fn edit<T: Typed>(&mut self, key: &Key, edit: impl FnOnce(&mut T)) {
        let mut object = self.get::<T>(key).expect("there is no such object to edit");
        edit(&mut object);
        self.put(&object);
    }

    /// Deletes an object, as a user would. An object with finalizers is only marked for deletion.
    #[track_caller]
    pub fn delete<T: Typed>(&mut self, key: &Key) {
        let state = self.state.get_mut();
        state
            .live
            .delete(&Kind::of::<T>(), key, state.now)
            .expect("the object cannot be deleted");
    }

    /// Simulates cache lag. While frozen, the cache keeps showing the objects as they were when
    /// this method was called.
    pub fn freeze_cache(&mut self, frozen: bool) {
        let state = self.state.get_mut();
        (state.cached, state.cache_frozen) = (state.live.clone(), frozen);
    }

    /// Passes every permitted write to `interceptor` first. If `interceptor` returns an error, such
    /// as a [refusal], the write fails with that error.
    ///
    /// [refusal]: crate::Error::refusal
    pub fn intercept_writes(&mut self, interceptor: impl FnMut(&Write) -> Result<()> + 'static) {
        self.state.get_mut().interceptor = Some(Box::new(interceptor));
    }

    /// Answers HTTP requests to the declared hosts. Nothing is ever sent.
    pub fn serve_http(
        &mut self,
        server: impl FnMut(&http::Request) -> Result<http::Response> + 'static,
    ) {
        self.state.get_mut().server = Some(Box::new(server));
    }

    /// Sets one of the operator's secrets.
    pub fn set_secret(&mut self, name: &str, content: impl Into<Vec<u8>>) {
        self.state
            .get_mut()
            .secrets
            .insert(name.into(), content.into());
    }

    /// Moves [`Context::now`](crate::Context::now) forward.
    pub fn advance(&mut self, by: Duration) {
        self.state.get_mut().now += by;
    }

    /// What [`Context::now`](crate::Context::now) returns.
    pub fn now(&self) -> Timestamp {
        self.state.borrow().now
    }

    /// Sets the clock, forward or back.
    pub fn set_now(&mut self, now: Timestamp) {
        self.state.get_mut().now = now;
    }

    /// All that `setup`, syncs and filters have logged, at every level.
    #[track_caller]
    pub fn logs(&self) -> &[LogLine] {
        assert!(
            *logs::IS_INSTALLED,
            "another logger is installed, so the harness gets no lines"
        );
        &self.logs
    }

    fn begin(&mut self) {
        let state = self.state.get_mut();
        if !state.cache_frozen {
            state.cached = state.live.clone();
        }
    }

    /// Runs one sync of the controller of this name.
    #[track_caller]
    pub fn sync(&mut self, controller: &str, key: &Key) -> Synced {
        self.begin();
        let host = Host::new(&self.state, &self.component, controller).syncing();
        let cx = self
            .component
            .context(controller, host)
            .expect("the test names an unknown controller");
        let outcome = logs::capture(&mut self.logs, || (cx.controller.sync)(&cx, key));

        let state = self.state.get_mut();
        let reads = self.reads.entry(controller.into()).or_default();
        reads.insert(key.clone(), state.reads.split_off(0));
        let requeues = state
            .requeues
            .entry((controller.into(), key.clone()))
            .or_default();
        let retried = outcome.as_ref().map_or_else(
            |error| !error.is_terminal(),
            |action| *action == Action::Requeue,
        );
        *requeues = if retried { *requeues + 1 } else { 0 };
        let State {
            writes,
            events,
            queued,
            ..
        } = state;
        Synced {
            outcome,
            writes: writes.split_off(0),
            events: events.split_off(0),
            queued: queued.split_off(0),
        }
    }

    /// Returns the keys that a change in the named watch would queue: those of its filters, then
    /// those of its other triggers. Readers are the keys whose last [sync](Self::sync) read the
    /// object. The watch's selectors and `only_generation_changes` apply.
    pub fn filter(
        &mut self,
        controller: &str,
        watch: &str,
        change: Change<impl Serialize>,
    ) -> Result<Vec<Key>> {
        self.begin();
        let cx = self.component.context(
            controller,
            Host::new(&self.state, &self.component, controller),
        )?;
        let watch = cx.controller.watch_named(watch)?;
        let change = change.try_map(|object| json::tree(&object))?;
        let reads = self.reads.entry(controller.into()).or_default();
        logs::capture(&mut self.logs, || {
            triggers::queued(&cx, watch, change, reads)
        })
    }

    /// The last report on a check.
    pub fn health(&self, check: Check) -> Option<Report> {
        self.state.borrow().reports.get(check.name).cloned()
    }

    /// The value of one series; for a histogram, the sum of its observations.
    pub fn metric(&self, metric: Metric, labels: &[&str]) -> Option<f64> {
        let labels = labels.iter().map(|label| (*label).into()).collect();
        self.state
            .borrow()
            .series
            .get(&(metric.name.into(), labels))
            .copied()
    }
}
