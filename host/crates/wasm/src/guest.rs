//! A guest: compiled code and its settings, after a successful `setup`.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use davit_core::{
    gate::Interruption,
    guest::declaration::{
        CheckerKind, ControllerDeclaration, ConversionDeclaration, Declaration, InstanceSharing,
        TriggerDeclaration, WatchDeclaration,
    },
    guest::health_checks::GuestHealthChecks,
    guest::imports::{HostImports, Imports},
    guest::limits::{Limit, Quota},
    guest::metrics::GuestMetrics,
    memory::Lease,
    task,
    text::truncate,
};
use tokio::{sync::watch, time::Instant};

use crate::{
    Code, LoadError, Process, Usage,
    exports::CONCURRENT_CHECKS,
    instance::{Instance, InvocationError},
    lanes::SharedLanes,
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
    /// The guest's arguments, environment and files.
    pub process: Arc<Process>,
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
    declaration: Arc<Declaration>,
    /// As `setup` returned it. Comparing that spares each new instance the parsing.
    declaration_json: Bytes,
    lanes: Option<SharedLanes>,
    /// Whose share of the CPU its calls use.
    share: Arc<str>,
    inconsistent: AtomicBool,
}

impl Code {
    /// Runs `call` on the guest threads until `deadline`, or until the memory budget stops the
    /// instance that holds `lease`.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        (settings, share): (&Settings, &str),
        lease: &Lease,
        deadline: Instant,
        call: impl Future<Output = Result<T, InvocationError>> + Send + 'static,
    ) -> Result<T, InvocationError> {
        let call = settings.usage.clone().charge(call);
        let call = tokio::time::timeout_at(deadline, self.0.engine.run(share, call));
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
        (settings, share): (&Arc<Settings>, &str),
        imports: Arc<dyn Imports>,
        lease: Lease,
    ) -> Result<(Instance, Result<Vec<u8>, String>), InvocationError> {
        let deadline = task::after(settings.quota.limits().duration(Limit::SetupTimeout));
        let lease = Arc::new(lease);
        let start = {
            let (code, settings, lease) = (self.clone(), settings.clone(), lease.clone());
            async move { Instance::start(&code, &settings, imports, lease, deadline).await }
        };
        let started = self.run((settings, share), &lease, deadline, start).await;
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
        let started = code.start_instance(
            (&settings, &settings.component),
            host_imports.clone(),
            lease,
        );
        let (_, answer) = (started.await).map_err(|error| LoadError::Setup(error.to_string()))?;
        let answer = answer.map_err(|message| LoadError::Setup(truncate(&message, 4096).into()))?;
        let declaration = Declaration::parse(&answer)?;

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
            lanes: SharedLanes::new(declaration.instances, &settings.usage),
            share: settings.component.as_str().into(),
            code,
            settings,
            host_imports,
            declaration: Arc::new(declaration),
            declaration_json: answer.into(),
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
        let sharing = self.declaration().instances;
        let of_controller = |controller: &ControllerDeclaration| {
            let checks = controller
                .watchdog
                .filter(|watchdog| watchdog.checker == CheckerKind::Guest)
                .map_or(0, |_| CONCURRENT_CHECKS);
            checks
                + if sharing == InstanceSharing::Single {
                    0
                } else {
                    workers(controller) as usize
                }
        };
        let declaration = self.declaration();
        let needed: usize = (declaration.controllers.iter().map(of_controller))
            .chain([match sharing {
                InstanceSharing::Separate => declaration.watches().map(of_watch).sum(),
                _ => 2,
            }])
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
            quota,
            ..Settings::clone(&self.0.settings)
        };
        Self(Arc::new(Shared {
            code: self.0.code.clone(),
            settings: Arc::new(settings),
            host_imports: self.0.host_imports.clone(),
            declaration: self.0.declaration.clone(),
            declaration_json: self.0.declaration_json.clone(),
            lanes: SharedLanes::new(self.0.declaration.instances, &self.0.settings.usage),
            share: format!("{} ({purpose})", self.0.settings.component).into(),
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

    /// The guest's arguments, environment and files.
    pub fn process(&self) -> &Process {
        &self.0.settings.process
    }

    /// Changes whenever the instance that held the guest's state has been replaced. `None` unless
    /// the guest declares a single instance.
    pub fn restarts(&self) -> Option<watch::Receiver<()>> {
        Some(self.lanes()?.syncs.state.as_ref()?.restarts.subscribe())
    }

    /// Drops the instance that holds the guest's state, so that the next call starts afresh.
    pub fn forget_state(&self) {
        if let Some(lanes) = self.lanes()
            && let Some(state) = &lanes.syncs.state
        {
            state.forget();
            lanes.syncs.instances.drop_idle();
        }
    }

    pub(crate) fn lanes(&self) -> Option<&SharedLanes> {
        self.0.lanes.as_ref()
    }

    pub(crate) fn share(&self) -> &str {
        &self.0.share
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
        let started = self
            .0
            .code
            .start_instance((&self.0.settings, self.share()), imports, lease);
        let (mut instance, answer) = started.await?;
        if answer.is_ok_and(|json| {
            json == self.0.declaration_json
                || Declaration::parse(&json).is_ok_and(|again| again == *self.0.declaration)
        }) {
            instance.idle_on(self.host_imports());
            return Ok(instance);
        }
        self.0.inconsistent.store(true, Ordering::Relaxed);
        Err(InvocationError::Trapped(INCONSISTENT.into()))
    }
}
