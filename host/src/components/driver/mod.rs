//! One component's loop. It turns what happens into events for the [`Rollout`], and carries out the
//! actions that come back. It decides nothing.

mod actions;
mod inbox;
mod shards;
mod webhooks;

use std::{collections::HashMap, sync::Arc, time::Duration};

use davit_core::{gate::Term, supervisor::RunContext};
use futures::future::OptionFuture;
use tokio::{sync::watch, time::Instant};

pub(super) use self::inbox::Outbox;
use self::{
    inbox::{Inbox, Message, Subtask},
    shards::Sharing,
};
use super::{
    context::ComponentContext,
    controllers::Controllers,
    observer::SyncHistory,
    probation_task::Fallback,
    revision::{Revision, load::LoadUpdate, settings::rollout_config},
    rollout::{
        messages::{AccessFit, Event, LoadKey, LoadState, RolloutConfig},
        probation::{ProbationFailure, Verdict},
        record::{Record, RollbackReason},
        state::Rollout,
    },
    store::{CacheUpdater, RecordStore},
};
use crate::{
    ComponentConfig,
    shadow::run::Progress,
    sources::{Content, SourceError, SourceFollower},
    status::{self, RevisionState},
};

/// How long a stopping host waits for the record's last edits to be stored.
const FINAL_SAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Driver {
    rollout: Rollout,
    context: ComponentContext,
    cx: RunContext,
    config: Arc<ComponentConfig>,
    rollout_config: RolloutConfig,
    source: SourceFollower,
    /// What the source has just given. It is kept only until the rollout has asked for its load.
    fetched: Option<Content>,
    inbox: Inbox,
    loads: HashMap<LoadKey, LoadSlot>,
    serving: Option<Arc<Revision>>,
    controllers: Controllers,
    /// Whether the controllers may take keys.
    syncing: watch::Sender<bool>,
    fallback: watch::Sender<Fallback>,
    term: Option<Term>,
    sharing: Option<Sharing>,
    /// The record, while a revision serves.
    record: watch::Sender<Option<Record>>,
    store: RecordStore,
    /// Reads or saves the record, and then polls it.
    record_task: Option<Subtask>,
    /// Becomes true when the latest save has ended.
    saved: watch::Receiver<bool>,
    cache_updater: CacheUpdater,
    probation_task: Option<Subtask>,
    shadow_task: Option<Subtask>,
    shadow_progress: Option<Arc<Progress>>,
    /// Why the latest probation failed, for the check of its rollback.
    failure: Option<ProbationFailure>,
    /// How many changes of the component's CRDs have been followed by a resync.
    crd_changes: u64,
}

struct LoadSlot {
    task: Subtask,
    history: Arc<SyncHistory>,
    /// Set once it is built, with the time.
    revision: Option<(Arc<Revision>, Instant)>,
}

impl Driver {
    pub(super) async fn run(
        context: ComponentContext,
        mut configs: watch::Receiver<Arc<ComponentConfig>>,
        cx: RunContext,
    ) {
        let config = configs.borrow_and_update().clone();
        let mut this = Self::new(context.clone(), config, cx.clone()).await;
        let gate = context.state.rollout_gate();
        this.follow_placement().await;
        this.term = gate.term();
        this.handle(this.leadership()).await;
        let mut registrations = context.state.route.registration.subscribe();
        loop {
            let term = this.term.clone();
            let term_changed = async {
                match term {
                    Some(term) => term.ended().await,
                    None => drop(gate.opened().await),
                }
            };
            tokio::select! {
                biased;
                () = cx.stopping() => break,
                () = term_changed => {
                    // The rollout must hear of the end of a term, even if the next has begun.
                    this.term = if this.term.is_some() { None } else { gate.term() };
                    this.handle(this.leadership()).await;
                }
                Some(()) = OptionFuture::from(this.sharing.as_mut().map(Sharing::changed)) => {
                    this.follow_placement().await;
                }
                Ok(()) = configs.changed() => {
                    let config = configs.borrow_and_update().clone();
                    this.reconfigure(config).await;
                }
                () = context.observer.fails_too.notified() => this.end_rollback_check().await,
                Ok(()) = registrations.changed() => this.registration_changed().await,
                (sender, message) = this.inbox.next() => this.receive(sender, message).await,
                content = this.source.next() => this.source_changed(content).await,
            }
        }
        this.shut_down().await;
    }

    async fn new(context: ComponentContext, config: Arc<ComponentConfig>, cx: RunContext) -> Self {
        let services = &context.services;
        let store = services.records.open(&config, &context.state);
        let rollout_config = rollout_config(&config, &services.environment.options);
        let placement = context.state.placement.clone();
        if config.shards.is_some_and(|shards| shards > 1) && placement.is_none() {
            tracing::warn!("`shards` has no effect without --sharding");
        }
        Self {
            source: follow_source(&context, &config),
            rollout: Rollout::new(&config.name, rollout_config.clone(), store.cached().await),
            cache_updater: CacheUpdater::new(),
            fetched: None,
            inbox: Inbox::new(),
            loads: HashMap::new(),
            serving: None,
            controllers: Controllers::paused(
                placement.as_ref().map(|placement| placement.shards.clone()),
            ),
            sharing: placement.map(Sharing::new),
            record: Default::default(),
            syncing: watch::Sender::new(false),
            fallback: watch::Sender::new(Fallback::None),
            term: None,
            record_task: None,
            saved: watch::channel(true).1,
            probation_task: None,
            shadow_task: None,
            shadow_progress: None,
            failure: None,
            crd_changes: 0,
            store,
            rollout_config,
            config,
            context,
            cx,
        }
    }

    fn leadership(&self) -> Event {
        if self.term.is_some() {
            Event::Elected
        } else {
            Event::Deposed
        }
    }

    async fn handle(&mut self, event: Event) {
        let observation = &self.context.observer.observation;
        let probation = observation
            .lock()
            .probation
            .as_ref()
            .map(|(probation, _)| probation.has_synced_all_keys());
        let mut actions = Vec::new();
        if let Some(has_synced_all_keys) = probation {
            actions = self
                .rollout
                .handle(Event::ProbationProgress(has_synced_all_keys));
        }
        actions.extend(self.rollout.handle(event));
        self.perform(actions).await;
        // Before the next wait, so that the status agrees with its history.
        self.publish();
        self.record_manifest().await;
        self.record_conversions().await;
        self.publish();
    }

    /// A new process finds the signature of an earlier revision only by its manifest.
    async fn record_manifest(&mut self) {
        let Some(serving) = &self.serving else { return };
        let Some(proof) = &serving.proof else { return };
        let actions = self.rollout.handle(Event::SignedAs {
            digest: serving.digest().into(),
            manifest: proof.manifest_digest(),
        });
        self.perform(actions).await;
    }

    async fn reconfigure(&mut self, config: Arc<ComponentConfig>) {
        let services = self.context.services.clone();
        let old = std::mem::replace(&mut self.config, config.clone());
        let new = rollout_config(&config, &services.environment.options);
        if old.paused != config.paused {
            tracing::info!("{}", if config.paused { "paused" } else { "resumed" });
        }
        if old.controllers != config.controllers {
            let syncing = *self.syncing.borrow();
            self.apply_pauses(syncing);
            // Health checks are reported anew only by syncs.
            let is_paused = |name| {
                config
                    .controllers
                    .get(name)
                    .is_some_and(|settings| settings.paused)
            };
            if old
                .controllers
                .iter()
                .any(|(name, settings)| settings.paused && !is_paused(name))
            {
                self.resync();
            }
        }
        if old.source != config.source {
            let store = services.records.open(&config, &self.context.state);
            store.take_over_from(&self.store).await;
            self.store = store;
        }
        if self.rollout_config.needs_source_read(&new) {
            self.source = follow_source(&self.context, &config);
        }
        if let Some((probation, _)) = &mut self.context.observer.observation.lock().probation {
            probation.set_length(self.context.state.probation_length());
        }
        self.rollout_config = new.clone();
        let serving = self.serving.as_ref();
        let event = Event::Configured {
            fit: serving.map_or(AccessFit::Within, |serving| {
                serving.access_fit(&config, &services.environment.options)
            }),
            gains_access: serving.is_some_and(|serving| serving.gains_access(&config)),
            config: new,
        };
        self.handle(event).await;
    }

    async fn source_changed(&mut self, content: Result<Content, SourceError>) {
        let event = match content {
            Ok(content) => Event::SourceHolds(self.fetched.insert(content).digest.clone()),
            Err(SourceError { message, digest }) => Event::SourceFailed { digest, message },
        };
        self.handle(event).await;
    }

    async fn end_rollback_check(&mut self) {
        let observation = &self.context.observer.observation;
        let check = observation.lock().check.take_if(|check| check.fails_too());
        if check.is_some() {
            self.handle(Event::RestoredFailsToo).await;
        }
    }

    /// Ignores a message whose task has been replaced since it was sent.
    async fn receive(&mut self, sender: u64, message: Message) {
        let is_sender =
            |task: &Option<Subtask>| task.as_ref().is_some_and(|task| task.id == sender);
        let event = match message {
            Message::Load(update) => self.load_changed(sender, update),
            Message::Record(event) => is_sender(&self.record_task).then_some(*event),
            Message::Verdict(verdict) if is_sender(&self.probation_task) => {
                Some(self.probation_ended(verdict))
            }
            Message::Verdict(_) => None,
            Message::ShadowRunEnded(hold) => {
                is_sender(&self.shadow_task).then_some(Event::ShadowRunEnded(hold))
            }
        };
        if let Some(event) = event {
            self.handle(event).await;
        }
    }

    fn load_changed(&mut self, sender: u64, update: LoadUpdate) -> Option<Event> {
        let is_caching = self.is_caching();
        let (key, slot) = (self.loads.iter_mut()).find(|(_, slot)| slot.task.id == sender)?;
        let state = match update {
            LoadUpdate::Refused(refusal) => LoadState::Refused(refusal),
            LoadUpdate::Built(revision) => {
                revision.set_caching(is_caching);
                slot.revision = Some((revision, Instant::now()));
                LoadState::Loading
            }
            // The serving revision stays loaded. Its shards wait for its caches instead.
            LoadUpdate::Refilling | LoadUpdate::Stalled
                if (slot.revision.iter().zip(&self.serving))
                    .any(|((own, _), serving)| Arc::ptr_eq(own, serving)) =>
            {
                return None;
            }
            LoadUpdate::Refilling => {
                slot.revision
                    .iter_mut()
                    .for_each(|(_, since)| *since = Instant::now());
                LoadState::Loading
            }
            LoadUpdate::Stalled => LoadState::Stalled,
            LoadUpdate::Ready => LoadState::Ready,
        };
        Some(Event::LoadChanged(key.clone(), state))
    }

    fn probation_ended(&mut self, verdict: Verdict) -> Event {
        let Verdict::Failed(failure) = verdict else {
            return Event::ProbationPassed;
        };
        self.end_probation();
        let reason = RollbackReason {
            cause: failure.cause,
            message: failure.message.clone(),
            time: status::now(),
        };
        self.failure = Some(failure);
        Event::ProbationFailed(reason)
    }

    /// Tells `/status`, the health checks and the cache folder how things stand.
    fn publish(&mut self) {
        self.fallback
            .send_replace(match self.rollout.ready_fallback() {
                Some(key) => Fallback::Ready(self.loaded(&key)),
                None if self.rollout.is_fallback_loading() => Fallback::Loading,
                None => Fallback::None,
            });
        let next = self.rollout.next_candidate();
        let candidate = next
            .as_ref()
            .and_then(|key| self.loads.get(key)?.revision.as_ref());
        let awaiting_verdict = self.rollout.awaiting_verdict();
        let state = RevisionState {
            serving: self
                .serving
                .as_ref()
                .map(Arc::downgrade)
                .unwrap_or_default(),
            candidate: candidate.map(|(revision, since)| (Arc::downgrade(revision), *since)),
            is_on_probation: self.rollout.is_on_probation(),
            config: Some(self.config.clone()),
            serves_wanted: self.rollout.serves_wanted(),
            wanted: self.rollout.wanted().map(|wanted| wanted.digest),
            awaits_other_shards: self.rollout.awaits_other_shards(),
            is_loading: next.is_some() || awaiting_verdict.is_some(),
            awaiting_verdict: awaiting_verdict.map(|digest| (digest, self.shadow_progress.clone())),
            held: self.rollout.held().cloned(),
            awaits_approval: self.rollout.awaits_approval(),
            problems: self.rollout.problems(),
            record: self.rollout.record().clone(),
        };
        self.publish_routes(
            state.is_loading || (self.serving.is_none() && state.problems.is_empty()),
        );
        self.context.state.set_revisions(state);
        self.publish_placement();
        let record = self.serving.as_ref().map(|_| self.rollout.record());
        if self.sharing.is_some() && self.record.borrow().as_ref() != record {
            self.record.send_replace(record.cloned());
        }
        self.context.services.progress.notify_one();
        self.context.services.changes.send_replace(());
        let loaded = self.loads.keys().map(|key| key.revision.digest.clone());
        self.cache_updater
            .update(&self.store, self.rollout.record(), loaded.collect());
    }

    async fn shut_down(mut self) {
        drop((
            self.source,
            self.loads,
            self.probation_task,
            self.shadow_task,
        ));
        let last_save = async {
            while self.rollout.is_saving() {
                if let (sender, Message::Record(event)) = self.inbox.next().await
                    && self
                        .record_task
                        .as_ref()
                        .is_some_and(|task| task.id == sender)
                {
                    let save = self
                        .rollout
                        .handle(*event)
                        .into_iter()
                        .find_map(actions::as_save);
                    if let Some((edits, record)) = save {
                        self.store.save(edits, record).await;
                        break;
                    }
                }
            }
            self.cache_updater.finish().await;
        };
        let last_save = async {
            let _ = tokio::time::timeout(FINAL_SAVE_TIMEOUT, last_save).await;
            // Each shard moves as soon as its own syncs have ended.
            self.sharing
                .inspect(|sharing| sharing.placement.offer(None));
        };
        tokio::join!(last_save, self.controllers.ended());
        self.context.health_checks.declare(&[]);
    }
}

fn follow_source(context: &ComponentContext, config: &ComponentConfig) -> SourceFollower {
    let source = SourceFollower::new(config, &context.services.environment);
    context.state.set_outage(source.outage.clone());
    source
}
