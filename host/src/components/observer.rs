//! Sees every sync of a component, and passes its result to the revision's history and probation.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use davit_core::{
    Key,
    controller::{Action, SyncContext, SyncError, Syncer},
    gate::Interruption,
    text::truncate,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    revision::keys::{ControllerKeys, Presence},
    rollout::{
        history::{FailureKind, KeyHistory, KeyId, SyncResult},
        probation::{Probation, RollbackCheck},
    },
};
use crate::webhooks::set::FailedRequest;

const MAX_EXAMPLE_BYTES: usize = 300;
/// Further keys are verified when they fail again.
const MAX_UNVERIFIED_KEYS: usize = 1000;
/// A request can have 7 MiB.
const MAX_UNVERIFIED_REQUESTS: usize = 4;

type SharedHistory = Arc<Mutex<KeyHistory>>;

/// The key histories of one revision's controllers.
#[derive(Default)]
pub(crate) struct SyncHistory(Mutex<HashMap<String, SharedHistory>>);

impl SyncHistory {
    pub(super) fn of(&self, controller: &str) -> SharedHistory {
        self.0.lock().entry(controller.into()).or_default().clone()
    }
}

/// Decides which keys count in a probation.
pub(super) struct Baseline {
    /// By the controllers of the revision on probation.
    histories: HashMap<String, Vec<SharedHistory>>,
    /// Set if the earlier revisions did not sync on this host. Every key then counts until the
    /// previous revision is seen to fail on it.
    pub(super) is_presumed: bool,
    /// Keys that count only on that presumption and have failed, and new keys that have crashed.
    pub(super) unverified: HashMap<(String, KeyId), Key>,
    /// Requests that a webhook has failed on. They count if the previous revision answers them.
    pub(super) unverified_requests: Vec<FailedRequest>,
    /// What the previous revision made of such keys, with its writes captured.
    verified: HashMap<String, KeyHistory>,
}

impl Baseline {
    pub(super) fn new(controllers: &[String], earlier: &[Arc<SyncHistory>], presume: bool) -> Self {
        let mut histories: HashMap<_, Vec<_>> = HashMap::new();
        for revision in earlier {
            let revision = revision.0.lock();
            // A controller with a new name may be one of the old ones, renamed.
            let dropped = revision
                .iter()
                .filter(|(name, _)| !controllers.contains(name));
            let dropped: Vec<_> = dropped.map(|(_, history)| history.clone()).collect();
            for name in controllers {
                let own = revision.get(name).map(|history| vec![history.clone()]);
                let inherited = own.unwrap_or_else(|| dropped.clone());
                histories.entry(name.clone()).or_default().extend(inherited);
            }
        }
        Self {
            histories,
            is_presumed: presume,
            unverified: HashMap::new(),
            unverified_requests: Vec::new(),
            verified: HashMap::new(),
        }
    }

    fn any_history(&self, controller: &str, test: impl Fn(&KeyHistory) -> bool) -> bool {
        let mut histories = self.histories.get(controller).into_iter().flatten();
        histories.any(|history| test(&history.lock()))
            || self.verified.get(controller).is_some_and(&test)
    }

    fn note_failure(&mut self, controller: &str, id: KeyId, key: &Key) {
        let is_known = self.any_history(controller, |history| history.is_clean(id));
        if self.is_presumed && !is_known && self.unverified.len() < MAX_UNVERIFIED_KEYS {
            self.unverified.insert((controller.into(), id), key.clone());
        }
    }

    /// A key that the earlier revisions have never synced counts once the previous one succeeds on it.
    fn note_crash_on_other_key(&mut self, controller: &str, id: KeyId, key: &Key) {
        let was_failing = self.any_history(controller, |history| history.is_failing(id));
        if !was_failing && self.unverified.len() < MAX_UNVERIFIED_KEYS {
            self.unverified.insert((controller.into(), id), key.clone());
        }
    }

    pub(super) fn note_verified(&mut self, controller: &str, id: KeyId, succeeds: bool) {
        let result = if succeeds {
            SyncResult::Clean
        } else {
            SyncResult::Unfinished
        };
        self.verified
            .entry(controller.into())
            .or_default()
            .note(id, &result);
    }

    pub(super) fn counts(&self, controller: &str, key: KeyId, presence: Presence) -> bool {
        let was_clean = || self.any_history(controller, |history| history.is_clean(key));
        let was_failing = || self.any_history(controller, |history| history.is_failing(key));
        match presence {
            Presence::Deleted | Presence::Unknown => false,
            Presence::PerhapsDeleted => was_clean(),
            Presence::Exists | Presence::NoObject => {
                was_clean() || (self.is_presumed && !was_failing())
            }
        }
    }
}

/// What is being found out about the serving revision of one component.
#[derive(Default)]
pub(crate) struct SyncObserver {
    pub(super) observation: Mutex<Observation>,
    /// Signalled when a probation has seen too many crashes.
    pub(super) crashed: Notify,
    /// Signalled when a restored revision fails as the rolled-back one did.
    pub(super) fails_too: Notify,
    /// Signalled when a webhook of the revision on probation has failed.
    pub(super) request_failed: Notify,
}

impl SyncObserver {
    /// Keeps a request that the revision with `history` has failed on, if that is on probation.
    pub(super) fn note_failed_request(&self, history: &Arc<SyncHistory>, failed: FailedRequest) {
        let observation = &mut *self.observation.lock();
        if Arc::ptr_eq(&observation.serving_history, history)
            && let Some((_, baseline)) = &mut observation.probation
            && baseline.unverified_requests.len() < MAX_UNVERIFIED_REQUESTS
        {
            baseline.unverified_requests.push(failed);
            self.request_failed.notify_one();
        }
    }
}

#[derive(Default)]
pub(super) struct Observation {
    /// Identifies the serving revision, since syncs of a replaced one may still be in flight.
    serving_history: Arc<SyncHistory>,
    /// Tells the syncs of an earlier probation from those of this one.
    number: u64,
    pub(super) probation: Option<(Probation, Baseline)>,
    pub(super) check: Option<RollbackCheck>,
}

impl Observation {
    /// Observes another revision from now on, and ends the probation and the check of the last.
    pub(super) fn switch_to(&mut self, serving_history: Arc<SyncHistory>) {
        (self.serving_history, self.check) = (serving_history, None);
        self.set_probation(None);
    }

    pub(super) fn set_probation(&mut self, probation: Option<(Probation, Baseline)>) {
        self.number += 1;
        self.probation = probation;
    }
}

/// A syncer whose results go to a [`SyncHistory`] and a [`SyncObserver`].
pub(super) struct HistorySyncer<S> {
    syncer: S,
    reporter: Reporter,
}

struct Reporter {
    controller: String,
    keys: Arc<ControllerKeys>,
    own_history: SharedHistory,
    history: Arc<SyncHistory>,
    observer: Arc<SyncObserver>,
}

impl<S> HistorySyncer<S> {
    pub(super) fn new(
        syncer: S,
        controller: &str,
        keys: Arc<ControllerKeys>,
        history: &Arc<SyncHistory>,
        observer: &Arc<SyncObserver>,
    ) -> Self {
        let reporter = Reporter {
            controller: controller.into(),
            keys,
            own_history: history.of(controller),
            history: history.clone(),
            observer: observer.clone(),
        };
        Self { syncer, reporter }
    }
}

#[async_trait]
impl<S: Syncer> Syncer for HistorySyncer<S> {
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        let mut guard = self.reporter.begin(&cx);
        let result = self.syncer.sync(cx.clone()).await;
        guard.result = Some(classify(&cx, result.as_ref()));
        result
    }
}

/// Reports the end of a sync even when its future is dropped, as at a deadline.
struct OutcomeGuard<'a> {
    reporter: &'a Reporter,
    cx: &'a SyncContext,
    presence: Presence,
    began_stale: bool,
    /// The probation that waits for this sync.
    awaited_by: Option<u64>,
    result: Option<SyncResult>,
}

impl Reporter {
    fn begin<'a>(&'a self, cx: &'a SyncContext) -> OutcomeGuard<'a> {
        let awaited_by = {
            let observation = &mut *self.observer.observation.lock();
            let is_awaited = Arc::ptr_eq(&observation.serving_history, &self.history)
                && (observation.probation.as_mut())
                    .is_some_and(|(probation, _)| probation.sync_began());
            is_awaited.then_some(observation.number)
        };
        OutcomeGuard {
            reporter: self,
            cx,
            presence: self.keys.presence(cx.key()),
            began_stale: self.keys.has_stale_cache(),
            awaited_by,
            result: None,
        }
    }

    /// Ends a sync that a forbidden namespace kept from its work. Such a sync says nothing about
    /// the revision or the key, and probation does not wait for the key.
    fn end_without_evidence(&self, key: &Key, awaited_by: Option<u64>) {
        let observation = &mut *self.observer.observation.lock();
        if Arc::ptr_eq(&observation.serving_history, &self.history)
            && let Some((probation, _)) = &mut observation.probation
        {
            if awaited_by == Some(observation.number) {
                probation.awaited_sync_ended();
            }
            for has_object in [true, false] {
                probation.forget(&self.controller, KeyId::new(key, has_object));
            }
        }
    }

    fn end(
        &self,
        cx: &SyncContext,
        presence: Presence,
        mut result: SyncResult,
        awaited_by: Option<u64>,
    ) {
        let (key, id) = (cx.key(), presence.id_of(cx.key()));
        {
            let mut history = self.own_history.lock();
            let has_lost_object = presence != Presence::Exists && history.had_object(id);
            if presence == Presence::Deleted || has_lost_object {
                result = SyncResult::Deleted;
            }
            history.note(id, &result);
        }

        let observation = &mut *self.observer.observation.lock();
        if !Arc::ptr_eq(&observation.serving_history, &self.history) {
            return;
        }
        if let Some((probation, baseline)) = &mut observation.probation {
            if awaited_by == Some(observation.number) {
                probation.awaited_sync_ended();
            }
            if result != SyncResult::Deleted && baseline.counts(&self.controller, id, presence) {
                probation.note(&self.controller, id, key, &result);
                if matches!(result, SyncResult::Failed { .. }) {
                    baseline.note_failure(&self.controller, id, key);
                }
            } else {
                probation.forget(&self.controller, id);
                if presence == Presence::Exists
                    && matches!(
                        result,
                        SyncResult::Failed {
                            kind: FailureKind::Crash,
                            ..
                        }
                    )
                {
                    baseline.note_crash_on_other_key(&self.controller, id, key);
                }
            }
            if probation.has_crashed_too_often() {
                self.observer.crashed.notify_one();
            }
        }
        if let Some(check) = &mut observation.check {
            let was_renamed = || !self.history.0.lock().contains_key(check.controller());
            if check.controller() == self.controller || was_renamed() {
                let retries = cx.queue().requeues(key);
                let is_last_try = self.keys.max_retries.is_some_and(|max| retries >= max);
                check.note(id, &result, is_last_try);
            }
            if check.fails_too() {
                self.observer.fails_too.notify_one();
            }
        }
    }
}

impl Drop for OutcomeGuard<'_> {
    fn drop(&mut self) {
        let (keys, key) = (&self.reporter.keys, self.cx.key());
        if self.cx.had_unavailable_read()
            || [self.presence, keys.presence(key)].contains(&Presence::Unknown)
        {
            return self.reporter.end_without_evidence(key, self.awaited_by);
        }
        let cut_short = || classify(self.cx, Err(&SyncError::Interrupted(Interruption::Ended)));
        let result = match self.result.take().unwrap_or_else(cut_short) {
            // Good code fails too on an object that is deleted under it.
            SyncResult::Failed { .. }
                if self.presence == Presence::Exists && keys.presence(key) != Presence::Exists =>
            {
                SyncResult::Deleted
            }
            // Good code also fails on an object whose cached copy is out of date.
            SyncResult::Failed {
                kind: FailureKind::Error | FailureKind::Terminal,
                ..
            } if self.began_stale || keys.has_stale_cache() => SyncResult::ClusterFailed,
            result => result,
        };
        self.reporter
            .end(self.cx, self.presence, result, self.awaited_by);
    }
}

fn classify(cx: &SyncContext, result: Result<&Action, &SyncError>) -> SyncResult {
    let failed = |kind, cause: &dyn std::fmt::Display| {
        let cause = cause.to_string();
        let first_line = truncate(cause.lines().next().unwrap_or_default(), MAX_EXAMPLE_BYTES);
        let example = format!("{} on {}: {first_line}", cx.controller(), cx.key());
        SyncResult::Failed { kind, example }
    };
    match result {
        Ok(Action::Done | Action::RequeueAfter(_)) => SyncResult::Clean,
        _ if cx.cluster_failed() => SyncResult::ClusterFailed,
        Ok(_) => SyncResult::Unfinished,
        Err(error) => match (cx.permit().check(), error) {
            (Err(cause @ Interruption::Deadline), _) => failed(FailureKind::Crash, &cause),
            (Err(_), _) | (_, SyncError::Interrupted(_)) => SyncResult::Interrupted,
            (_, SyncError::Panicked(_)) => failed(FailureKind::Crash, error),
            (_, SyncError::Terminal(_)) => failed(FailureKind::Terminal, error),
            _ => failed(FailureKind::Error, error),
        },
    }
}
