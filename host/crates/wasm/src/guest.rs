//! A revision: code and a configuration, whose `setup` has passed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use davit_core::{
    declaration::{CheckerKind, Declaration, TriggerDeclaration},
    guest_metrics::GuestMetrics,
    reports::Reports,
    task,
    text::truncate,
};
use tokio::time::Instant;

use crate::{
    Code, LoadError, Usage,
    instance::{CallError, Instance},
};

const INCONSISTENT: &str =
    "`setup` declared something else than the first time; make it depend on the configuration alone";

/// What the operator and the host give to one component.
pub struct Settings {
    /// The component's name.
    pub component: String,
    /// Its `config`, as JSON.
    pub config: Bytes,
    /// The host's own namespace.
    pub host_namespace: String,
    /// The bytes that one instance's memories and tables may have together.
    pub memory_limit: usize,
    /// The deadline of start-up code with `setup`, of a filter and of an indexer.
    pub call_timeout: Duration,
    /// The most detailed level of its own log lines, if that is not left to the subscriber.
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    /// Where its health reports go.
    pub reports: Arc<Reports>,
    /// Where its metrics go.
    pub metrics: Arc<GuestMetrics>,
    /// Where its CPU time and memory are counted.
    pub usage: Arc<Usage>,
}

/// One revision of a component. Clones share it.
#[derive(Clone)]
pub struct Guest(Arc<Revision>);

struct Revision {
    code: Code,
    settings: Arc<Settings>,
    declaration: Declaration,
    inconsistent: AtomicBool,
}

impl Code {
    /// Runs `call` on the guest threads until `deadline`.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        settings: &Settings,
        deadline: Instant,
        call: impl Future<Output = Result<T, CallError>> + Send + 'static,
    ) -> Result<T, CallError> {
        let call = settings.usage.clone().charge(call);
        let result =
            tokio::time::timeout_at(deadline, self.0.engine.run(call)).await.map_err(|_| CallError::Deadline)?;
        result.unwrap_or_else(|| Err(CallError::Trapped("the host panicked while it served the guest".into())))
    }
}

impl Guest {
    /// Runs `setup` in a trial instance, and checks what it declares.
    pub async fn set_up(code: Code, settings: Arc<Settings>) -> Result<Self, LoadError> {
        let deadline = task::after(settings.call_timeout);
        let trial = {
            let (code, settings) = (code.clone(), settings.clone());
            async move { Instance::start(&code, settings, deadline).await.map(|(_, declaration)| declaration) }
        };
        let answer = code.run(&settings, deadline, trial).await.map_err(|error| LoadError::Setup(error.to_string()))?;
        let declaration =
            Declaration::parse(&answer.map_err(|refusal| LoadError::Setup(truncate(&refusal, 4096).into()))?)?;

        let watches = || declaration.controllers.iter().flat_map(|controller| &controller.watches);
        let filters = watches().any(|watch| watch.triggers.contains(&TriggerDeclaration::Filter));
        let indexes = watches().any(|watch| !watch.indexes.is_empty());
        let checks =
            declaration.controllers.iter().any(|it| it.watchdog.is_some_and(|it| it.checker == CheckerKind::Guest));
        for (missing, feature, export) in [
            (filters && code.0.filter.is_none(), "the trigger `filter`", "filter"),
            (indexes && code.0.indexer.is_none(), "an index", "indexer"),
            (checks && code.0.checker.is_none(), "the checker `guest`", "checker"),
        ] {
            if missing {
                return Err(LoadError::MissingExport { feature, export });
            }
        }
        Ok(Self(Arc::new(Revision { code, settings, declaration, inconsistent: AtomicBool::new(false) })))
    }

    /// Its code.
    pub fn code(&self) -> &Code {
        &self.0.code
    }

    /// What it declared.
    pub fn declaration(&self) -> &Declaration {
        &self.0.declaration
    }

    /// Why this revision can no longer be trusted to run, if so.
    pub fn failure(&self) -> Option<&'static str> {
        self.0.inconsistent.load(Ordering::Relaxed).then_some(INCONSISTENT)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) async fn instantiate(&self, deadline: Instant) -> Result<Instance, CallError> {
        let (instance, answer) = Instance::start(&self.0.code, self.0.settings.clone(), deadline).await?;
        if answer.is_ok_and(|json| Declaration::parse(&json).is_ok_and(|it| it == self.0.declaration)) {
            return Ok(instance);
        }
        self.0.inconsistent.store(true, Ordering::Relaxed);
        Err(CallError::Trapped(INCONSISTENT.into()))
    }
}
