//! How each component stands, for `/status` and readiness.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::{cache::Problem, gate::Gate, startup::unsynced};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::revision::Revision;
use crate::{ComponentConfig, start::Environment};

#[derive(Serialize)]
pub(super) struct HostStatus {
    leader: bool,
    components: Vec<ComponentStatus>,
}

impl HostStatus {
    pub(super) fn of<'a>(gate: &Gate, standings: impl Iterator<Item = &'a Arc<Standing>>) -> Self {
        Self { leader: gate.term().is_some(), components: standings.map(|standing| standing.status()).collect() }
    }
}

#[derive(Serialize)]
struct ComponentStatus {
    name: String,
    source: String,
    state: State,
    revision: Option<String>,
    error: Option<String>,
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
    Syncing { informers: Vec<String>, only_awaits_kinds: bool },
    Serving,
}

/// Written by a component's task and read by the servers. It keeps no revision alive.
pub(super) struct Standing {
    name: String,
    source: String,
    gate: Gate,
    cache_sync_timeout: Duration,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    serving: Weak<Revision>,
    /// A revision that awaits its caches, and since when.
    candidate: Option<(Weak<Revision>, Instant)>,
    refusal: Option<String>,
}

impl Facts {
    fn candidate(&self) -> Option<(Arc<Revision>, Instant)> {
        self.candidate.as_ref().and_then(|(revision, since)| Some((revision.upgrade()?, *since)))
    }
}

impl Standing {
    pub(super) fn new(config: &ComponentConfig, environment: &Environment) -> Arc<Self> {
        Arc::new(Self {
            name: config.name.clone(),
            source: config.source.to_string(),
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
        *self.facts.lock() = Facts { serving: Arc::downgrade(revision), ..Facts::default() };
    }

    /// Returns whether that is news.
    pub(super) fn set_refusal(&self, refusal: &str) -> bool {
        self.facts.lock().refusal.replace(refusal.into()).as_deref() != Some(refusal)
    }

    pub(super) fn progress(&self) -> Progress {
        let facts = self.facts.lock();
        if facts.serving.strong_count() > 0 {
            Progress::Serving
        } else if let Some((candidate, _)) = facts.candidate() {
            Progress::Syncing {
                informers: unsynced(&candidate.awaited),
                only_awaits_kinds: only_awaits_kinds(&candidate),
            }
        } else {
            facts.refusal.clone().map_or(Progress::Loading, Progress::Failed)
        }
    }

    pub(super) fn readiness(&self) -> Result<(), String> {
        let status = self.status();
        match status.state {
            State::Running | State::Standby => Ok(()),
            State::Waiting | State::Failed => Err(status.error.unwrap_or_else(|| "it is starting".into())),
        }
    }

    fn status(&self) -> ComponentStatus {
        let facts = self.facts.lock();
        let (serving, candidate) = (facts.serving.upgrade(), facts.candidate());
        let state = match (&serving, &candidate) {
            (Some(serving), _) if serving.guest.failure().is_some() => State::Failed,
            (Some(serving), _) if !serving.awaited.iter().all(|cache| cache.is_synced()) => State::Waiting,
            (Some(_), _) if self.gate.term().is_none() => State::Standby,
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
            Some(if serving.is_some() { format!("candidate {}: {trouble}", candidate.digest()) } else { trouble })
        });
        let serving_trouble =
            serving.as_ref().and_then(|it| it.guest.failure().map(Into::into).or_else(|| informer_trouble(it)));
        let errors: Vec<String> =
            [serving_trouble, candidate_trouble, facts.refusal.clone()].into_iter().flatten().collect();
        ComponentStatus {
            name: self.name.clone(),
            source: self.source.clone(),
            state,
            revision: serving.map(|it| it.digest().into()),
            error: (!errors.is_empty()).then(|| errors.join("; ")),
        }
    }
}

/// Whether all that holds it back is that kinds are not served.
fn only_awaits_kinds(revision: &Revision) -> bool {
    let unsynced = revision
        .awaited
        .iter()
        .flat_map(|cache| cache.informers().iter().map(|it| it.store().state()).filter(|state| !cache.accepts(state)));
    unsynced.into_iter().all(|state| state.problem == Some(Problem::NotServed))
}

fn informer_trouble(revision: &Revision) -> Option<String> {
    let mut troubles = Vec::new();
    for cache in &revision.awaited {
        for informer in cache.informers() {
            let state = informer.store().state();
            let expected = state.problem == Some(Problem::NotServed) && cache.accepts(&state);
            troubles
                .extend(state.problem.filter(|_| !expected).map(|problem| format!("{}: {problem}", informer.target())));
        }
    }
    troubles.sort();
    troubles.dedup();
    (!troubles.is_empty()).then(|| troubles.join("; "))
}
