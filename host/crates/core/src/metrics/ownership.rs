//! Series that go when what they describe has gone.

use std::{any::Any, collections::HashMap};

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};

use super::Metrics;

type Label = (&'static str, String);
/// They are counted, since something can be made anew while its predecessor is still ending.
pub(super) type Owners = HashMap<Label, usize>;

/// Keeps the series that have one label value. They are removed when its last owner is dropped.
#[doc(hidden)]
pub struct SeriesOwner {
    metrics: Metrics,
    label: Label,
}

impl Metrics {
    /// Owns the series whose `label` is `value`, in all families that were made here. Call it before making them.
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
        // Held throughout, so that no successor makes a series that is about to be removed.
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
        if !self
            .desc()
            .iter()
            .any(|it| it.variable_labels.iter().any(|label| label == name))
        {
            return;
        }
        for series in self.collect().iter().flat_map(|family| family.get_metric()) {
            let labels: HashMap<_, _> = series
                .get_label()
                .iter()
                .map(|it| (it.name(), it.value()))
                .collect();
            if labels.get(name) == Some(&value.as_str()) {
                // Fails only if it has gone already.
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
