//! Metrics that a component declares and reports. They outlive a swap that declares them unchanged.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, core::Collector, proto::MetricFamily,
};

use crate::{
    guest::declaration::{MetricDeclaration, MetricKind},
    guest::imports::ApiError,
    guest::limits::{Limit, Quota},
    metrics::{Metrics, Refresh},
    text::quoted,
};

const MAX_LABEL_BYTES: usize = 256;

/// One change to one series.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Sample {
    Add(f64),
    Set(f64),
    Observe(f64),
    Remove,
}

/// The declared metrics of one component.
pub struct GuestMetrics {
    component: String,
    metrics: Mutex<HashMap<String, Metric>>,
}

struct Metric {
    declaration: MetricDeclaration,
    family: Family,
    series: HashSet<Vec<String>>,
}

enum Family {
    Counter(CounterVec),
    Gauge(GaugeVec),
    Histogram(HistogramVec),
}

impl GuestMetrics {
    /// No metrics yet. Declared metrics are exported until this value is dropped.
    pub fn new(component: &str, metrics: &Metrics) -> Arc<Self> {
        let this = Arc::new(Self {
            component: component.into(),
            metrics: Mutex::default(),
        });
        metrics.refresh_on_scrape(Arc::<Self>::downgrade(&this));
        this
    }

    /// Makes `declared` the component's metrics.
    pub fn declare(&self, declared: &[MetricDeclaration]) {
        let mut metrics = self.metrics.lock();
        metrics.retain(|_, metric| declared.contains(&metric.declaration));
        for declaration in declared {
            match self.family(declaration) {
                Ok(family) => {
                    let metric = Metric {
                        declaration: declaration.clone(),
                        family,
                        series: HashSet::new(),
                    };
                    metrics.entry(declaration.name.clone()).or_insert(metric);
                }
                Err(error) => {
                    let metric = &declaration.name;
                    tracing::error!(metric, %error, "a declared metric is not exported")
                }
            }
        }
    }

    fn family(&self, declaration: &MetricDeclaration) -> prometheus::Result<Family> {
        let options = Opts::new(&declaration.name, &declaration.help)
            .const_label("component", &self.component);
        let labels: Vec<&str> = declaration.labels.iter().map(String::as_str).collect();
        Ok(match declaration.kind {
            MetricKind::Counter => Family::Counter(CounterVec::new(options, &labels)?),
            MetricKind::Gauge => Family::Gauge(GaugeVec::new(options, &labels)?),
            MetricKind::Histogram => Family::Histogram(HistogramVec::new(
                HistogramOpts::from(options).buckets(declaration.buckets.clone()),
                &labels,
            )?),
        })
    }

    /// Applies a guest's sample.
    pub fn record(
        &self,
        name: &str,
        labels: Vec<String>,
        sample: Sample,
        quota: &Quota,
    ) -> Result<(), ApiError> {
        let mut metrics = self.metrics.lock();
        let is_new = metrics
            .get(name)
            .is_some_and(|metric| !metric.series.contains(&labels));
        let held_before_new =
            is_new.then(|| metrics.values().map(|metric| metric.series.len()).sum());
        let metric = metrics
            .get_mut(name)
            .ok_or_else(|| ApiError::invalid(format!("no metric {} is declared", quoted(name))))?;
        if labels.len() != metric.declaration.labels.len() {
            return Err(ApiError::invalid(format!(
                "{name} needs one value for each of [{}]",
                metric.declaration.labels.join(", ")
            )));
        }
        if labels.iter().any(|value| value.len() > MAX_LABEL_BYTES) {
            return Err(ApiError::limit(format!(
                "a label value of {name} has more than {MAX_LABEL_BYTES} bytes"
            )));
        }
        if matches!(sample, Sample::Remove) {
            // Fails only if there is no such series, which is no error here.
            let _ = match &metric.family {
                Family::Counter(family) => family.remove_label_values(&labels),
                Family::Gauge(family) => family.remove_label_values(&labels),
                Family::Histogram(family) => family.remove_label_values(&labels),
            };
            metric.series.remove(&labels);
            return Ok(());
        }
        if let Some(held) = held_before_new {
            quota.allow_another(Limit::MetricSeries, held)?;
        }
        let applied = match (&metric.family, sample) {
            (Family::Counter(family), Sample::Add(amount)) if amount >= 0.0 => family
                .get_metric_with_label_values(&labels)
                .map(|series| series.inc_by(amount)),
            (Family::Gauge(family), Sample::Add(amount)) => family
                .get_metric_with_label_values(&labels)
                .map(|series| series.add(amount)),
            (Family::Gauge(family), Sample::Set(value)) => family
                .get_metric_with_label_values(&labels)
                .map(|series| series.set(value)),
            (Family::Histogram(family), Sample::Observe(value)) => family
                .get_metric_with_label_values(&labels)
                .map(|series| series.observe(value)),
            _ => {
                return Err(ApiError::invalid(format!(
                    "{name} is a {:?}, to which {sample:?} does not apply",
                    metric.declaration.kind
                )));
            }
        };
        applied.map_err(|error| ApiError::invalid(error.to_string()))?;
        metric.series.insert(labels);
        Ok(())
    }
}

impl Refresh for GuestMetrics {
    fn refresh(&self) {}

    fn families(&self) -> Vec<MetricFamily> {
        let collect = |metric: &Metric| match &metric.family {
            Family::Counter(family) => family.collect(),
            Family::Gauge(family) => family.collect(),
            Family::Histogram(family) => family.collect(),
        };
        self.metrics.lock().values().flat_map(collect).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counter() -> MetricDeclaration {
        MetricDeclaration {
            name: "jobs_total".into(),
            kind: MetricKind::Counter,
            help: "Jobs.".into(),
            labels: vec!["kind".into()],
            buckets: vec![],
        }
    }

    #[test]
    fn two_components_share_a_family_and_values_outlive_a_swap() {
        let metrics = Metrics::default();
        let guests = ["a", "b"].map(|name| GuestMetrics::new(name, &metrics));
        let quota = Quota::new("a", Default::default(), &Metrics::default());
        for guest in &guests {
            guest.declare(&[counter()]);
            guest
                .record("jobs_total", vec!["x".into()], Sample::Add(2.0), &quota)
                .unwrap();
            guest.declare(&[counter()]);
        }
        let expected = "# HELP jobs_total Jobs.\n# TYPE jobs_total counter\n\
            jobs_total{component=\"a\",kind=\"x\"} 2\n\
            jobs_total{component=\"b\",kind=\"x\"} 2\n";
        assert_eq!(metrics.encode().unwrap(), expected);
    }

    #[test]
    fn series_are_bounded_and_bad_samples_are_errors() {
        let guest = GuestMetrics::new("a", &Metrics::default());
        guest.declare(&[counter()]);
        const MAX_SERIES: usize = 100;
        let mut limits = crate::guest::limits::Limits::default();
        limits.set(Limit::MetricSeries, MAX_SERIES as u64).unwrap();
        let quota = Quota::new("a", limits, &Metrics::default());
        let add = |label: usize, amount| {
            guest
                .record(
                    "jobs_total",
                    vec![label.to_string()],
                    Sample::Add(amount),
                    &quota,
                )
                .map_err(|error| error.reason)
        };
        assert_eq!(add(0, -1.0), Err(ApiError::INVALID_ARGUMENT.into()));
        assert_eq!(add(0, f64::NAN), Err(ApiError::INVALID_ARGUMENT.into()));
        (0..MAX_SERIES)
            .try_for_each(|label| add(label, 1.0))
            .unwrap();
        assert_eq!(add(MAX_SERIES, 1.0), Err(ApiError::LIMIT_EXCEEDED.into()));
        guest
            .record("jobs_total", vec!["0".into()], Sample::Remove, &quota)
            .unwrap();
        assert_eq!(add(MAX_SERIES, 1.0), Ok(()));
    }
}
