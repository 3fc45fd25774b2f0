//! The state of one component, for `/status` and readiness.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use davit_cluster::sharding::{Placement, Unready, View};
use davit_core::{
    cache::Problem,
    gate::Gate,
    guest::{declaration::Declaration, grants::Grant},
    health::Health,
    startup::unsynced,
};
use davit_wasm::Usage;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    checks,
    history::{RevisionChange, RevisionHistory},
    rollout::{HeldStatus, ProbationStatus, RecordStatus, ShadowRunStatus},
    shards::ShardsStatus,
    summary::Summary,
    verdict::Assessment,
    webhooks::WebhookStatus,
};
use crate::{
    ComponentConfig, Options,
    components::{
        revision::Revision,
        rollout::{messages::Report, record::Record, shadow::ShadowVerdict},
    },
    environment::Environment,
    shadow::run::Progress,
    sources::Outage,
    webhooks::routes::{ComponentRoute, RouteSettings},
};

/// Written by a component's driver and read by the servers. It keeps no revision alive.
pub(crate) struct ComponentState {
    pub(crate) usage: Arc<Usage>,
    pub(super) history: RevisionHistory,
    pub(crate) route: Arc<ComponentRoute>,
    webhook_server: Option<WebhookServer>,
    /// Set with sharding.
    pub(crate) placement: Option<Arc<Placement>>,
    default_shards: u32,
    tenant: Option<String>,
    /// Where the guest's checks go. A tenant's are not part of the pod's probes.
    pub(crate) health: Health,
    gate: Gate,
    cache_sync_timeout: Duration,
    default_probation: Duration,
    current: Mutex<Current>,
}

#[derive(Clone, Copy, PartialEq)]
enum WebhookServer {
    Registers,
    OnlyServes,
}

struct Current {
    config: ComponentConfig,
    revisions: RevisionState,
    serving_since: Option<String>,
    probation: Option<ProbationStatus>,
    outage: Outage,
    /// Stays until the next swap, so that it is seen although the record is soon written anew.
    unusable_record: Option<String>,
    save_error: Option<String>,
    /// The grants that each of the latest revisions needs, by its digest. The newest is last.
    declared: Vec<(String, Vec<Grant>)>,
}

/// What the driver publishes after each event.
#[derive(Default)]
pub(crate) struct RevisionState {
    pub(crate) serving: Weak<Revision>,
    /// The settings that the rest follows from.
    pub(crate) config: Option<Arc<ComponentConfig>>,
    /// The digest of what the source holds, and whether that serves with those settings.
    pub(crate) wanted: Option<String>,
    pub(crate) serves_wanted: bool,
    pub(crate) is_on_probation: bool,
    /// Whether only other replicas' shards keep it on probation.
    pub(crate) awaits_other_shards: bool,
    /// A revision that waits for its caches, and since when.
    pub(crate) candidate: Option<(Weak<Revision>, Instant)>,
    /// Whether any revision that could serve is still on its way.
    pub(crate) is_loading: bool,
    /// Whether the source holds a revision that was rolled back, or is held.
    pub(crate) awaits_approval: bool,
    /// The digest of a candidate that needs a verdict, and the run if it is on this host.
    pub(crate) awaiting_verdict: Option<(String, Option<Arc<Progress>>)>,
    pub(crate) held: Option<ShadowVerdict>,
    pub(crate) problems: Vec<String>,
    pub(crate) record: Record,
}

impl RevisionState {
    fn candidate(&self) -> Option<(Arc<Revision>, Instant)> {
        let (revision, since) = self.candidate.as_ref()?;
        Some((revision.upgrade()?, *since))
    }

    fn has_failed(&self) -> bool {
        !self.is_loading && !self.problems.is_empty()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ComponentStatus {
    pub(super) name: String,
    source: String,
    /// Set once the whole host has been judged.
    pub(super) verdict: Assessment,
    pub(super) state: Phase,
    revision: Option<String>,
    serving_since: Option<String>,
    signer: Option<String>,
    pub(super) error: Option<String>,
    pub(super) paused: bool,
    pub(super) shards: ShardsStatus,
    probation: bool,
    probation_waits_for: Option<ProbationStatus>,
    shadow_run: Option<ShadowRunStatus>,
    held: Option<HeldStatus>,
    webhooks: Vec<WebhookStatus>,
    pub(super) rollout: RecordStatus,
    cpu_seconds: f64,
    memory_bytes: u64,
    mailbox_bytes: u64,
    instances: u64,
    history: Vec<RevisionChange>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    Waiting,
    Standby,
    Running,
    Failed,
}

/// How far a component has come towards its first revision.
pub(crate) enum StartProgress {
    Loading,
    Failed(String),
    /// Its source holds rolled-back or held code, and it has no other.
    AwaitsApproval,
    Syncing {
        informers: Vec<String>,
        only_awaits_kinds: bool,
    },
    Serving,
}

impl ComponentState {
    pub(super) fn new(config: &ComponentConfig, environment: &Environment) -> Arc<Self> {
        Arc::new(Self {
            // First, since it owns the series of the others.
            usage: Usage::within(&environment.memory, &config.name, &environment.metrics),
            history: RevisionHistory::new(&config.name, config.tenancy.is_some(), environment),
            tenant: config
                .tenancy
                .as_ref()
                .map(|tenancy| tenancy.resource.namespace.clone()),
            health: if config.tenancy.is_some() {
                Health::default()
            } else {
                environment.health.clone()
            },
            gate: environment.gate.clone(),
            placement: environment
                .fleet
                .as_ref()
                .map(|fleet| fleet.placement(&config.name))
                .inspect(|placement| placement.set_optional(config.tenancy.is_some())),
            default_shards: environment
                .options
                .sharding()
                .map_or(1, |election| election.shards),
            route: environment
                .routes
                .new_route(RouteSettings::of(config, &environment.options)),
            webhook_server: (environment.options.webhooks.as_ref()).map(|options| {
                match options.endpoint {
                    Some(_) => WebhookServer::Registers,
                    None => WebhookServer::OnlyServes,
                }
            }),
            cache_sync_timeout: environment.options.cache_sync_timeout,
            default_probation: environment.options.probation,
            current: Mutex::new(Current {
                config: config.clone(),
                revisions: RevisionState::default(),
                serving_since: None,
                probation: None,
                outage: Outage::default(),
                unusable_record: None,
                save_error: None,
                declared: Vec::new(),
            }),
        })
    }

    pub(super) fn set_config(&self, config: &ComponentConfig, options: &Options) {
        self.route.set_settings(RouteSettings::of(config, options));
        self.current.lock().config = config.clone();
    }

    /// Open while this host syncs any of the component's keys.
    pub(crate) fn syncing_gate(&self) -> &Gate {
        self.placement
            .as_ref()
            .map_or(&self.gate, |placement| placement.shards.gate_of_any())
    }

    /// Open while this host leads the component's rollout.
    pub(crate) fn rollout_gate(&self) -> &Gate {
        self.placement
            .as_ref()
            .map_or(&self.gate, |placement| placement.shards.gate_of_first())
    }

    /// Whether this replica fills its caches for shards that it does not hold yet.
    fn is_preparing(&self, serving: &Revision) -> bool {
        self.placement
            .as_ref()
            .is_some_and(|placement| placement.unready() == Some(Unready::Starting))
            && informer_problems(serving).is_none()
    }

    pub(crate) fn serving(&self) -> Option<Arc<Revision>> {
        self.current.lock().revisions.serving.upgrade()
    }

    /// The namespace of its Component, if it has one.
    pub(crate) fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    pub(crate) fn set_declared(&self, digest: &str, declaration: &Declaration) {
        /// A candidate, the serving revision and its fallbacks.
        const KEPT: usize = 4;
        if self.tenant.is_some() {
            let declared = &mut self.current.lock().declared;
            declared.retain(|(known, _)| known != digest);
            declared.push((digest.into(), Grant::needed_by(declaration)));
            declared.drain(..declared.len().saturating_sub(KEPT));
        }
    }

    /// What the status of a Component is made of. `config` is what the Component asks for now.
    pub(crate) fn summary(&self, config: &ComponentConfig) -> Summary {
        let failing = checks::failing(&self.health).into_iter();
        let failing_checks = failing
            .map(|check| format!("{}: {}", check.name, check.reason))
            .collect();
        let current = self.current.lock();
        let (revisions, serving) = (&current.revisions, current.revisions.serving.upgrade());
        let is_current = revisions.config.as_deref() == Some(config);
        let declared_by = |digest: Option<&str>| {
            current
                .declared
                .iter()
                .find(|(known, _)| Some(known.as_str()) == digest)
        };
        let declared = declared_by(revisions.wanted.as_deref())
            .or(declared_by(serving.as_deref().map(Revision::digest)));
        Summary {
            phase: self.phase(&current),
            is_registered: self.is_registered(&current),
            revision: serving.as_ref().map(|serving| serving.digest().into()),
            signer: serving.and_then(|serving| serving.signer.clone()),
            serves_wanted: is_current && revisions.serves_wanted,
            has_failed: is_current && revisions.has_failed(),
            awaits_approval: is_current && revisions.awaits_approval,
            is_in_shadow_run: revisions.awaiting_verdict.is_some(),
            is_on_probation: revisions.is_on_probation,
            error: self.error(&current).filter(|_| is_current),
            held: revisions.held.clone(),
            last_rollback: revisions.record.rolled_back.last().cloned(),
            requested: declared.map(|(_, grants)| grants.clone()),
            failing_checks,
        }
    }

    pub(crate) fn probation_length(&self) -> Duration {
        let own = self.current.lock().config.probation;
        own.unwrap_or(self.default_probation)
    }

    pub(crate) fn set_revisions(&self, revisions: RevisionState) {
        let mut current = self.current.lock();
        if !current.revisions.serving.ptr_eq(&revisions.serving) {
            let serving = revisions.serving.upgrade();
            self.history
                .set_serving(serving.as_deref().map(Revision::digest));
            if serving.is_some() {
                current.serving_since = Some(super::now());
            }
        }
        self.history.set_held(revisions.held.is_some());
        current.revisions = revisions;
    }

    pub(crate) fn set_probation(&self, probation: Option<ProbationStatus>) {
        self.current.lock().probation = probation;
    }

    pub(crate) fn set_outage(&self, outage: Outage) {
        self.current.lock().outage = outage;
    }

    /// `serving` is the revision that served before.
    pub(crate) fn report(&self, report: Report, serving: Option<&Revision>) {
        if matches!(report, Report::Swapped { .. } | Report::RolledBack { .. }) {
            self.current.lock().unusable_record = None;
        }
        self.history.report(report, serving);
    }

    pub(crate) fn report_unusable_record(&self, message: String) {
        let earlier = self.current.lock().unusable_record.replace(message.clone());
        if earlier.as_ref() != Some(&message) {
            self.history.report_unusable_record(&message);
        }
    }

    /// Returns whether the last save had succeeded.
    pub(crate) fn set_save_error(&self, error: Option<String>) -> bool {
        std::mem::replace(&mut self.current.lock().save_error, error).is_none()
    }

    pub(super) fn start_progress(&self) -> StartProgress {
        let revisions = &self.current.lock().revisions;
        if revisions.serving.strong_count() > 0 {
            StartProgress::Serving
        } else if let Some((candidate, _)) = revisions.candidate() {
            StartProgress::Syncing {
                informers: unsynced(candidate.awaited()),
                only_awaits_kinds: only_awaits_kinds(&candidate),
            }
        } else if !revisions.has_failed() {
            StartProgress::Loading
        } else if revisions.awaits_approval {
            StartProgress::AwaitsApproval
        } else {
            StartProgress::Failed(revisions.problems.join("; "))
        }
    }

    pub(super) fn readiness(&self) -> Result<(), String> {
        let current = self.current.lock();
        match self.phase(&current) {
            Phase::Running | Phase::Standby if self.is_registered(&current) => Ok(()),
            Phase::Running | Phase::Standby => Err(self
                .error(&current)
                .unwrap_or("its webhooks are not registered yet".into())),
            Phase::Waiting | Phase::Failed => {
                Err(self.error(&current).unwrap_or("it is starting".into()))
            }
        }
    }

    fn is_registered(&self, current: &Current) -> bool {
        let has_webhooks = current
            .revisions
            .serving
            .upgrade()
            .is_some_and(|serving| !serving.webhooks.is_empty());
        !has_webhooks
            || self.webhook_server != Some(WebhookServer::Registers)
            || self.route.registration.borrow().is_complete
    }

    fn phase(&self, current: &Current) -> Phase {
        let (revisions, config) = (&current.revisions, &current.config);
        let is_overdue = |since: Instant| since.elapsed() >= self.cache_sync_timeout;
        match (revisions.serving.upgrade(), revisions.candidate()) {
            (Some(serving), _) if serving.guest.failure().is_some() => Phase::Failed,
            (Some(serving), _) if self.is_preparing(&serving) => Phase::Standby,
            (Some(serving), _) if !serving.awaited().iter().all(|cache| cache.is_synced()) => {
                Phase::Waiting
            }
            (Some(serving), _) if config.paused || serving.exceeds_new_access(config) => {
                Phase::Standby
            }
            (Some(_), _) if self.syncing_gate().term().is_none() => Phase::Standby,
            (Some(_), _) => Phase::Running,
            (None, Some((candidate, since)))
                if is_overdue(since) && !only_awaits_kinds(&candidate) =>
            {
                Phase::Failed
            }
            (None, None) if revisions.has_failed() => Phase::Failed,
            (None, _) => Phase::Waiting,
        }
    }

    fn error(&self, current: &Current) -> Option<String> {
        let (serving, mut errors) = (current.revisions.serving.upgrade(), Vec::new());
        if let Some(serving) = &serving {
            if serving.exceeds_new_access(&current.config) {
                let held = "it starts no syncs until the settings that narrow its access serve";
                errors.push(held.into());
            }
            let failure = serving.guest.failure().map(Into::into);
            let is_stuck = self
                .placement
                .as_ref()
                .is_some_and(|placement| placement.unready() == Some(Unready::Stuck));
            let stuck = || {
                is_stuck.then(|| {
                    "its caches are not current, so this replica cannot take shards".into()
                })
            };
            errors.extend(
                failure
                    .or_else(|| informer_problems(serving))
                    .or_else(stuck),
            );
            errors.extend(
                current
                    .config
                    .warnings(serving.guest.declaration(), self.webhook_server.is_some()),
            );
        }
        if let Some((candidate, since)) = current.revisions.candidate() {
            let overdue = || {
                (since.elapsed() >= self.cache_sync_timeout)
                    .then(|| format!("waiting for {}", unsynced(candidate.awaited()).join("; ")))
            };
            let problem = informer_problems(&candidate).or_else(overdue);
            errors.extend(problem.map(|problem| match serving {
                Some(_) => format!("candidate {}: {problem}", candidate.digest()),
                None => problem,
            }));
        }
        errors.extend(current.revisions.problems.iter().cloned());
        errors.extend(self.route.registration.borrow().problems.iter().cloned());
        if let Some(outage) = &*current.outage.lock() {
            errors.push(format!(
                "the cached revision is used, since the pull fails: {outage}"
            ));
        }
        errors.extend(current.unusable_record.clone());
        (!errors.is_empty()).then(|| errors.join("; "))
    }

    pub(super) fn status(&self, view: &View) -> ComponentStatus {
        let current = self.current.lock();
        let (config, revisions) = (&current.config, &current.revisions);
        ComponentStatus {
            name: config.name.clone(),
            source: config.source.to_string(),
            verdict: Assessment::default(),
            state: self.phase(&current),
            revision: (revisions.serving.upgrade()).map(|serving| serving.digest().into()),
            signer: revisions
                .serving
                .upgrade()
                .and_then(|serving| serving.signer.clone()),
            serving_since: current.serving_since.clone(),
            error: self.error(&current),
            paused: config.paused,
            shards: match &self.placement {
                Some(placement) => ShardsStatus::new(
                    &config.name,
                    config.shards.unwrap_or(self.default_shards),
                    placement,
                    view,
                ),
                None => ShardsStatus::unsharded(
                    self.gate.term().is_some() && revisions.serving.strong_count() > 0,
                ),
            },
            probation: revisions.is_on_probation,
            probation_waits_for: (current.probation.clone())
                .filter(|_| revisions.is_on_probation)
                .map(|probation| match revisions.awaits_other_shards {
                    true => probation.of_other_shards(),
                    false => probation,
                }),
            shadow_run: revisions
                .awaiting_verdict
                .as_ref()
                .map(ShadowRunStatus::new),
            held: revisions.held.clone().and_then(HeldStatus::new),
            webhooks: revisions
                .serving
                .upgrade()
                .map(|serving| WebhookStatus::all_of(&serving.webhooks))
                .unwrap_or_default(),
            rollout: RecordStatus::new(&revisions.record, current.save_error.clone()),
            cpu_seconds: self.usage.cpu_seconds(),
            memory_bytes: self.usage.memory_bytes(),
            mailbox_bytes: self.usage.mailbox_bytes(),
            instances: self.usage.instances(),
            history: self.history.changes(),
        }
    }
}

/// Whether the revision waits only for kinds that the cluster does not serve.
fn only_awaits_kinds(revision: &Revision) -> bool {
    revision.awaited().iter().all(|cache| {
        let mut states = (cache.informers().iter()).map(|informer| informer.store().state());
        states.all(|state| cache.accepts(&state) || state.problem == Some(Problem::NotServed))
    })
}

fn informer_problems(revision: &Revision) -> Option<String> {
    let mut problems = Vec::new();
    for cache in revision.awaited() {
        for informer in cache.informers() {
            let state = informer.store().state();
            let is_expected = state.problem == Some(Problem::NotServed) && cache.accepts(&state);
            if let Some(problem) = state.problem.filter(|_| !is_expected) {
                problems.push(format!("{}: {problem}", informer.target()));
            }
        }
    }
    problems.sort();
    problems.dedup();
    (!problems.is_empty()).then(|| problems.join("; "))
}
