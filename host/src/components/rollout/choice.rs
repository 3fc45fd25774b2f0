//! Which revision should serve, derived from the facts that a [`Rollout`] holds.

use super::{
    messages::{AccessFit, LoadKey, LoadRefusal, LoadState},
    record::{RevisionId, Rollback},
    state::{Active, RevisionStage, Rollout, Serving, SourceContent, SourceRead},
};

impl Rollout {
    /// What the source and the configuration ask for.
    pub(crate) fn wanted(&self) -> Option<RevisionId> {
        match (&self.source.content, self.source.read) {
            (SourceContent::Holds(digest), SourceRead::Done) => Some(self.configured(digest)),
            _ => None,
        }
    }

    fn configured(&self, digest: &str) -> RevisionId {
        RevisionId {
            digest: digest.into(),
            settings: self.config.settings.clone(),
        }
    }

    pub(super) fn key_of(&self, revision: &RevisionId) -> LoadKey {
        LoadKey {
            revision: revision.clone(),
            access: self.config.access.clone(),
        }
    }

    pub(super) fn load_state(&self, revision: &RevisionId) -> Option<&LoadState> {
        let load = self
            .loads
            .iter()
            .find(|(key, _)| key.revision == *revision && key.access == self.config.access);
        load.map(|(_, state)| state)
    }

    pub(super) fn is_ready(&self, revision: &RevisionId) -> bool {
        self.load_state(revision) == Some(&LoadState::Ready)
    }

    /// The rollback that keeps `revision` from serving, if there is one.
    pub(super) fn rollback_of(&self, revision: &RevisionId) -> Option<&Rollback> {
        let secrets = Some(self.config.secrets.as_str());
        self.record.get().rollback_of(revision, secrets)
    }

    /// The rollback that keeps the wanted revision from serving. Rolled-back code is retried with
    /// changed settings, but only if it could be rolled back again.
    fn blocking_rollback(&self, wanted: &RevisionId) -> Option<&Rollback> {
        let record = self.record.get();
        let is_in_service = record.serving.as_ref() == Some(wanted)
            || self
                .active()
                .is_some_and(|active| active.key.revision == *wanted);
        let could_roll_back = record.last_good.as_ref().is_some_and(|good| {
            good.digest == wanted.digest || (self.config.has_probation && self.is_ready(good))
        });
        let earlier = self.rollback_of_code(wanted);
        self.rollback_of(wanted)
            .or(earlier.filter(|_| !is_in_service && !could_roll_back))
    }

    /// The latest rollback of the revision's code, with whatever settings.
    fn rollback_of_code(&self, revision: &RevisionId) -> Option<&Rollback> {
        let mut rollbacks = self.record.get().rolled_back.iter().rev();
        rollbacks.find(|rollback| rollback.digest == revision.digest && rollback.is_of_code())
    }

    /// The last good revision, while rolled-back code waits to be retried. That code is blocked
    /// again as soon as this is unloaded.
    fn fallback_for_retry(&self) -> Option<RevisionId> {
        let wanted = self.wanted()?;
        let is_retry = self.rollback_of_code(&wanted).is_some()
            && self.blocking_rollback(&wanted).is_none()
            && self
                .active()
                .is_none_or(|active| active.key != self.key_of(&wanted));
        let last_good = self.record.get().last_good.clone();
        last_good.filter(|good| is_retry && self.is_ready(good))
    }

    pub(super) fn may_go_on(&self, active: &Active) -> bool {
        active.fit == AccessFit::Within
            && self.rollback_of(&active.key.revision).is_none()
            && !self.is_load_gated(&active.key)
    }

    /// Every revision that may serve, best first.
    fn preferences(&self) -> Vec<RevisionId> {
        let wanted = self.wanted();
        let is_blocked = wanted
            .as_ref()
            .is_some_and(|wanted| self.blocking_rollback(wanted).is_some());
        let serving = self.active().map(|active| &active.key.revision);
        let is_allowed = |revision: &&RevisionId| self.rollback_of(revision).is_none();
        let must_be_replaced =
            !matches!(self.serving, Serving::NotYet) && serving.filter(is_allowed).is_none();

        let record = self.record.get();
        let recorded = [&record.serving, &record.last_good].into_iter().flatten();
        // A copy that has never been stored knows less than this host does of what should serve.
        let trusts_record = self.record.has_seen_stored()
            || self.active().is_none_or(|active| !self.may_go_on(active));
        let is_gated = trusts_record && wanted.as_ref().is_some_and(|wanted| self.is_gated(wanted));
        let is_refused = wanted
            .as_ref()
            .is_none_or(|wanted| matches!(self.load_state(wanted), Some(LoadState::Refused(_))));
        let lacks_code = self.config.starts_from_record && serving.is_none() && is_refused;
        let recorded =
            recorded.filter(|_| is_blocked || is_gated || must_be_replaced || lacks_code);
        let others: Vec<_> = recorded.chain(serving).filter(is_allowed).collect();

        let mut preferences = Vec::from_iter(wanted.clone().filter(|_| !is_blocked));
        if let Some(serving) = serving
            && others
                .first()
                .is_some_and(|best| best.digest == serving.digest)
        {
            preferences.extend(self.reconfigured(serving, wanted.as_ref()));
        }
        // If an edit gives the serving code new settings and new access, both take effect or neither.
        // Before a shadow run, though, the old settings must be able to serve.
        let is_edited = |revision: &RevisionId| {
            Some(revision) == serving
                && !self.is_ready(revision)
                && (self.source.read == SourceRead::PendingAfterEdit
                    || preferences
                        .iter()
                        .any(|better| better.digest == revision.digest && !self.is_gated(better)))
        };
        let others: Vec<_> = others
            .into_iter()
            .filter(|other| !is_edited(other))
            .collect();
        for other in others {
            if !preferences.contains(other) {
                preferences.push(other.clone());
            }
        }
        preferences
    }

    /// The serving code with the current settings, which need not wait for a broken source.
    /// Settings that came with other code stay with that code.
    fn reconfigured(
        &self,
        serving: &RevisionId,
        wanted: Option<&RevisionId>,
    ) -> Option<RevisionId> {
        let reconfigured = self.configured(&serving.digest);
        let mut rollbacks = self.record.get().rolled_back.iter();
        let were_rolled_back = rollbacks
            .any(|rollback| rollback.with_settings && rollback.has_settings(&self.config.settings));
        let is_allowed = self.source.read == SourceRead::Done
            && !self.source.came_with_settings
            && !were_rolled_back
            && wanted != Some(&reconfigured)
            && self.rollback_of(&reconfigured).is_none();
        is_allowed.then_some(reconfigured)
    }

    /// The preferences that are worth loading, best first. If the last is ready and needs no
    /// shadow run, it should serve.
    pub(super) fn candidates(&self) -> Vec<RevisionId> {
        // While the serving revision may go on, waiting for the best choice costs nothing.
        let can_wait = self.active().is_none_or(|active| self.may_go_on(active));
        let mut candidates = Vec::new();
        if can_wait && self.source.read != SourceRead::Done {
            return candidates;
        }
        let mut has_gated_choice = false;
        for revision in self.preferences() {
            let is_gated = self.is_gated(&revision);
            // One revision at a time has a shadow run, and a hold does not pass the turn on.
            if is_gated && has_gated_choice {
                continue;
            }
            let is_last = match self.load_state(&revision) {
                Some(LoadState::Stalled | LoadState::Refused(_)) => false,
                _ if is_gated => {
                    has_gated_choice = true;
                    false
                }
                Some(LoadState::Ready) => true,
                Some(LoadState::Loading) | None => can_wait,
            };
            candidates.push(revision);
            if is_last {
                break;
            }
        }
        candidates
    }

    /// What a failed probation could restore, best first.
    pub(super) fn fallbacks(&self) -> Vec<RevisionId> {
        let Some(active) = self.active() else {
            return Vec::new();
        };
        if matches!(
            active.stage,
            RevisionStage::Good | RevisionStage::AssumedGood
        ) {
            return Vec::new();
        }
        let fallbacks = [&active.preferred_fallback, &self.record.get().last_good];
        let is_usable = |revision: &&RevisionId| {
            **revision != active.key.revision
                && self.rollback_of(revision).is_none()
                && self.record.get().conversions.check(revision).is_ok()
        };
        let fallbacks = fallbacks.into_iter().flatten();
        fallbacks.filter(is_usable).cloned().collect()
    }

    pub(crate) fn is_fallback_loading(&self) -> bool {
        let mut fallbacks = self.fallbacks().into_iter();
        fallbacks.any(|fallback| self.load_state(&fallback) == Some(&LoadState::Loading))
    }

    pub(crate) fn ready_fallback(&self) -> Option<LoadKey> {
        let mut fallbacks = self.fallbacks().into_iter();
        let ready = fallbacks.find(|fallback| self.is_ready(fallback));
        ready.map(|revision| self.key_of(&revision))
    }

    pub(super) fn needed_loads(&self) -> Vec<LoadKey> {
        let revisions = self
            .candidates()
            .into_iter()
            .chain(self.fallbacks())
            .chain(self.fallback_for_retry());
        let mut needed: Vec<_> = revisions.map(|revision| self.key_of(&revision)).collect();
        needed.extend(self.active().map(|active| active.key.clone()));
        needed
    }

    /// The revision that would serve next if its caches had synced.
    pub(crate) fn next_candidate(&self) -> Option<LoadKey> {
        let is_on_its_way = |revision: &RevisionId| {
            matches!(
                self.load_state(revision),
                Some(LoadState::Loading | LoadState::Stalled)
            )
        };
        let next = self.candidates().into_iter().find(is_on_its_way);
        next.map(|revision| self.key_of(&revision))
    }

    /// The loads that may serve next, best first, each with whether it still needs a shadow run.
    pub(crate) fn waiting_loads(&self) -> Vec<(LoadKey, bool)> {
        let keys = self
            .candidates()
            .into_iter()
            .map(|revision| self.key_of(&revision));
        let is_held = |key: &LoadKey| self.held().is_some_and(|verdict| verdict.is_of(key));
        let waiting = keys
            .filter(|key| !is_held(key) && self.active().is_none_or(|active| active.key != *key));
        waiting
            .map(|key| (key.clone(), self.is_load_gated(&key)))
            .collect()
    }

    /// The digest and the refusal of the best revision that could not be loaded.
    pub(super) fn refused_choice(&self) -> Option<(String, LoadRefusal)> {
        self.candidates()
            .into_iter()
            .find_map(|revision| match self.load_state(&revision) {
                Some(LoadState::Refused(refusal)) => Some((revision.digest, refusal.clone())),
                _ => None,
            })
    }

    /// Whether the revision that the source and the configuration ask for serves.
    pub(crate) fn serves_wanted(&self) -> bool {
        self.wanted()
            .zip(self.active())
            .is_some_and(|(wanted, active)| {
                active.key == self.key_of(&wanted) && self.may_go_on(active)
            })
    }

    /// Whether the source holds a revision that was rolled back, or is held.
    pub(crate) fn awaits_approval(&self) -> bool {
        let wanted = self.wanted();
        self.held().is_some()
            || wanted.is_some_and(|wanted| self.blocking_rollback(&wanted).is_some())
    }

    /// What keeps the wanted revision from serving, or a failed one from being rolled back.
    pub(crate) fn problems(&self) -> Vec<String> {
        let mut problems = Vec::from_iter(self.source.error.clone());
        let refusal = self.refused_choice().map(|(_, refusal)| refusal.message);
        let wanted = self.wanted();
        match wanted
            .as_ref()
            .and_then(|wanted| self.blocking_rollback(wanted))
        {
            Some(rollback) => problems.push(self.explain_rollback(rollback, refusal)),
            None if problems.is_empty() => problems.extend(refusal),
            None => {}
        }
        problems.extend(self.explain_hold());
        if let Some(active) = self.active()
            && let RevisionStage::Failed(reason) = &active.stage
            && self.rollback_of(&active.key.revision).is_none()
        {
            let record = self.record.get();
            let unconvertible = record
                .last_good
                .as_ref()
                .and_then(|good| record.conversions.check(good).err());
            let why = self
                .fallbacks()
                .iter()
                .find_map(|fallback| match self.load_state(fallback) {
                    Some(LoadState::Refused(refusal)) => Some(refusal.message.as_str()),
                    _ => None,
                })
                .or(unconvertible.as_deref())
                .unwrap_or("it is not ready");
            let digest = &active.key.revision.digest;
            problems.push(format!(
                "{digest} failed probation after {}, but the last good revision cannot take over: \
                 {why}; put good code in the source, or accept this with `host approve {} {digest}`",
                reason.message, self.name
            ));
        }
        problems
    }

    fn explain_rollback(&self, rollback: &Rollback, refusal: Option<String>) -> String {
        let digest = &rollback.digest;
        let settings = if rollback.with_settings {
            ", with its new settings,"
        } else {
            ""
        };
        let mut text = format!(
            "{digest}{settings} was rolled back after {}",
            rollback.reason.message
        );
        if let Some(refusal) = refusal {
            text += &format!("; {refusal}");
        }
        if self.active().is_none() {
            text += &format!(
                "; put good code in the source, or let this run with `host approve {} {digest}`",
                self.name
            );
        }
        text
    }
}
