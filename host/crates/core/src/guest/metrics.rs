//! Metrics that a component declares and reports. They outlive a swap that declares them unchanged.
//!
//! A gauge that a sync has set describes the cluster as this leader saw it, so the series ends with
//! the sync's term. Counters, histograms and gauges from `setup` describe the process, and stay.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, core::Collector, proto::MetricFamily,
};

use crate::{
    gate::Term,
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
    /// Starts the exported name of each metric.
    prefix: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    metrics: HashMap<String, Metric>,
    /// The terms in which syncs have set gauges. Each shard has its own.
    terms: Vec<Term>,
}

impl State {
    fn drop_gauges_of_ended_term(&mut self) {
        if self.terms.extract_if(.., |term| !term.is_current()).count() == 0 {
            return;
        }
        for Metric { family, series, .. } in self.metrics.values_mut() {
            for (labels, _) in
                series.extract_if(|_, term| term.as_ref().is_some_and(|term| !term.is_current()))
            {
                family.remove(&labels);
            }
        }
    }
}

struct Metric {
    declaration: MetricDeclaration,
    family: Family,
    /// Each series by its labels, and the term that it ends with, if any.
    series: HashMap<Vec<String>, Option<Term>>,
}

enum Family {
    Counter(CounterVec),
    Gauge(GaugeVec),
    Histogram(HistogramVec),
}

impl Family {
    fn remove(&self, labels: &[String]) {
        // Fails only if there is no such series, which is no error here.
        let _ = match self {
            Self::Counter(family) => family.remove_label_values(labels),
            Self::Gauge(family) => family.remove_label_values(labels),
            Self::Histogram(family) => family.remove_label_values(labels),
        };
    }
}

impl GuestMetrics {
    /// No metrics yet. Declared metrics are exported until this value is dropped.
    pub fn new(component: &str, metrics: &Metrics) -> Arc<Self> {
        Self::with_prefix(component, "", metrics)
    }

    /// As [`Self::new`], with `prefix` before each name.
    pub fn with_prefix(component: &str, prefix: &str, metrics: &Metrics) -> Arc<Self> {
        let this = Arc::new(Self {
            component: component.into(),
            prefix: prefix.into(),
            state: Mutex::default(),
        });
        metrics.refresh_on_scrape(Arc::<Self>::downgrade(&this));
        this
    }

    /// Makes `declared` the component's metrics.
    pub fn declare(&self, declared: &[MetricDeclaration]) {
        let metrics = &mut self.state.lock().metrics;
        metrics.retain(|_, metric| declared.contains(&metric.declaration));
        for declaration in declared {
            match self.family(declaration) {
                Ok(family) => {
                    let metric = Metric {
                        declaration: declaration.clone(),
                        family,
                        series: HashMap::new(),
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
        let options = Opts::new(
            format!("{}{}", self.prefix, declaration.name),
            &declaration.help,
        )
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

    /// Applies a guest's sample. `term` is that of the sync which reports it, if a sync does.
    pub fn record(
        &self,
        name: &str,
        labels: Vec<String>,
        sample: Sample,
        term: Option<&Term>,
        quota: &Quota,
    ) -> Result<(), ApiError> {
        let state = &mut *self.state.lock();
        // Checked first, so that a current term cannot replace an ended one whose gauges remain.
        let is_late = term.is_some_and(|term| !term.is_current());
        state.drop_gauges_of_ended_term();
        let metrics = &mut state.metrics;
        let is_new = metrics
            .get(name)
            .is_some_and(|metric| !metric.series.contains_key(&labels));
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
        let ends_with_term = term.is_some() && matches!(metric.family, Family::Gauge(_));
        if ends_with_term && is_late {
            return Ok(());
        }
        if matches!(sample, Sample::Remove) {
            metric.family.remove(&labels);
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
        let series_term = metric.series.entry(labels).or_default();
        if let Some(term) = term.filter(|_| ends_with_term) {
            *series_term = Some(term.clone());
            if !state.terms.iter().any(|known| known.is(term)) {
                state.terms.push(term.clone());
            }
        }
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
        let mut state = self.state.lock();
        state.drop_gauges_of_ended_term();
        state.metrics.values().flat_map(collect).collect()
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
                .record(
                    "jobs_total",
                    vec!["x".into()],
                    Sample::Add(2.0),
                    None,
                    &quota,
                )
                .unwrap();
            guest.declare(&[counter()]);
        }
        let expected = "# HELP jobs_total Jobs.\n# TYPE jobs_total counter\n\
            jobs_total{component=\"a\",kind=\"x\"} 2\n\
            jobs_total{component=\"b\",kind=\"x\"} 2\n";
        assert_eq!(metrics.encode().unwrap(), expected);
    }

    #[tokio::test(start_paused = true)]
    async fn gauges_that_syncs_set_end_with_their_term() {
        let (metrics, gate) = (Metrics::default(), crate::gate::Gate::closed());
        let guest = GuestMetrics::new("a", &metrics);
        let gauge = MetricDeclaration {
            name: "level".into(),
            kind: MetricKind::Gauge,
            ..counter()
        };
        guest.declare(&[counter(), gauge]);
        let quota = Quota::new("a", Default::default(), &Metrics::default());
        let add = |name, label: &str, term: Option<&Term>| {
            let sample = Sample::Add(1.0);
            guest
                .record(name, vec![label.into()], sample, term, &quota)
                .unwrap()
        };
        let exported = || {
            let text = metrics.encode().unwrap();
            let series = text.lines().filter_map(|line| line.split_once("kind=\""));
            Vec::from_iter(series.map(|(_, rest)| rest.replace("\"} ", "=")))
        };
        let length = std::time::Duration::from_secs(10);

        add("level", "setup", None);
        let first = gate.open(crate::task::after(length));
        add("jobs_total", "count", Some(&first));
        add("level", "sync", Some(&first));
        assert_eq!(exported().len(), 3);

        // No scrape comes between the two terms.
        let second = gate.open(crate::task::after(length));
        add("level", "sync", Some(&second));
        add("level", "sync", Some(&first));
        assert!(exported().contains(&"sync=1".to_owned()));

        tokio::time::advance(length).await;
        assert_eq!(exported(), ["count=1", "setup=1"]);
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
                    None,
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
            .record("jobs_total", vec!["0".into()], Sample::Remove, None, &quota)
            .unwrap();
        assert_eq!(add(MAX_SERIES, 1.0), Ok(()));
    }
}
