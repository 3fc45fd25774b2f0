//! The modules `controller`, `queue` and `startup` of `davit_host::core`.

use std::fmt::{Debug, Display};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use davit_host::core::cache::{Cache, Informer, Object, Query};
use davit_host::core::controller::testing::{WithoutWorkers, run_without_workers, sync_once};
use davit_host::core::controller::{
    Action, Controller, ControllerError, ControllerSpec, Filter, FilterFuncs, PendingWrite,
    SyncContext, SyncError, Syncer, Trigger, Watch, WriteOutcome,
};
use davit_host::core::event::Recorder;
use davit_host::core::gate::{Interruption, Permit};
use davit_host::core::metrics::Metrics;
use davit_host::core::queue::{
    Cause, DefaultLimiter, Exponential, Queue, RateLimiter, TokenBucket,
};
use davit_host::core::startup::{PrepareError, Runner, prepare};
use davit_host::core::supervisor::RunContext;
use davit_host::core::watchdog::{Guard, WatchdogError, Watchdogs};
use davit_host::core::{ApiError, BoxError, Key, ResourceType};

use crate::{implements, send_future};

fn sync_context_type() {
    implements!(SyncContext: Clone, Send, Sync);
    let _: fn() -> Option<SyncContext> = SyncContext::current;
    let _: fn(&SyncContext) -> &str = SyncContext::controller;
    let _: fn(&SyncContext) -> &Key = SyncContext::key;
    let _: fn(&SyncContext) -> Cause = SyncContext::cause;
    let _: fn(&SyncContext) -> &Queue = SyncContext::queue;
    let _: fn(&SyncContext, &str) -> Action = SyncContext::requeue;
    let _: fn(&SyncContext) -> &Arc<dyn Recorder> = SyncContext::recorder;
    let _: fn(&SyncContext) -> &Permit = SyncContext::permit;
    let _: fn(&SyncContext) -> bool = SyncContext::should_stop;
    let _: fn(&SyncContext, &Cache, &Key) -> Option<Arc<Object>> = SyncContext::get;
    let _: fn(&SyncContext, &Cache) -> bool = SyncContext::must_read_live;
    let _: fn(&SyncContext, &ResourceType, &Key) -> PendingWrite = SyncContext::begin_write;
    fn list(this: &SyncContext, cache: &Cache, query: &Query) {
        send_future::<Result<Vec<Arc<Object>>, ApiError>>(SyncContext::list(this, cache, query));
    }
    fn guard(this: &SyncContext, watchdogs: &Watchdogs, namespace: &str, owner: &str, work: &str) {
        send_future::<Result<Guard, WatchdogError>>(SyncContext::guard(
            this, watchdogs, namespace, owner, work,
        ));
    }
}

fn filter_funcs_type() {
    implements!(FilterFuncs: Default, Send, Sync, Filter);
    let _: fn(FilterFuncs) -> FilterFuncs = FilterFuncs::singleton;
    fn simple(test: impl Fn(&Object) -> bool + Clone + Send + Sync + 'static) -> FilterFuncs {
        FilterFuncs::simple(test)
    }
    fn by_names<S: Into<String>>(names: impl IntoIterator<Item = S>) -> FilterFuncs {
        FilterFuncs::by_names::<S>(names)
    }
    fn on_add(
        this: FilterFuncs,
        test: impl Fn(&Object) -> bool + Send + Sync + 'static,
    ) -> FilterFuncs {
        FilterFuncs::on_add(this, test)
    }
    fn on_update(
        this: FilterFuncs,
        test: impl Fn(&Object, &Object) -> bool + Send + Sync + 'static,
    ) -> FilterFuncs {
        FilterFuncs::on_update(this, test)
    }
    fn on_delete(
        this: FilterFuncs,
        test: impl Fn(&Object) -> bool + Send + Sync + 'static,
    ) -> FilterFuncs {
        FilterFuncs::on_delete(this, test)
    }
    fn parent(
        this: FilterFuncs,
        parent: impl Fn(&Object) -> Key + Send + Sync + 'static,
    ) -> FilterFuncs {
        FilterFuncs::parent(this, parent)
    }
}

fn controller_error_type() {
    implements!(ControllerError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: fn(String) -> ControllerError = ControllerError::AlreadyRun;
    fn variants(value: ControllerError) {
        match value {
            ControllerError::Invalid { name, problem, .. } => {
                let _: String = name;
                let _: &'static str = problem;
            }
            ControllerError::Caches { name, cause, .. } => {
                let _: String = name;
                let _: PrepareError = cause;
            }
            _ => {}
        }
    }
}

fn controller_type() {
    implements!(Controller: Clone, Send, Sync);
    let _: fn(&str, ControllerSpec, &Metrics) -> Result<Controller, ControllerError> =
        Controller::new;
    let _: fn(&Controller) -> &str = Controller::name;
    let _: fn(&Controller) -> &Queue = Controller::queue;
    let _: fn(&Controller, ControllerSpec) -> Result<(), ControllerError> = Controller::replace;
    let _: fn(&Controller, bool) = Controller::set_paused;
    fn run(this: &Controller, cx: RunContext) {
        send_future::<Result<(), ControllerError>>(Controller::run(this, cx));
    }
}

fn write_outcome_type() {
    implements!(WriteOutcome: Debug, Send, Sync);
    let _: fn(Object) -> WriteOutcome = WriteOutcome::Stored;
    let _: fn(String) -> WriteOutcome = WriteOutcome::Removed;
    let _: WriteOutcome = WriteOutcome::Refused;
}

fn pending_write_type() {
    implements!(PendingWrite: Send, Sync);
    let _: fn(PendingWrite, Bytes) -> PendingWrite = PendingWrite::patching;
    let _: fn(PendingWrite, WriteOutcome) = PendingWrite::settle;
}

fn trigger_type() {
    implements!(Trigger: Clone, Send, Sync);
    let _: Trigger = Trigger::OwnKey;
    let _: fn(ResourceType) -> Trigger = Trigger::Owner;
    let _: Trigger = Trigger::Singleton;
    let _: Trigger = Trigger::Readers;
    let _: fn(Arc<dyn Filter>) -> Trigger = Trigger::Filter;
}

fn watch_type() {
    implements!(Watch: Clone, Send, Sync);
    let _: fn(Watch, Trigger) -> Watch = Watch::trigger;
    let _: fn(Watch) -> Watch = Watch::skip_sync;
    let _: fn(Watch) -> Watch = Watch::only_generation_changes;
    fn new(cache: impl Into<Cache>) -> Watch {
        Watch::new(cache)
    }
    fn filter(this: Watch, filter: impl Filter + 'static) -> Watch {
        Watch::filter(this, filter)
    }
}

fn controller_spec_type() {
    implements!(ControllerSpec: Clone, Send, Sync);
    let _: fn(ControllerSpec, usize) -> ControllerSpec = ControllerSpec::workers;
    let _: fn(ControllerSpec, Watch) -> ControllerSpec = ControllerSpec::watch;
    let _: fn(ControllerSpec, Key) -> ControllerSpec = ControllerSpec::initial_key;
    let _: fn(ControllerSpec, u32) -> ControllerSpec = ControllerSpec::max_retries;
    let _: fn(ControllerSpec, Arc<dyn Recorder>) -> ControllerSpec = ControllerSpec::recorder;
    let _: fn(ControllerSpec, Duration) -> ControllerSpec = ControllerSpec::resync;
    let _: fn(ControllerSpec, Duration) -> ControllerSpec = ControllerSpec::sync_timeout;
    let _: fn(ControllerSpec, Duration) -> ControllerSpec = ControllerSpec::cache_sync_timeout;
    let _: fn(ControllerSpec, Duration) -> ControllerSpec = ControllerSpec::own_writes_timeout;
    let _: fn(ControllerSpec, u32) -> ControllerSpec = ControllerSpec::hot_loop_threshold;
    fn new(syncer: impl Syncer + 'static) -> ControllerSpec {
        ControllerSpec::new(syncer)
    }
    fn rate_limiter(this: ControllerSpec, limiter: impl RateLimiter + 'static) -> ControllerSpec {
        ControllerSpec::rate_limiter(this, limiter)
    }
    fn wrap_syncer<S: Syncer + 'static>(
        this: ControllerSpec,
        wrap: impl FnOnce(Arc<dyn Syncer>) -> S,
    ) -> ControllerSpec {
        ControllerSpec::wrap_syncer::<S>(this, wrap)
    }
}

fn action_type() {
    implements!(Action: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    let _: Action = Action::Done;
    let _: fn(Duration) -> Action = Action::RequeueAfter;
    let _: Action = Action::Requeue;
}

fn sync_error_type() {
    implements!(SyncError: Debug, Send, Sync, Display);
    let _: fn(BoxError) -> SyncError = SyncError::Failed;
    let _: fn(BoxError) -> SyncError = SyncError::Terminal;
    let _: fn(String) -> SyncError = SyncError::Panicked;
    let _: fn(Interruption) -> SyncError = SyncError::Interrupted;
    fn terminal(error: impl Into<BoxError>) -> SyncError {
        SyncError::terminal(error)
    }
}

fn sync_once_function() {
    fn call(controller: &Controller, key: Key) {
        send_future::<Result<Action, SyncError>>(sync_once(controller, key));
    }
}

fn without_workers_type() {
    implements!(WithoutWorkers: Send, Sync);
}

fn run_without_workers_function() {
    fn call(controller: &Controller) {
        send_future::<Result<WithoutWorkers, ControllerError>>(run_without_workers(controller));
    }
}

fn exponential_type() {
    implements!(Exponential: Clone, Copy, Debug, Send, Sync, RateLimiter);
    fn public_fields(value: Exponential) {
        let _: Duration = value.base;
        let _: Duration = value.max;
    }
    fn literal(base: Duration, max: Duration) -> Exponential {
        Exponential { base, max }
    }
}

fn token_bucket_type() {
    implements!(TokenBucket: Debug, Send, Sync);
    let _: fn(Duration, u32) -> TokenBucket = TokenBucket::new;
    let _: fn(&TokenBucket) -> Duration = TokenBucket::reserve;
    let _: fn(&TokenBucket) -> bool = TokenBucket::try_take;
}

fn default_limiter_type() {
    implements!(DefaultLimiter: Debug, Send, Sync, Default, RateLimiter);
    let _: fn(Exponential) -> DefaultLimiter = DefaultLimiter::with_backoff;
}

fn queue_type() {
    implements!(Queue: Clone, Send, Sync);
    let _: fn(&Queue, Key) = Queue::add;
    let _: fn(&Queue, Key, Duration) = Queue::add_after;
    let _: fn(&Queue, Key) = Queue::add_rate_limited;
    let _: fn(&Queue, &Key) -> u32 = Queue::requeues;
    let _: fn(&Queue) -> usize = Queue::known_len;
    let _: fn(&Queue) -> Vec<Key> = Queue::ready_keys;
}

fn prepare_error_type() {
    implements!(PrepareError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: PrepareError = PrepareError::Stopped;
    fn variants(value: PrepareError) {
        if let PrepareError::Unsynced {
            timeout, unsynced, ..
        } = value
        {
            let _: Duration = timeout;
            let _: Vec<String> = unsynced;
        }
    }
}

fn prepare_function() {
    fn call(
        controllers: Vec<Controller>,
        extra: &[Arc<Informer>],
        timeout: Duration,
        cx: &RunContext,
    ) {
        send_future::<Result<Runner, PrepareError>>(prepare(controllers, extra, timeout, cx));
    }
}

fn runner_type() {
    implements!(Runner: Send, Sync);
    fn run(this: Runner, cx: RunContext) {
        send_future::<Result<(), ControllerError>>(Runner::run(this, cx));
    }
}
