//! Kubernetes events, from any number of recorders to one writer.
//!
//! Recording shortens, counts and filters an event under a short lock, so only what is to be
//! written reaches the backlog, and nobody who records waits for the API server.

mod backlog;
mod correlator;
mod fit;
#[cfg(test)]
mod properties;
mod sink;
#[cfg(test)]
mod tests;
mod workload;

use std::{sync::Arc, time::Duration};

use davit_core::{
    event::{Event, Recorder},
    metrics::Metrics,
    text::truncate,
};
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::IntCounter;
pub use sink::EventSink;
use tokio::sync::Notify;

use self::{backlog::Backlog, correlator::Correlator};
use crate::{Client, names::is_dns_label};

/// How events are limited and combined. The defaults are client-go's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventOptions {
    /// How many writes one source may make at once about one subject, for each of the two types. 25
    /// by default.
    pub burst: u32,
    /// How long it takes to earn one more write. 300 s by default.
    pub refill_interval: Duration,
    /// From which distinct message on, events that differ only in their message become one. The
    /// 10th by default; `None` never combines.
    pub combine_after: Option<usize>,
    /// How long without an event before distinct messages are counted from zero. 600 s by default.
    pub combine_window: Duration,
    /// This process's pod, where the search for its workload starts. By default, `POD_NAME` in the
    /// environment or else the host name.
    pub pod_name: Option<String>,
}

impl Default for EventOptions {
    fn default() -> Self {
        Self {
            burst: 25,
            refill_interval: Duration::from_secs(300),
            combine_after: Some(10),
            combine_window: Duration::from_secs(600),
            pod_name: None,
        }
    }
}

impl EventOptions {
    /// library-go's options for an operator that runs once in a cluster: 60 at once, then one a
    /// second, and nothing is combined.
    pub fn singleton() -> Self {
        Self {
            burst: 60,
            refill_interval: Duration::from_secs(1),
            combine_after: None,
            ..Self::default()
        }
    }
}

/// Hands out recorders. Clones share one backlog.
#[derive(Clone)]
pub struct Events(Arc<Shared>);

impl Events {
    /// Makes the recording end and the writing end. `namespace` is the host's own, and `identity`
    /// becomes `reportingInstance`. Nothing is written until the sink runs.
    pub fn new(
        client: Client,
        options: EventOptions,
        namespace: &str,
        identity: &str,
        metrics: &Metrics,
    ) -> (Self, EventSink) {
        let pod_name = options.pod_name.clone();
        let shared = Arc::new(Shared::new(options, metrics));
        let sink = EventSink {
            shared: shared.clone(),
            client,
            namespace: namespace.into(),
            identity: truncate(identity, fit::MAX_WORD_BYTES).into(),
            pod_name,
            workload: None,
            in_flight: None,
            last_rejection: None,
        };
        (Self(shared), sink)
    }

    /// A recorder whose events come from the component `source`. Each source has its own budgets
    /// and its share of the backlog, so a flood from one source drops no events of another.
    pub fn recorder(&self, source: &str) -> Arc<dyn Recorder> {
        Arc::new(SourceRecorder {
            shared: self.0.clone(),
            source: truncate(source, fit::MAX_WORD_BYTES).into(),
        })
    }
}

struct Shared {
    state: Mutex<State>,
    recorded: Notify,
    dropped: Dropped,
}

struct State {
    correlator: Correlator,
    backlog: Backlog,
    stopped: bool,
}

struct Dropped {
    invalid: IntCounter,
    spam: IntCounter,
    overflow: IntCounter,
    rejected: IntCounter,
    unreachable: IntCounter,
    stopped: IntCounter,
}

impl Shared {
    fn new(options: EventOptions, metrics: &Metrics) -> Self {
        let family = metrics.counters(
            "davit_events_dropped_total",
            "Events that were not stored.",
            &["cause"],
        );
        let cause = |cause| family.with_label_values(&[cause]);
        let state = State {
            correlator: Correlator::new(options),
            backlog: Backlog::default(),
            stopped: false,
        };
        Self {
            state: Mutex::new(state),
            recorded: Notify::new(),
            dropped: Dropped {
                invalid: cause("invalid"),
                spam: cause("spam"),
                overflow: cause("overflow"),
                rejected: cause("rejected"),
                unreachable: cause("unreachable"),
                stopped: cause("stopped"),
            },
        }
    }
}

struct SourceRecorder {
    shared: Arc<Shared>,
    source: Arc<str>,
}

impl Recorder for SourceRecorder {
    fn record(&self, event: Event) {
        let (event, dropped) = (fit::event(event), &self.shared.dropped);
        tracing::debug!(
            source = &*self.source,
            r#type = ?event.event_type,
            reason = event.reason,
            subject = event.subject.as_ref().map(|subject| &subject.name),
            note = event.message,
            "event"
        );
        if event.subject.as_ref().is_some_and(|subject| {
            !subject.namespace.is_empty() && !is_dns_label(&subject.namespace)
        }) {
            return dropped.invalid.inc();
        }
        let mut state = self.shared.state.lock();
        if state.stopped {
            return dropped.stopped.inc();
        }
        let series = state
            .correlator
            .count(&self.source, event, Timestamp::now());
        if state.backlog.merge(&series) {
            return;
        }
        if !state.correlator.admits(&series) {
            return dropped.spam.inc();
        }
        if state.backlog.push(series) {
            dropped.overflow.inc();
        }
        self.shared.recorded.notify_one();
    }
}
