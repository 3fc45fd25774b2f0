//! What sharding adds to a rollout.
//!
//! The owner of shard 0 is the rollout's leader. Every replica with shards syncs, and judges a
//! revision on its own keys. Any of them can roll the revision back. It passes when the record shows
//! that it has passed on every shard.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    messages::Action,
    record::{Edit, Record, RevisionId, Rollback, RollbackReason},
    state::{RevisionStage, Role, Rollout},
};

/// Replicas in a rolling update can have different revisions on probation.
const MAX_PARTIAL_PASSES: usize = 3;

/// Some of a component's shards.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct HeldShards {
    pub(crate) total: u32,
    pub(crate) shards: BTreeSet<u32>,
}

impl HeldShards {
    fn is_all(&self) -> bool {
        self.shards.len() >= self.total as usize
    }
}

/// The shards on which a revision has passed probation so far.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct PartialPass {
    /// A digest of the revision's code and settings.
    revision: String,
    #[serde(flatten)]
    passed: HeldShards,
}

/// A revision on probation on some replica's shards, as in a rolling update. The leader may run
/// another one.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Trial {
    pub(super) revision: RevisionId,
    /// Set if it failed on a replica that cannot load the last good revision.
    pub(super) failure: Option<RollbackReason>,
}

fn digest(revision: &RevisionId) -> String {
    davit_wasm::digest(serde_json::json!(revision).to_string().as_bytes())
}

impl Record {
    /// What `host rollback` rolls back.
    pub(crate) fn newest(&self) -> Option<&RevisionId> {
        let tried = self.trial.as_ref().map(|trial| &trial.revision);
        tried.or(self.serving.as_ref()).or(self.last_good.as_ref())
    }

    pub(super) fn note_trial(&mut self, trial: &Trial) {
        let revision = &trial.revision;
        let is_decided = self.last_good.as_ref() == Some(revision)
            || self.approved.as_ref() == Some(&revision.digest)
            || self.rollback_of(revision, None).is_some();
        let is_known = self
            .trial
            .as_ref()
            .is_some_and(|known| known.revision == *revision && trial.failure.is_none());
        if !is_decided && !is_known {
            self.trial = Some(trial.clone());
        }
    }

    fn passed_shards(&self, revision: &RevisionId, total: u32) -> Option<&HeldShards> {
        let revision = digest(revision);
        let mut passes = self.partial_passes.iter();
        passes
            .find(|pass| pass.revision == revision && pass.passed.total == total)
            .map(|pass| &pass.passed)
    }

    pub(super) fn pass_shards(&mut self, revision: &RevisionId, held: &HeldShards) {
        // A late pass must not count towards the revision's next probation.
        if self.last_good.as_ref() == Some(revision) || self.rollback_of(revision, None).is_some() {
            return;
        }
        let mut passed = held.clone();
        passed.shards.extend(
            self.passed_shards(revision, held.total)
                .into_iter()
                .flat_map(|earlier| &earlier.shards),
        );
        let revision = digest(revision);
        self.partial_passes.retain(|pass| pass.revision != revision);
        self.partial_passes.push(PartialPass { revision, passed });
        if self.partial_passes.len() > MAX_PARTIAL_PASSES {
            self.partial_passes.remove(0);
        }
    }
}

impl Rollout {
    pub(super) fn shards_changed(&mut self, held: HeldShards) {
        let had_shards = self
            .shards
            .as_ref()
            .is_some_and(|earlier| !earlier.shards.is_empty());
        if !had_shards && !held.shards.is_empty() {
            // Their last owner may have rolled the revision back.
            self.has_read_for_shards = false;
            self.record.abandon_save();
            self.actions.push(Action::ReadRecord);
        }
        self.shards = Some(held);
        // Probation starts again, since it would wait for lost keys and miss gained ones.
        if let Some(active) = self.active_mut()
            && matches!(active.stage, RevisionStage::Probation { .. })
        {
            active.stage = RevisionStage::New { replaced: None };
            self.actions.extend([Action::EndProbation, Action::Resync]);
        }
    }

    pub(super) fn syncs_shards(&self) -> bool {
        self.has_read_for_shards
            && self
                .shards
                .as_ref()
                .is_some_and(|held| !held.shards.is_empty())
    }

    /// Tells the other replicas what the leader's record of its own revision would not show.
    pub(super) fn record_trial(&mut self) {
        let Some(active) = self.active().filter(|_| self.syncs_shards()) else {
            return;
        };
        let revision = active.key.revision.clone();
        let is_recorded =
            self.role == Role::Leader || self.record.get().serving.as_ref() == Some(&revision);
        let failure = match &active.stage {
            RevisionStage::Probation { .. } if !is_recorded => None,
            RevisionStage::Failed(reason)
                if !self.is_fallback_loading() && self.rollback_of(&revision).is_none() =>
            {
                Some(reason.clone())
            }
            _ => return,
        };
        let trial = Trial { revision, failure };
        // Only once, so that replicas with different revisions do not take turns.
        if let Some(active) = self.active_mut()
            && active.recorded_trial.replace(trial.clone()).as_ref() != Some(&trial)
        {
            self.record.edit(Edit::Try(trial));
        }
    }

    /// Rolls back what has failed on another replica, if this one can take over with the last good revision.
    pub(super) fn roll_back_failed_trial(&mut self) {
        let record = self.record.get();
        if let Some(Trial {
            revision: bad,
            failure: Some(reason),
        }) = record.trial.clone()
            && let Some(restored) = record.last_good.clone()
            && self.shards.is_some()
            && self.is_ready(&restored)
            && record.conversions.check(&restored).is_ok()
        {
            let secrets = Some(self.config.secrets.clone());
            let rollback = Box::new(Rollback::new(&bad, &restored, secrets, reason));
            self.record.edit(Edit::RollBack {
                bad,
                rollback,
                restored,
            });
        }
    }

    /// Notes that `revision` has passed on this host's shards. Returns whether it has on all.
    pub(super) fn pass_own_shards(&mut self, revision: &RevisionId) -> bool {
        let Some(held) = self.shards.clone() else {
            return true;
        };
        if held.shards.is_empty() || held.is_all() {
            return !held.shards.is_empty();
        }
        let passed = self.record.get().passed_shards(revision, held.total);
        if passed.is_none_or(|passed| !held.shards.is_subset(&passed.shards)) {
            self.record
                .edit(Edit::PassShards(revision.clone(), held.clone()));
        }
        self.record
            .get()
            .passed_shards(revision, held.total)
            .is_some_and(HeldShards::is_all)
    }

    /// Whether the serving revision has passed probation here, and not yet on other replicas.
    pub(crate) fn awaits_other_shards(&self) -> bool {
        let Some((revision, held)) = self.serving().zip(self.shards.as_ref()) else {
            return false;
        };
        let passed = self.record.get().passed_shards(revision, held.total);
        held.shards.is_empty() || passed.is_some_and(|passed| held.shards.is_subset(&passed.shards))
    }
}
