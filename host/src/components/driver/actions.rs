//! Carries out the rollout's actions.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{Driver, LoadSlot, Outbox};
use crate::components::{
    observer::Baseline,
    probation_task::ProbationTask,
    revision::{
        Revision,
        keys::Presence,
        load::{CodeInput, Load},
    },
    rollout::{
        messages::{Action, Event, LoadKey, Report, ShadowRun},
        probation::{Probation, RollbackCheck},
        record::{Edit, Record, RevisionId},
    },
    shadow_task::ShadowTask,
    store::{POLL_INTERVAL, RecordStore},
};
use crate::sources::signature::is_trusted;

/// How long the news of a rollback or a hold waits for the record, so that a restart or an approval
/// on that news finds it.
const ROLLBACK_SAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What one batch of actions does to the controllers. They run on other threads, so they change
/// last, when everything that observes their syncs is in place.
#[derive(Default)]
struct Batch {
    /// The revision that served before the batch.
    previous: Option<Arc<Revision>>,
    /// Whether that revision's clean keys are unknown on this host.
    lacks_history: bool,
    queues_all_keys: bool,
    starts_probation: bool,
    syncing: Option<bool>,
    reports: Vec<Report>,
}

impl Driver {
    pub(super) async fn perform(&mut self, actions: Vec<Action>) {
        let was_presumed = {
            let observation = self.context.observer.observation.lock();
            (observation.probation.as_ref()).is_some_and(|(_, baseline)| baseline.is_presumed)
        };
        let mut batch = Batch {
            previous: self.serving.clone(),
            lacks_history: was_presumed || !*self.syncing.borrow(),
            ..Batch::default()
        };
        for action in actions {
            self.perform_one(action, &mut batch);
        }
        if self.rollout.has_started() {
            self.fetched = None;
        }
        self.update_controllers(&batch);
        if (batch.reports.iter())
            .any(|report| matches!(report, Report::RolledBack { .. } | Report::Held(..)))
        {
            let saved = self.saved.wait_for(|saved| *saved);
            let _ = tokio::time::timeout(ROLLBACK_SAVE_TIMEOUT, saved).await;
        }
        for report in batch.reports {
            self.context.state.report(report, batch.previous.as_deref());
        }
    }

    fn perform_one(&mut self, action: Action, batch: &mut Batch) {
        match action {
            Action::Load(key) => self.load(key),
            Action::Unload(key) => drop(self.loads.remove(&key)),
            Action::Switch(key) => {
                self.switch(&key);
                batch.queues_all_keys = true;
            }
            Action::Stop => {
                self.serving = None;
                self.controllers.stop_all_but(|_| false);
                self.context.health_checks.declare(&[]);
            }
            Action::SetSyncing(syncing) => batch.syncing = Some(syncing),
            Action::Resync => batch.queues_all_keys = true,
            Action::StartProbation { baseline } => {
                // Without a switch, this host has never run the revision that came before.
                let has_switched = (batch.previous.iter().zip(&self.serving))
                    .any(|(previous, serving)| !Arc::ptr_eq(previous, serving));
                self.start_probation(&baseline, batch.lacks_history || !has_switched);
                batch.starts_probation = true;
            }
            Action::EndProbation => {
                self.end_probation();
                batch.starts_probation = false;
            }
            Action::SetShadowRun(run) => self.set_shadow_run(run.map(|run| *run)),
            Action::CheckRollback => {
                let check = self.failure.take().map(RollbackCheck::new);
                self.context.observer.observation.lock().check = check;
            }
            Action::ReadRecord => self.read_record(),
            Action::SaveRecord { edits, record } => self.save_record(edits, *record),
            Action::Report(report) => batch.reports.push(report),
        }
    }

    fn load(&mut self, key: LoadKey) {
        let digest = &key.revision.digest;
        let mut built = self
            .loads
            .values()
            .filter_map(|slot| slot.revision.as_ref());
        let keys = self
            .config
            .verify_keys(&self.context.services.environment.options);
        let compiled = built.find(|(revision, _)| {
            revision.digest() == digest && is_trusted(digest, revision.proof.as_deref(), keys)
        });
        let fetched = self.fetched.as_ref().filter(|content| {
            content.digest == *digest && is_trusted(digest, content.proof.as_deref(), keys)
        });
        let code = match (compiled, fetched) {
            (Some((revision, _)), _) => {
                // The source may have signatures of keys that were added since.
                let proof = fetched
                    .and_then(|content| content.proof.clone())
                    .or(revision.proof.clone());
                CodeInput::Compiled(revision.guest.code().clone(), proof)
            }
            (None, Some(content)) => CodeInput::Fetched(content.clone()),
            (None, None) => CodeInput::Missing,
        };
        // A change of access does not undo what a revision has shown.
        let mut slots = self.loads.iter();
        let earlier = slots.find(|(loaded, _)| loaded.revision == key.revision);
        let history = earlier
            .map(|(_, slot)| slot.history.clone())
            .unwrap_or_default();
        let load = Load {
            context: self.context.clone(),
            id: key.revision.clone(),
            config: self.config.clone(),
            code,
            history: history.clone(),
            store: self.store.clone(),
            record: self.record.subscribe(),
            manifest: self.rollout.record().manifests.get(digest).cloned(),
        };
        let slot = LoadSlot {
            task: self.inbox.spawn(|outbox| load.run(outbox)),
            history,
            revision: None,
        };
        self.loads.insert(key, slot);
    }

    pub(super) fn loaded(&self, key: &LoadKey) -> Arc<Revision> {
        let slot = self.loads.get(key).and_then(|slot| slot.revision.as_ref());
        let (revision, _) = slot.expect("the rollout uses only loaded revisions");
        revision.clone()
    }

    fn set_shadow_run(&mut self, run: Option<ShadowRun>) {
        (self.shadow_task, self.shadow_progress) = (None, None);
        let services = self.context.services.clone();
        let limits = self
            .config
            .shadow
            .limits(services.environment.options.shadow);
        let Some((run, limits)) = run.zip(limits) else {
            return;
        };
        let serving = run.baseline.map(|key| self.loaded(&key));
        let running = serving
            .iter()
            .flat_map(|serving| self.controllers.of(serving));
        let known_keys =
            running.map(|(name, controller, _)| (name, controller.queue().known_keys()));
        let task = ShadowTask {
            known_keys: known_keys.collect(),
            candidate: self.loaded(&run.candidate),
            progress: self.shadow_progress.insert(Arc::default()).clone(),
            services,
            serving,
            limits,
        };
        let report = async move |outbox: Outbox| outbox.shadow_run_ended(task.run().await).await;
        self.shadow_task = Some(self.inbox.spawn(report));
    }

    fn switch(&mut self, key: &LoadKey) {
        let revision = self.loaded(key);
        if let Some(replaced) = self.serving.replace(revision.clone()) {
            self.presume_waiting_keys_clean(&replaced);
        }
        self.end_probation();
        let mut observation = self.context.observer.observation.lock();
        observation.switch_to(revision.history.clone());
    }

    /// A revision that is replaced before it has been through its keys would otherwise leave its
    /// successor nothing to be judged on.
    fn presume_waiting_keys_clean(&self, replaced: &Revision) {
        for (name, controller, keys) in self.controllers.of(replaced) {
            let history = replaced.history.of(&name);
            for key in controller.queue().ready_keys() {
                let presence = keys.presence(&key);
                if matches!(presence, Presence::Exists | Presence::NoObject) {
                    history.lock().presume_clean(presence.id_of(&key));
                }
            }
        }
    }

    fn start_probation(&mut self, baseline: &[RevisionId], presume: bool) {
        let Some(serving) = &self.serving else { return };
        let slots = self.loads.iter();
        let slots = slots.filter(|(key, _)| baseline.contains(&key.revision));
        let histories: Vec<_> = slots.map(|(_, slot)| slot.history.clone()).collect();
        let names = serving
            .controllers
            .iter()
            .map(|controller| controller.name.clone());
        let names: Vec<_> = names.collect();
        let baseline = Baseline::new(&names, &histories, presume);
        let probation = Probation::new(self.context.state.probation_length(), names);
        let mut observation = self.context.observer.observation.lock();
        observation.set_probation(Some((probation, baseline)));
    }

    pub(super) fn end_probation(&mut self) {
        self.probation_task = None;
        self.context.observer.observation.lock().set_probation(None);
        self.context.state.set_probation(None);
    }

    fn update_controllers(&mut self, batch: &Batch) {
        if batch.syncing == Some(false) {
            self.set_syncing(false);
        }
        let Some(serving) = self.serving.clone() else {
            return;
        };
        if batch.queues_all_keys {
            let declaration = serving.guest.declaration();
            self.context.health_checks.declare(&declaration.checks);
            self.context.metrics.declare(&declaration.metrics);
            if self.is_caching() {
                self.controllers
                    .switch_to(&serving, &self.context.services, &self.cx);
            }
            let syncing = *self.syncing.borrow();
            self.apply_pauses(syncing);
        }
        if batch.syncing == Some(true) {
            self.set_syncing(true);
        }
        if batch.starts_probation {
            let task = ProbationTask {
                context: self.context.clone(),
                controllers: self.controllers.of(&serving),
                revision: serving,
                fallback: self.fallback.subscribe(),

                syncing: self.syncing.subscribe(),
            };
            task.publish(None);
            self.probation_task = Some(self.inbox.spawn(|outbox| task.run(outbox)));
        }
    }

    fn set_syncing(&mut self, syncing: bool) {
        self.apply_pauses(syncing);
        self.syncing.send_replace(syncing);
    }

    pub(super) fn apply_pauses(&mut self, syncing: bool) {
        // Syncs report health, so the checks pass while any may be missing, as on a standby.
        let is_any_paused = self.controllers.set_paused(!syncing, &self.config);
        self.context.health_checks.set_paused(is_any_paused);
    }

    /// Queues every known key of the serving revision.
    pub(super) fn resync(&mut self) {
        self.update_controllers(&Batch {
            queues_all_keys: true,
            ..Batch::default()
        });
    }

    fn read_record(&mut self) {
        let (store, has_shadow_runs) = (self.store.clone(), self.rollout_config.shadow.is_some());
        self.record_task = Some(self.inbox.spawn(async move |outbox| {
            send_record(&store, store.read_now().await, has_shadow_runs, &outbox).await;
            poll_record(store, has_shadow_runs, outbox).await;
        }));
    }

    fn save_record(&mut self, edits: Vec<Edit>, record: Record) {
        let (store, (saved, receiver)) = (self.store.clone(), watch::channel(false));
        self.saved = receiver;
        let has_shadow_runs = self.rollout_config.shadow.is_some();
        self.record_task = Some(self.inbox.spawn(async move |outbox| {
            let stored = store.save(edits, record).await;
            saved.send_replace(true);
            outbox.record(Event::RecordSaved(stored)).await;
            poll_record(store, has_shadow_runs, outbox).await;
        }));
    }
}

/// Only a shadow run needs to know of the component's earlier sources.
async fn send_record(
    store: &RecordStore,
    record: Option<Record>,
    has_shadow_runs: bool,
    outbox: &Outbox,
) {
    let has_served = record
        .as_ref()
        .is_some_and(|record| record.last_good.is_some());
    if has_shadow_runs
        && !has_served
        && let Some(predecessor) = store.predecessor().await
    {
        outbox.record(Event::PredecessorRead(predecessor)).await;
    }
    outbox.record(Event::RecordRead(record)).await;
}

async fn poll_record(store: RecordStore, has_shadow_runs: bool, outbox: Outbox) {
    let mut events = store
        .file()
        .map(|file| crate::file_events::FileEvents::new(vec![file], POLL_INTERVAL));
    while store.exists() {
        match &mut events {
            Some(events) => events.next().await,
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
        send_record(&store, store.poll().await, has_shadow_runs, &outbox).await;
    }
}

pub(super) fn as_save(action: Action) -> Option<(Vec<Edit>, Record)> {
    match action {
        Action::SaveRecord { edits, record } => Some((edits, *record)),
        _ => None,
    }
}
