//! How each component stands, for `/status` and readiness.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::{cache::Problem, gate::Gate, health::CheckError, startup::unsynced};
use davit_wasm::Usage;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    journal::{Entry, Journal},
    revision::Revision,
};
use crate::{
    ComponentConfig,
    environment::Environment,
    sources::Outage,
    status::{self, ControllerStatus, InformerStatus},
};

/// The standings of all components, each with its readiness check.
pub(super) struct Board {
    environment: Arc<Environment>,
    standings: Mutex<BTreeMap<String, Arc<Standing>>>,
    config_error: Mutex<Option<String>>,
}

impl Board {
    pub(super) fn new(environment: Arc<Environment>) -> Arc<Self> {
        Arc::new(Self {
            environment,
            standings: Mutex::default(),
            config_error: Mutex::default(),
        })
    }

    /// Adds a component, or notes its new configuration.
    pub(super) fn enter(&self, config: &ComponentConfig) -> Result<Arc<Standing>, CheckError> {
        let mut standings = self.standings.lock();
        if let Some(standing) = standings.get(&config.name) {
            *standing.config.lock() = config.clone();
            return Ok(standing.clone());
        }
        let standing = Standing::new(config, &self.environment);
        let checked = standing.clone();
        self.environment
            .health
            .readiness
            .add(&config.name, Arc::new(move || checked.readiness()))?;
        standings.insert(config.name.clone(), standing.clone());
        Ok(standing)
    }

    pub(super) fn remove(&self, name: &str) {
        if let Some(standing) = self.standings.lock().remove(name) {
            self.environment.health.readiness.remove(name);
            standing.journal.close();
        }
    }

    pub(super) fn set_config_error(&self, error: Option<String>) {
        *self.config_error.lock() = error;
    }

    pub(super) fn progress(&self) -> Vec<(String, Progress)> {
        self.standings
            .lock()
            .iter()
            .map(|(name, standing)| (name.clone(), standing.progress()))
            .collect()
    }

    pub(super) fn status(&self) -> HostStatus {
        let election_error = self
            .environment
            .election_failure
            .get()
            .and_then(|failure| failure.borrow().clone());
        let mut components: Vec<_> = self
            .standings
            .lock()
            .values()
            .map(|standing| standing.status())
            .collect();
        for component in components
            .iter_mut()
            .filter(|it| matches!(it.state, State::Standby) && !it.paused)
        {
            component.error = component.error.take().or(election_error.clone());
        }
        HostStatus {
            identity: self.environment.identity.clone(),
            time: status::now(),
            leader: self.environment.gate.term().is_some(),
            election_error,
            config_error: self.config_error.lock().clone(),
            components,
            controllers: self.environment.roster.statuses(),
            informers: self
                .environment
                .cluster
                .iter()
                .flat_map(|it| status::informers(&it.informers))
                .collect(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct HostStatus {
    identity: String,
    time: String,
    leader: bool,
    election_error: Option<String>,
    config_error: Option<String>,
    components: Vec<ComponentStatus>,
    controllers: Vec<ControllerStatus>,
    informers: Vec<InformerStatus>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ComponentStatus {
    name: String,
    source: String,
    state: State,
    revision: Option<String>,
    serving_since: Option<String>,
    error: Option<String>,
    paused: bool,
    probation: bool,
    cpu_seconds: f64,
    memory_bytes: u64,
    instances: u64,
    history: Vec<Entry>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Waiting,
    Standby,
    Running,
    Failed,
}

/// How far a component has come towards its first revision.
pub(super) enum Progress {
    Loading,
    Failed(String),
    Syncing {
        informers: Vec<String>,
        only_awaits_kinds: bool,
    },
    Serving,
}

/// Written by a component's task and read by the servers. It keeps no revision alive.
pub(super) struct Standing {
    pub(super) usage: Arc<Usage>,
    pub(super) journal: Journal,
    config: Mutex<ComponentConfig>,
    gate: Gate,
    cache_sync_timeout: Duration,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    serving: Weak<Revision>,
    serving_since: Option<String>,
    /// A revision that awaits its caches, and since when.
    candidate: Option<(Weak<Revision>, Instant)>,
    refusal: Option<String>,
    outage: Outage,
}

impl Facts {
    fn candidate(&self) -> Option<(Arc<Revision>, Instant)> {
        self.candidate
            .as_ref()
            .and_then(|(revision, since)| Some((revision.upgrade()?, *since)))
    }
}

impl Standing {
    fn new(config: &ComponentConfig, environment: &Environment) -> Arc<Self> {
        Arc::new(Self {
            // First, since it owns the series of the others.
            usage: Usage::new(&config.name, &environment.metrics),
            journal: Journal::new(&config.name, environment),
            config: Mutex::new(config.clone()),
            gate: environment.gate.clone(),
            cache_sync_timeout: environment.options.cache_sync_timeout,
            facts: Mutex::default(),
        })
    }

    pub(super) fn set_candidate(&self, revision: &Arc<Revision>) {
        let mut facts = self.facts.lock();
        (facts.candidate, facts.refusal) = (Some((Arc::downgrade(revision), Instant::now())), None);
    }

    pub(super) fn set_serving(&self, revision: &Arc<Revision>) {
        let mut facts = self.facts.lock();
        if facts.serving.as_ptr() != Arc::as_ptr(revision) {
            facts.serving_since = Some(status::now());
        }
        (facts.serving, facts.refusal) = (Arc::downgrade(revision), None);
        // After a rollback, another revision may still be on its way.
        facts
            .candidate
            .take_if(|(candidate, _)| candidate.as_ptr() == Arc::as_ptr(revision));
        self.journal.set_serving(Some(revision.digest()));
    }

    pub(super) fn clear_serving(&self) {
        self.facts.lock().serving = Weak::new();
        self.journal.set_serving(None);
    }

    pub(super) fn serving(&self) -> Option<Arc<Revision>> {
        self.facts.lock().serving.upgrade()
    }

    pub(super) fn set_outage(&self, outage: Outage) {
        self.facts.lock().outage = outage;
    }

    /// Returns whether that is news.
    pub(super) fn set_refusal(&self, refusal: &str) -> bool {
        self.facts.lock().refusal.replace(refusal.into()).as_deref() != Some(refusal)
    }

    fn progress(&self) -> Progress {
        let facts = self.facts.lock();
        if facts.serving.strong_count() > 0 {
            Progress::Serving
        } else if let Some((candidate, _)) = facts.candidate() {
            Progress::Syncing {
                informers: unsynced(&candidate.awaited),
                only_awaits_kinds: only_awaits_kinds(&candidate),
            }
        } else {
            facts
                .refusal
                .clone()
                .map_or(Progress::Loading, Progress::Failed)
        }
    }

    fn readiness(&self) -> Result<(), String> {
        let status = self.status();
        match status.state {
            State::Running | State::Standby => Ok(()),
            State::Waiting | State::Failed => {
                Err(status.error.unwrap_or_else(|| "it is starting".into()))
            }
        }
    }

    fn status(&self) -> ComponentStatus {
        let (facts, config) = (self.facts.lock(), self.config.lock());
        let (serving, candidate) = (facts.serving.upgrade(), facts.candidate());
        let overreaches = serving
            .as_ref()
            .is_some_and(|it| !it.reaches_no_further_than(&config));
        let state = match (&serving, &candidate) {
            (Some(serving), _) if serving.guest.failure().is_some() => State::Failed,
            (Some(serving), _) if !serving.awaited.iter().all(|cache| cache.is_synced()) => {
                State::Waiting
            }
            (Some(_), _) if config.paused || overreaches || self.gate.term().is_none() => {
                State::Standby
            }
            (Some(_), _) => State::Running,
            (None, Some((candidate, since)))
                if since.elapsed() >= self.cache_sync_timeout && !only_awaits_kinds(candidate) =>
            {
                State::Failed
            }
            (None, None) if facts.refusal.is_some() => State::Failed,
            (None, _) => State::Waiting,
        };
        let candidate_trouble = candidate.and_then(|(candidate, since)| {
            let overdue = || {
                (since.elapsed() >= self.cache_sync_timeout)
                    .then(|| format!("waiting for {}", unsynced(&candidate.awaited).join("; ")))
            };
            let trouble = informer_trouble(&candidate).or_else(overdue)?;
            Some(if serving.is_some() {
                format!("candidate {}: {trouble}", candidate.digest())
            } else {
                trouble
            })
        });
        let serving_trouble = serving.as_ref().and_then(|it| {
            it.guest
                .failure()
                .map(Into::into)
                .or_else(|| informer_trouble(it))
        });
        let outage = facts
            .outage
            .lock()
            .as_ref()
            .map(|it| format!("the cached revision is used, since the pull fails: {it}"));
        let held = overreaches
            .then(|| "it starts no syncs until the settings that narrow its access serve".into());
        let errors: Vec<String> = [
            held,
            serving_trouble,
            candidate_trouble,
            facts.refusal.clone(),
            outage,
        ]
        .into_iter()
        .flatten()
        .collect();
        ComponentStatus {
            name: config.name.clone(),
            source: config.source.to_string(),
            paused: config.paused,
            probation: serving
                .as_ref()
                .is_some_and(|it| it.record.is_on_probation()),
            cpu_seconds: self.usage.cpu_seconds(),
            memory_bytes: self.usage.memory_bytes(),
            instances: self.usage.instances(),
            history: self.journal.entries(),
            state,
            serving_since: facts.serving_since.clone(),
            revision: serving.map(|it| it.digest().into()),
            error: (!errors.is_empty()).then(|| errors.join("; ")),
        }
    }
}

/// Whether all that holds it back is that kinds are not served.
fn only_awaits_kinds(revision: &Revision) -> bool {
    let unsynced = revision.awaited.iter().flat_map(|cache| {
        cache
            .informers()
            .iter()
            .map(|it| it.store().state())
            .filter(|state| !cache.accepts(state))
    });
    unsynced
        .into_iter()
        .all(|state| state.problem == Some(Problem::NotServed))
}

fn informer_trouble(revision: &Revision) -> Option<String> {
    let mut troubles = Vec::new();
    for cache in &revision.awaited {
        for informer in cache.informers() {
            let state = informer.store().state();
            let expected = state.problem == Some(Problem::NotServed) && cache.accepts(&state);
            troubles.extend(
                state
                    .problem
                    .filter(|_| !expected)
                    .map(|problem| format!("{}: {problem}", informer.target())),
            );
        }
    }
    troubles.sort();
    troubles.dedup();
    (!troubles.is_empty()).then(|| troubles.join("; "))
}
