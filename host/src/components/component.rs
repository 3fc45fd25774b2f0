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
    candidate::{Material, Workshop},
    controllers::Controllers,
    journal::Outcome,
    probation::{Charge, Verdict},
    revision::{Identity, Revision},
};
use crate::{
    ComponentConfig,
    sources::{Content, SourceError, SourceFollower},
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
    /// The digest that the source last held; `None` if it could not be read.
    in_source: Option<String>,
    /// The serving code under new settings, while the source holds something that does not serve.
    /// Its identity stays after it has been refused, so that it is tried once.
    adjustment: Option<(Identity, Option<Prepared>)>,
    /// The revisions that were rolled back since the source last gave one that served, and why.
    condemned: Vec<(Identity, String)>,
}

const MAX_CONDEMNED: usize = 16;

type Prepared = BoxFuture<'static, Option<Arc<Revision>>>;

struct Candidate {
    identity: Identity,
    prepared: Prepared,
}

impl Component {
    pub(super) async fn run(
        workshop: Workshop,
        mut configs: watch::Receiver<Arc<ComponentConfig>>,
        cx: RunContext,
    ) {
        let config = configs.borrow_and_update().clone();
        let source = workshop.follow_source(&config);
        let mut this = Self {
            workshop,
            config,
            source,
            controllers: Controllers::default(),
            serving: None,
            fallback: None,
            candidate: None,
            in_source: None,
            adjustment: None,
            condemned: Vec::new(),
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
                    if let Some(revision) = prepared {
                        (this.adjustment, this.condemned) = (None, Vec::new());
                        this.swap_to(revision, &cx);
                    }
                }
                Some(prepared) = OptionFuture::from(this.adjustment.as_mut().and_then(|(_, it)| it.as_mut())) => {
                    this.finish_adjustment(prepared, &cx);
                }
                content = this.source.next() => this.consider(content),
            }
            this.adjust_if_needed();
        }
        let Self {
            workshop,
            controllers,
            source,
            candidate,
            adjustment,
            ..
        } = this;
        drop((source, candidate, adjustment));
        controllers.ended().await;
        workshop.reports.declare(&[]);
    }

    fn reconfigure(&mut self, config: Arc<ComponentConfig>, cx: &RunContext) {
        let old = std::mem::replace(&mut self.config, config);
        if old.paused != self.config.paused {
            tracing::info!(
                "{}",
                if self.config.paused {
                    "paused"
                } else {
                    "resumed"
                }
            );
            if let Some(serving) = self.serving.as_ref().filter(|_| old.paused) {
                // As on gaining leadership, every known key is synced, so checks are reported anew.
                self.controllers
                    .switch_to(serving, &self.workshop.services, cx);
            }
            self.apply_pause();
            if let (Some(serving), Some(fallback), true) =
                (&self.serving, &self.fallback, self.config.paused)
            {
                // Time without syncs proves nothing, so it starts again with the next one.
                serving.record.begin_probation(
                    fallback.record.clone(),
                    self.workshop.services.environment.options.probation,
                );
            }
        }
        if (ComponentConfig {
            paused: self.config.paused,
            ..ComponentConfig::clone(&old)
        }) != *self.config
        {
            // It was made for settings that are no longer wanted.
            (self.candidate, self.adjustment) = (None, None);
            self.withdraw_if_not_granted();
            self.apply_pause();
            self.read_source_again();
        }
    }

    /// Refusing the new settings and serving on would leave the code with what the operator has taken away.
    fn withdraw_if_not_granted(&mut self) {
        self.fallback
            .take_if(|fallback| self.config.admit(fallback.guest.declaration()).is_err());
        let Some(serving) = self.serving.clone() else {
            return;
        };
        let Err(why) = self.config.admit(serving.guest.declaration()) else {
            return;
        };
        self.workshop.refuse(
            Some(serving.digest()),
            "grants",
            &format!("{} was stopped: {why}", serving.digest()),
        );
        serving.record.end_duty();
        (self.serving, self.fallback) = (None, None);
        self.controllers.stop_all_but(|_| false);
        self.workshop.reports.declare(&[]);
        self.workshop.standing.clear_serving();
    }

    fn apply_pause(&mut self) {
        // Access that was taken away must not last while the new settings are awaited, or if they are refused.
        let overreaches = self
            .serving
            .as_ref()
            .is_some_and(|it| !it.reaches_no_further_than(&self.config));
        self.controllers
            .set_paused(self.config.paused || overreaches);
        self.workshop.reports.set_paused(self.config.paused);
    }

    fn read_source_again(&mut self) {
        self.source = self.workshop.follow_source(&self.config);
    }

    fn consider(&mut self, content: Result<Content, SourceError>) {
        self.in_source = content.as_ref().ok().map(|content| content.digest.clone());
        let content = match content {
            Ok(content) => content,
            Err(error) => {
                self.candidate = None;
                return self
                    .workshop
                    .refuse(error.digest.as_deref(), "source", &error.message);
            }
        };
        let identity = Identity::new(&content.digest, &self.config);
        self.candidate
            .take_if(|candidate| candidate.identity != identity);
        if self.candidate.is_some() {
            return;
        }
        if let Some(why) = self.condemnation(&identity) {
            self.workshop.standing.set_refusal(why);
            return;
        }
        let material = match &self.serving {
            Some(serving) if serving.identity() == identity => {
                self.condemned.clear();
                return self.workshop.standing.set_serving(serving);
            }
            Some(serving) if serving.digest() == content.digest => {
                self.adjustment = None;
                Material::Compiled(serving.guest.code().clone())
            }
            _ => Material::Fetched(content),
        };
        self.candidate = Some(Candidate {
            identity,
            prepared: self.prepare(material),
        });
    }

    fn prepare(&self, material: Material) -> Prepared {
        Box::pin(self.workshop.clone().prepare(material, self.config.clone()))
    }

    /// Condemned code gets another chance only with settings that could mend it, and on probation.
    fn condemnation(&self, identity: &Identity) -> Option<&str> {
        let serving = self.serving.as_ref()?;
        let is_other_code = identity.digest != serving.digest();
        let would_be_on_probation = serving.reaches_no_further_than(&self.config);
        let applies = |condemned: &Identity| {
            let unpardoned =
                is_other_code && (condemned.same_inputs(identity) || !would_be_on_probation);
            condemned == identity || (condemned.digest == identity.digest && unpardoned)
        };
        self.condemned
            .iter()
            .find(|(condemned, _)| applies(condemned))
            .map(|(_, why)| why.as_str())
    }

    /// New settings, which may take access away, must not wait for a source that is broken.
    fn adjust_if_needed(&mut self) {
        let Some(serving) = &self.serving else { return };
        let wanted = Identity::new(serving.digest(), &self.config);
        let is_settled = serving.identity() == wanted
            || self.in_source.as_deref() == Some(serving.digest())
            || self
                .adjustment
                .as_ref()
                .is_some_and(|(tried, _)| *tried == wanted)
            || self
                .condemned
                .iter()
                .any(|(condemned, _)| condemned.same_settings(&wanted));
        if !is_settled {
            self.adjustment = Some((
                wanted,
                Some(self.prepare(Material::Compiled(serving.guest.code().clone()))),
            ));
        }
    }

    fn finish_adjustment(&mut self, prepared: Option<Arc<Revision>>, cx: &RunContext) {
        self.adjustment
            .iter_mut()
            .for_each(|(_, prepared)| *prepared = None);
        if let Some(revision) = prepared {
            (self.adjustment, self.candidate) = (None, None);
            self.swap_to(revision, cx);
            // The swap has cleared what was wrong with the source from the status.
            self.read_source_again();
        }
    }

    fn swap_to(&mut self, revision: Arc<Revision>, cx: &RunContext) {
        let Some(previous) = self.serving.clone() else {
            tracing::info!(revision = revision.digest(), "serving");
            return self.switch_to(revision, cx);
        };
        let (cause, message) = if previous.digest() == revision.digest() {
            revision.record.inherit(&previous.record);
            ("configuration", "its configuration changed")
        } else {
            ("source", "its source changed")
        };
        self.begin_probation(&previous, &revision);
        self.switch_to(revision.clone(), cx);
        self.workshop.standing.journal.write(
            Outcome::Swapped,
            Some(&previous),
            Some(revision.digest()),
            cause,
            message,
        );
    }

    fn begin_probation(&mut self, previous: &Arc<Revision>, revision: &Revision) {
        let environment = &self.workshop.services.environment;
        let could_not_sync = self.config.paused || environment.gate.term().is_none();
        if could_not_sync && !previous.record.has_clean_keys() {
            previous.record.presume_clean();
        }
        let is_unproven = previous.record.is_suspect() || !previous.record.has_clean_keys();
        let fallback = self
            .fallback
            .take()
            .filter(|_| is_unproven)
            .unwrap_or_else(|| previous.clone());
        previous.record.end_duty();
        let length = environment.options.probation;
        // Without clean keys, nothing could ever bring it back.
        if !length.is_zero()
            && fallback.record.has_clean_keys()
            && fallback.reaches_no_further_than(&revision.config)
        {
            revision
                .record
                .begin_probation(fallback.record.clone(), length);
            self.fallback = Some(fallback);
        }
    }

    fn follow(&mut self, verdict: Verdict, cx: &RunContext) {
        match verdict {
            Verdict::Passed => {
                tracing::info!(
                    revision = self.serving.as_ref().map(|it| it.digest()),
                    "passed probation"
                );
                self.fallback = None;
            }
            Verdict::Condemned(charge) => self.roll_back(&charge, cx),
            Verdict::Cleared => {
                if let Some((identity, _)) = self.condemned.pop() {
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
        let (Some(bad), Some(restored)) = (self.serving.clone(), self.fallback.take()) else {
            return;
        };
        // It was made from the code that has just been condemned.
        self.adjustment = None;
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
        let settings = if bad.identity().same_settings(&restored.identity()) {
            ""
        } else {
            ", with its new settings,"
        };
        let why = format!(
            "{}{settings} was rolled back after {}",
            bad.digest(),
            charge.explanation
        );
        standing.set_refusal(&why);
        if self.condemned.len() == MAX_CONDEMNED {
            self.condemned.remove(0);
        }
        self.condemned.push((bad.identity(), why));
    }

    fn switch_to(&mut self, revision: Arc<Revision>, cx: &RunContext) {
        let Workshop {
            reports,
            metrics,
            standing,
            services,
        } = &self.workshop;
        reports.declare(&revision.guest.declaration().checks);
        metrics.declare(&revision.guest.declaration().metrics);
        self.controllers.switch_to(&revision, services, cx);
        standing.set_serving(&revision);
        services.progress.notify_one();
        self.serving = Some(revision);
        self.apply_pause();
    }
}
