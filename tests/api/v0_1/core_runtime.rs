//! The modules of `davit_host::core` that surround a controller.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use davit_host::core::BoxError;
use davit_host::core::event::{Event, EventType, LogRecorder, ObjectReference, Recorder};
use davit_host::core::gate::{Gate, Interruption, Permit, Term};
use davit_host::core::metrics::Metrics;
use davit_host::core::observer::{ChangeKind, FileChange, FileObserver, ObserverError};
use davit_host::core::supervisor::{
    BaseContext, GraceMissed, Refused, RunContext, RunError, RunFailure,
};
use davit_host::core::watchdog::{
    CheckerFactory, Guard, WatchdogError, WatchdogOptions, Watchdogs,
};
use davit_host::prometheus;
use davit_host::prometheus::{
    CounterVec, GaugeVec, HistogramVec, IntCounterVec, IntGaugeVec, Registry,
};
use davit_host::tokio_util::sync::CancellationToken;
use tokio::time::Instant;

use crate::{implements, send_future};

fn event_type_type() {
    implements!(EventType: Clone, Copy, Debug, Eq, Hash, PartialEq, Send, Sync);
    let _: EventType = EventType::Normal;
    let _: EventType = EventType::Warning;
    fn variants(value: EventType) {
        match value {
            EventType::Normal => {}
            EventType::Warning => {}
        }
    }
}

fn object_reference_type() {
    implements!(ObjectReference: Clone, Debug, Default, Eq, Hash, PartialEq, Send, Sync);
    fn public_fields(value: ObjectReference) {
        let _: String = value.api_version;
        let _: String = value.kind;
        let _: String = value.namespace;
        let _: String = value.name;
        let _: String = value.uid;
    }
    fn literal(
        api_version: String,
        kind: String,
        namespace: String,
        name: String,
        uid: String,
    ) -> ObjectReference {
        ObjectReference {
            api_version,
            kind,
            namespace,
            name,
            uid,
        }
    }
}

fn event_type() {
    implements!(Event: Clone, Debug, Eq, Hash, PartialEq, Send, Sync);
    let _: fn(Event, ObjectReference) -> Event = Event::about;
    fn public_fields(value: Event) {
        let _: Option<ObjectReference> = value.subject;
        let _: EventType = value.event_type;
        let _: String = value.reason;
        let _: String = value.message;
    }
    fn normal(reason: impl Into<String>, message: impl Into<String>) -> Event {
        Event::normal(reason, message)
    }
    fn warning(reason: impl Into<String>, message: impl Into<String>) -> Event {
        Event::warning(reason, message)
    }
}

fn log_recorder_type() {
    implements!(LogRecorder: Clone, Copy, Debug, Send, Sync, Recorder);
    let _: LogRecorder = LogRecorder;
}

fn gate_type() {
    implements!(Gate: Clone, Send, Sync);
    let _: fn() -> Gate = Gate::always_open;
    let _: fn() -> Gate = Gate::closed;
    let _: fn(&Gate) -> Option<Term> = Gate::term;
    fn opened(this: &Gate) {
        send_future::<Term>(Gate::opened(this));
    }
}

fn term_type() {
    implements!(Term: Clone, Send, Sync);
    let _: fn(&Term) -> bool = Term::is_current;
    fn ended(this: &Term) {
        send_future::<()>(Term::ended(this));
    }
}

fn interruption_type() {
    implements!(Interruption: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: Interruption = Interruption::Deadline;
    let _: Interruption = Interruption::NotLeader;
    let _: Interruption = Interruption::Shutdown;
    let _: fn(String) -> Interruption = Interruption::Watchdog;
    let _: Interruption = Interruption::Ended;
}

fn permit_type() {
    implements!(Permit: Clone, Send, Sync);
    let _: fn(&Permit) -> Instant = Permit::deadline;
    let _: fn(&Permit, Interruption) = Permit::revoke;
    let _: fn(&Permit) -> Result<(), Interruption> = Permit::check;
    fn ended(this: &Permit) {
        send_future::<Interruption>(Permit::ended(this));
    }
}

fn metrics_type() {
    implements!(Metrics: Clone, Default, Send, Sync);
    let _: fn(&Metrics) -> &Registry = Metrics::registry;
    let _: fn(&Metrics) -> prometheus::Result<String> = Metrics::encode;
    let _: fn(&Metrics, &'static str, &str, &[&'static str]) -> IntCounterVec = Metrics::counters;
    let _: fn(&Metrics, &'static str, &str, &[&'static str]) -> CounterVec =
        Metrics::float_counters;
    let _: fn(&Metrics, &'static str, &str, &[&'static str]) -> IntGaugeVec = Metrics::int_gauges;
    let _: fn(&Metrics, &'static str, &str, &[&'static str]) -> GaugeVec = Metrics::gauges;
    let _: fn(&Metrics, &'static str, &str, &[&'static str], &[f64]) -> HistogramVec =
        Metrics::histograms;
}

fn observer_error_type() {
    implements!(ObserverError: Debug, std::error::Error, Send, Sync);
    let _: ObserverError = ObserverError::EmptyPath;
    let _: fn(PathBuf) -> ObserverError = ObserverError::NotAFile;
    let _: ObserverError = ObserverError::Stalled;
    fn variants(value: ObserverError) {
        if let ObserverError::Unreadable { path, source, .. } = value {
            let _: PathBuf = path;
            let _: io::Error = source;
        }
    }
}

fn change_kind_type() {
    implements!(ChangeKind: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    let _: ChangeKind = ChangeKind::Created;
    let _: ChangeKind = ChangeKind::Modified;
    let _: ChangeKind = ChangeKind::Deleted;
}

fn file_change_type() {
    implements!(FileChange: Clone, Debug, Eq, PartialEq, Send, Sync, Display);
    fn public_fields(value: FileChange) {
        let _: PathBuf = value.path;
        let _: ChangeKind = value.kind;
    }
}

fn file_observer_type() {
    implements!(FileObserver: Send, Sync);
    let _: fn(Duration) -> FileObserver = FileObserver::new;
    let _: fn(FileObserver, &Metrics) -> FileObserver = FileObserver::with_metrics;
    fn observe(this: &mut FileObserver, path: impl Into<PathBuf>) -> Result<(), ObserverError> {
        FileObserver::observe(this, path)
    }
    fn observe_from(
        this: &mut FileObserver,
        path: impl Into<PathBuf>,
        content: impl AsRef<[u8]>,
    ) -> Result<(), ObserverError> {
        FileObserver::observe_from(this, path, content)
    }
    fn changed(this: &mut FileObserver) {
        send_future::<Result<FileChange, ObserverError>>(FileObserver::changed(this));
    }
}

fn base_context_type() {
    implements!(BaseContext: Clone, Debug, Default, Send, Sync);
    fn public_fields(value: BaseContext) {
        let _: CancellationToken = value.cancel;
        let _: http::Extensions = value.values;
    }
}

fn run_context_type() {
    implements!(RunContext: Clone, Send, Sync);
    let _: fn(CancellationToken, Gate) -> RunContext = RunContext::standalone;
    let _: fn(&RunContext) -> (RunContext, CancellationToken) = RunContext::child;
    let _: fn(&RunContext) -> bool = RunContext::is_stopping;
    let _: fn(&RunContext) -> &Gate = RunContext::gate;
    fn stopping(this: &RunContext) {
        send_future::<()>(RunContext::stopping(this));
    }
    fn interrupted(this: &RunContext) {
        send_future::<()>(RunContext::interrupted(this));
    }
    fn value<T: Send + Sync + 'static>(this: &RunContext) -> Option<&T> {
        RunContext::value::<T>(this)
    }
}

fn refused_type() {
    implements!(Refused: Clone, Copy, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: Refused = Refused::AlreadyStarted;
    let _: Refused = Refused::Stopping;
}

fn run_failure_type() {
    implements!(RunFailure: Debug, std::error::Error, Send, Sync);
    fn public_fields(value: RunFailure) {
        let _: String = value.name;
        let _: BoxError = value.error;
    }
}

fn grace_missed_type() {
    implements!(GraceMissed: Debug, std::error::Error, Send, Sync);
    fn public_fields(value: GraceMissed) {
        let _: Duration = value.grace;
        let _: Vec<String> = value.stopped;
    }
}

fn run_error_type() {
    implements!(RunError: Debug, std::error::Error, Send, Sync, From<Refused>, Display);
    let _: fn(Refused) -> RunError = RunError::Refused;
    fn variants(value: RunError) {
        if let RunError::Ended { run, stop, .. } = value {
            let _: Option<RunFailure> = run;
            let _: Option<GraceMissed> = stop;
        }
    }
}

fn watchdog_options_type() {
    implements!(WatchdogOptions: Clone, Copy, Debug, Send, Sync, Default);
    fn public_fields(value: WatchdogOptions) {
        let _: Duration = value.interval;
        let _: Duration = value.timeout;
        let _: Duration = value.idle_timeout;
    }
}

fn watchdog_error_type() {
    implements!(WatchdogError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: fn(String) -> WatchdogError = WatchdogError::NameTooLong;
    let _: WatchdogError = WatchdogError::TooMany;
    let _: fn(Interruption) -> WatchdogError = WatchdogError::Interrupted;
    let _: WatchdogError = WatchdogError::ShutDown;
    fn variants(value: WatchdogError) {
        match value {
            WatchdogError::CheckFalse { namespace, .. } => {
                let _: String = namespace;
            }
            WatchdogError::CheckFailed {
                namespace, cause, ..
            } => {
                let _: String = namespace;
                let _: String = cause;
            }
            WatchdogError::FactoryFailed {
                namespace, cause, ..
            } => {
                let _: String = namespace;
                let _: String = cause;
            }
            WatchdogError::OtherOwner {
                namespace, owner, ..
            } => {
                let _: String = namespace;
                let _: String = owner;
            }
            _ => {}
        }
    }
}

fn watchdogs_type() {
    implements!(Watchdogs: Clone, Send, Sync);
    let _: fn(Arc<dyn CheckerFactory>, WatchdogOptions) -> Watchdogs = Watchdogs::new;
    let _: fn(&Watchdogs) = Watchdogs::shut_down;
    fn guard(this: &Watchdogs, namespace: &str, owner: &str, key: &str, permit: &Permit) {
        send_future::<Result<Guard, WatchdogError>>(Watchdogs::guard(
            this, namespace, owner, key, permit,
        ));
    }
}

fn guard_type() {
    implements!(Guard: Send, Sync, Debug);
}
