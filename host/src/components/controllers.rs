//! The running controllers of one component. They belong to their names, and outlive revisions.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use davit_core::{
    controller::Controller,
    shards::Shards,
    supervisor::RunContext,
    task::{self, Task},
};
use futures::future::{OptionFuture, join_all};
use tokio_util::sync::CancellationToken;

use super::{
    context::Services,
    restarts::Restarts,
    revision::{Revision, keys::ControllerKeys},
};
use crate::ComponentConfig;

pub(super) struct Controllers {
    running: HashMap<String, Running>,
    paused: bool,
    /// The controllers that the operator has paused one by one.
    paused_by_name: HashSet<String>,
    restarts: Option<Restarts>,
    shards: Option<Shards>,
}

struct Running {
    /// `None` once a revision has dropped it; its last syncs may still be in flight.
    controller: Option<Controller>,
    stop: CancellationToken,
    task: Task,
}

impl Controllers {
    pub(super) fn paused(shards: Option<Shards>) -> Self {
        Self {
            shards,
            running: HashMap::new(),
            paused: true,
            paused_by_name: HashSet::new(),
            restarts: None,
        }
    }

    /// The running controllers that `revision` declares, by their declared names.
    pub(super) fn of(&self, revision: &Revision) -> Vec<(String, Controller, Arc<ControllerKeys>)> {
        let running = revision.controllers.iter().filter_map(|declared| {
            let controller = self.running.get(&declared.name)?.controller.clone()?;
            Some((declared.name.clone(), controller, declared.keys.clone()))
        });
        running.collect()
    }

    /// Starts, switches and stops controllers so that they are those of `revision`.
    pub(super) fn switch_to(&mut self, revision: &Revision, services: &Services, cx: &RunContext) {
        let declared = &revision.controllers;
        self.stop_all_but(|name| declared.iter().any(|declared| declared.name == name));
        let _guest_threads = services.engine.threads().enter();
        for declared in declared {
            let (name, spec) = (declared.name.clone(), declared.spec.clone());
            let result = match self
                .running
                .get(&name)
                .and_then(|running| running.controller.as_ref())
            {
                Some(controller) => controller.replace(spec),
                None => services
                    .environment
                    .controller(Some(&revision.config.name), &name, spec)
                    .map(|controller| {
                        controller.set_paused(self.paused || self.paused_by_name.contains(&name));
                        if let Some(shards) = &self.shards {
                            controller.set_shards(shards.clone());
                        }
                        let predecessor = self.running.remove(&name).map(|running| running.task);
                        self.running
                            .insert(name, Running::start(controller, predecessor, cx));
                    }),
            };
            if let Err(error) = result {
                tracing::error!(%error, "a controller was not started");
            }
        }
        let running = self
            .of(revision)
            .into_iter()
            .map(|(_, controller, _)| controller);
        self.restarts = Restarts::watch(&revision.guest, running.collect());
    }

    pub(super) fn stop_all_but(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.restarts = None;
        for (_, running) in self.running.iter_mut().filter(|(name, _)| !is_kept(name)) {
            running.controller = None;
            running.stop.cancel();
        }
        self.running
            .retain(|_, running| !running.task.is_finished());
    }

    /// Pauses all controllers, or only those that `config` names. Returns whether any is paused.
    pub(super) fn set_paused(&mut self, paused: bool, config: &ComponentConfig) -> bool {
        let named = config
            .controllers
            .iter()
            .filter(|(_, settings)| settings.paused);
        (self.paused, self.paused_by_name) =
            (paused, named.map(|(name, _)| name.clone()).collect());
        let mut is_any_paused = paused;
        for (name, running) in &self.running {
            if let Some(controller) = &running.controller {
                let is_named = self.paused_by_name.contains(name);
                controller.set_paused(paused || is_named);
                is_any_paused |= is_named;
            }
        }
        is_any_paused
    }

    /// Waits for the end of the controllers, once their context has stopped.
    pub(super) async fn ended(self) {
        join_all(self.running.into_values().map(|running| running.task)).await;
    }
}

impl Running {
    fn start(controller: Controller, predecessor: Option<Task>, cx: &RunContext) -> Self {
        let ((cx, stop), run) = (cx.child(), controller.clone());
        let task = task::spawn(async move {
            // An earlier controller of this name may still have a key in flight.
            OptionFuture::from(predecessor).await;
            if let Err(error) = run.run(cx).await {
                tracing::error!(%error, "a controller has ended");
            }
        });
        Self {
            controller: Some(controller),
            stop,
            task,
        }
    }
}
