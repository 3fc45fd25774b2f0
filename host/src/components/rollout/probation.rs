//! The rules of probation, as state machines that are given sync results and elapsed time.
//!
//! A revision passes when its time is up and each controller has synced the keys that count.
//! Webhooks can fail it, but need no request for it to pass.
//! The caller decides which keys those are, and which time counts.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use davit_core::Key;
use serde::Serialize;

use super::{
    history::{FailureKind, KeyId, SyncResult},
    record::RollbackCause,
};

const CRASHES_TO_ROLL_BACK: usize = 3;
/// A key is failing for good after this many failures in a row.
const LASTING_FAILURES: u32 = 3;
const EXAMPLE_KEYS: usize = 3;

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Passed,
    Failed(ProbationFailure),
}

/// Why a revision has failed probation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ProbationFailure {
    pub(crate) cause: RollbackCause,
    pub(crate) message: String,
    controller: String,
    keys: Vec<KeyId>,
}

pub(crate) struct Probation {
    length: Duration,
    elapsed: Duration,
    /// Syncs that began before the time was up and have not ended. One may be about to crash.
    awaited_syncs: usize,
    controllers: BTreeMap<String, ControllerProbation>,
    /// Requests that a webhook has failed on, and that the previous revision answers.
    failed_requests: Vec<String>,
}

#[derive(Default)]
struct ControllerProbation {
    /// Whether the keys that the revision queued at its start are known.
    has_keys: bool,
    keys: HashMap<KeyId, KeyProgress>,
    /// The keys that were synced and still lack a result, by name.
    unsettled: HashMap<KeyId, Key>,
    crashes: Vec<KeyId>,
    latest_example: String,
}

#[derive(Default)]
struct KeyProgress {
    /// It has synced cleanly, and has not crashed since.
    is_proven: bool,
    failures_in_a_row: u32,
    last: LastSync,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum LastSync {
    #[default]
    Other,
    Crashed,
    ClusterFailed,
    Interrupted,
}

impl KeyProgress {
    fn note(&mut self, result: &SyncResult) {
        self.last = LastSync::Other;
        match result {
            SyncResult::Clean => (self.is_proven, self.failures_in_a_row) = (true, 0),
            SyncResult::Unfinished | SyncResult::Deleted => {}
            SyncResult::ClusterFailed => self.last = LastSync::ClusterFailed,
            SyncResult::Interrupted => self.last = LastSync::Interrupted,
            SyncResult::Failed { kind, .. } => {
                self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
                match kind {
                    FailureKind::Crash => (self.is_proven, self.last) = (false, LastSync::Crashed),
                    FailureKind::Terminal => self.give_up(),
                    FailureKind::Error => {}
                }
            }
        }
    }

    /// Counts the key as failing for good, since it will not be retried.
    fn give_up(&mut self) {
        self.failures_in_a_row = LASTING_FAILURES;
    }

    fn is_failing(&self) -> bool {
        self.failures_in_a_row >= LASTING_FAILURES
    }

    fn is_awaited(&self) -> bool {
        self.last == LastSync::Crashed || !(self.is_proven || self.is_failing())
    }
}

/// What probation still waits for, as `/status` shows it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ControllerProgress {
    pub(crate) name: String,
    /// `None` until the controller has queued its keys.
    pub(crate) keys_left: Option<usize>,
    pub(crate) crashes: usize,
    /// Some keys that were tried and have no result yet.
    pub(crate) example_keys: Vec<String>,
}

impl Probation {
    pub(crate) fn new(length: Duration, controllers: impl IntoIterator<Item = String>) -> Self {
        let controllers = controllers.into_iter();
        Self {
            length,
            elapsed: Duration::ZERO,
            awaited_syncs: 0,
            failed_requests: Vec::new(),
            controllers: controllers.map(|name| (name, Default::default())).collect(),
        }
    }

    pub(crate) fn set_length(&mut self, length: Duration) {
        self.length = length;
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.length.saturating_sub(self.elapsed)
    }

    /// Counts time in which the revision could sync.
    pub(crate) fn advance(&mut self, time: Duration) {
        self.elapsed = self.elapsed.saturating_add(time);
    }

    /// Whether the cluster has failed the last sync of most keys of a controller.
    pub(crate) fn is_cluster_failing(&self) -> bool {
        self.controllers.values().any(|controller| {
            let keys = controller.keys.values();
            let failed = keys.filter(|key| key.last == LastSync::ClusterFailed);
            failed.count() * 2 > controller.keys.len()
        })
    }

    /// Notes the keys that count among those that the controller has queued.
    pub(crate) fn await_keys(&mut self, controller: &str, keys: impl IntoIterator<Item = KeyId>) {
        if let Some(controller) = self.controllers.get_mut(controller) {
            controller.has_keys = true;
            for key in keys {
                controller.keys.entry(key).or_default();
            }
        }
    }

    /// Returns whether probation waits for this sync. If so, [`Self::awaited_sync_ended`] follows.
    pub(crate) fn sync_began(&mut self) -> bool {
        let is_awaited = !self.time_left().is_zero();
        self.awaited_syncs += usize::from(is_awaited);
        is_awaited
    }

    pub(crate) fn awaited_sync_ended(&mut self) {
        self.awaited_syncs -= 1;
    }

    /// Notes a sync of a key that does not count, and so is not awaited any more.
    pub(crate) fn forget(&mut self, controller: &str, key: KeyId) {
        if let Some(controller) = self.controllers.get_mut(controller) {
            key.variants()
                .into_iter()
                .for_each(|id| controller.forget(id));
        }
    }

    /// Takes back a key's failures, because the previous revision fails on that key too.
    pub(crate) fn excuse(&mut self, controller: &str, key: KeyId) {
        self.forget(controller, key);
        if let Some(controller) = self.controllers.get_mut(controller) {
            controller.crashes.retain(|crashed| *crashed != key);
        }
    }

    /// Notes a sync of a key that counts.
    pub(crate) fn note(&mut self, controller: &str, id: KeyId, key: &Key, result: &SyncResult) {
        let Some(controller) = self.controllers.get_mut(controller) else {
            return;
        };
        // The key has gained or lost its object since it was queued.
        let others = id.variants().into_iter().filter(|variant| *variant != id);
        others.for_each(|other| controller.forget(other));
        let progress = controller.keys.entry(id).or_default();
        progress.note(result);
        if progress.is_awaited() {
            controller.unsettled.insert(id, key.clone());
        } else {
            controller.unsettled.remove(&id);
        }
        if let SyncResult::Failed { kind, example } = result
            && controller.crashes.len() < CRASHES_TO_ROLL_BACK
        {
            controller.latest_example.clone_from(example);
            if *kind == FailureKind::Crash {
                controller.crashes.push(id);
                self.elapsed = Duration::ZERO;
            }
        }
    }

    /// Notes a request that a webhook has failed on, and that the previous revision answers.
    pub(crate) fn note_failed_request(&mut self, example: String) {
        if self.failed_requests.len() < CRASHES_TO_ROLL_BACK {
            self.failed_requests.push(example);
            self.elapsed = Duration::ZERO;
        }
    }

    fn webhook_failure(&self) -> Option<ProbationFailure> {
        let example = self.failed_requests.get(CRASHES_TO_ROLL_BACK - 1)?;
        Some(ProbationFailure {
            cause: RollbackCause::Traps,
            message: format!(
                "{CRASHES_TO_ROLL_BACK} failures of webhooks on requests that the previous revision answers, such as {example}"
            ),
            // The previous revision has answered already, so the rollback needs no check.
            controller: String::new(),
            keys: Vec::new(),
        })
    }

    /// Deals with awaited keys that have left the queue because their retries are used up.
    /// Returns those that must be queued again, since their last sync decided nothing.
    pub(crate) fn review_dropped_keys(
        &mut self,
        controller: &str,
        is_queued: impl Fn(&Key) -> bool,
    ) -> Vec<Key> {
        let Some(controller) = self.controllers.get_mut(controller) else {
            return Vec::new();
        };
        let mut to_retry = Vec::new();
        controller.unsettled.retain(|id, key| {
            let progress = controller.keys.entry(*id).or_default();
            if is_queued(key) {
                return true;
            }
            if progress.last != LastSync::Other {
                to_retry.push(key.clone());
                return true;
            }
            if controller.latest_example.is_empty() {
                controller.latest_example = format!("{key}: its retries are used up");
            }
            progress.give_up();
            false
        });
        to_retry
    }

    /// Whether the revision has synced at least one key, and every key without a failure.
    pub(crate) fn has_synced_all_keys(&self) -> bool {
        let is_clean = |controller: &ControllerProbation| {
            let mut keys = controller.keys.values();
            controller.has_keys
                && controller.crashes.is_empty()
                && keys.all(|key| key.is_proven && key.failures_in_a_row == 0)
        };
        let mut controllers = self.controllers.values();
        self.failed_requests.is_empty()
            && controllers.clone().all(is_clean)
            && controllers.any(|judged| !judged.keys.is_empty())
    }

    pub(crate) fn has_crashed_too_often(&self) -> bool {
        let mut controllers = self.controllers.values();
        controllers.any(|controller| controller.crashes.len() >= CRASHES_TO_ROLL_BACK)
    }

    pub(crate) fn verdict(&self) -> Option<Verdict> {
        let is_time_up = self.time_left().is_zero();
        let failure = self.controllers.iter().find_map(|(name, controller)| {
            let (cause, what, keys) = controller
                .too_many_crashes()
                .or_else(|| is_time_up.then(|| controller.lasting_errors()).flatten())?;
            let message = format!(
                "{what} that were not failing before, such as {}",
                controller.latest_example
            );
            Some(ProbationFailure {
                cause,
                message,
                controller: name.clone(),
                keys,
            })
        });
        let has_passed = is_time_up
            && self.awaited_syncs == 0
            && (self.controllers.values()).all(|controller| controller.keys_left() == Some(0));
        failure
            .or_else(|| self.webhook_failure())
            .map(Verdict::Failed)
            .or(has_passed.then_some(Verdict::Passed))
    }

    pub(crate) fn progress(&self) -> Vec<ControllerProgress> {
        let describe = |(name, controller): (&String, &ControllerProbation)| {
            let examples = controller.unsettled.values().take(EXAMPLE_KEYS);
            ControllerProgress {
                name: name.clone(),
                keys_left: controller.keys_left(),
                crashes: controller.crashes.len(),
                example_keys: examples.map(Key::to_string).collect(),
            }
        };
        self.controllers.iter().map(describe).collect()
    }
}

/// A cause, what was seen, and on which keys.
type Finding = (RollbackCause, String, Vec<KeyId>);

impl ControllerProbation {
    fn forget(&mut self, key: KeyId) {
        self.keys.remove(&key);
        self.unsettled.remove(&key);
    }

    fn keys_left(&self) -> Option<usize> {
        let awaited = self.keys.values().filter(|key| key.is_awaited());
        self.has_keys.then(|| awaited.count())
    }

    fn too_many_crashes(&self) -> Option<Finding> {
        (self.crashes.len() >= CRASHES_TO_ROLL_BACK).then(|| {
            let what = format!("{CRASHES_TO_ROLL_BACK} traps or deadlines on keys");
            (RollbackCause::Traps, what, self.crashes.clone())
        })
    }

    /// Keys with an object are judged apart from the rest, which may be those of deleted objects.
    fn lasting_errors(&self) -> Option<Finding> {
        [true, false].into_iter().find_map(|has_object| {
            let keys = self.keys.iter();
            let group = keys.filter(|(id, _)| id.has_object() == has_object);
            let total = group.clone().count();
            let failing = group.filter(|(_, key)| key.is_failing());
            let failing: Vec<_> = failing.map(|(id, _)| *id).collect();
            (self.has_keys && failing.len() * 2 > total).then(|| {
                let what = format!("lasting errors on {} of {total} keys", failing.len());
                (RollbackCause::Errors, what, failing)
            })
        })
    }
}

/// Watches whether a restored revision fails on the keys that caused the rollback.
pub(crate) struct RollbackCheck {
    controller: String,
    keys: HashMap<KeyId, KeyProgress>,
    failing: usize,
}

impl RollbackCheck {
    pub(crate) fn new(failure: ProbationFailure) -> Self {
        let keys = failure.keys.into_iter();
        Self {
            controller: failure.controller,
            keys: keys.map(|key| (key, KeyProgress::default())).collect(),
            failing: 0,
        }
    }

    /// The controller whose keys caused the rollback. The restored revision may lack it.
    pub(crate) fn controller(&self) -> &str {
        &self.controller
    }

    /// `is_last_try` is set if the controller's retry limit allows no further attempt.
    pub(crate) fn note(&mut self, key: KeyId, result: &SyncResult, is_last_try: bool) {
        // Once the restored revision has synced a key, a later failure has another cause.
        if let Some(progress) = self.keys.get_mut(&key).filter(|key| !key.is_proven) {
            self.failing -= usize::from(progress.is_failing());
            progress.note(result);
            if is_last_try && matches!(result, SyncResult::Failed { .. }) {
                progress.give_up();
            }
            self.failing += usize::from(progress.is_failing());
        }
    }

    pub(crate) fn fails_too(&self) -> bool {
        self.failing * 2 > self.keys.len()
    }
}
