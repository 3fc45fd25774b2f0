//! The state of all components, and the whole of `/status`.

use std::{collections::BTreeMap, sync::Arc};

use davit_core::health::CheckError;
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    component::{ComponentState, ComponentStatus, Phase, StartProgress},
    controllers::ControllerStatus,
    informers::{self, InformerStatus},
};
use crate::{ComponentConfig, environment::Environment};

/// Each component in it has a readiness check.
pub(crate) struct StatusRegistry {
    environment: Arc<Environment>,
    components: Mutex<BTreeMap<String, Arc<ComponentState>>>,
    config_error: Mutex<Option<String>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HostStatus {
    identity: String,
    time: String,
    leader: bool,
    election_error: Option<String>,
    config_error: Option<String>,
    components: Vec<ComponentStatus>,
    controllers: Vec<ControllerStatus>,
    informers: Vec<InformerStatus>,
}

impl StatusRegistry {
    pub(crate) fn new(environment: Arc<Environment>) -> Arc<Self> {
        Arc::new(Self {
            environment,
            components: Mutex::default(),
            config_error: Mutex::default(),
        })
    }

    /// Adds a component, or notes its new configuration.
    pub(crate) fn add(&self, config: &ComponentConfig) -> Result<Arc<ComponentState>, CheckError> {
        let mut components = self.components.lock();
        if let Some(state) = components.get(&config.name) {
            state.set_config(config);
            return Ok(state.clone());
        }
        let state = ComponentState::new(config, &self.environment);
        let checked = state.clone();
        let readiness = &self.environment.health.readiness;
        readiness.add(&config.name, Arc::new(move || checked.readiness()))?;
        components.insert(config.name.clone(), state.clone());
        Ok(state)
    }

    pub(crate) fn remove(&self, name: &str) {
        if let Some(state) = self.components.lock().remove(name) {
            self.environment.health.readiness.remove(name);
            state.history.close();
        }
    }

    pub(crate) fn set_config_error(&self, error: Option<String>) {
        *self.config_error.lock() = error;
    }

    pub(crate) fn start_progress(&self) -> Vec<(String, StartProgress)> {
        let components = self.components.lock();
        let progress =
            |(name, state): (&String, &Arc<ComponentState>)| (name.clone(), state.start_progress());
        components.iter().map(progress).collect()
    }

    pub(crate) fn status(&self) -> HostStatus {
        let environment = &self.environment;
        let election_failure = environment.election_failure.get();
        let election_error = election_failure.and_then(|failure| failure.borrow().clone());
        let mut components: Vec<_> = (self.components.lock().values())
            .map(|state| state.status())
            .collect();
        for component in &mut components {
            if matches!(component.state, Phase::Standby) && !component.paused {
                component.error = component.error.take().or(election_error.clone());
            }
        }
        HostStatus {
            identity: environment.identity.clone(),
            time: super::now(),
            leader: environment.gate.term().is_some(),
            election_error,
            config_error: self.config_error.lock().clone(),
            components,
            controllers: environment.controllers.statuses(),
            informers: (environment.cluster.iter())
                .flat_map(|cluster| informers::statuses(&cluster.informers))
                .collect(),
        }
    }
}
