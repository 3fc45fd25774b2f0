//! Removes metric series when the thing that they describe is dropped.

use std::{any::Any, collections::HashMap};

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};

use super::Metrics;

type Label = (&'static str, String);
/// Owners are counted, since a new owner can start before the old one has been dropped.
pub(super) type Owners = HashMap<Label, usize>;

/// Keeps the series that have one label value. They are removed when its last owner is dropped.
#[doc(hidden)]
pub struct SeriesOwner {
    metrics: Metrics,
    label: Label,
}

impl Metrics {
    /// Owns the series whose `label` is `value`, in all families that were made here. Call this
    /// before creating the series.
    #[doc(hidden)]
    pub fn own_series(&self, label: &'static str, value: &str) -> SeriesOwner {
        let label = (label, value.to_owned());
        *self.0.owners.lock().entry(label.clone()).or_default() += 1;
        SeriesOwner {
            metrics: self.clone(),
            label,
        }
    }
}

impl Drop for SeriesOwner {
    fn drop(&mut self) {
        // Hold the lock throughout, so that a new owner cannot create a series that is about to be
        // removed.
        let mut owners = self.metrics.0.owners.lock();
        match owners.get_mut(&self.label) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                owners.remove(&self.label);
                self.metrics
                    .0
                    .families
                    .lock()
                    .values()
                    .for_each(|family| family.remove_series(&self.label));
            }
        }
    }
}

pub(super) trait Family: Any + Send {
    fn remove_series(&self, label: &Label);
}

impl<T: MetricVecBuilder + 'static> Family for MetricVec<T> {
    fn remove_series(&self, (name, value): &Label) {
        if !self.desc().iter().any(|description| {
            description
                .variable_labels
                .iter()
                .any(|label| label == name)
        }) {
            return;
        }
        for series in self.collect().iter().flat_map(|family| family.get_metric()) {
            let labels: HashMap<_, _> = series
                .get_label()
                .iter()
                .map(|label| (label.name(), label.value()))
                .collect();
            if labels.get(name) == Some(&value.as_str()) {
                // Fails only if the series has been removed already.
                let _ = self.remove(&labels);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_go_with_their_last_owner_and_others_stay() {
        let metrics = Metrics::default();
        let (first, successor) = (
            metrics.own_series("team", "a"),
            metrics.own_series("team", "a"),
        );
        let jobs = metrics.counters("jobs_total", "Jobs.", &["team", "kind"]);
        for labels in [["a", "x"], ["a", "y"], ["b", "a"]] {
            jobs.with_label_values(&labels).inc();
        }
        let count = || {
            metrics
                .encode()
                .unwrap()
                .lines()
                .filter(|line| line.starts_with("jobs_total"))
                .count()
        };
        drop(first);
        assert_eq!(count(), 3);
        drop(successor);
        assert_eq!(count(), 1);
    }
}
