//! One component: follows its source, prepares each new revision aside, and switches to it.
//!
//! Whatever goes wrong before the switch, the revision that is serving goes on.

use std::{collections::HashMap, sync::Arc, time::Duration};

use davit_core::{
    controller::Controller,
    guest_metrics::GuestMetrics,
    reports::Reports,
    supervisor::RunContext,
    task::{self, Task},
};
use davit_wasm::{Guest, LoadError, Settings};
use futures::future::{BoxFuture, OptionFuture, join_all};
use tokio_util::sync::CancellationToken;

use super::{Services, revision::Revision, status::Standing};
use crate::{
    ComponentConfig,
    sources::{Content, SourceFollower},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(300);

pub(super) struct Component {
    loader: Loader,
    serving: Option<Arc<Revision>>,
    controllers: HashMap<String, Running>,
}

/// A controller, or what is left of one that a swap has dropped.
struct Running {
    controller: Option<Controller>,
    stop: CancellationToken,
    task: Task,
}

#[derive(Clone)]
struct Loader {
    config: Arc<ComponentConfig>,
    settings: Arc<Settings>,
    standing: Arc<Standing>,
    services: Arc<Services>,
}

impl Component {
    pub(super) fn new(config: ComponentConfig, standing: Arc<Standing>, services: Arc<Services>) -> Self {
        let environment = &services.environment;
        let settings = Settings {
            component: config.name.clone(),
            config: config.config.to_string().into(),
            host_namespace: environment.namespace.clone(),
            memory_limit: config.limits.memory.unwrap_or(environment.options.memory_limit),
            call_timeout: config.limits.sync_timeout.unwrap_or(environment.options.sync_timeout),
            reports: Reports::new(&config.name, environment.health.clone(), environment.gate.clone()),
            metrics: GuestMetrics::new(&config.name, &environment.metrics),
        };
        Self {
            loader: Loader { config: Arc::new(config), settings: Arc::new(settings), standing, services },
            serving: None,
            controllers: HashMap::new(),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.loader.config.name
    }

    pub(super) async fn run(mut self, cx: RunContext) {
        let mut source = SourceFollower::new(&self.loader.config, &self.loader.services.environment);
        let mut candidate: Option<(String, BoxFuture<'static, Option<Arc<Revision>>>)> = None;
        loop {
            tokio::select! {
                biased;
                () = cx.stopping() => break,
                Some(prepared) = OptionFuture::from(candidate.as_mut().map(|(_, prepare)| prepare)) => {
                    candidate = None;
                    prepared.into_iter().for_each(|revision| self.switch_to(revision, &cx));
                }
                content = source.next() => match (content, &self.serving) {
                    (Ok(content), _) if candidate.as_ref().is_some_and(|(digest, _)| *digest == content.digest) => {}
                    (Ok(content), Some(serving)) if serving.digest() == content.digest => {
                        candidate = None;
                        self.loader.standing.set_serving(serving);
                    }
                    (Ok(content), _) => candidate = Some((content.digest.clone(), Box::pin(self.loader.clone().prepare(content)))),
                    (Err(error), _) => {
                        candidate = None;
                        self.loader.refuse(&error);
                    }
                },
            }
        }
        drop(candidate);
        join_all(self.controllers.into_values().map(|running| running.task)).await;
    }

    fn switch_to(&mut self, revision: Arc<Revision>, cx: &RunContext) {
        let Loader { settings, standing, services, .. } = &self.loader;
        let declaration = revision.guest.declaration();
        settings.reports.declare(&declaration.checks);
        settings.metrics.declare(&declaration.metrics);

        for (name, running) in &mut self.controllers {
            if !revision.specs.iter().any(|(declared, _)| declared == name) {
                running.controller = None;
                running.stop.cancel();
            }
        }
        self.controllers.retain(|_, running| !running.task.is_finished());

        let _guest_threads = services.engine.threads().enter();
        for (name, spec) in revision.specs.iter().cloned() {
            let result = match self.controllers.get(&name).and_then(|running| running.controller.as_ref()) {
                Some(controller) => controller.replace(spec),
                None => Controller::new(&format!("{}/{name}", settings.component), spec, &services.environment.metrics)
                    .map(|controller| {
                        let predecessor = self.controllers.remove(&name).map(|running| running.task);
                        self.controllers.insert(name, Running::start(controller, predecessor, cx));
                    }),
            };
            if let Err(error) = result {
                tracing::error!(%error, "a controller was not started");
            }
        }
        standing.set_serving(&revision);
        services.progress.notify_one();
        match self.serving.replace(revision.clone()) {
            Some(previous) => tracing::info!(revision = revision.digest(), previous = previous.digest(), "swapped"),
            None => tracing::info!(revision = revision.digest(), "serving"),
        }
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
        Self { controller: Some(controller), stop, task }
    }
}

impl Loader {
    /// Compiles, runs the trial `setup`, and waits for the caches. `None` means refused for good.
    async fn prepare(self, content: Content) -> Option<Arc<Revision>> {
        let mut retry_after = FIRST_RETRY;
        let guest = loop {
            let code = self.services.engine.load(content.wasm.clone(), &content.digest).await;
            let error = match async { Guest::set_up(code?, self.settings.clone()).await }.await {
                Ok(guest) => break guest,
                Err(error) => error,
            };
            self.refuse(&format!("{} ({}): {error}", self.config.source, content.digest));
            // These can be the machine's fault rather than the file's.
            if !matches!(error, LoadError::Compiler(_) | LoadError::CompileTimeout(_) | LoadError::Setup(_)) {
                return None;
            }
            tokio::time::sleep(retry_after).await;
            retry_after = (retry_after * 2).min(LAST_RETRY);
        };
        drop(content);
        let revision = Arc::new(
            Revision::assemble(guest, &self.config, &self.services).inspect_err(|error| self.refuse(error)).ok()?,
        );
        self.standing.set_candidate(&revision);
        self.services.progress.notify_one();
        join_all(revision.awaited.iter().map(|cache| cache.synced())).await;
        Some(revision)
    }

    fn refuse(&self, error: &str) {
        if self.standing.set_refusal(error) {
            tracing::error!(error, "not loaded");
        }
        self.services.progress.notify_one();
    }
}
