//! The controller loop, caches, queues, watchdogs and the supervisor.

// Every item is listed by name, so that a new `pub` item in davit-core does not become public here
// by accident. An item that a release has listed must stay at its path.

pub use davit_core::{BoxError, Key, ResourceType, guest::imports::ApiError, health::CheckError};

/// Cached objects, and the ways to follow their changes.
///
/// An [`Informer`](cache::Informer) is one list-and-watch and its [`Store`](cache::Store), shared
/// by all controllers that need it. A [`Cache`](cache::Cache) is one controller's named view of
/// some informers, with its own indexes.
pub mod cache {
    pub use davit_core::cache::{
        Cache, Change, FieldSelector, Handler, Indexer, Informer, LabelSelector, Object, Owner,
        Problem, Query, Started, Store, Subscription, SyncState, Target,
    };
}

/// The controller loop.
///
/// Watches turn changes into keys on a queue, and workers pass each key to a
/// [`Syncer`](controller::Syncer). A [`Controller`](controller::Controller) owns the queue, backoff
/// counts, timers and read sets. Its [`ControllerSpec`](controller::ControllerSpec) (the syncer,
/// watches and options) can be replaced while the controller runs.
pub mod controller {
    pub use davit_core::controller::{
        Action, Controller, ControllerError, ControllerSpec, Filter, FilterFuncs, PendingWrite,
        SyncContext, SyncError, Syncer, Trigger, Watch, WriteOutcome,
    };
    #[doc(hidden)]
    pub use davit_core::controller::{Activity, ActivityReader, DEFAULT_HOT_LOOP_THRESHOLD};

    /// Hooks for testing a controller. See also [`ControllerSpec::wrap_syncer`].
    pub mod testing {
        pub use davit_core::controller::testing::{WithoutWorkers, run_without_workers, sync_once};
    }
}

/// Recording Kubernetes events.
pub mod event {
    #[doc(hidden)]
    pub use davit_core::event::GuestLogRecorder;
    pub use davit_core::event::{Event, EventType, LogRecorder, ObjectReference, Recorder};
}

/// The write gate: who may start a write, and until when.
///
/// A [`Term`](gate::Term) is one period of leadership. A term expires on the monotonic clock and
/// never resumes, so a process that was frozen wakes up without the right to write.
pub mod gate {
    pub use davit_core::gate::{Gate, Interruption, Permit, Term};
}

/// The metrics registry.
pub mod metrics {
    pub use davit_core::metrics::Metrics;
    #[doc(hidden)]
    pub use davit_core::metrics::{Refresh, SeriesOwner};
}

/// Notices when the content of files changes.
///
/// Files are polled and compared by SHA-256, following symbolic links. Touching a file is not a
/// change, and neither is pointing a link at equal content, as happens in a mounted ConfigMap. A
/// dangling link counts as an absent file.
pub mod observer {
    pub use davit_core::observer::{ChangeKind, FileChange, FileObserver, ObserverError};
}

/// The work queue.
///
/// A key is queued at most once, and synced by at most one worker at a time. A key that is added
/// during its sync is queued again when the sync ends. Each key has at most one timer, the
/// earliest. Adding the key does not cancel its timer.
pub mod queue {
    pub use davit_core::queue::{
        Cause, DefaultLimiter, Exponential, Queue, RateLimiter, TokenBucket,
    };
}

/// Starting informers before the controllers that read them.
pub mod startup {
    #[doc(hidden)]
    pub use davit_core::startup::unsynced;
    pub use davit_core::startup::{PrepareError, Runner, prepare};
}

/// Runs a process's long-lived tasks, and stops them in order.
///
/// Work is asked to stop first, and is interrupted after the grace period. Then the lease is
/// released, events are flushed, and the servers are closed.
pub mod supervisor {
    pub use davit_core::supervisor::{
        BaseContext, GraceMissed, Refused, RunContext, RunError, RunFailure, Runnable,
    };
    #[doc(hidden)]
    pub use davit_core::supervisor::{Stage, Supervisor};
}

/// Watchdogs: checks that must keep passing for work in a namespace to continue.
///
/// Each watchdog runs its checks one at a time in its own task, so cancelling a caller never
/// interrupts a check.
pub mod watchdog {
    pub use davit_core::watchdog::{
        Checker, CheckerFactory, Guard, WatchdogError, WatchdogOptions, Watchdogs,
    };
}
