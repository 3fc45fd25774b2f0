//! The steps that follow each event, and bring what is loaded and what serves in line with the
//! facts.

use super::{
    messages::{AccessFit, Action, LoadRefusal, LoadState, Report},
    record::{Edit, RevisionId, Rollback},
    state::{Active, Idleness, RevisionStage, Role, Rollout, Serving, SourceRead},
};

impl Rollout {
    /// Makes what is loaded, what serves and what is stored agree with the facts.
    pub(super) fn settle(&mut self) {
        self.stop_if_not_granted();
        self.roll_back_if_failed();
        self.roll_back_failed_trial();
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
        self.record_trial();
        self.update_shadow_run();
        // A standby stores its verdicts too, or the leader and `host approve` would not know them.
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
            if self.role == Role::Leader {
                self.record.edit(Edit::Serve(bad.clone()));
            }
            self.record.edit(Edit::RollBack {
                bad,
                rollback: Box::new(rollback),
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
            recorded_trial: None,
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
        if self.rollback_of(&revision).is_some() || self.is_load_gated(&active.key) {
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
            let awaits_fallback =
                matches!(active.stage, RevisionStage::Failed(_)) && self.is_fallback_loading();
            self.config.paused || awaits_fallback || !self.may_go_on(active)
        });
        let idleness = match self.role {
            _ if is_suspended => Some(Idleness::Suspended),
            role if self.active().is_some() && (role == Role::Leader || self.syncs_shards()) => {
                None
            }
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
        if self.candidates().last() != Some(&revision) || self.is_load_gated(&active.key) {
            return;
        }
        self.record_shadow_facts(&active.key.clone());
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
}
