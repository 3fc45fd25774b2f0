//! The rollout of one component, as a state machine.
//!
//! An event only updates facts: what the source holds, which revisions are loaded, what the record
//! says, and who leads. [`Rollout::settle`] then derives from the facts what should be loaded and
//! what should serve, so the order of events cannot leave a stale decision behind. A rollback is
//! an edit of the record, and a standby or a new process follows it by the same rules as the
//! leader that made it.

use super::{
    messages::{
        AccessFit, Action, Event, LoadKey, LoadRefusal, LoadState, Report, RolloutConfig, ShadowRun,
    },
    record::{Edit, Record, RevisionId, Rollback, RollbackReason},
    record_copy::RecordCopy,
    shadow::ShadowVerdict,
};

pub(crate) struct Rollout {
    pub(super) name: String,
    pub(super) config: RolloutConfig,
    pub(super) source: Source,
    pub(super) record: RecordCopy,
    /// The latest record of this component under another source, while this source has served nothing.
    pub(super) predecessor: Option<Record>,
    pub(super) loads: Vec<(LoadKey, LoadState)>,
    pub(super) serving: Serving,
    pub(super) role: Role,
    /// Why the controllers take no keys, if they take none.
    idleness: Option<Idleness>,
    /// What this term last recorded as serving.
    recorded_serving: Option<RevisionId>,
    /// The latest refusal that was reported, so that a retry does not repeat it.
    reported: Option<String>,
    pub(super) shadow_run: Option<ShadowRun>,
    pub(super) reported_hold: Option<ShadowVerdict>,
    pub(super) actions: Vec<Action>,
}

#[derive(Default)]
pub(super) struct Source {
    pub(super) content: SourceContent,
    pub(super) read: SourceRead,
    pub(super) error: Option<String>,
    /// Whether one edit changed both the content and the settings. If so, the code that serves now
    /// must not get those settings.
    pub(super) came_with_settings: bool,
    /// The revision that the source and the settings last asked for.
    last_wanted: Option<LoadKey>,
    /// A rollback that kept an earlier content of the source from serving.
    skipped: Option<Rollback>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum SourceContent {
    #[default]
    Unknown,
    Holds(String),
    Unusable,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum SourceRead {
    #[default]
    Pending,
    /// Pending after an edit of the settings, which may have come with new code.
    PendingAfterEdit,
    Done,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The record has not been read yet, so no code is known to be safe.
    Starting {
        leads: bool,
    },
    Standby,
    /// Elected, but the former leader's last edits have not been read yet.
    CatchingUp,
    Leader,
}

#[derive(Clone, Copy, PartialEq)]
enum Idleness {
    /// This host is a standby, or nothing serves. When that ends, every key is queued anyway.
    NotLeader,
    /// The component is paused, its access was narrowed, or its revision is being rolled back.
    Suspended,
}

pub(super) enum Serving {
    NotYet,
    Revision(Box<Active>),
    /// The revision that served was rolled back or lost its grants, and no other is loaded.
    Stopped,
}

pub(super) struct Active {
    pub(super) key: LoadKey,
    pub(super) fit: AccessFit,
    pub(super) gains_access: bool,
    pub(super) stage: RevisionStage,
    /// A revision that had synced all its keys when it was replaced, before its probation time was
    /// up. A rollback prefers it to the last good revision.
    pub(super) preferred_fallback: Option<RevisionId>,
    /// The rollback that restored this revision, until the check of that rollback has ended.
    restored_by: Option<Rollback>,
}

#[derive(Clone, PartialEq)]
pub(super) enum RevisionStage {
    /// Just switched to, from this revision.
    New {
        replaced: Option<RevisionId>,
    },
    Probation {
        has_synced_all_keys: bool,
    },
    /// It has failed probation, and is rolled back as soon as a fallback is loaded.
    Failed(RollbackReason),
    /// Good as far as a standby knows, or a leader that has not read the record yet. A later read
    /// can put the revision on probation.
    AssumedGood,
    Good,
}

impl Rollout {
    /// `cached` is the record in the cache folder, which counts until a stored one is read.
    pub(crate) fn new(name: &str, config: RolloutConfig, cached: Option<Record>) -> Self {
        let mut record = RecordCopy::default();
        record.assume(|record| *record = cached.unwrap_or_default());
        Self {
            name: name.into(),
            config,
            source: Source::default(),
            record,
            predecessor: None,
            loads: Vec::new(),
            serving: Serving::NotYet,
            role: Role::Starting { leads: false },
            idleness: Some(Idleness::NotLeader),
            recorded_serving: None,
            reported: None,
            shadow_run: None,
            reported_hold: None,
            actions: Vec::new(),
        }
    }

    pub(crate) fn record(&self) -> &Record {
        self.record.get()
    }

    /// Whether an [`Action::SaveRecord`] awaits its answer.
    pub(crate) fn is_saving(&self) -> bool {
        self.record.is_saving()
    }

    pub(crate) fn is_on_probation(&self) -> bool {
        self.active().is_some_and(|active| match active.stage {
            RevisionStage::Probation { .. } => true,
            RevisionStage::Failed(_) => self.idleness == Some(Idleness::Suspended),
            RevisionStage::New { .. } | RevisionStage::AssumedGood | RevisionStage::Good => false,
        })
    }

    /// Whether the record has been read, so that the rollout can ask for code.
    pub(crate) fn has_started(&self) -> bool {
        !matches!(self.role, Role::Starting { .. })
    }

    pub(crate) fn handle(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::Configured {
                config,
                fit,
                gains_access,
            } => self.configure(config, fit, gains_access),
            Event::SourceHolds(digest) => self.source_holds(digest),
            Event::SourceFailed { digest, message } => self.source_failed(digest, message),
            Event::LoadChanged(key, state) => self.load_changed(&key, state),
            Event::Elected => self.set_leading(true),
            Event::Deposed => self.set_leading(false),
            Event::RecordRead(stored) => self.record_read(stored),
            Event::PredecessorRead(record) => self.predecessor = Some(record),
            Event::RecordSaved(stored) => self.record.end_save(stored),
            Event::ProbationProgress(has_synced_all_keys) => {
                self.advance_probation(RevisionStage::Probation {
                    has_synced_all_keys,
                })
            }
            Event::ShadowRunEnded(hold) => self.end_shadow_run(hold.map(|hold| *hold)),
            Event::ProbationPassed => self.pass_probation(),
            Event::ProbationFailed(reason) => self.advance_probation(RevisionStage::Failed(reason)),
            Event::RestoredFailsToo => self.retry_rolled_back(),
        }
        if self.has_started() {
            self.settle();
        }
        std::mem::take(&mut self.actions)
    }

    pub(super) fn active(&self) -> Option<&Active> {
        match &self.serving {
            Serving::Revision(active) => Some(active),
            Serving::NotYet | Serving::Stopped => None,
        }
    }

    fn active_mut(&mut self) -> Option<&mut Active> {
        match &mut self.serving {
            Serving::Revision(active) => Some(active),
            Serving::NotYet | Serving::Stopped => None,
        }
    }

    fn configure(&mut self, config: RolloutConfig, fit: AccessFit, gains_access: bool) {
        let old = std::mem::replace(&mut self.config, config);
        if old.needs_source_read(&self.config) {
            if old.settings != self.config.settings {
                self.source.read = SourceRead::PendingAfterEdit;
                self.source.came_with_settings = false;
            } else if self.source.read == SourceRead::Done {
                self.source.read = SourceRead::Pending;
            }
            self.forget_refused_loads(|_| true);
        }
        if old.source != self.config.source {
            self.source.content = SourceContent::Unknown;
            self.record.abandon_save();
            if self.role == Role::Leader {
                let old_record = Box::new(self.record.get().clone());
                self.record.edit(Edit::Adopt(old_record));
            }
            self.actions.push(Action::ReadRecord);
        }
        if let Some(active) = self.active_mut() {
            (active.fit, active.gains_access) = (fit, gains_access);
        }
    }

    fn source_holds(&mut self, digest: String) {
        // A load may have failed only for want of these bytes.
        self.forget_refused_loads(|key| key.revision.digest == digest);
        self.set_source(SourceContent::Holds(digest));
        if self.source.error.take().is_some() {
            self.reported = None;
        }
        let Some(wanted) = self.wanted() else { return };
        let key = self.key_of(&wanted);
        let before = self.source.last_wanted.replace(key.clone());
        if let Some(before) = before.filter(|before| *before != key && self.role == Role::Leader) {
            self.forget_verdict_on(&before);
            if before.revision != wanted {
                self.retry_if_pushed_again(&wanted);
            }
        }
    }

    fn source_failed(&mut self, digest: Option<String>, message: String) {
        // A source that cannot be read for a moment does not withdraw what it gave before.
        if digest.is_some() || self.source.read != SourceRead::Done {
            self.set_source(SourceContent::Unusable);
        }
        self.source.error = Some(message.clone());
        let cause = "source";
        self.report_refusal(digest, LoadRefusal { cause, message });
    }

    fn set_source(&mut self, content: SourceContent) {
        if self.source.read == SourceRead::PendingAfterEdit && self.source.content != content {
            self.source.came_with_settings = true;
        }
        (self.source.content, self.source.read) = (content, SourceRead::Done);
    }

    fn retry_if_pushed_again(&mut self, wanted: &RevisionId) {
        while let Some(rollback) = self.rollback_of(wanted).cloned() {
            if rollback.superseded_by.is_none() {
                return;
            }
            self.retry(
                rollback,
                "it was pushed again after another revision served",
            );
        }
    }

    fn retry(&mut self, rollback: Rollback, why: &'static str) {
        self.report(Report::Retried(rollback.digest.clone(), why));
        self.record.edit(Edit::Retry(rollback));
    }

    fn retry_rolled_back(&mut self) {
        let rollback = self
            .active_mut()
            .and_then(|active| active.restored_by.take());
        if let Some(rollback) = rollback {
            self.retry(rollback, "the restored revision fails on the same keys");
        }
    }

    fn forget_refused_loads(&mut self, applies: impl Fn(&LoadKey) -> bool) {
        let refused = self.loads.extract_if(.., |(key, state)| {
            matches!(state, LoadState::Refused(_)) && applies(key)
        });
        self.actions
            .extend(refused.map(|(key, _)| Action::Unload(key)));
    }

    fn load_changed(&mut self, key: &LoadKey, state: LoadState) {
        if let Some((_, known)) = self.loads.iter_mut().find(|(known, _)| known == key) {
            *known = state;
        }
    }

    fn set_leading(&mut self, leads: bool) {
        self.record.end_term();
        self.recorded_serving = None;
        if let Some(active) = self.active_mut()
            && active.stage == RevisionStage::Good
        {
            active.stage = RevisionStage::AssumedGood;
        }
        self.role = match (self.role, leads) {
            (Role::Starting { .. }, _) => Role::Starting { leads },
            (_, true) => Role::CatchingUp,
            (_, false) => Role::Standby,
        };
        self.actions.push(Action::ReadRecord);
    }

    fn record_read(&mut self, stored: Option<Record>) {
        if stored.is_none() && !self.record.has_unsaved_edits() {
            // Recording it again writes a deleted or damaged record anew from this host's copy.
            self.recorded_serving = None;
        }
        self.record.receive(stored);
        self.role = match self.role {
            Role::Starting { leads: false } | Role::Standby => Role::Standby,
            Role::Starting { leads: true } | Role::CatchingUp | Role::Leader => Role::Leader,
        };
    }

    fn advance_probation(&mut self, stage: RevisionStage) {
        if let Some(active) = self.active_mut()
            && matches!(active.stage, RevisionStage::Probation { .. })
        {
            active.stage = stage;
        }
    }

    fn pass_probation(&mut self) {
        let passed = self
            .active()
            .filter(|active| matches!(active.stage, RevisionStage::Probation { .. }))
            .map(|active| active.key.revision.clone());
        if let Some(revision) = passed.filter(|_| self.role == Role::Leader) {
            self.report(Report::Passed(revision.digest.clone()));
            self.record_pass(revision);
        }
    }

    fn record_pass(&mut self, revision: RevisionId) {
        let secrets = self.config.secrets.clone();
        self.record.edit(Edit::Pass { revision, secrets });
    }

    /// Makes what is loaded, what serves and what is stored agree with the facts.
    fn settle(&mut self) {
        self.stop_if_not_granted();
        self.roll_back_if_failed();
        self.note_skipped_source();
        self.switch_to_best();
        self.update_stage();
        self.stop_if_nothing_can_replace();
        self.update_loads();
        self.report_refused_choice();
        self.update_suspension();
        if self.role == Role::Leader {
            self.record_what_serves();
        }
        self.update_shadow_run();
        // A standby stores its verdict too, or `host approve` would not know the digest.
        if (self.role == Role::Leader || self.record.has_unsaved_verdict())
            && let Some(edits) = self.record.begin_save()
        {
            let record = Box::new(self.record.get().clone());
            self.actions.push(Action::SaveRecord { edits, record });
        }
    }

    /// Serving on would leave the code with what the operator has taken away.
    fn stop_if_not_granted(&mut self) {
        let Some(active) = self.active() else { return };
        if let AccessFit::NotGranted(why) = &active.fit {
            let digest = active.key.revision.digest.clone();
            let (cause, message) = ("grants", format!("{digest} was stopped: {why}"));
            self.report_refusal(Some(digest), LoadRefusal { cause, message });
            self.stop();
        }
    }

    fn stop(&mut self) {
        self.serving = Serving::Stopped;
        self.actions.extend([Action::EndProbation, Action::Stop]);
    }

    fn roll_back_if_failed(&mut self) {
        let Some(Active {
            key,
            stage: RevisionStage::Failed(reason),
            ..
        }) = self.active()
        else {
            return;
        };
        let mut fallbacks = self.fallbacks().into_iter();
        let Some(restored) = fallbacks.find(|fallback| self.is_ready(fallback)) else {
            return;
        };
        if self.rollback_of(&key.revision).is_none() {
            let (bad, secrets) = (key.revision.clone(), Some(self.config.secrets.clone()));
            let mut rollback = Rollback::new(&bad, &restored, secrets, reason.clone());
            // Settings that were edited after the code's first rollback did not arrive with it.
            let mut earlier = self.record.get().rolled_back.iter();
            let is_retry = earlier.any(|earlier| earlier.digest == bad.digest);
            rollback.with_settings &= !(is_retry && rollback.is_of_code());
            self.record.edit(Edit::Serve(bad.clone()));
            self.record.edit(Edit::RollBack {
                bad,
                rollback,
                restored,
            });
        }
    }

    fn note_skipped_source(&mut self) {
        let Some(wanted) = self.wanted() else { return };
        let Some(rollback) = self.rollback_of(&wanted).cloned() else {
            return;
        };
        let before = self.source.skipped.replace(rollback.clone());
        // For the serving revision, the switch away from it reports the rollback.
        let serves = (self.active()).is_some_and(|active| active.key.revision == wanted);
        if !serves && before.is_none_or(|before| before.reason != rollback.reason) {
            self.report(Report::Skipped(wanted.digest, rollback.reason.message));
        }
    }

    fn switch_to_best(&mut self) {
        let best = self.candidates().pop();
        let may_serve = |revision: &RevisionId| self.is_ready(revision) && !self.is_gated(revision);
        let Some(revision) = best.filter(may_serve) else {
            return;
        };
        let key = self.key_of(&revision);
        if self.active().is_some_and(|active| active.key == key) {
            return;
        }
        let mut next = Active {
            key: key.clone(),
            fit: AccessFit::Within,
            gains_access: false,
            stage: RevisionStage::New { replaced: None },
            preferred_fallback: None,
            restored_by: None,
        };
        self.actions.push(Action::Switch(key));
        self.reported = None;
        if self.idleness == Some(Idleness::Suspended) {
            // The switch queues every key, so the end of the suspension need not.
            self.idleness = Some(Idleness::NotLeader);
        }
        let report = match std::mem::replace(&mut self.serving, Serving::Stopped) {
            Serving::Revision(replaced) => self.take_over(*replaced, &mut next),
            Serving::NotYet | Serving::Stopped => Report::Started(revision.digest),
        };
        self.serving = Serving::Revision(Box::new(next));
        self.report(report);
    }

    /// Carries over to `next` what it needs from the revision that it replaces.
    fn take_over(&mut self, replaced: Active, next: &mut Active) -> Report {
        let (old, new) = (replaced.key.revision, &next.key.revision);
        let (from, to) = (old.digest.clone(), new.digest.clone());
        let rollback = self.rollback_of(&old).cloned();
        let has_last_good = self
            .record
            .get()
            .last_good
            .as_ref()
            .is_some_and(|good| !matches!(self.load_state(good), Some(LoadState::Refused(_))));
        let can_be_restored = match replaced.stage {
            RevisionStage::Probation {
                has_synced_all_keys,
            } => has_synced_all_keys || !has_last_good,
            RevisionStage::Failed(_) => !has_last_good,
            RevisionStage::New { .. } | RevisionStage::AssumedGood | RevisionStage::Good => false,
        };
        next.preferred_fallback = Some(old.clone())
            .filter(|old| can_be_restored && rollback.is_none() && old != new)
            .or(replaced.preferred_fallback)
            .filter(|preferred_fallback| preferred_fallback != new);
        next.stage = match replaced.stage {
            // Only the access has changed.
            RevisionStage::Good if old == *new => RevisionStage::Good,
            _ => RevisionStage::New {
                replaced: Some(old),
            },
        };
        match rollback.filter(|_| self.wanted().as_ref() != Some(new)) {
            Some(rollback) => {
                let reason = rollback.reason.clone();
                if matches!(replaced.stage, RevisionStage::Failed(_)) && !rollback.is_requested() {
                    next.restored_by = Some(rollback);
                    self.actions.push(Action::CheckRollback);
                }
                let to = Some(to);
                Report::RolledBack { to, reason }
            }
            None => Report::Swapped { from, to },
        }
    }

    /// Starts or ends probation, as the record and the configuration ask.
    fn update_stage(&mut self) {
        let Some(active) = self.active() else { return };
        let (revision, stage) = (active.key.revision.clone(), active.stage.clone());
        if self.rollback_of(&revision).is_some() || self.awaits_shadow_run(&active.key) {
            return;
        }
        let leads = self.role == Role::Leader;
        // A first install has nothing to be compared with.
        self.record.assume(|record| {
            record.last_good.get_or_insert_with(|| revision.clone());
        });
        let record = self.record.get();
        let is_last_good = record.last_good.as_ref() == Some(&revision);
        let is_approved = record.approved.as_ref() == Some(&revision.digest)
            && revision.settings == self.config.settings;
        let is_good = is_last_good || is_approved || !self.config.has_probation;
        let is_on_probation = matches!(
            stage,
            RevisionStage::Probation { .. } | RevisionStage::Failed(_)
        );
        // Passing uses an approval up, so that it does not cover a later edit too.
        if leads && (is_approved || (is_good && !is_last_good && stage != RevisionStage::Good)) {
            self.record_pass(revision.clone());
        }
        let next = if stage == RevisionStage::Good {
            RevisionStage::Good
        } else if is_good {
            if !matches!(stage, RevisionStage::AssumedGood) {
                self.actions.push(Action::EndProbation);
            }
            if leads && self.record.has_seen_stored() {
                RevisionStage::Good
            } else {
                RevisionStage::AssumedGood
            }
        } else if is_on_probation {
            stage
        } else {
            let mut baseline = self.fallbacks();
            match stage {
                RevisionStage::New { replaced } => {
                    baseline.extend(replaced.filter(|replaced| *replaced != revision));
                }
                // No switch has queued the keys that probation needs to see.
                _ => self.actions.push(Action::Resync),
            }
            self.actions.push(Action::StartProbation { baseline });
            RevisionStage::Probation {
                has_synced_all_keys: false,
            }
        };
        if let Some(active) = self.active_mut() {
            if matches!(next, RevisionStage::Good | RevisionStage::AssumedGood) {
                active.preferred_fallback = None;
            }
            active.stage = next;
        }
    }

    /// Rolled-back code does not serve on, even if that leaves the component with no code.
    fn stop_if_nothing_can_replace(&mut self) {
        let Some(active) = self.active() else { return };
        let Some(rollback) = self.rollback_of(&active.key.revision) else {
            return;
        };
        let is_refused = |revision: &RevisionId| {
            matches!(self.load_state(revision), Some(LoadState::Refused(_)))
        };
        if self.source.read == SourceRead::Done && self.candidates().iter().all(is_refused) {
            let report = Report::RolledBack {
                to: None,
                reason: rollback.reason.clone(),
            };
            self.report(report);
            self.stop();
        }
    }

    fn update_loads(&mut self) {
        let needed = self.needed_loads();
        // Loads start first, so that they can reuse the code and the watches of those that end.
        for key in &needed {
            if !self.loads.iter().any(|(known, _)| known == key) {
                self.loads.push((key.clone(), LoadState::Loading));
                self.actions.push(Action::Load(key.clone()));
            }
        }
        let unneeded = self.loads.extract_if(.., |(key, _)| !needed.contains(key));
        self.actions
            .extend(unneeded.map(|(key, _)| Action::Unload(key)));
    }

    fn report_refused_choice(&mut self) {
        if self.source.error.is_none()
            && let Some((digest, refusal)) = self.refused_choice()
        {
            self.report_refusal(Some(digest), refusal);
        }
    }

    fn update_suspension(&mut self) {
        let is_suspended = self.active().is_some_and(|active| {
            let awaits_fallback = matches!(active.stage, RevisionStage::Failed(_))
                && self
                    .fallbacks()
                    .iter()
                    .any(|fallback| matches!(self.load_state(fallback), Some(LoadState::Loading)));
            self.config.paused || awaits_fallback || !self.may_go_on(active)
        });
        let idleness = match self.role {
            _ if is_suspended => Some(Idleness::Suspended),
            Role::Leader if self.active().is_some() => None,
            _ => Some(Idleness::NotLeader),
        };
        let before = std::mem::replace(&mut self.idleness, idleness);
        if before == Some(Idleness::Suspended) && idleness != before && self.active().is_some() {
            // Health checks are reported anew only by syncs.
            self.actions.push(Action::Resync);
        }
        match (before, idleness) {
            (Some(_), None) => self.actions.push(Action::SetSyncing(true)),
            // First, so that no sync starts on a revision that is switched to for a later term.
            (None, Some(_)) => self.actions.insert(0, Action::SetSyncing(false)),
            _ => {}
        }
    }

    fn record_what_serves(&mut self) {
        let Some(active) = self.active() else { return };
        let revision = active.key.revision.clone();
        if self.candidates().last() != Some(&revision) || self.awaits_shadow_run(&active.key) {
            return;
        }
        self.record_reach(&active.key.clone());
        if self.recorded_serving.as_ref() != Some(&revision) {
            self.recorded_serving = Some(revision.clone());
            self.record.edit(Edit::Serve(revision.clone()));
        }
        if self.wanted().as_ref() != Some(&revision) {
            return;
        }
        let was_skipped = self.source.skipped.take();
        let is_superseded = |rollback: &&Rollback| {
            let is_new_code = ![&rollback.digest, &rollback.restored].contains(&&revision.digest);
            // Old code in the source counts only if this host saw the bad code there before.
            // Otherwise the source may just not have been updated on this host yet.
            let was_reverted = was_skipped.as_ref() == Some(rollback) && !rollback.is_requested();
            rollback.superseded_by.is_none() && (is_new_code || was_reverted)
        };
        let rollbacks = self.record.get().rolled_back.iter().filter(is_superseded);
        for rollback in rollbacks.cloned().collect::<Vec<_>>() {
            let digest = revision.digest.clone();
            self.record.edit(Edit::Supersede { rollback, digest });
        }
    }

    fn report_refusal(&mut self, digest: Option<String>, refusal: LoadRefusal) {
        if self.reported.as_ref() != Some(&refusal.message) {
            self.reported = Some(refusal.message.clone());
            self.report(Report::Refused { digest, refusal });
        }
    }

    pub(super) fn report(&mut self, report: Report) {
        self.actions.push(Action::Report(report));
    }
}
