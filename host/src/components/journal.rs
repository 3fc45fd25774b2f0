//! Tells everyone of each swap, refusal and rollback: the log, `/status`, an event and metrics.

use std::{collections::VecDeque, sync::Arc};

use davit_core::event::{Event, LogRecorder, Recorder};
use parking_lot::Mutex;
use prometheus::{IntCounterVec, IntGaugeVec};
use serde::Serialize;

use super::revision::Revision;
use crate::{environment::Environment, status};

const KEPT_ENTRIES: usize = 10;

#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Outcome {
    Swapped,
    Refused,
    RolledBack,
}

impl Outcome {
    const ALL: [Self; 3] = [Self::Swapped, Self::Refused, Self::RolledBack];

    fn label(self) -> &'static str {
        match self {
            Self::Swapped => "swapped",
            Self::Refused => "refused",
            Self::RolledBack => "rolledBack",
        }
    }
}

#[derive(Clone, Serialize)]
pub(super) struct Entry {
    time: String,
    outcome: Outcome,
    /// The revision that was serving.
    from: Option<String>,
    /// The one that took its place, or was refused it.
    to: Option<String>,
    /// One word, from a small set.
    cause: &'static str,
    message: String,
}

pub(super) struct Journal {
    component: String,
    entries: Mutex<VecDeque<Entry>>,
    cluster_recorder: Option<Arc<dyn Recorder>>,
    totals: IntCounterVec,
    latest: IntGaugeVec,
    serving: IntGaugeVec,
    serving_digest: Mutex<Option<String>>,
}

impl Journal {
    pub(super) fn new(component: &str, environment: &Environment) -> Self {
        let metrics = &environment.metrics;
        let totals = metrics.counters(
            "davit_revision_changes_total",
            "Swaps, refusals and rollbacks.",
            &["component", "outcome"],
        );
        for outcome in Outcome::ALL {
            totals
                .with_label_values(&[component, outcome.label()])
                .reset();
        }
        Self {
            component: component.into(),
            entries: Mutex::default(),
            // A source of its own, so that a bad revision's warnings cannot use up its rollback's budget.
            cluster_recorder: environment
                .cluster
                .as_ref()
                .map(|cluster| cluster.events.recorder(&format!("{component}-revisions"))),
            totals,
            latest: metrics.int_gauges(
                "davit_revision_last_change_info",
                "Always 1; the labels describe the component's latest swap, refusal or rollback.",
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
    pub(super) fn entries(&self) -> Vec<Entry> {
        self.entries.lock().iter().cloned().collect()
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

    pub(super) fn write(
        &self,
        outcome: Outcome,
        from: Option<&Revision>,
        to: Option<&str>,
        cause: &'static str,
        message: &str,
    ) {
        let previous = from.map(Revision::digest);
        let digests = format!(
            "{}: from {} to {}",
            self.component,
            previous.unwrap_or("nothing"),
            to.unwrap_or("nothing")
        );
        let event = match outcome {
            Outcome::Swapped => {
                tracing::info!(revision = to, previous, cause = message, "swapped");
                Event::normal("Swapped", format!("{digests}: {message}"))
            }
            Outcome::Refused => {
                tracing::error!(
                    candidate = to,
                    serving = previous,
                    error = message,
                    "not loaded"
                );
                Event::warning("SwapRefused", format!("{digests}: {message}"))
            }
            Outcome::RolledBack => {
                tracing::error!(revision = to, previous, cause = message, "rolled back");
                Event::warning("RolledBack", format!("{digests}: {message}"))
            }
        };
        // Before its first revision, it is not known whether the component uses the cluster at all.
        if let Some(from) = from {
            let recorder = self
                .cluster_recorder
                .as_deref()
                .filter(|_| from.guest.declaration().needs_cluster());
            recorder.unwrap_or(&LogRecorder).record(event);
        }

        let entry = Entry {
            time: status::now(),
            outcome,
            from: previous.map(Into::into),
            to: to.map(Into::into),
            cause,
            message: message.into(),
        };
        let mut entries = self.entries.lock();
        self.forget_latest(&entries);
        self.totals
            .with_label_values(&[&self.component, outcome.label()])
            .inc();
        self.latest.with_label_values(&self.labels(&entry)).set(1);
        entries.push_front(entry);
        entries.truncate(KEPT_ENTRIES);
    }

    fn labels<'a>(&'a self, entry: &'a Entry) -> [&'a str; 5] {
        [
            &self.component,
            entry.outcome.label(),
            entry.from.as_deref().unwrap_or(""),
            entry.to.as_deref().unwrap_or(""),
            entry.cause,
        ]
    }

    fn forget_latest(&self, entries: &VecDeque<Entry>) {
        if let Some(latest) = entries.front() {
            let _ = self.latest.remove_label_values(&self.labels(latest));
        }
    }

    /// Takes the component's series out of the metrics, because it has been removed.
    pub(super) fn close(&self) {
        self.set_serving(None);
        self.forget_latest(&self.entries.lock());
        for outcome in Outcome::ALL {
            let _ = self
                .totals
                .remove_label_values(&[&self.component, outcome.label()]);
        }
    }
}
