//! `davit:controller/metrics`.

use davit_core::guest::metrics::Sample;

use super::Answer;
use crate::{bindings::wit::metrics::Host, instance::State};

impl State {
    fn sample(&self, name: &str, labels: Vec<String>, sample: Sample) -> Answer<()> {
        // A candidate's `setup` must not touch the metrics of the revision that is serving.
        self.scope.effects()?;
        Ok(self
            .settings
            .metrics
            .record(name, labels, sample, &self.settings.quota)?)
    }
}

impl Host for State {
    fn add(&mut self, name: String, labels: Vec<String>, amount: f64) -> Answer<()> {
        self.sample(&name, labels, Sample::Add(amount))
    }

    fn set(&mut self, name: String, labels: Vec<String>, value: f64) -> Answer<()> {
        self.sample(&name, labels, Sample::Set(value))
    }

    fn observe(&mut self, name: String, labels: Vec<String>, value: f64) -> Answer<()> {
        self.sample(&name, labels, Sample::Observe(value))
    }

    fn remove(&mut self, name: String, labels: Vec<String>) -> Answer<()> {
        self.sample(&name, labels, Sample::Remove)
    }
}
