//! One component: follows its source and its configuration, and decides which revision serves.
//!
//! ```text
//! source or configuration changes → candidate → switch → probation → passed
//!                                       ↓                     ↓
//!                                    refused             rolled back
//! ```
//!
//! A newer change always replaces a candidate, so swaps in quick succession end on the last file.

use std::sync::Arc;

use davit_core::supervisor::RunContext;
use futures::future::{BoxFuture, OptionFuture};
use tokio::sync::watch;

use super::{
    candidate::Workshop,
    controllers::Controllers,
    journal::Outcome,
    probation::{Charge, Verdict},
    revision::{Identity, Revision},
};
use crate::{
    ComponentConfig,
    sources::{Content, SourceFollower},
};

pub(super) struct Component {
    workshop: Workshop,
    config: Arc<ComponentConfig>,
    source: SourceFollower,
    controllers: Controllers,
    serving: Option<Arc<Revision>>,
    /// What a rollback would restore. It keeps its watches and indexes until probation ends.
    fallback: Option<Arc<Revision>>,
    candidate: Option<Candidate>,
    /// The revision that was rolled back, and why. A file that does not load, such as half a copy
    /// of this one, does not pardon it.
    condemned: Option<(Identity, String)>,
}

struct Candidate {
    identity: Identity,
    prepared: BoxFuture<'static, Option<Arc<Revision>>>,
}

impl Component {
    pub(super) async fn run(workshop: Workshop, mut configs: watch::Receiver<Arc<ComponentConfig>>, cx: RunContext) {
        let config = configs.borrow_and_update().clone();
        let source = SourceFollower::new(&config, &workshop.services.environment);
        let mut this = Self {
            workshop,
            config,
            source,
            controllers: Controllers::default(),
            serving: None,
            fallback: None,
            candidate: None,
            condemned: None,
        };
        this.apply_pause();
        loop {
            tokio::select! {
                biased;
                () = cx.stopping() => break,
                Some(verdict) = OptionFuture::from(this.serving.as_ref().map(|it| it.record.verdict())) => this.follow(verdict, &cx),
                Ok(()) = configs.changed() => this.reconfigure(configs.borrow_and_update().clone(), &cx),
                Some(prepared) = OptionFuture::from(this.candidate.as_mut().map(|it| &mut it.prepared)) => {
                    this.candidate = None;
                    prepared.into_iter().for_each(|revision| this.swap_to(revision, &cx));
                }
                content = this.source.next() => this.consider(content),
            }
        }
        let Self { workshop, controllers, source, candidate, .. } = this;
        drop((source, candidate));
        controllers.ended().await;
        workshop.reports.declare(&[]);
    }

    fn reconfigure(&mut self, config: Arc<ComponentConfig>, cx: &RunContext) {
        let old = std::mem::replace(&mut self.config, config);
        if old.paused != self.config.paused {
            tracing::info!("{}", if self.config.paused { "paused" } else { "resumed" });
            if let Some(serving) = self.serving.as_ref().filter(|_| old.paused) {
                // As on gaining leadership, every known key is synced, so checks are reported anew.
                self.controllers.switch_to(serving, &self.workshop.services, cx);
            }
            self.apply_pause();
        }
        if (ComponentConfig { paused: self.config.paused, ..ComponentConfig::clone(&old) }) != *self.config {
            // It was made for settings that are no longer wanted.
            self.candidate = None;
            self.read_source_again();
        }
    }

    fn apply_pause(&mut self) {
        self.controllers.set_paused(self.config.paused);
        self.workshop.reports.set_paused(self.config.paused);
    }

    fn read_source_again(&mut self) {
        self.source = SourceFollower::new(&self.config, &self.workshop.services.environment);
    }

    fn consider(&mut self, content: Result<Content, String>) {
        let content = match content {
            Ok(content) => content,
            Err(error) => {
                self.candidate = None;
                return self.workshop.refuse(None, "source", &error);
            }
        };
        let identity = Identity::new(&content.digest, &self.config);
        self.candidate.take_if(|candidate| candidate.identity != identity);
        if self.candidate.is_some() {
            return;
        }
        if let Some((_, why)) = self.condemned.as_ref().filter(|(condemned, _)| *condemned == identity) {
            self.workshop.standing.set_refusal(why);
            return;
        }
        match &self.serving {
            Some(serving) if serving.identity() == identity => {
                self.condemned = None;
                self.workshop.standing.set_serving(serving);
            }
            serving => {
                let compiled = serving.as_ref().map(|it| it.guest.code().clone());
                let prepared = Box::pin(self.workshop.clone().prepare(content, compiled, self.config.clone()));
                self.candidate = Some(Candidate { identity, prepared });
            }
        }
    }

    fn swap_to(&mut self, revision: Arc<Revision>, cx: &RunContext) {
        let Some(previous) = self.serving.clone() else {
            tracing::info!(revision = revision.digest(), "serving");
            return self.switch_to(revision, cx);
        };
        self.condemned = None;
        // A revision that is doing badly on its own probation is nothing to fall back on.
        let fallback =
            self.fallback.take().filter(|_| previous.record.is_suspect()).unwrap_or_else(|| previous.clone());
        previous.record.end_duty();
        let length = self.workshop.services.environment.options.probation;
        // Without clean keys, nothing could ever bring it back.
        if !length.is_zero() && fallback.record.has_clean_keys() && fallback.reaches_no_further_than(&revision) {
            revision.record.begin_probation(fallback.record.clone(), length);
            self.fallback = Some(fallback);
        }
        let (cause, message) = if previous.digest() == revision.digest() {
            ("configuration", "its configuration changed")
        } else {
            ("source", "its source changed")
        };
        self.switch_to(revision.clone(), cx);
        self.workshop.standing.journal.write(
            Outcome::Swapped,
            Some(&previous),
            Some(revision.digest()),
            cause,
            message,
        );
    }

    fn follow(&mut self, verdict: Verdict, cx: &RunContext) {
        match verdict {
            Verdict::Passed => {
                tracing::info!(revision = self.serving.as_ref().map(|it| it.digest()), "passed probation");
                self.fallback = None;
            }
            Verdict::Condemned(charge) => self.roll_back(&charge, cx),
            Verdict::Cleared => {
                if let Some((identity, _)) = self.condemned.take() {
                    tracing::warn!(
                        revision = identity.digest,
                        "the restored revision fails on the same keys; trying the newer one again"
                    );
                    self.read_source_again();
                }
            }
        }
    }

    fn roll_back(&mut self, charge: &Charge, cx: &RunContext) {
        let (Some(bad), Some(restored)) = (self.serving.clone(), self.fallback.take()) else { return };
        restored.record.begin_retrial(charge);
        self.switch_to(restored.clone(), cx);
        let standing = &self.workshop.standing;
        standing.journal.write(
            Outcome::RolledBack,
            Some(&bad),
            Some(restored.digest()),
            charge.cause,
            &charge.explanation,
        );
        let why = format!("{} was rolled back after {}", bad.digest(), charge.explanation);
        standing.set_refusal(&why);
        self.condemned = Some((bad.identity(), why));
    }

    fn switch_to(&mut self, revision: Arc<Revision>, cx: &RunContext) {
        let Workshop { reports, metrics, standing, services } = &self.workshop;
        reports.declare(&revision.guest.declaration().checks);
        metrics.declare(&revision.guest.declaration().metrics);
        self.controllers.switch_to(&revision, services, cx);
        standing.set_serving(&revision);
        services.progress.notify_one();
        self.serving = Some(revision);
    }
}
