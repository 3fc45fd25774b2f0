//! One run of one of a guest's exports, and the state that its calls share.

use std::sync::{Arc, atomic::AtomicUsize};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ApiError, AsyncCall, Call, Imports, Reply};
use crate::{
    Key,
    controller::SyncContext,
    gate::{Interruption, Permit},
    watchdog::{Guard, Watchdogs},
};

/// The export that the host is running.
#[allow(missing_docs)]
pub enum Export {
    /// An instance's start-up code and its `setup`.
    Setup,
    /// A sync, with the controller's watchdogs if it declares any.
    Sync(SyncContext, Option<Watchdogs>),
    Filter,
    Indexer,
    Checker,
    /// An admission webhook or a conversion.
    Webhook,
}

/// One run of an [`Export`]. The guest's calls enter the stack of [`Imports`] here.
pub struct Invocation {
    imports: Arc<dyn Imports>,
    controller: Arc<str>,
    export: Export,
    deadline: Instant,
    /// Each guard's key holds its namespace and the name of its work.
    pub(super) guards: Mutex<Vec<(Key, Guard)>>,
    pub(super) logged_bytes: AtomicUsize,
}

impl Invocation {
    /// A run of `export` that `imports` serve. `controller` is the declared name; empty in `setup`.
    pub fn new(
        imports: Arc<dyn Imports>,
        controller: Arc<str>,
        export: Export,
        deadline: Instant,
    ) -> Self {
        Self {
            imports,
            controller,
            export,
            deadline,
            guards: Mutex::default(),
            logged_bytes: AtomicUsize::new(0),
        }
    }

    /// Passes a guest's call to the stack, and returns the value in the reply.
    pub fn call<T: TryFrom<Reply, Error = ApiError>>(&self, call: Call) -> Result<T, ApiError> {
        match call {
            // A candidate's `setup` must not touch the checks and metrics of the serving revision.
            Call::ReportHealth { .. } | Call::RecordMetric { .. } => self.check_outside_access()?,
            Call::Emit(_) => {
                self.check_outside_access()?;
                self.require_sync()?;
            }
            _ => {}
        }
        self.imports.call(self, call)?.try_into()
    }

    /// As [`Self::call`], for a call that may wait.
    pub async fn call_async<T>(&self, call: AsyncCall) -> Result<T, ApiError>
    where
        T: TryFrom<Reply, Error = ApiError>,
    {
        if !matches!(call, AsyncCall::Guard { .. } | AsyncCall::SleepUntil(_)) {
            self.check_outside_access()?;
        }
        self.imports.call_async(self, call).await?.try_into()
    }

    fn check_outside_access(&self) -> Result<(), ApiError> {
        match self.export {
            Export::Setup | Export::Indexer => Err(ApiError::host(
                ApiError::UNAVAILABLE,
                "`setup` and indexers cannot reach outside the guest",
            )),
            Export::Sync(..) | Export::Filter | Export::Checker | Export::Webhook => Ok(()),
        }
    }

    /// The controller's declared name; empty in `setup`.
    pub fn controller(&self) -> &str {
        &self.controller
    }

    /// The export that is running.
    pub fn export(&self) -> &Export {
        &self.export
    }

    /// When the host stops the guest.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The sync that is running, if the export is `sync`.
    pub fn sync(&self) -> Option<&SyncContext> {
        match &self.export {
            Export::Sync(sync, _) => Some(sync),
            _ => None,
        }
    }

    pub(super) fn require_sync(&self) -> Result<&SyncContext, ApiError> {
        self.sync()
            .ok_or_else(|| ApiError::host(ApiError::INTERRUPTED, "this is possible only in a sync"))
    }

    /// The permit that every write needs. Fails outside a sync, and once the permit has ended.
    pub fn write_permit(&self) -> Result<&Permit, ApiError> {
        let sync = self.sync().ok_or_else(|| {
            ApiError::host(ApiError::INTERRUPTED, "writes are possible only in a sync")
        })?;
        sync.permit().check()?;
        Ok(sync.permit())
    }

    /// Why the guest must be stopped now, if it must.
    pub fn interruption(&self) -> Option<Interruption> {
        let revoked = self.sync().and_then(|sync| sync.permit().check().err());
        revoked.or((Instant::now() >= self.deadline).then_some(Interruption::Deadline))
    }

    /// Releases the watchdog guards. An unfinished HTTP request can keep the invocation alive after
    /// the export has returned, so dropping the invocation is not enough.
    pub fn end(&self) {
        self.guards.lock().clear();
    }
}
