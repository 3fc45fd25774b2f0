//! A revision: code and a configuration, whose `setup` has passed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use davit_core::{
    guest::declaration::{
        CheckerKind, ControllerDeclaration, Declaration, TriggerDeclaration, WatchDeclaration,
    },
    guest::health_checks::GuestHealthChecks,
    guest::limits::{Limit, Quota},
    guest::metrics::GuestMetrics,
    task,
    text::truncate,
};
use tokio::time::Instant;

use crate::{
    Code, LoadError, Usage,
    exports::CONCURRENT_CHECKS,
    instance::{CallError, Instance},
};

const INCONSISTENT: &str = "`setup` declared something else than the first time; make it depend on the configuration alone";

/// What the operator and the host give to one component.
pub struct Settings {
    /// The component's name.
    pub component: String,
    /// Its `config`, as JSON.
    pub config: Bytes,
    /// The host's own namespace.
    pub host_namespace: String,
    /// Its limits.
    pub quota: Arc<Quota>,
    /// The most detailed level of its own log lines, if that is not left to the subscriber.
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    /// Where its health reports go.
    pub reports: Arc<GuestHealthChecks>,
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
            tokio::time::timeout_at(deadline, self.0.engine.run(&settings.component, call))
                .await
                .map_err(|_| CallError::Deadline)?;
        result.unwrap_or_else(|| {
            Err(CallError::Trapped(
                "the host panicked while it served the guest".into(),
            ))
        })
    }
}

impl Guest {
    /// Runs `setup` in a trial instance, and checks what it declares.
    pub async fn set_up(code: Code, settings: Arc<Settings>) -> Result<Self, LoadError> {
        let deadline = task::after(settings.quota.limits().duration(Limit::SetupTimeout));
        let trial = {
            let (code, settings) = (code.clone(), settings.clone());
            async move {
                Instance::start(&code, settings, deadline)
                    .await
                    .map(|(_, declaration)| declaration)
            }
        };
        let answer = code.run(&settings, deadline, trial).await;
        let answer = answer.map_err(|error| {
            LoadError::Setup(
                error
                    .blame(Limit::SetupTimeout, &settings.quota)
                    .to_string(),
            )
        })?;
        let declaration = Declaration::parse(
            &answer.map_err(|refusal| LoadError::Setup(truncate(&refusal, 4096).into()))?,
        )?;

        let watches = || {
            declaration
                .controllers
                .iter()
                .flat_map(|controller| &controller.watches)
        };
        let filters = watches().any(|watch| watch.triggers.contains(&TriggerDeclaration::Filter));
        let indexes = watches().any(|watch| !watch.indexes.is_empty());
        let checks = declaration.controllers.iter().any(|it| {
            it.watchdog
                .is_some_and(|it| it.checker == CheckerKind::Guest)
        });
        for (missing, feature, export) in [
            (
                filters && code.0.filter.is_none(),
                "the trigger `filter`",
                "filter",
            ),
            (indexes && code.0.indexer.is_none(), "an index", "indexer"),
            (
                checks && code.0.checker.is_none(),
                "the checker `guest`",
                "checker",
            ),
        ] {
            if missing {
                return Err(LoadError::MissingExport { feature, export });
            }
        }
        Ok(Self(Arc::new(Revision {
            code,
            settings,
            declaration,
            inconsistent: AtomicBool::new(false),
        })))
    }

    /// Refuses a revision that could need more instances than its limit, so that no call has to wait
    /// for one. `workers` replaces the number that each controller declares.
    pub fn check_instances(&self, workers: Option<u32>) -> Result<(), String> {
        let of_watch = |watch: &WatchDeclaration| {
            watch.indexes.len()
                + watch
                    .triggers
                    .iter()
                    .filter(|it| **it == TriggerDeclaration::Filter)
                    .count()
        };
        let of_controller = |it: &ControllerDeclaration| {
            let checks = it
                .watchdog
                .filter(|it| it.checker == CheckerKind::Guest)
                .map_or(0, |_| CONCURRENT_CHECKS);
            workers.unwrap_or(it.workers) as usize
                + it.watches.iter().map(of_watch).sum::<usize>()
                + checks
        };
        let needed: usize = self
            .declaration()
            .controllers
            .iter()
            .map(of_controller)
            .sum();
        let quota = &self.settings().quota;
        if needed <= quota.limits().count(Limit::Instances) {
            return Ok(());
        }
        let exceeded = quota.hit(Limit::Instances);
        Err(format!(
            "its workers, filters, indexes and checks need {needed} instances: {exceeded}, or lower `workers`"
        ))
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
        self.0
            .inconsistent
            .load(Ordering::Relaxed)
            .then_some(INCONSISTENT)
    }

    /// Its limits.
    pub fn quota(&self) -> &Arc<Quota> {
        &self.0.settings.quota
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) async fn instantiate(&self, deadline: Instant) -> Result<Instance, CallError> {
        let quota = &self.settings().quota;
        let own_deadline = task::after(quota.limits().duration(Limit::SetupTimeout));
        let start = Instance::start(
            &self.0.code,
            self.0.settings.clone(),
            deadline.min(own_deadline),
        );
        let started = tokio::time::timeout_at(own_deadline, start)
            .await
            .unwrap_or(Err(CallError::Deadline));
        let (instance, answer) = started.map_err(|error| {
            if own_deadline < deadline {
                error.blame(Limit::SetupTimeout, quota)
            } else {
                error
            }
        })?;
        if answer
            .is_ok_and(|json| Declaration::parse(&json).is_ok_and(|it| it == self.0.declaration))
        {
            return Ok(instance);
        }
        self.0.inconsistent.store(true, Ordering::Relaxed);
        Err(CallError::Trapped(INCONSISTENT.into()))
    }
}
