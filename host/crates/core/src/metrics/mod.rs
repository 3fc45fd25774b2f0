//! The metrics registry, and the families that controller-runtime's users know by name.

mod ownership;

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use prometheus::{
    CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, TextEncoder, core::Collector, proto::MetricFamily,
};

pub use self::ownership::SeriesOwner;
use self::ownership::{Family, Owners};
use crate::queue::Priority;

const QUEUE_BUCKETS: [f64; 12] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1000.0];
const RECONCILE_BUCKETS: [f64; 40] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.25, 1.5,
    1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 15.0, 20.0, 25.0, 30.0, 40.0, 50.0, 60.0,
];

/// Something that is brought up to date when metrics are read, rather than on a timer.
pub trait Refresh: Send + Sync {
    /// Updates gauges.
    fn refresh(&self);

    /// Families that come and go, and so cannot be in the registry.
    fn families(&self) -> Vec<MetricFamily> {
        Vec::new()
    }
}

/// The metrics of one process. Clones share them.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Shared>);

#[derive(Default)]
struct Shared {
    registry: Registry,
    families: Mutex<BTreeMap<String, Box<dyn Family>>>,
    owners: Mutex<Owners>,
    refreshers: Mutex<Vec<Weak<dyn Refresh>>>,
}

impl Metrics {
    /// The registry behind `/metrics`, for an embedder's own collectors.
    pub fn registry(&self) -> &Registry {
        &self.0.registry
    }

    /// Calls `refresher` before each read, for as long as it lives.
    pub fn refresh_on_scrape(&self, refresher: Weak<dyn Refresh>) {
        let mut refreshers = self.0.refreshers.lock();
        refreshers.retain(|it| it.strong_count() > 0);
        refreshers.push(refresher);
    }

    /// Everything, in Prometheus's text format.
    pub fn encode(&self) -> prometheus::Result<String> {
        let refreshers: Vec<_> = self.0.refreshers.lock().iter().filter_map(Weak::upgrade).collect();
        refreshers.iter().for_each(|it| it.refresh());
        let mut by_name = BTreeMap::<String, MetricFamily>::new();
        for mut family in self.0.registry.gather().into_iter().chain(refreshers.iter().flat_map(|it| it.families())) {
            match by_name.get_mut(family.name()) {
                Some(first) if first.get_field_type() == family.get_field_type() => {
                    first.mut_metric().extend(family.take_metric())
                }
                Some(_) => tracing::warn!(
                    metric = family.name(),
                    "two metrics of different types share a name; one is left out"
                ),
                None if family.get_metric().is_empty() => {}
                None => drop(by_name.insert(family.name().to_owned(), family)),
            }
        }
        TextEncoder::new().encode_to_string(&by_name.into_values().collect::<Vec<_>>())
    }

    /// The counter family `name`, made on first use.
    ///
    /// # Panics
    /// This and its siblings panic if a name or a label is not valid in Prometheus.
    pub fn counters(&self, name: &'static str, help: &str, labels: &[&'static str]) -> IntCounterVec {
        self.family(name, || IntCounterVec::new(Opts::new(name, help), labels))
    }

    /// The family `name` of counters with fractions, made on first use.
    pub fn float_counters(&self, name: &'static str, help: &str, labels: &[&'static str]) -> CounterVec {
        self.family(name, || CounterVec::new(Opts::new(name, help), labels))
    }

    /// The whole-number gauge family `name`, made on first use.
    pub fn int_gauges(&self, name: &'static str, help: &str, labels: &[&'static str]) -> IntGaugeVec {
        self.family(name, || IntGaugeVec::new(Opts::new(name, help), labels))
    }

    /// The gauge family `name`, made on first use.
    pub fn gauges(&self, name: &'static str, help: &str, labels: &[&'static str]) -> GaugeVec {
        self.family(name, || GaugeVec::new(Opts::new(name, help), labels))
    }

    /// The histogram family `name`, made on first use.
    pub fn histograms(&self, name: &'static str, help: &str, labels: &[&'static str], buckets: &[f64]) -> HistogramVec {
        self.family(name, || HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels))
    }

    fn family<T: Collector + Family + Clone>(&self, name: &str, make: impl FnOnce() -> prometheus::Result<T>) -> T {
        let mut families = self.0.families.lock();
        if let Some(known) = families.get(name).and_then(|it| (&**it as &dyn Any).downcast_ref::<T>()) {
            return known.clone();
        }
        let family = make().expect("metric names are literals and valid");
        if let Err(error) = self.0.registry.register(Box::new(family.clone())) {
            tracing::warn!(metric = name, %error, "the metric's name is taken; it is not exported");
        }
        families.insert(name.into(), Box::new(family.clone()));
        family
    }
}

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
        let depth =
            metrics.int_gauges("workqueue_depth", "Keys that wait for a worker.", &["name", "controller", "priority"]);
        let counter = |name, help| metrics.counters(name, help, LABELS).with_label_values(values);
        let gauge = |name, help| metrics.gauges(name, help, LABELS).with_label_values(values);
        let histogram = |name, help| metrics.histograms(name, help, LABELS, &QUEUE_BUCKETS).with_label_values(values);
        Self {
            _series: metrics.own_series("controller", name),
            normal_depth: depth.with_label_values(&[name, name, "0"]),
            low_depth: depth.with_label_values(&[name, name, "-100"]),
            adds: counter("workqueue_adds_total", "Keys queued, not counting duplicates."),
            retries: counter("workqueue_retries_total", "Keys queued with a delay."),
            queue_duration: histogram("workqueue_queue_duration_seconds", "How long a key waited for a worker."),
            work_duration: histogram("workqueue_work_duration_seconds", "How long a key held a worker."),
            unfinished_work: gauge("workqueue_unfinished_work_seconds", "The summed age of the syncs in flight."),
            longest_running: gauge(
                "workqueue_longest_running_processor_seconds",
                "The age of the oldest sync in flight.",
            ),
        }
    }

    pub(crate) fn depth(&self, priority: Priority) -> &IntGauge {
        match priority {
            Priority::Normal => &self.normal_depth,
            Priority::Low => &self.low_depth,
        }
    }
}

impl Drop for QueueMetrics {
    /// A successor of the same name keeps the series, and must not look stuck.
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
    pub(crate) duration: Histogram,
    pub(crate) max_workers: IntGauge,
    pub(crate) active_workers: IntGauge,
    _series: SeriesOwner,
}

impl ControllerMetrics {
    pub(crate) fn new(metrics: &Metrics, name: &str) -> Self {
        const LABELS: &[&str] = &["controller"];
        let totals =
            metrics.counters("controller_runtime_reconcile_total", "Syncs by result.", &["controller", "result"]);
        let counter = |metric, help| metrics.counters(metric, help, LABELS).with_label_values(&[name]);
        let gauge = |metric, help| metrics.int_gauges(metric, help, LABELS).with_label_values(&[name]);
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
            errors: counter("controller_runtime_reconcile_errors_total", "Syncs that failed in any way."),
            terminal_errors: counter(
                "controller_runtime_terminal_reconcile_errors_total",
                "Syncs that failed with a terminal error.",
            ),
            panics: counter("controller_runtime_reconcile_panics_total", "Syncs that panicked or trapped."),
            timeouts: counter("controller_runtime_reconcile_timeouts_total", "Syncs that ran past their deadline."),
            hot_loops: counter("davit_hot_loops_total", "Keys that were throttled for retriggering themselves."),
            duration: durations.with_label_values(&[name]),
            max_workers: gauge("controller_runtime_max_concurrent_reconciles", "Workers of the controller."),
            active_workers: gauge("controller_runtime_active_workers", "Workers that are syncing now."),
        }
    }
}
