//! A guest: compiled code and its settings, after a successful `setup`.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use davit_core::{
    gate::Interruption,
    guest::declaration::{
        CheckerKind, ControllerDeclaration, ConversionDeclaration, Declaration, TriggerDeclaration,
        WatchDeclaration,
    },
    guest::health_checks::GuestHealthChecks,
    guest::imports::{HostImports, Imports},
    guest::limits::{Limit, Quota},
    guest::metrics::GuestMetrics,
    memory::Lease,
    task,
    text::truncate,
};
use tokio::time::Instant;

use crate::{
    Code, LoadError, Usage,
    exports::CONCURRENT_CHECKS,
    instance::{Instance, InvocationError},
};

const INCONSISTENT: &str = "`setup` declared something else than the first time; \
    make it depend on the configuration alone";

/// What the operator and the host give to one component.
#[derive(Clone)]
pub struct Settings {
    /// The component's name.
    pub component: String,
    /// The component's `config`, as JSON.
    pub config: Bytes,
    /// The host's own namespace.
    pub host_namespace: String,
    /// The component's limits.
    pub quota: Arc<Quota>,
    /// The component's own log level. Without one, the tracing subscriber decides.
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    /// Where the guest's health reports go.
    pub health_checks: Arc<GuestHealthChecks>,
    /// Where the guest's metrics go.
    pub metrics: Arc<GuestMetrics>,
    /// Where the guest's CPU time and memory are counted.
    pub usage: Arc<Usage>,
}

/// One revision of a component. Clones share it.
#[derive(Clone)]
pub struct Guest(Arc<Shared>);

struct Shared {
    code: Code,
    settings: Arc<Settings>,
    host_imports: Arc<HostImports>,
    declaration: Declaration,
    inconsistent: AtomicBool,
}

impl Code {
    /// Runs `call` on the guest threads until `deadline`, or until the memory budget stops the
    /// instance that holds `lease`.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        settings: &Settings,
        lease: &Lease,
        deadline: Instant,
        call: impl Future<Output = Result<T, InvocationError>> + Send + 'static,
    ) -> Result<T, InvocationError> {
        let call = settings.usage.clone().charge(call);
        let call = tokio::time::timeout_at(deadline, self.0.engine.run(&settings.component, call));
        let result = tokio::select! {
            biased;
            ended = call => match ended {
                Ok(Some(result)) => result,
                Ok(None) => Err(InvocationError::Trapped(
                    "the host panicked while it served the guest".into(),
                )),
                Err(_) => Err(InvocationError::Deadline),
            },
            shortage = lease.stopped() => Err((&shortage).into()),
        };
        if let Err(InvocationError::Interrupted(Interruption::Memory(_))) = result {
            settings.usage.memory_stops.inc();
        }
        result
    }

    /// Starts an instance within `setupTimeout`. Returns the instance and the result of `setup`.
    async fn start_instance(
        &self,
        settings: &Arc<Settings>,
        imports: Arc<dyn Imports>,
        lease: Lease,
    ) -> Result<(Instance, Result<Vec<u8>, String>), InvocationError> {
        let deadline = task::after(settings.quota.limits().duration(Limit::SetupTimeout));
        let lease = Arc::new(lease);
        let start = {
            let (code, settings, lease) = (self.clone(), settings.clone(), lease.clone());
            async move { Instance::start(&code, &settings, imports, lease, deadline).await }
        };
        let started = self.run(settings, &lease, deadline, start).await;
        started.map_err(|error| error.attribute_to(Limit::SetupTimeout, &settings.quota))
    }
}

impl Guest {
    /// Runs `setup` in a temporary instance, and checks the declaration.
    pub async fn set_up(code: Code, settings: Arc<Settings>) -> Result<Self, LoadError> {
        let host_imports = Arc::new(HostImports {
            component: settings.component.clone(),
            revision: code.digest().into(),
            config: settings.config.clone(),
            host_namespace: settings.host_namespace.clone(),
            quota: settings.quota.clone(),
            log_level: settings.log_level,
            health_checks: settings.health_checks.clone(),
            metrics: settings.metrics.clone(),
            clock_origin: Instant::now(),
        });
        let lease = settings.usage.new_group().lease().await;
        let started = code.start_instance(&settings, host_imports.clone(), lease);
        let (_, answer) = (started.await).map_err(|error| LoadError::Setup(error.to_string()))?;
        let declaration = Declaration::parse(
            &answer.map_err(|message| LoadError::Setup(truncate(&message, 4096).into()))?,
        )?;

        let watches = || declaration.watches();
        let filters = watches().any(|watch| watch.triggers.contains(&TriggerDeclaration::Filter));
        let indexes = watches().any(|watch| !watch.indexes.is_empty());
        let checks = declaration.controllers.iter().any(|controller| {
            controller
                .watchdog
                .is_some_and(|watchdog| watchdog.checker == CheckerKind::Guest)
        });
        for (missing, feature, export) in [
            (
                !declaration.controllers.is_empty() && code.0.reconciler.is_none(),
                "a controller",
                "reconciler",
            ),
            (
                !declaration.webhooks.is_empty() && code.0.admission.is_none(),
                "a webhook",
                "admission",
            ),
            (
                !declaration.conversions.is_empty() && code.0.conversion.is_none(),
                "a conversion",
                "conversion",
            ),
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
        Ok(Self(Arc::new(Shared {
            code,
            settings,
            host_imports,
            declaration,
            inconsistent: AtomicBool::new(false),
        })))
    }

    /// Refuses a revision that could need more instances than its limit allows, so that no call has
    /// to wait for an instance. `workers` gives the number that a controller is run with.
    pub fn check_instances(
        &self,
        workers: impl Fn(&ControllerDeclaration) -> u32,
    ) -> Result<(), String> {
        let of_watch = |watch: &WatchDeclaration| {
            watch.indexes.len()
                + watch
                    .triggers
                    .iter()
                    .filter(|trigger| **trigger == TriggerDeclaration::Filter)
                    .count()
        };
        let of_controller = |controller: &ControllerDeclaration| {
            let checks = controller
                .watchdog
                .filter(|watchdog| watchdog.checker == CheckerKind::Guest)
                .map_or(0, |_| CONCURRENT_CHECKS);
            workers(controller) as usize + checks
        };
        let declaration = self.declaration();
        let needed: usize = (declaration.controllers.iter().map(of_controller))
            .chain(declaration.watches().map(of_watch))
            .chain(
                declaration
                    .webhooks
                    .iter()
                    .map(|webhook| webhook.workers as usize),
            )
            .chain([declaration.conversions.len() * ConversionDeclaration::WORKERS as usize])
            .sum();
        let quota = &self.settings().quota;
        if needed <= quota.limits().count(Limit::Instances) {
            return Ok(());
        }
        let exceeded = quota.hit(Limit::Instances);
        Err(format!(
            "the component's workers, filters, indexes, checks and webhooks need {needed} instances: \
             {exceeded}, or lower `workers`"
        ))
    }

    /// The same revision with its own `quota` and its own share of the CPU, so that its calls never
    /// make those of this guest wait.
    #[must_use]
    pub fn with_own_share(&self, purpose: &str, quota: Arc<Quota>) -> Self {
        let settings = Settings {
            component: format!("{} ({purpose})", self.0.settings.component),
            quota,
            ..Settings::clone(&self.0.settings)
        };
        Self(Arc::new(Shared {
            code: self.0.code.clone(),
            settings: Arc::new(settings),
            host_imports: self.0.host_imports.clone(),
            declaration: self.0.declaration.clone(),
            inconsistent: AtomicBool::new(false),
        }))
    }

    /// The compiled code.
    pub fn code(&self) -> &Code {
        &self.0.code
    }

    /// What the guest's `setup` declared.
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

    /// The component's limits.
    pub fn quota(&self) -> &Arc<Quota> {
        &self.0.settings.quota
    }

    /// The bottom layer of this revision's live stack of imports.
    pub fn host_imports(&self) -> Arc<HostImports> {
        self.0.host_imports.clone()
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Starts an instance, whose `setup` is served by `imports`.
    pub(crate) async fn instantiate(
        &self,
        imports: Arc<dyn Imports>,
        lease: Lease,
    ) -> Result<Instance, InvocationError> {
        let started = self.0.code.start_instance(&self.0.settings, imports, lease);
        let (instance, answer) = started.await?;
        if answer.is_ok_and(|json| {
            Declaration::parse(&json).is_ok_and(|again| again == self.0.declaration)
        }) {
            return Ok(instance);
        }
        self.0.inconsistent.store(true, Ordering::Relaxed);
        Err(InvocationError::Trapped(INCONSISTENT.into()))
    }
}
