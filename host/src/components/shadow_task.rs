//! Carries out a candidate's shadow run, and turns its findings into a verdict.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use davit_core::{Key, task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::{context::Services, revision::Revision, rollout::shadow::Hold};
use crate::{
    ShadowLimits,
    shadow::{
        findings::{Collector, Detail},
        imports::Forbidden,
        run::{Progress, Run},
    },
    status,
};

/// Once a limit is exceeded, the run goes on for about this long, so that its counts say more.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct ShadowTask {
    pub(super) services: Arc<Services>,
    pub(super) candidate: Arc<Revision>,
    pub(super) serving: Option<Arc<Revision>>,
    /// What the serving revision's queues hold, by controller.
    pub(super) known_keys: HashMap<String, Vec<Key>>,
    pub(super) limits: ShadowLimits,
    pub(super) progress: Arc<Progress>,
}

impl ShadowTask {
    /// Returns why the candidate is held, or `None` if it has passed.
    pub(super) async fn run(mut self) -> Option<Hold> {
        let (began, collector) = (
            Instant::now(),
            Arc::new(Mutex::new(Collector::new(Detail::SAMPLE))),
        );
        let candidate = self.candidate.digest().to_owned();
        let serving = self.serving.as_deref().map(Revision::digest);
        tracing::info!(candidate, serving, "a shadow run begins");
        let ended = self.sync_all(&collector).await;
        let sample = collector.lock().sorted();
        let counts = sample.counts;
        let mut reasons = counts.exceeded(&self.limits);
        reasons.extend(ended.err());
        if reasons.is_empty() {
            let (keys, changed, deleted) = (counts.keys, counts.changed, counts.deleted);
            let seconds = began.elapsed().as_secs_f64();
            tracing::info!(
                candidate,
                keys,
                changed,
                deleted,
                seconds,
                "passed its shadow run"
            );
            return None;
        }
        Some(Hold {
            message: reasons.join("; "),
            time: status::now(),
            sample,
        })
    }

    /// The error says why keys are missing from the findings.
    async fn sync_all(&mut self, collector: &Arc<Mutex<Collector>>) -> Result<(), String> {
        let controllers = |revision: &Revision| {
            revision.shadow_controllers(&self.services, Forbidden::Fails, None)
        };
        let mut serving = self
            .serving
            .as_deref()
            .map_or(Ok(Vec::new()), controllers)?;
        for controller in &mut serving {
            controller.known_keys = self.known_keys.remove(&controller.name).unwrap_or_default();
        }
        let candidate = controllers(&self.candidate)?;
        let run = Run::new(
            serving,
            candidate,
            None,
            collector.clone(),
            self.progress.clone(),
        );

        let objects = self
            .candidate
            .object_run(self.serving.as_deref(), &self.services)?;
        let has_seen_objects = Arc::new(AtomicBool::new(objects.is_none()));
        let (syncing, findings, seen) = (run.clone(), collector.clone(), has_seen_objects.clone());
        let work = async move {
            syncing.list_keys().await?;
            syncing.sync_keys().await?;
            if let Some(objects) = objects {
                objects.run(None, &findings).await?;
            }
            seen.store(true, Relaxed);
            Ok(())
        };
        let work = task::spawn_on(self.services.engine.threads(), work.in_current_span());
        let is_decided = async {
            // A share grows when syncs queue further keys, so one check is not enough.
            let mut checks_in_a_row = 0;
            while checks_in_a_row < 2 {
                sleep(CHECK_INTERVAL).await;
                let is_within_limits = collector.lock().counts().exceeded(&self.limits).is_empty();
                checks_in_a_row = if is_within_limits {
                    0
                } else {
                    checks_in_a_row + 1
                };
            }
        };
        let timeout = self.limits.timeout;
        tokio::select! {
            ended = work => return ended.unwrap_or_else(|error| Err(format!("its shadow run failed: {error}"))),
            () = is_decided => {
                let (done, total) = self.progress.keys();
                return Err(format!("the run was stopped after {done} of {total} keys"));
            }
            () = sleep(timeout) => run.give_up(timeout),
        }
        match self.progress.keys() {
            _ if !has_seen_objects.load(Relaxed) => Err(format!(
                "its webhooks had not seen all objects within {timeout:?}"
            )),
            (_, 0) => Err(format!("its keys were not listed within {timeout:?}")),
            _ => Ok(()),
        }
    }
}
