//! Reports each swap, refusal, hold and rollback: in the log, `/status`, an event and metrics.

use std::{collections::VecDeque, sync::Arc};

use davit_core::event::{Event, LogRecorder, Recorder};
use parking_lot::Mutex;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec};
use serde::Serialize;

use crate::{
    components::{revision::Revision, rollout::messages::Report},
    environment::Environment,
};

const KEPT_CHANGES: usize = 10;

#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum ChangeOutcome {
    Swapped,
    Refused,
    RolledBack,
    Held,
}

impl ChangeOutcome {
    const ALL: [Self; 4] = [Self::Swapped, Self::Refused, Self::RolledBack, Self::Held];

    fn label(self) -> &'static str {
        match self {
            Self::Swapped => "swapped",
            Self::Refused => "refused",
            Self::RolledBack => "rolledBack",
            Self::Held => "held",
        }
    }
}

#[derive(Clone, Serialize)]
pub(super) struct RevisionChange {
    time: String,
    outcome: ChangeOutcome,
    /// The revision that was serving.
    from: Option<String>,
    /// The one that took its place, or was refused it.
    to: Option<String>,
    /// One word, from a small set.
    cause: &'static str,
    message: String,
}

pub(super) struct RevisionHistory {
    component: String,
    changes: Mutex<VecDeque<RevisionChange>>,
    cluster_recorder: Option<Arc<dyn Recorder>>,
    totals: IntCounterVec,
    latest: IntGaugeVec,
    serving: IntGaugeVec,
    held: IntGauge,
    serving_digest: Mutex<Option<String>>,
}

impl RevisionHistory {
    pub(super) fn new(component: &str, is_tenants: bool, environment: &Environment) -> Self {
        let metrics = &environment.metrics;
        let totals = metrics.counters(
            "davit_revision_changes_total",
            "Swaps, refusals, holds and rollbacks.",
            &["component", "outcome"],
        );
        for outcome in ChangeOutcome::ALL {
            totals
                .with_label_values(&[component, outcome.label()])
                .reset();
        }
        let held = metrics.int_gauges(
            "davit_component_held",
            "1 while a shadow run's verdict holds the component's candidate, else 0.",
            &["component"],
        );
        Self {
            held: held.with_label_values(&[component]),
            component: component.into(),
            changes: Mutex::default(),
            // An event source of its own, so that the spam filter does not drop a rollback's event
            // because of the bad revision's warnings.
            cluster_recorder: environment
.cluster.as_ref()
 // The events of a Component follow its status, so that only one replica makes them.
 .filter(|_| !is_tenants)                .map(|cluster| cluster.events.recorder(&format!("{component}-revisions"))),
            totals,
            latest: metrics.int_gauges(
                "davit_revision_last_change_info",
                "Always 1; the labels describe the component's latest swap, refusal, hold or rollback.",
                &["component", "outcome", "from", "to", "cause"],
            ),
            serving: metrics.int_gauges(
                "davit_component_info",
                "Always 1; the labels say which revision serves.",
                &["component", "revision"],
            ),
            serving_digest: Mutex::default(),
        }
    }

    /// Newest first.
    pub(super) fn changes(&self) -> Vec<RevisionChange> {
        self.changes.lock().iter().cloned().collect()
    }

    pub(super) fn set_held(&self, is_held: bool) {
        self.held.set(is_held.into());
    }

    pub(super) fn set_serving(&self, digest: Option<&str>) {
        if let Some(previous) =
            std::mem::replace(&mut *self.serving_digest.lock(), digest.map(Into::into))
        {
            let _ = self
                .serving
                .remove_label_values(&[&self.component, &previous]);
        }
        if let Some(digest) = digest {
            self.serving
                .with_label_values(&[&self.component, digest])
                .set(1);
        }
    }

    /// `serving` is the revision that served before.
    pub(super) fn report(&self, report: Report, serving: Option<&Revision>) {
        let (previous, mut examples) = (serving.map(Revision::digest), String::new());
        let (outcome, to, cause, message) = match report {
            Report::Started(revision) => return tracing::info!(revision, "serving"),
            Report::Passed(revision) => return tracing::info!(revision, "passed probation"),
            Report::Retried(revision, why) => {
                return tracing::warn!(revision, "{why}; trying the rolled-back revision again");
            }
            Report::Skipped(revision, cause) => {
                return tracing::warn!(revision, cause, "the source holds a rolled-back revision");
            }
            Report::Swapped { from, to } => {
                let cause = if from == to {
                    "configuration"
                } else {
                    "source"
                };
                let message = format!("its {cause} changed");
                tracing::info!(revision = to, previous, cause = message, "swapped");
                (ChangeOutcome::Swapped, Some(to), cause, message)
            }
            Report::Refused { digest, refusal } => {
                let error = refusal.message;
                tracing::error!(candidate = digest, serving = previous, error, "not loaded");
                (ChangeOutcome::Refused, digest, refusal.cause, error)
            }
            Report::Held(candidate, hold) => {
                let message = hold.message;
                let sample = hold.sample.examples();
                if !sample.is_empty() {
                    examples = format!("; for example: {sample}");
                }
                tracing::error!(
                    candidate,
                    serving = previous,
                    cause = message,
                    sample,
                    "held"
                );
                (ChangeOutcome::Held, Some(candidate), "shadow", message)
            }
            Report::RolledBack { to, reason, .. } => {
                tracing::error!(
                    revision = to,
                    previous,
                    cause = reason.message,
                    "rolled back"
                );
                (
                    ChangeOutcome::RolledBack,
                    to,
                    reason.cause.label(),
                    reason.message,
                )
            }
        };
        let mut text = format!(
            "{}: from {} to {}: {message}",
            self.component,
            previous.unwrap_or("nothing"),
            to.as_deref().unwrap_or("nothing")
        );
        text += &examples;
        let event = match outcome {
            ChangeOutcome::Swapped => Event::normal("Swapped", text),
            ChangeOutcome::Refused => Event::warning("SwapRefused", text),
            ChangeOutcome::Held => Event::warning("Held", text),
            ChangeOutcome::RolledBack => Event::warning("RolledBack", text),
        };
        // Before its first revision, it is not known whether the component uses the cluster at all.
        if let Some(serving) = serving {
            let recorder = self.cluster_recorder.as_deref();
            let recorder = recorder.filter(|_| serving.guest.declaration().needs_cluster());
            recorder.unwrap_or(&LogRecorder).record(event);
        } else if let (ChangeOutcome::Held, Some(recorder)) = (outcome, &self.cluster_recorder) {
            recorder.record(event);
        }

        let change = RevisionChange {
            time: super::now(),
            outcome,
            from: previous.map(Into::into),
            to,
            cause,
            message,
        };
        let mut changes = self.changes.lock();
        self.forget_latest(&changes);
        self.totals
            .with_label_values(&[&self.component, outcome.label()])
            .inc();
        self.latest.with_label_values(&self.labels(&change)).set(1);
        changes.push_front(change);
        changes.truncate(KEPT_CHANGES);
    }

    pub(super) fn report_unusable_record(&self, message: &str) {
        tracing::error!("{message}");
        if let Some(recorder) = &self.cluster_recorder {
            let text = format!("{}: {message}", self.component);
            recorder.record(Event::warning("RolloutRecordIgnored", text));
        }
    }

    fn labels<'a>(&'a self, change: &'a RevisionChange) -> [&'a str; 5] {
        [
            &self.component,
            change.outcome.label(),
            change.from.as_deref().unwrap_or(""),
            change.to.as_deref().unwrap_or(""),
            change.cause,
        ]
    }

    fn forget_latest(&self, changes: &VecDeque<RevisionChange>) {
        if let Some(latest) = changes.front() {
            let _ = self.latest.remove_label_values(&self.labels(latest));
        }
    }

    /// Takes the component's series out of the metrics, because it has been removed.
    pub(super) fn close(&self) {
        self.set_serving(None);
        self.forget_latest(&self.changes.lock());
        for outcome in ChangeOutcome::ALL {
            let _ = self
                .totals
                .remove_label_values(&[&self.component, outcome.label()]);
        }
    }
}
