//! What one component costs: CPU time, memory and instances, over all of its revisions.

use std::{pin::pin, sync::Arc, time::Duration};

use davit_core::{
    memory::{Budget, Group, MailboxAccount},
    metrics::{Metrics, SeriesOwner},
};
use prometheus::{Counter, IntCounter, IntGauge};
use rustix::time::{ClockId, clock_gettime};

/// The running totals of one component. The metric series are removed when this is dropped.
pub struct Usage {
    component: String,
    budget: Budget,
    pub(crate) memory_stops: IntCounter,
    mailbox_bytes: IntGauge,
    cpu_seconds: Counter,
    memory_bytes: IntGauge,
    instances: IntGauge,
    _series: SeriesOwner,
}

impl Usage {
    /// Totals that are exported with the label `component`, and that no budget limits.
    pub fn new(component: &str, metrics: &Metrics) -> Arc<Self> {
        Self::within(&Budget::default(), component, metrics)
    }

    /// As [`Self::new`], with the memory counted against `budget`.
    pub fn within(budget: &Budget, component: &str, metrics: &Metrics) -> Arc<Self> {
        const LABELS: &[&str] = &["component"];
        let series = metrics.own_series("component", component);
        let cpu_seconds = metrics.float_counters(
            "davit_component_cpu_seconds_total",
            "CPU time of a component's code, and of the imports that it calls.",
            LABELS,
        );
        let memory_bytes = metrics.int_gauges(
            "davit_component_memory_bytes",
            "The size of the memories and tables of a component's live instances.",
            LABELS,
        );
        let instances = metrics.int_gauges(
            "davit_component_instances",
            "A component's live instances, busy or idle.",
            LABELS,
        );
        let mailbox_bytes = metrics.int_gauges(
            "davit_component_mailbox_bytes",
            "The size of the old objects that wait for a component's filters and indexers.",
            LABELS,
        );
        let memory_stops = metrics.counters(
            "davit_component_memory_stops_total",
            "A component's calls that were stopped to make room in the host's memory budget.",
            LABELS,
        );
        Arc::new(Self {
            component: component.into(),
            budget: budget.clone(),
            memory_stops: memory_stops.with_label_values(&[component]),
            mailbox_bytes: mailbox_bytes.with_label_values(&[component]),
            cpu_seconds: cpu_seconds.with_label_values(&[component]),
            memory_bytes: memory_bytes.with_label_values(&[component]),
            instances: instances.with_label_values(&[component]),
            _series: series,
        })
    }

    /// The CPU time of the component's code and of the imports that the code calls.
    pub fn cpu_seconds(&self) -> f64 {
        self.cpu_seconds.get()
    }

    /// The size of the memories and tables of the component's live instances.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes.get().unsigned_abs()
    }

    /// The component's live instances, busy or idle.
    pub fn instances(&self) -> u64 {
        self.instances.get().unsigned_abs()
    }

    /// The size of the old objects that wait for the component's filters and indexers.
    pub fn mailbox_bytes(&self) -> u64 {
        self.mailbox_bytes.get().unsigned_abs()
    }

    pub(crate) fn new_group(&self) -> Group {
        self.budget.instances_of(&self.component)
    }

    pub(crate) fn new_mailbox_account(&self) -> MailboxAccount {
        self.budget.mailbox(Some(self.mailbox_bytes.clone()))
    }

    /// Counts the CPU time of each poll of `future`. A guest yields at each epoch tick, so even an
    /// endless loop is counted while it runs.
    pub(crate) async fn charge<T>(self: Arc<Self>, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        std::future::poll_fn(|cx| {
            let before = thread_cpu_time();
            let poll = future.as_mut().poll(cx);
            self.cpu_seconds
                .inc_by(thread_cpu_time().saturating_sub(before).as_secs_f64());
            poll
        })
        .await
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// One instance's part of a [`Usage`]. Dropping this subtracts that part.
pub(crate) struct InstanceUsage {
    usage: Arc<Usage>,
    bytes: usize,
}

impl InstanceUsage {
    pub(crate) fn new(usage: Arc<Usage>) -> Self {
        usage.instances.inc();
        Self { usage, bytes: 0 }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn resize(&mut self, bytes: usize) {
        self.usage
            .memory_bytes
            .add(bytes as i64 - self.bytes as i64);
        self.bytes = bytes;
    }
}

impl Drop for InstanceUsage {
    fn drop(&mut self) {
        self.resize(0);
        self.usage.instances.dec();
    }
}
