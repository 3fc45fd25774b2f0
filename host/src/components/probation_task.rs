//! Feeds a probation with the keys that it awaits and the time that counts, until it has a verdict.

use std::{sync::Arc, time::Duration};

use davit_core::controller::Controller;
use futures::{StreamExt, future::join_all, stream};
use tokio::{sync::watch, time::Instant};

use super::{
    context::ComponentContext,
    driver::Outbox,
    revision::{Revision, keys::ControllerKeys},
    rollout::probation::Probation,
};
use crate::{shadow::imports::Forbidden, status::ProbationStatus};

const CONCURRENT_CHECKS: usize = 4;
const SHORTEST_TICK: Duration = Duration::from_millis(50);
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A tick that took longer than this was not spent syncing, as in a frozen process.
const MOST_TIME_PER_TICK: Duration = Duration::from_secs(2);

/// The revision that a failed probation would restore.
#[derive(Clone)]
pub(super) enum Fallback {
    None,
    Loading,
    Ready(Arc<Revision>),
}

pub(super) struct ProbationTask {
    pub(super) context: ComponentContext,
    pub(super) revision: Arc<Revision>,
    /// The running controllers of `revision`, by their declared names.
    pub(super) controllers: Vec<(String, Controller, Arc<ControllerKeys>)>,
    pub(super) fallback: watch::Receiver<Fallback>,
    /// Whether the controllers may take keys.
    pub(super) syncing: watch::Receiver<bool>,
}

impl ProbationTask {
    /// Sends the verdict at each tick that has one, until the task is dropped.
    pub(super) async fn run(self, outbox: Outbox) {
        let listings = self
            .controllers
            .iter()
            .map(|(name, controller, keys)| self.list_keys(name, controller, keys));
        let ticks = async {
            loop {
                tokio::select! {
                    () = self.context.observer.crashed.notified() => {}
                    () = self.tick() => {}
                }
                // A failure during the check may be of a key that has not been checked.
                let had_verdict = self
                    .with_probation(|probation| probation.verdict())
                    .flatten()
                    .is_some();
                let is_verified = self.verify_failures().await;
                if had_verdict
                    && is_verified
                    && let Some(verdict) = self
                        .with_probation(|probation| probation.verdict())
                        .flatten()
                {
                    outbox.verdict(verdict).await;
                }
            }
        };
        tokio::join!(join_all(listings), ticks, self.verify_requests());
    }

    /// Shows the previous revision each request that a webhook has failed on. Anyone who reaches
    /// the listener can send a request that breaks all revisions, and that must not roll one back.
    async fn verify_requests(&self) {
        let (observer, mut fallback) = (&self.context.observer, self.fallback.clone());
        loop {
            observer.request_failed.notified().await;
            let loaded = fallback
                .wait_for(|fallback| !matches!(fallback, Fallback::Loading))
                .await
                .map(|loaded| loaded.clone());
            let requests = (observer.observation.lock().probation.as_mut())
                .map(|(_, baseline)| std::mem::take(&mut baseline.unverified_requests));
            let Ok(Fallback::Ready(previous)) = loaded else {
                continue;
            };
            let previous = &previous.webhooks;
            let checks = requests.into_iter().flatten().map(|failed| async move {
                if previous.answers(&failed).await {
                    self.with_probation(|probation| probation.note_failed_request(failed.example));
                    observer.crashed.notify_one();
                }
            });
            join_all(checks).await;
        }
    }

    fn with_probation<T>(&self, work: impl FnOnce(&mut Probation) -> T) -> Option<T> {
        let mut observation = self.context.observer.observation.lock();
        let (probation, _) = observation.probation.as_mut()?;
        Some(work(probation))
    }

    /// Runs the previous revision, with its writes captured, on failed keys that it has not synced
    /// on this host. Those that it fails too do not count.
    /// Returns false if that must wait until the previous revision has loaded.
    async fn verify_failures(&self) -> bool {
        let (observation, fallback) = (
            &self.context.observer.observation,
            self.fallback.borrow().clone(),
        );
        let (previous, keys) = match (fallback, &mut observation.lock().probation) {
            (Fallback::Loading, Some((_, baseline))) => return baseline.unverified.is_empty(),
            (Fallback::Ready(previous), Some((_, baseline))) if !baseline.unverified.is_empty() => {
                (previous, std::mem::take(&mut baseline.unverified))
            }
            _ => return true,
        };
        let services = &self.context.services;
        let Ok(controllers) = previous.shadow_controllers(services, Forbidden::Fails, None) else {
            return true;
        };
        let checks = keys.into_iter().filter_map(|((name, id), key)| {
            let controller = controllers.iter().find(|old| old.name == name)?;
            Some(async move {
                let succeeds = controller.succeeds_on(&key).await;
                if let (Some(succeeds), Some((probation, baseline))) =
                    (succeeds, &mut observation.lock().probation)
                {
                    baseline.note_verified(&name, id, succeeds);
                    if !succeeds {
                        probation.excuse(&name, id);
                    }
                }
            })
        });
        let checks: Vec<_> = checks.collect();
        stream::iter(checks)
            .buffer_unordered(CONCURRENT_CHECKS)
            .collect::<()>()
            .await;
        true
    }

    async fn list_keys(&self, name: &str, controller: &Controller, keys: &ControllerKeys) {
        // A standby's queue is not final: it gains keys until the term begins.
        self.wait_until_syncing().await;
        let queued = controller.keys_after_replay().await;
        let queued = queued.into_iter().map(|key| (keys.presence(&key), key));
        let queued: Vec<_> = queued.collect();
        let mut observation = self.context.observer.observation.lock();
        if let Some((probation, baseline)) = &mut observation.probation {
            // A key that has been synced and has left the queue since the listing is settled.
            let counted = queued.iter().filter_map(|(presence, key)| {
                let id = presence.id_of(key);
                (baseline.counts(name, id, *presence) && controller.queue().knows(key))
                    .then_some(id)
            });
            probation.await_keys(name, counted);
        }
    }

    async fn wait_until_syncing(&self) {
        let mut syncing = self.syncing.clone();
        if syncing.wait_for(|syncing| *syncing).await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    async fn tick(&self) {
        if !*self.syncing.borrow() {
            self.publish(Some("this host is not syncing"));
            self.wait_until_syncing().await;
        }
        let time_left = self.with_probation(|probation| probation.time_left());
        let time_left = time_left.unwrap_or_default();
        let began = Instant::now();
        let length = self.context.state.probation_length() / 4;
        tokio::time::sleep(length.clamp(SHORTEST_TICK, LONGEST_TICK)).await;

        let dropped = self.controllers.iter().map(|(name, controller, _)| {
            let is_queued = |key: &_| controller.queue().knows(key);
            let keys =
                self.with_probation(|probation| probation.review_dropped_keys(name, is_queued));
            (controller, keys.unwrap_or_default())
        });
        let dropped: Vec<_> = dropped.filter(|(_, keys)| !keys.is_empty()).collect();
        if time_left.is_zero() && dropped.is_empty() {
            return self.publish(None);
        }
        if let Some(problem) = self.cluster_problem().await {
            return self.publish(Some(problem));
        }
        for (controller, keys) in dropped {
            keys.into_iter().for_each(|key| controller.queue().add(key));
        }
        if self.with_probation(|probation| probation.is_cluster_failing()) == Some(true) {
            return self.publish(Some("the API server fails most syncs"));
        }
        if *self.syncing.borrow() {
            let time = began.elapsed().min(MOST_TIME_PER_TICK);
            self.with_probation(|probation| probation.advance(time));
        }
        self.publish(None);
    }

    async fn cluster_problem(&self) -> Option<&'static str> {
        let services = &self.context.services;
        let mut controllers = self.controllers.iter();
        if controllers.any(|(_, _, keys)| keys.has_stale_cache()) {
            Some("a cache is stale")
        } else if self.revision.guest.declaration().needs_cluster()
            && let Some(check) = &services.cluster_check
            && !check.passes().await
        {
            Some("the API server does not answer")
        } else {
            None
        }
    }

    pub(super) fn publish(&self, clock_stopped: Option<&'static str>) {
        let status = self.with_probation(|probation| {
            ProbationStatus::new(probation.time_left(), clock_stopped, probation.progress())
        });
        self.context.state.set_probation(status);
    }
}
