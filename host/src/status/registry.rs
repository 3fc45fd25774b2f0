//! The state of all components, and the whole of `/status`.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use davit_core::{controller::KeyQuery, health::CheckError};
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    checks::{self, FailingCheck},
    cluster_check::ClusterCheck,
    component::{ComponentState, ComponentStatus, Phase, StartProgress},
    controllers::ControllerStatus,
    findings,
    informers::{self, InformerStatus},
    memory::MemoryStatus,
    shards::ShardingStatus,
    verdict::Verdict,
};
use crate::{ComponentConfig, environment::Environment};

/// Each component in it has a readiness check, unless it is a tenant's.
pub(crate) struct StatusRegistry {
    pub(super) environment: Arc<Environment>,
    pub(crate) cluster_check: Option<Arc<ClusterCheck>>,
    is_stopping: AtomicBool,
    components: Mutex<BTreeMap<String, Arc<ComponentState>>>,
    config_error: Mutex<Option<String>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HostStatus {
    identity: String,
    time: String,
    leader: bool,
    pub(super) sharding: Option<ShardingStatus>,
    pub(super) verdict: Verdict,
    pub(super) cluster_error: Option<String>,
    pub(super) failing_checks: Vec<FailingCheck>,
    pub(super) election_error: Option<String>,
    pub(super) config_error: Option<String>,
    pub(super) components: Vec<ComponentStatus>,
    pub(super) controllers: Vec<ControllerStatus>,
    pub(super) informers: Vec<InformerStatus>,
    pub(super) memory: MemoryStatus,
}

impl StatusRegistry {
    pub(crate) fn new(environment: Arc<Environment>) -> Arc<Self> {
        Arc::new(Self {
            cluster_check: ClusterCheck::of(&environment),
            is_stopping: AtomicBool::new(false),
            environment,
            components: Mutex::default(),
            config_error: Mutex::default(),
        })
    }

    /// Adds a component, or notes its new configuration.
    pub(crate) fn add(&self, config: &ComponentConfig) -> Result<Arc<ComponentState>, CheckError> {
        let mut components = self.components.lock();
        if let Some(state) = components.get(&config.name) {
            state.set_config(config, &self.environment.options);
            return Ok(state.clone());
        }
        let state = ComponentState::new(config, &self.environment);
        let checked = state.clone();
        let readiness = &self.environment.health.readiness;
        if config.tenancy.is_none() {
            readiness.add(&config.name, Arc::new(move || checked.readiness()))?;
            if self.environment.options.is_ready_with_webhooks() {
                readiness.leave_out(&config.name);
            }
        }
        self.environment
            .routes
            .add(&config.name, state.route.clone());
        components.insert(config.name.clone(), state.clone());
        Ok(state)
    }

    pub(crate) fn remove(&self, name: &str) {
        if let Some(state) = self.components.lock().remove(name) {
            if state.tenant().is_none() {
                self.environment.health.readiness.remove(name);
            }
            self.environment.routes.remove(name);
            state.history.close();
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<ComponentState>> {
        self.components.lock().get(name).cloned()
    }

    /// How many keys fail on this host, by component.
    pub(crate) fn failing_keys(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for controller in self.environment.controllers.statuses(&KeyQuery::counts()) {
            if let Some(component) = controller.component {
                *counts.entry(component).or_default() += controller.activity.keys_with_errors();
            }
        }
        counts
    }

    pub(crate) fn set_config_error(&self, error: Option<String>) {
        *self.config_error.lock() = error;
    }

    pub(crate) fn start_progress(&self) -> Vec<(String, StartProgress)> {
        let components = self.components.lock();
        let progress =
            |(name, state): (&String, &Arc<ComponentState>)| (name.clone(), state.start_progress());
        components
            .iter()
            .filter(|(_, state)| state.tenant().is_none())
            .map(progress)
            .collect()
    }

    pub(super) fn set_stopping(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    pub(super) fn status(&self, query: &KeyQuery) -> HostStatus {
        let environment = &self.environment;
        let election_failure = environment.election_failure.get();
        let election_error = election_failure.and_then(|failure| failure.borrow().clone());
        let view = environment.fleet.as_ref().map(|fleet| fleet.view());
        let (sharding, view) = (
            view.as_ref().map(ShardingStatus::new),
            view.unwrap_or_default(),
        );
        let components: Vec<_> = (self.components.lock().values())
            .map(|state| state.status(&view))
            .collect();
        let mut status = HostStatus {
            identity: environment.identity.clone(),
            time: super::now(),
            leader: environment.gate.term().is_some(),
            sharding,
            verdict: Verdict::default(),
            cluster_error: self.cluster_check.as_ref().and_then(|check| check.error()),
            failing_checks: checks::failing(&environment.health),
            election_error,
            config_error: self.config_error.lock().clone(),
            components,
            controllers: environment.controllers.statuses(query),
            memory: MemoryStatus::of(&environment.memory),
            informers: (environment.cluster.iter())
                .flat_map(|cluster| informers::statuses(&cluster.informers, &environment.memory))
                .collect(),
        };
        status.verdict = findings::judge(&status, self.is_stopping.load(Ordering::Relaxed));
        for component in &mut status.components {
            component.verdict = status.verdict.of_component(&component.name);
            // After the verdict, which would otherwise count this error once for each component.
            if matches!(component.state, Phase::Standby) && !component.paused {
                component.error = component.error.take().or(status.election_error.clone());
            }
        }
        status
    }
}
