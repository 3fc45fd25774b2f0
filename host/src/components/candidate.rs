//! Prepares a revision aside, while the one that serves goes on.

use std::{sync::Arc, time::Duration};

use davit_core::{guest::health_checks::GuestHealthChecks, guest::metrics::GuestMetrics};
use davit_wasm::{Code, Guest, LoadError, Settings};
use futures::future::join_all;

use super::{Services, revision::Revision, status::Standing};
use crate::{
    ComponentConfig,
    sources::{Content, SourceFollower},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(300);

/// What a revision is made from.
pub(super) enum Material {
    Fetched(Content),
    Compiled(Code),
}

/// What all revisions of one component share.
#[derive(Clone)]
pub(super) struct Workshop {
    pub(super) standing: Arc<Standing>,
    pub(super) services: Arc<Services>,
    pub(super) reports: Arc<GuestHealthChecks>,
    pub(super) metrics: Arc<GuestMetrics>,
}

impl Workshop {
    pub(super) fn new(name: &str, standing: Arc<Standing>, services: Arc<Services>) -> Self {
        let environment = &services.environment;
        let reports =
            GuestHealthChecks::new(name, environment.health.clone(), environment.gate.clone());
        Self {
            reports,
            metrics: GuestMetrics::new(name, &environment.metrics),
            standing,
            services,
        }
    }

    pub(super) fn follow_source(&self, config: &ComponentConfig) -> SourceFollower {
        let source = SourceFollower::new(config, &self.services.environment);
        self.standing.set_outage(source.outage.clone());
        source
    }

    /// Compiles if need be, runs the trial `setup`, and waits for caches and indexes for as long as
    /// that takes. `None` means refused for good.
    pub(super) async fn prepare(
        self,
        material: Material,
        config: Arc<ComponentConfig>,
    ) -> Option<Arc<Revision>> {
        let digest = match &material {
            Material::Fetched(content) => content.digest.clone(),
            Material::Compiled(code) => code.digest().into(),
        };
        let settings = Arc::new(self.settings(&config));
        let mut retry_after = FIRST_RETRY;
        let guest = loop {
            let code = match &material {
                Material::Fetched(content) => {
                    self.services
                        .engine
                        .load(content.wasm.clone(), &digest)
                        .await
                }
                Material::Compiled(code) => Ok(code.clone()),
            };
            let error = match async { Guest::set_up(code?, settings.clone()).await }.await {
                Ok(guest) => break guest,
                Err(error) => error,
            };
            let (cause, may_be_the_machine) = match error {
                LoadError::Compiler(_) | LoadError::CompileTimeout(_) => ("compiler", true),
                LoadError::Setup(_) => ("setup", true),
                LoadError::Declaration(_) | LoadError::MissingExport { .. } => {
                    ("declaration", false)
                }
                _ => ("file", false),
            };
            self.refuse(
                Some(&digest),
                cause,
                &format!("{} ({digest}): {error}", config.source),
            );
            if !may_be_the_machine {
                return None;
            }
            tokio::time::sleep(retry_after).await;
            retry_after = (retry_after * 2).min(LAST_RETRY);
        };
        drop(material);
        guest
            .check_instances(config.workers)
            .inspect_err(|error| self.refuse(Some(&digest), "limits", error))
            .ok()?;
        let assembled = Revision::assemble(guest, config, &self.services);
        let revision = Arc::new(
            assembled
                .inspect_err(|error| self.refuse(Some(&digest), "grants", error))
                .ok()?,
        );
        self.standing.set_candidate(&revision);
        self.services.progress.notify_one();
        join_all(revision.awaited.iter().map(|cache| cache.synced())).await;
        Some(revision)
    }

    pub(super) fn settings(&self, config: &ComponentConfig) -> Settings {
        let environment = &self.services.environment;
        Settings {
            component: config.name.clone(),
            config: config.config.to_string().into(),
            host_namespace: environment.namespace.clone(),
            quota: environment.quota(config),
            log_level: config.log_level,
            health_checks: self.reports.clone(),
            metrics: self.metrics.clone(),
            usage: self.standing.usage.clone(),
        }
    }

    /// Reports a refusal, unless it is the one that stands already.
    pub(super) fn refuse(&self, digest: Option<&str>, cause: &'static str, error: &str) {
        if self.standing.set_refusal(error) {
            self.standing.journal.write(
                super::journal::Outcome::Refused,
                self.standing.serving().as_deref(),
                digest,
                cause,
                error,
            );
        }
        self.services.progress.notify_one();
    }
}
