//! The rollout record of one component: what serves, what last passed probation, and what was
//! rolled back.
//!
//! Hosts and `host rollback` change a record only through an [`Edit`]. An edit applies to whatever
//! is stored by then, and applying it twice changes nothing, so writers need not coordinate.
//! Users store these types as JSON: keep old records readable.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    conversions::{ConversionFacts, Conversions},
    shadow::{Reach, ShadowVerdict},
    shards::{HeldShards, PartialPass, Trial},
};
use crate::ProcessConfig;

/// Replicas with different sources can each have a verdict. Past this many, the oldest is forgotten.
const MAX_VERDICTS: usize = 3;
/// Past this many rollbacks, the oldest is forgotten.
pub(super) const MAX_ROLLBACKS: usize = 16;

/// A component's code together with the settings that roll back with it.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(crate) struct RevisionId {
    pub(crate) digest: String,
    #[serde(flatten)]
    pub(crate) settings: RevisionSettings,
}

/// The settings that give no rights. All others always come from the current configuration.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(crate) struct RevisionSettings {
    /// JSON text, which compares exactly after it has been stored.
    pub(crate) config: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) limits: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) workers: Option<u32>,
    /// Of single controllers, by name.
    #[serde(
        default,
        skip_serializing_if = "BTreeMap::is_empty",
        rename = "controllerWorkers"
    )]
    pub(crate) controller_workers: BTreeMap<String, u32>,
    #[serde(default, skip_serializing_if = "ProcessConfig::is_empty")]
    pub(crate) process: ProcessConfig,
}

impl RevisionSettings {
    /// A digest of the settings that could fix failing code.
    pub(super) fn config_digest(&self) -> String {
        let json = match self.process.is_empty() {
            true => serde_json::json!([self.config, self.limits]),
            false => serde_json::json!([self.config, self.limits, self.process]),
        };
        davit_wasm::digest(json.to_string().as_bytes())
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    /// What the leader runs.
    pub(crate) serving: Option<RevisionId>,
    /// The first revision, or the latest that passed probation.
    pub(crate) last_good: Option<RevisionId>,
    /// The good revision before `last_good`, for `host rollback`.
    pub(crate) previous: Option<RevisionId>,
    /// A digest that skips its next probation, after `host approve`.
    pub(crate) approved: Option<String>,
    /// Oldest first.
    pub(crate) rolled_back: Vec<Rollback>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) shadow_verdicts: Vec<ShadowVerdict>,
    /// Of the serving revision, while shadow runs are on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reach: Option<Reach>,
    #[serde(default, skip_serializing_if = "Conversions::is_empty")]
    pub(crate) conversions: Conversions,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) partial_passes: Vec<PartialPass>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) trial: Option<Trial>,
    /// For signed revisions, the digest of the manifest by the digest of the code.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) manifests: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum RollbackCause {
    Traps,
    Errors,
    /// By `host rollback`.
    Requested,
}

impl RollbackCause {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Traps => "traps",
            Self::Errors => "errors",
            Self::Requested => "requested",
        }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RollbackReason {
    pub(crate) cause: RollbackCause,
    /// Completes "it was rolled back after".
    pub(crate) message: String,
    pub(crate) time: String,
}

/// A revision that must not serve.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Rollback {
    pub(crate) digest: String,
    /// See [`RevisionSettings::config_digest`].
    pub(super) config_digest: String,
    pub(super) workers: Option<u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    controller_workers: BTreeMap<String, u32>,
    /// A digest of the names and paths of its secrets. Without one, any secrets match.
    pub(super) secrets: Option<String>,
    /// The digest that took its place.
    pub(super) restored: String,
    /// Whether its settings arrived with the code, and so were rolled back with the code.
    pub(super) with_settings: bool,
    /// Other code that has served from the source since. Once this is set, pushing the rolled-back
    /// revision again gives it a new probation.
    pub(super) superseded_by: Option<String>,
    #[serde(flatten)]
    pub(crate) reason: RollbackReason,
}

impl Rollback {
    pub(super) fn new(
        bad: &RevisionId,
        restored: &RevisionId,
        secrets: Option<String>,
        reason: RollbackReason,
    ) -> Self {
        Self {
            digest: bad.digest.clone(),
            config_digest: bad.settings.config_digest(),
            workers: bad.settings.workers,
            controller_workers: bad.settings.controller_workers.clone(),
            secrets,
            restored: restored.digest.clone(),
            with_settings: bad.settings != restored.settings,
            superseded_by: None,
            reason,
        }
    }

    pub(super) fn is_requested(&self) -> bool {
        self.reason.cause == RollbackCause::Requested
    }

    /// Whether the code was rolled back, rather than only its settings.
    pub(super) fn is_of_code(&self) -> bool {
        self.digest != self.restored
    }

    pub(super) fn has_settings(&self, settings: &RevisionSettings) -> bool {
        self.workers == settings.workers
            && self.controller_workers == settings.controller_workers
            && self.config_digest == settings.config_digest()
    }

    /// Whether this rollback keeps `revision` from serving. `secrets` is `None` where the
    /// configuration is not known.
    pub(super) fn forbids(&self, revision: &RevisionId, secrets: Option<&str>) -> bool {
        if self.digest != revision.digest {
            return false;
        }
        let has_same_secrets = self
            .secrets
            .as_deref()
            .zip(secrets)
            .is_none_or(|(then, now)| then == now);
        match (self.is_of_code(), self.is_requested()) {
            (true, true) => true,
            (true, false) => {
                has_same_secrets && self.config_digest == revision.settings.config_digest()
            }
            (false, _) => has_same_secrets && self.has_settings(&revision.settings),
        }
    }

    fn is_of_same_revision(&self, other: &Self) -> bool {
        (
            &self.digest,
            &self.config_digest,
            self.workers,
            &self.controller_workers,
            &self.secrets,
        ) == (
            &other.digest,
            &other.config_digest,
            other.workers,
            &other.controller_workers,
            &other.secrets,
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Edit {
    Serve(RevisionId),
    /// The revision has passed probation, or needs none.
    Pass {
        revision: RevisionId,
        secrets: String,
    },
    /// The revision has passed probation on these shards.
    PassShards(RevisionId, HeldShards),
    Try(Trial),
    RollBack {
        bad: RevisionId,
        rollback: Box<Rollback>,
        restored: RevisionId,
    },
    /// The source has moved on from the revision of `rollback` to one that serves.
    Supersede {
        rollback: Rollback,
        digest: String,
    },
    /// The revision of this rollback gets another probation.
    Retry(Rollback),
    Approve(String),
    /// A shadow run has ended.
    Judge(Box<ShadowVerdict>),
    /// The source has moved on from the revision of this verdict.
    ForgetVerdict(Box<ShadowVerdict>),
    /// Held revisions with this digest may serve.
    Release(String),
    SetReach(Option<Reach>),
    SetManifest {
        digest: String,
        manifest: String,
    },
    SetConversions(Box<ConversionFacts>),
    /// The component has a new source, and brings the record of its old one.
    Adopt(Box<Record>),
}

impl Edit {
    /// Whether this is a finding about a revision, which stays true whoever leads.
    pub(crate) fn is_verdict(&self) -> bool {
        matches!(
            self,
            Self::RollBack { .. }
                | Self::Retry(_)
                | Self::Judge(_)
                | Self::PassShards(..)
                | Self::Try(_)
        )
    }
}

impl Record {
    /// The rollback that keeps `revision` from serving, if there is one.
    pub(crate) fn rollback_of(
        &self,
        revision: &RevisionId,
        secrets: Option<&str>,
    ) -> Option<&Rollback> {
        let mut newest_first = self.rolled_back.iter().rev();
        newest_first.find(|rollback| rollback.forbids(revision, secrets))
    }

    /// The revisions that a host may have to load from the record alone.
    pub(crate) fn revisions(&self) -> impl Iterator<Item = &RevisionId> {
        [&self.serving, &self.last_good, &self.previous]
            .into_iter()
            .flatten()
    }

    pub(crate) fn apply(&mut self, edit: &Edit) {
        match edit {
            Edit::Serve(revision) => {
                // A pass describes the cluster of its time, so no other revision may use one later.
                if self.serving.as_ref() != Some(revision) {
                    self.shadow_verdicts
                        .retain(|verdict| verdict.holds() || verdict.digest == revision.digest);
                    self.trial.take_if(|trial| trial.revision != *revision);
                }
                self.serving = Some(revision.clone());
                self.last_good.get_or_insert_with(|| revision.clone());
            }
            Edit::PassShards(revision, held) => self.pass_shards(revision, held),
            Edit::Try(trial) => self.note_trial(trial),
            Edit::Pass { revision, secrets } => self.pass(revision, secrets),
            Edit::RollBack {
                bad,
                rollback,
                restored,
            } => self.roll_back(bad, rollback, restored),
            Edit::Supersede { rollback, digest } => {
                for stored in &mut self.rolled_back {
                    if stored.reason == rollback.reason && stored.is_of_same_revision(rollback) {
                        stored.superseded_by = Some(digest.clone());
                    }
                }
            }
            // The reason has the time in it, so a newer rollback of this revision stays.
            Edit::Retry(rollback) => self.rolled_back.retain(|stored| {
                !(stored.reason == rollback.reason && stored.is_of_same_revision(rollback))
            }),
            Edit::Approve(digest) => {
                self.rolled_back
                    .retain(|rollback| rollback.digest != *digest);
                self.approved = Some(digest.clone());
                self.trial.take_if(|trial| trial.revision.digest == *digest);
                self.release(digest);
            }
            Edit::Judge(verdict) => self.judge(verdict),
            Edit::ForgetVerdict(verdict) => {
                (self.shadow_verdicts).retain(|stored| !stored.is_of_same_revision(verdict));
            }
            Edit::SetManifest { digest, manifest } => {
                let mut manifests = std::mem::take(&mut self.manifests);
                manifests.insert(digest.clone(), manifest.clone());
                manifests.retain(|digest, _| {
                    self.revisions().any(|revision| revision.digest == *digest)
                });
                self.manifests = manifests;
            }
            Edit::SetReach(reach) => self.reach.clone_from(reach),
            Edit::SetConversions(facts) => {
                self.conversions = self.conversions.with(facts, self.revisions())
            }
            Edit::Release(digest) => self.release(digest),
            Edit::Adopt(old) => self.adopt(old),
        }
    }

    fn judge(&mut self, verdict: &ShadowVerdict) {
        let verdicts = &mut self.shadow_verdicts;
        // A late verdict undoes neither an approval nor a pass, and a run without a revision to
        // compare with does not overrule one that had it.
        let stands = |stored: &ShadowVerdict| {
            !stored.holds() || (verdict.alone && !stored.alone && stored.limits == verdict.limits)
        };
        if verdicts
            .iter()
            .any(|stored| stored.is_of_same_revision(verdict) && stands(stored))
        {
            return;
        }
        verdicts.retain(|stored| !stored.is_of_same_revision(verdict));
        verdicts.push(verdict.clone());
        if verdicts.len() > MAX_VERDICTS {
            verdicts.remove(0);
        }
    }

    fn release(&mut self, digest: &str) {
        for verdict in &mut self.shadow_verdicts {
            verdict.released |= verdict.digest == digest;
        }
    }

    fn pass(&mut self, revision: &RevisionId, secrets: &str) {
        // An operator's rollback may have been stored first.
        if self.rollback_of(revision, Some(secrets)).is_some() {
            return;
        }
        // A rollback from when the secrets were different must not block the last good revision.
        self.rolled_back
            .retain(|rollback| !rollback.forbids(revision, None));
        self.approved.take_if(|digest| *digest == revision.digest);
        if self.last_good.as_ref() != Some(revision) {
            self.previous = self.last_good.replace(revision.clone());
            self.trial = None;
            self.partial_passes.clear();
            // An approval that was never used must not cover code that comes back much later.
            self.approved = None;
        }
    }

    fn roll_back(&mut self, bad: &RevisionId, rollback: &Rollback, restored: &RevisionId) {
        if self.last_good.as_ref() == Some(bad) {
            // A former leader's late verdict must not undo a pass.
            if !rollback.is_requested() {
                return;
            }
            (self.last_good, self.previous) = (Some(restored.clone()), None);
        }
        self.previous
            .take_if(|previous| rollback.forbids(previous, None));
        self.approved.take_if(|digest| *digest == bad.digest);
        if self.serving.as_ref().is_none_or(|serving| serving == bad) {
            self.serving = Some(restored.clone());
        }
        for earlier in &mut self.rolled_back {
            earlier
                .superseded_by
                .take_if(|digest| *digest == bad.digest);
        }
        self.trial.take_if(|trial| trial.revision == *bad);
        self.partial_passes.clear();
        self.remember(rollback);
    }

    fn remember(&mut self, rollback: &Rollback) {
        // A host's verdict must not replace an operator's, which lasts longer.
        let is_replaced = |earlier: &Rollback| {
            earlier.is_of_same_revision(rollback)
                && (rollback.is_requested() || !earlier.is_requested())
        };
        self.rolled_back.retain(|earlier| !is_replaced(earlier));
        self.rolled_back.push(rollback.clone());
        if self.rolled_back.len() > MAX_ROLLBACKS {
            self.rolled_back.remove(0);
        }
    }

    fn adopt(&mut self, old: &Self) {
        let stored = std::mem::replace(self, old.clone());
        let is_good = |rollback: &Rollback| {
            let last_good = old.last_good.as_ref();
            last_good.is_some_and(|revision| rollback.forbids(revision, None))
        };
        for rollback in &stored.rolled_back {
            if !is_good(rollback) && !self.rolled_back.contains(rollback) {
                self.remember(rollback);
            }
        }
    }
}
