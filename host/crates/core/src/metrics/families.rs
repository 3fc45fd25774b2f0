//! The families of the queue and the controller, which controller-runtime's users know by name.

use prometheus::{Gauge, Histogram, IntCounter, IntGauge};

use super::{Metrics, SeriesOwner};
use crate::queue::Priority;

const QUEUE_BUCKETS: [f64; 12] = [
    1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1000.0,
];
const RECONCILE_BUCKETS: [f64; 40] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9,
    1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 15.0, 20.0,
    25.0, 30.0, 40.0, 50.0, 60.0,
];

pub(crate) struct QueueMetrics {
    normal_depth: IntGauge,
    low_depth: IntGauge,
    pub(crate) adds: IntCounter,
    pub(crate) retries: IntCounter,
    pub(crate) queue_duration: Histogram,
    pub(crate) work_duration: Histogram,
    pub(crate) unfinished_work: Gauge,
    pub(crate) longest_running: Gauge,
    _series: SeriesOwner,
}

impl QueueMetrics {
    pub(crate) fn new(metrics: &Metrics, name: &str) -> Self {
        const LABELS: &[&str] = &["name", "controller"];
        let values = &[name, name];
        let depth = metrics.int_gauges(
            "workqueue_depth",
            "Keys that wait for a worker.",
            &["name", "controller", "priority"],
        );
        let counter = |name, help| {
            metrics
                .counters(name, help, LABELS)
                .with_label_values(values)
        };
        let gauge = |name, help| metrics.gauges(name, help, LABELS).with_label_values(values);
        let histogram = |name, help| {
            metrics
                .histograms(name, help, LABELS, &QUEUE_BUCKETS)
                .with_label_values(values)
        };
        Self {
            _series: metrics.own_series("controller", name),
            normal_depth: depth.with_label_values(&[name, name, "0"]),
            low_depth: depth.with_label_values(&[name, name, "-100"]),
            adds: counter(
                "workqueue_adds_total",
                "Keys queued, not counting duplicates.",
            ),
            retries: counter("workqueue_retries_total", "Keys queued with a delay."),
            queue_duration: histogram(
                "workqueue_queue_duration_seconds",
                "How long a key waited for a worker.",
            ),
            work_duration: histogram(
                "workqueue_work_duration_seconds",
                "How long a key held a worker.",
            ),
            unfinished_work: gauge(
                "workqueue_unfinished_work_seconds",
                "The summed age of the syncs in flight.",
            ),
            longest_running: gauge(
                "workqueue_longest_running_processor_seconds",
                "The age of the oldest sync in flight.",
            ),
        }
    }

    pub(crate) fn depth(&self, priority: Priority) -> &IntGauge {
        match priority {
            Priority::Normal | Priority::Repeat => &self.normal_depth,
            Priority::Low => &self.low_depth,
        }
    }
}

impl Drop for QueueMetrics {
    /// A newer queue of the same name keeps these series, and must not appear to have a stuck sync.
    fn drop(&mut self) {
        self.unfinished_work.set(0.0);
        self.longest_running.set(0.0);
    }
}

pub(crate) struct ControllerMetrics {
    pub(crate) successes: IntCounter,
    pub(crate) failures: IntCounter,
    pub(crate) requeues: IntCounter,
    pub(crate) requeues_after: IntCounter,
    pub(crate) errors: IntCounter,
    pub(crate) terminal_errors: IntCounter,
    pub(crate) panics: IntCounter,
    pub(crate) timeouts: IntCounter,
    pub(crate) hot_loops: IntCounter,
    pub(crate) foreign_keys: IntCounter,
    pub(crate) duration: Histogram,
    pub(crate) max_workers: IntGauge,
    pub(crate) active_workers: IntGauge,
    _series: SeriesOwner,
}

impl ControllerMetrics {
    pub(crate) fn new(metrics: &Metrics, name: &str) -> Self {
        const LABELS: &[&str] = &["controller"];
        let totals = metrics.counters(
            "controller_runtime_reconcile_total",
            "Syncs by result.",
            &["controller", "result"],
        );
        let counter = |metric, help| {
            metrics
                .counters(metric, help, LABELS)
                .with_label_values(&[name])
        };
        let gauge = |metric, help| {
            metrics
                .int_gauges(metric, help, LABELS)
                .with_label_values(&[name])
        };
        let durations = metrics.histograms(
            "controller_runtime_reconcile_time_seconds",
            "How long a sync took.",
            LABELS,
            &RECONCILE_BUCKETS,
        );
        Self {
            _series: metrics.own_series("controller", name),
            successes: totals.with_label_values(&[name, "success"]),
            failures: totals.with_label_values(&[name, "error"]),
            requeues: totals.with_label_values(&[name, "requeue"]),
            requeues_after: totals.with_label_values(&[name, "requeue_after"]),
            errors: counter(
                "controller_runtime_reconcile_errors_total",
                "Syncs that failed in any way.",
            ),
            terminal_errors: counter(
                "controller_runtime_terminal_reconcile_errors_total",
                "Syncs that failed with a terminal error.",
            ),
            panics: counter(
                "controller_runtime_reconcile_panics_total",
                "Syncs that panicked or trapped.",
            ),
            timeouts: counter(
                "controller_runtime_reconcile_timeouts_total",
                "Syncs that ran past their deadline.",
            ),
            hot_loops: counter(
                "davit_hot_loops_total",
                "Keys that were throttled for retriggering themselves.",
            ),
            foreign_keys: counter(
                "davit_foreign_keys_total",
                "Keys of another replica's shard that a sync was not allowed to queue.",
            ),
            duration: durations.with_label_values(&[name]),
            max_workers: gauge(
                "controller_runtime_max_concurrent_reconciles",
                "Workers of the controller.",
            ),
            active_workers: gauge(
                "controller_runtime_active_workers",
                "Workers that are syncing now.",
            ),
        }
    }
}
