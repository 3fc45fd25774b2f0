//! `davit:controller/metrics`.

use davit_core::guest::{imports::Call, metrics::Sample};

use super::GuestResult;
use crate::{bindings::wit::metrics::Host, instance::State};

impl State {
    fn sample(&self, name: String, labels: Vec<String>, sample: Sample) -> GuestResult<()> {
        Ok(self.invocation.call(Call::RecordMetric {
            name,
            labels,
            sample,
        })?)
    }
}

impl Host for State {
    fn add(&mut self, name: String, labels: Vec<String>, amount: f64) -> GuestResult<()> {
        self.sample(name, labels, Sample::Add(amount))
    }

    fn set(&mut self, name: String, labels: Vec<String>, value: f64) -> GuestResult<()> {
        self.sample(name, labels, Sample::Set(value))
    }

    fn observe(&mut self, name: String, labels: Vec<String>, value: f64) -> GuestResult<()> {
        self.sample(name, labels, Sample::Observe(value))
    }

    fn remove(&mut self, name: String, labels: Vec<String>) -> GuestResult<()> {
        self.sample(name, labels, Sample::Remove)
    }
}
