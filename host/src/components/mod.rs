//! The life of the components: load, serve, swap, stop.

mod component;
mod revision;
mod status;

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, routing::get};
use davit_cluster::Outbound;
use davit_core::{BoxError, supervisor::RunContext, task};
use davit_wasm::Engine;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::Instrument;

use self::{
    component::Component,
    status::{HostStatus, Progress, Standing},
};
use crate::{ComponentConfig, Error, Manager, config::Desired, server::STATUS_PATH, start::Environment};

/// What all components share.
struct Services {
    environment: Arc<Environment>,
    engine: Engine,
    outbound: Outbound,
    /// Signalled when a component loads, fails to, or starts to serve.
    progress: Notify,
}

type Standings = Arc<Mutex<BTreeMap<String, Arc<Standing>>>>;

pub(crate) struct Components {
    services: Arc<Services>,
    standings: Standings,
    components: Vec<Component>,
}

impl Components {
    /// Adds `/status`, the components' readiness checks, and the runnable that runs them.
    pub(crate) fn install(
        manager: &Manager,
        environment: Arc<Environment>,
        _desired: Desired,
        configs: Vec<ComponentConfig>,
    ) -> Result<(), Error> {
        let standings = Standings::default();
        let (shown, gate) = (standings.clone(), environment.gate.clone());
        manager.add_metrics_handler(
            STATUS_PATH,
            get(move || async move { Json(HostStatus::of(&gate, shown.lock().values())) }),
        )?;
        if configs.is_empty() {
            return Ok(());
        }
        let services = Arc::new(Services {
            engine: Engine::new(environment.options.compile.clone(), &environment.metrics)?,
            outbound: Outbound::new(environment.options.client.timeout),
            environment,
            progress: Notify::new(),
        });
        let mut components = Vec::new();
        for config in configs {
            let standing = Standing::new(&config, &services.environment);
            let checked = standing.clone();
            manager.add_readiness_check(&config.name, move || checked.readiness())?;
            standings.lock().insert(config.name.clone(), standing.clone());
            components.push(Component::new(config, standing, services.clone()));
        }
        let this = Self { services, standings, components };
        Ok(manager.add("components", |cx| this.run(cx))?)
    }

    async fn run(mut self, cx: RunContext) -> Result<(), BoxError> {
        let (own_cx, stop) = cx.child();
        let start = |component: Component| {
            let span = tracing::error_span!("component", name = component.name());
            task::spawn(component.run(own_cx.clone()).instrument(span))
        };
        let tasks: Vec<_> = std::mem::take(&mut self.components).into_iter().map(start).collect();
        let started = tokio::select! {
            verdict = self.judge_start() => verdict.inspect_err(|_| stop.cancel()),
            () = cx.stopping() => Ok(()),
        };
        futures::future::try_join_all(tasks).await?;
        Ok(started?)
    }

    /// Fails if no component loads, or if none of those that do has its caches in time.
    async fn judge_start(&self) -> Result<(), String> {
        let timeout = self.services.environment.options.cache_sync_timeout;
        let mut deadline = None;
        loop {
            let all: Vec<_> =
                self.standings.lock().iter().map(|(name, standing)| (name.clone(), standing.progress())).collect();
            let (mut failures, mut unsynced, mut loading, mut stuck) = (Vec::new(), Vec::new(), false, false);
            for (name, progress) in &all {
                match progress {
                    Progress::Serving => return Ok(()),
                    Progress::Loading => loading = true,
                    Progress::Failed(error) => failures.push(format!("{name}: {error}")),
                    Progress::Syncing { informers, only_awaits_kinds } => {
                        deadline.get_or_insert_with(|| task::after(timeout));
                        unsynced.extend(informers.iter().cloned());
                        stuck |= !only_awaits_kinds;
                    }
                }
            }
            if failures.len() == all.len() {
                return Err(format!("none could be loaded: {}", failures.join("; ")));
            }
            let overdue = deadline.is_some_and(|deadline| tokio::time::Instant::now() >= deadline);
            if overdue && !loading {
                // One that only awaits a kind is healthy, and keeps the host up for the others too.
                if !stuck || all.iter().any(|(_, it)| matches!(it, Progress::Syncing { only_awaits_kinds: true, .. })) {
                    return Ok(());
                }
                unsynced.sort();
                unsynced.dedup();
                return Err(format!(
                    "informers did not sync within {timeout:?} (--cache-sync-timeout): {}",
                    unsynced.join("; ")
                ));
            }
            let changed = self.services.progress.notified();
            match deadline.filter(|_| !overdue) {
                Some(deadline) => drop(tokio::time::timeout_at(deadline, changed).await),
                None => changed.await,
            }
        }
    }
}
