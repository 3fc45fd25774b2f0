//! When a revision needs a shadow run, and what its verdict means.
//!
//! A verdict is an edit of the record, so a standby and a new process follow it as the host that
//! made it does.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    messages::{Action, LoadKey, LoadState, Report, ShadowRun},
    record::{Edit, RevisionId},
    state::{Role, Rollout},
};
use crate::shadow::findings::Findings;

/// The result of one shadow run.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ShadowVerdict {
    pub(crate) digest: String,
    /// A digest of the revision's settings and access.
    pub(super) settings: String,
    /// The limits that it was judged by, as text.
    pub(super) limits: String,
    /// Whether there was no serving revision to compare it with.
    pub(crate) alone: bool,
    /// `None` if it passed.
    pub(crate) hold: Option<Hold>,
    /// Set by `host approve`.
    pub(super) released: bool,
}

/// Why a revision is held.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Hold {
    /// Completes "it is held, because".
    pub(crate) message: String,
    pub(crate) time: String,
    #[serde(flatten)]
    pub(crate) sample: Findings,
}

/// What a component may reach. The record keeps this only to tell whether a new process has
/// more access than the last.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Reach {
    /// `None` for all.
    pub(crate) namespaces: Option<BTreeSet<String>>,
    /// A digest of each line; `None` for anything.
    pub(crate) grants: Option<BTreeSet<String>>,
    /// A digest of each name and path.
    pub(crate) secrets: BTreeSet<String>,
}

impl Reach {
    fn exceeds(&self, earlier: &Self) -> bool {
        let exceeds = |now: &Option<BTreeSet<String>>, then: &Option<BTreeSet<String>>| {
            then.as_ref()
                .is_some_and(|then| now.as_ref().is_none_or(|now| !now.is_subset(then)))
        };
        exceeds(&self.namespaces, &earlier.namespaces)
            || exceeds(&self.grants, &earlier.grants)
            || !self.secrets.is_subset(&earlier.secrets)
    }
}

impl ShadowVerdict {
    pub(super) fn holds(&self) -> bool {
        self.hold.is_some() && !self.released
    }

    pub(super) fn is_of_same_revision(&self, other: &Self) -> bool {
        (&self.digest, &self.settings) == (&other.digest, &other.settings)
    }

    pub(super) fn is_of(&self, key: &LoadKey) -> bool {
        self.digest == key.revision.digest && self.settings == settings_digest(key)
    }
}

fn settings_digest(key: &LoadKey) -> String {
    let json = serde_json::json!([key.revision.settings, key.access]);
    davit_wasm::digest(json.to_string().as_bytes())
}

impl Rollout {
    fn verdict_on(&self, key: &LoadKey) -> Option<&ShadowVerdict> {
        let mut verdicts = self.record.get().shadow_verdicts.iter();
        verdicts.find(|verdict| verdict.is_of(key))
    }

    /// A load is gated, and must not serve, while it still needs a shadow run or is held.
    pub(super) fn is_load_gated(&self, key: &LoadKey) -> bool {
        if self.config.shadow.is_none() {
            return false;
        }
        let (record, revision) = (self.record.get(), &key.revision);
        if let Some(verdict) = self.verdict_on(key) {
            return verdict.holds();
        }
        // Until something has served from this source, the record of an earlier source counts.
        let history = self
            .predecessor
            .as_ref()
            .filter(|_| record.last_good.is_none())
            .unwrap_or(record);
        let gains_access = match self.active() {
            Some(active) => active.gains_access && active.key.access != key.access,
            None => {
                (self.config.reach.iter().zip(&history.reach)).any(|(now, then)| now.exceeds(then))
            }
        };
        let is_known = [&history.serving, &history.last_good]
            .into_iter()
            .flatten()
            .any(|known| known == revision);
        let is_approved = record.approved.as_ref() == Some(&revision.digest);
        let is_first_install = history.last_good.is_none();
        gains_access || !(is_known || is_approved || is_first_install)
    }

    /// Called while `serving` is what the leader should run.
    pub(super) fn record_shadow_facts(&mut self, serving: &LoadKey) {
        // Shadow runs were turned off. If they come back, the old hold must not stop this revision.
        if self.verdict_on(serving).is_some_and(ShadowVerdict::holds) {
            self.forget_verdict_on(serving);
        }
        if serving.access == self.config.access && self.record.get().reach != self.config.reach {
            self.record.edit(Edit::SetReach(self.config.reach.clone()));
        }
    }

    pub(super) fn is_gated(&self, revision: &RevisionId) -> bool {
        self.is_load_gated(&self.key_of(revision))
    }

    /// The best revision, if it is loaded and only a shadow run or a hold keeps it from serving.
    fn gated_choice(&self) -> Option<LoadKey> {
        let is_gated = |revision: &RevisionId| self.is_ready(revision) && self.is_gated(revision);
        let choice = self.candidates().into_iter().find(is_gated);
        choice.map(|revision| self.key_of(&revision))
    }

    /// The revision that this host could compare a candidate with.
    fn baseline(&self) -> Option<LoadKey> {
        let active = self.active().filter(|active| self.may_go_on(active));
        active.map(|active| active.key.clone())
    }

    /// A standby that cannot read the record would never hear of the leader's verdict.
    fn makes_verdicts(&self) -> bool {
        self.role == Role::Leader || !self.record.has_seen_stored()
    }

    /// The verdict that holds the best revision.
    pub(crate) fn held(&self) -> Option<&ShadowVerdict> {
        let verdict = self.verdict_on(&self.gated_choice()?)?;
        let can_compare = self.makes_verdicts() && self.baseline().is_some();
        // New limits, or a revision to compare with, call for another run.
        let is_outdated =
            self.config.shadow.as_ref() != Some(&verdict.limits) || (verdict.alone && can_compare);
        Some(verdict).filter(|_| !is_outdated)
    }

    fn needed_shadow_run(&self) -> Option<ShadowRun> {
        let candidate = self.gated_choice().filter(|_| self.held().is_none())?;
        let baseline = self.baseline();
        // A standby waits for the leader's verdict. A host that has nothing else to serve cannot,
        // since the leader may never see its candidate.
        let may_run = match baseline {
            Some(_) => self.makes_verdicts(),
            None => self.candidates().iter().all(|revision| {
                *revision == candidate.revision
                    || matches!(
                        self.load_state(revision),
                        Some(LoadState::Refused(_) | LoadState::Stalled)
                    )
            }),
        };
        let limits = self.config.shadow.clone().filter(|_| may_run)?;
        Some(ShadowRun {
            candidate,
            baseline,
            limits,
        })
    }

    pub(super) fn update_shadow_run(&mut self) {
        let needed = self.needed_shadow_run();
        if needed != self.shadow_run {
            self.shadow_run.clone_from(&needed);
            self.actions
                .push(Action::SetShadowRun(needed.map(Box::new)));
        }
        let held = self.held().cloned();
        if held != self.reported_hold
            && let Some(ShadowVerdict {
                digest,
                hold: Some(hold),
                ..
            }) = held.clone()
        {
            self.report(Report::Held(digest, Box::new(hold)));
        }
        self.reported_hold = held;
    }

    pub(super) fn end_shadow_run(&mut self, hold: Option<Hold>) {
        let Some(run) = &self.shadow_run else { return };
        let verdict = ShadowVerdict {
            digest: run.candidate.revision.digest.clone(),
            settings: settings_digest(&run.candidate),
            limits: run.limits.clone(),
            alone: run.baseline.is_none(),
            hold,
            released: false,
        };
        self.record.edit(Edit::Judge(Box::new(verdict)));
    }

    /// A verdict describes the cluster at its time, so a revision that comes back is run again.
    pub(super) fn forget_verdict_on(&mut self, withdrawn: &LoadKey) {
        if let Some(verdict) = self.verdict_on(withdrawn).cloned() {
            self.record.edit(Edit::ForgetVerdict(Box::new(verdict)));
        }
    }

    /// The revision that is in a shadow run, or waits for the leader's.
    pub(crate) fn awaiting_verdict(&self) -> Option<String> {
        let choice = self.gated_choice().filter(|_| self.held().is_none());
        choice.map(|key| key.revision.digest)
    }

    pub(super) fn explain_hold(&self) -> Option<String> {
        let verdict = self.held()?;
        let (digest, why) = (&verdict.digest, &verdict.hold.as_ref()?.message);
        let is_edit = self
            .record
            .get()
            .revisions()
            .next()
            .is_some_and(|serving| serving.digest == *digest);
        let (what, remedy) = match is_edit {
            true => (", with its new settings,", "undo the edit"),
            false => ("", "push other code"),
        };
        Some(format!(
            "{digest}{what} is held, because {why}; {remedy}, or release it with \
             `host approve {} {digest}`",
            self.name
        ))
    }
}
