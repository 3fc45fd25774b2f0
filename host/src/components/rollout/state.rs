//! The rollout of one component, as a state machine.
//!
//! An event only updates facts: what the source holds, which revisions are loaded, what the record
//! says, and who leads. [`Rollout::settle`] then derives from the facts what should be loaded and
//! what should serve, so the order of events cannot leave a stale decision behind. A rollback is
//! an edit of the record, and a standby or a new process follows it by the same rules as the
//! leader that made it.

use super::{
    conversions::ConversionFacts,
    messages::{
        AccessFit, Action, Event, LoadKey, LoadRefusal, LoadState, Report, RolloutConfig, ShadowRun,
    },
    record::{Edit, Record, RevisionId, Rollback, RollbackReason},
    record_copy::RecordCopy,
    shadow::ShadowVerdict,
    shards::{HeldShards, Trial},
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
    /// Set with sharding.
    pub(super) shards: Option<HeldShards>,
    /// Whether the record has been read since this host last held no shard.
    pub(super) has_read_for_shards: bool,
    /// Why the controllers take no keys, if they take none.
    pub(super) idleness: Option<Idleness>,
    /// What this term last recorded as serving.
    pub(super) recorded_serving: Option<RevisionId>,
    /// The latest refusal that was reported, so that a retry does not repeat it.
    pub(super) reported: Option<String>,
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
    pub(super) skipped: Option<Rollback>,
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
pub(super) enum Idleness {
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
    pub(super) restored_by: Option<Rollback>,
    pub(super) recorded_trial: Option<Trial>,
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
            shards: None,
            has_read_for_shards: false,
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

    pub(crate) fn serving(&self) -> Option<&RevisionId> {
        self.active().map(|active| &active.key.revision)
    }

    /// Whether this host knows that the serving revision has passed probation. With sharding, the
    /// host that acts on this need not lead the rollout.
    pub(crate) fn is_good(&self) -> bool {
        let is_recorded = self.shards.is_some()
            && self.record.has_seen_stored()
            && self.record.get().last_good.as_ref() == self.serving();
        self.active()
            .is_some_and(|active| is_recorded || active.stage == RevisionStage::Good)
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
            Event::ShardsChanged(held) => self.shards_changed(held),
            Event::RecordRead(stored) => self.record_read(stored),
            Event::PredecessorRead(record) => self.predecessor = Some(record),
            Event::RecordSaved(stored) => self.record.end_save(stored),
            Event::ProbationProgress(has_synced_all_keys) => {
                self.advance_probation(RevisionStage::Probation {
                    has_synced_all_keys,
                })
            }
            Event::ShadowRunEnded(hold) => self.end_shadow_run(hold.map(|hold| *hold)),
            Event::Conversions(facts) => self.record_conversions(facts),
            Event::SignedAs { digest, manifest } => self.record_manifest(digest, manifest),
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

    pub(super) fn active_mut(&mut self) -> Option<&mut Active> {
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
        self.has_read_for_shards = true;
        self.role = match self.role {
            Role::Starting { leads: false } | Role::Standby => Role::Standby,
            Role::Starting { leads: true } | Role::CatchingUp | Role::Leader => Role::Leader,
        };
    }

    fn record_conversions(&mut self, facts: Box<ConversionFacts>) {
        let record = self.record.get();
        if self.role == Role::Leader
            && record.conversions.with(&facts, record.revisions()) != record.conversions
        {
            self.record.edit(Edit::SetConversions(facts));
        }
    }

    fn record_manifest(&mut self, digest: String, manifest: String) {
        let record = self.record.get();
        if self.role == Role::Leader
            && record.revisions().any(|revision| revision.digest == digest)
            && record.manifests.get(&digest) != Some(&manifest)
        {
            self.record.edit(Edit::SetManifest { digest, manifest });
        }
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
        let passed = passed.filter(|revision| self.pass_own_shards(revision));
        if let Some(revision) = passed.filter(|_| self.role == Role::Leader) {
            self.report(Report::Passed(revision.digest.clone()));
            self.record_pass(revision);
        }
    }

    pub(super) fn record_pass(&mut self, revision: RevisionId) {
        let secrets = self.config.secrets.clone();
        self.record.edit(Edit::Pass { revision, secrets });
    }

    pub(super) fn report_refusal(&mut self, digest: Option<String>, refusal: LoadRefusal) {
        if self.reported.as_ref() != Some(&refusal.message) {
            self.reported = Some(refusal.message.clone());
            self.report(Report::Refused { digest, refusal });
        }
    }

    pub(super) fn report(&mut self, report: Report) {
        self.actions.push(Action::Report(report));
    }
}
