//! The metrics registry.

mod families;
mod ownership;

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector, proto::MetricFamily,
};

pub(crate) use self::families::{ControllerMetrics, QueueMetrics};
pub use self::ownership::SeriesOwner;
use self::ownership::{Family, Owners};

/// Something that is brought up to date when metrics are read, rather than on a timer.
#[doc(hidden)]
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
    #[doc(hidden)]
    pub fn refresh_on_scrape(&self, refresher: Weak<dyn Refresh>) {
        let mut refreshers = self.0.refreshers.lock();
        refreshers.retain(|refresher| refresher.strong_count() > 0);
        refreshers.push(refresher);
    }

    /// Everything, in Prometheus's text format.
    pub fn encode(&self) -> prometheus::Result<String> {
        let refreshers: Vec<_> = self
            .0
            .refreshers
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        refreshers.iter().for_each(|refresher| refresher.refresh());
        let mut by_name = BTreeMap::<String, MetricFamily>::new();
        for mut family in self
            .0
            .registry
            .gather()
            .into_iter()
            .chain(refreshers.iter().flat_map(|refresher| refresher.families()))
        {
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
    pub fn counters(
        &self,
        name: &'static str,
        help: &str,
        labels: &[&'static str],
    ) -> IntCounterVec {
        self.family(name, || IntCounterVec::new(Opts::new(name, help), labels))
    }

    /// The family `name` of counters with fractions, made on first use.
    pub fn float_counters(
        &self,
        name: &'static str,
        help: &str,
        labels: &[&'static str],
    ) -> CounterVec {
        self.family(name, || CounterVec::new(Opts::new(name, help), labels))
    }

    /// The whole-number gauge family `name`, made on first use.
    pub fn int_gauges(
        &self,
        name: &'static str,
        help: &str,
        labels: &[&'static str],
    ) -> IntGaugeVec {
        self.family(name, || IntGaugeVec::new(Opts::new(name, help), labels))
    }

    /// The gauge family `name`, made on first use.
    pub fn gauges(&self, name: &'static str, help: &str, labels: &[&'static str]) -> GaugeVec {
        self.family(name, || GaugeVec::new(Opts::new(name, help), labels))
    }

    /// The histogram family `name`, made on first use.
    pub fn histograms(
        &self,
        name: &'static str,
        help: &str,
        labels: &[&'static str],
        buckets: &[f64],
    ) -> HistogramVec {
        self.family(name, || {
            HistogramVec::new(
                HistogramOpts::new(name, help).buckets(buckets.into()),
                labels,
            )
        })
    }

    fn family<T: Collector + Family + Clone>(
        &self,
        name: &str,
        make: impl FnOnce() -> prometheus::Result<T>,
    ) -> T {
        let mut families = self.0.families.lock();
        if let Some(known) = families
            .get(name)
            .and_then(|family| (&**family as &dyn Any).downcast_ref::<T>())
        {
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
