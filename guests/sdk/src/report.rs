//! What a guest tells its operator: events, health and metrics.

use std::{fmt::Display, time::Duration};

use k8s_openapi::api::core::v1::ObjectReference;
use serde::Serialize;

use crate::{Context, Result, Typed};

/// The type of a Kubernetes event.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EventType {
    /// Something expected happened.
    Normal,
    /// Something went wrong.
    Warning,
}

/// A health check. Declare it with [`Component::check`](crate::Component::check), report it with
/// [`Context::health`].
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    pub(crate) name: &'static str,
    probe: &'static str,
    await_report: bool,
}

impl Check {
    /// A check whose failure marks the host not ready.
    pub const fn readiness(name: &'static str) -> Self {
        Self {
            name,
            probe: "readiness",
            await_report: false,
        }
    }

    /// A check whose failure restarts the whole host.
    pub const fn liveness(name: &'static str) -> Self {
        Self {
            name,
            probe: "liveness",
            await_report: false,
        }
    }

    /// On the leader, the check fails until its first report.
    pub const fn await_report(self) -> Self {
        Self {
            await_report: true,
            ..self
        }
    }
}

/// A metric. Declare it with [`Component::metric`](crate::Component::metric), report it with
/// [`Context::metric`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Metric {
    pub(crate) name: &'static str,
    pub(crate) kind: &'static str,
    help: &'static str,
    pub(crate) labels: &'static [&'static str],
    buckets: &'static [f64],
}

impl Metric {
    /// A value that only grows. The name is exported with no prefix.
    pub const fn counter(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: "counter",
            help,
            labels: &[],
            buckets: &[],
        }
    }

    /// A value that goes up and down.
    pub const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self {
            kind: "gauge",
            ..Self::counter(name, help)
        }
    }

    /// A distribution, with these ascending upper bounds; Prometheus's defaults if there are none.
    pub const fn histogram(
        name: &'static str,
        help: &'static str,
        buckets: &'static [f64],
    ) -> Self {
        Self {
            kind: "histogram",
            buckets,
            ..Self::counter(name, help)
        }
    }

    /// The names of its labels. The host adds `component`.
    pub const fn labels(self, labels: &'static [&'static str]) -> Self {
        Self { labels, ..self }
    }
}

impl Context<'_> {
    /// Records a Normal event about an object. Never blocks or fails. The host merges similar
    /// events and limits their rate.
    pub fn normal(&self, object: &impl Typed, reason: &str, message: impl Display) {
        self.event(
            Some(object.object_ref(&())),
            EventType::Normal,
            reason,
            message,
        );
    }

    /// Records a Warning event about an object.
    pub fn warning(&self, object: &impl Typed, reason: &str, message: impl Display) {
        self.event(
            Some(object.object_ref(&())),
            EventType::Warning,
            reason,
            message,
        );
    }

    /// Records an event about `subject`, or about the host's own workload if `subject` is `None`.
    pub fn event(
        &self,
        subject: Option<ObjectReference>,
        type_: EventType,
        reason: &str,
        message: impl Display,
    ) {
        if let Err(error) = self.host.emit(subject, type_, reason, &message.to_string()) {
            log::warn!("the event {reason} was not recorded: {error}");
        }
    }

    /// Starts a report on a declared check.
    pub fn health(&self, check: Check) -> Health<'_> {
        Health {
            cx: self,
            check: check.name,
            lifetime: None,
        }
    }

    /// One series of a declared metric, by its label values in the declared order.
    pub fn metric(&self, metric: Metric, labels: &[&str]) -> Series<'_> {
        Series {
            cx: self,
            metric: metric.name,
            labels: labels.iter().map(|label| (*label).into()).collect(),
        }
    }
}

/// A report on a health check. Nothing is sent until [`Self::pass`] or [`Self::fail`].
#[must_use]
pub struct Health<'a> {
    cx: &'a Context<'a>,
    check: &'static str,
    lifetime: Option<Duration>,
}

impl Health<'_> {
    /// The check also fails once this long has passed without a new report.
    pub fn lifetime(self, lifetime: Duration) -> Self {
        Self {
            lifetime: Some(lifetime),
            ..self
        }
    }

    /// Reports that the check passes.
    pub fn pass(self) -> Result<()> {
        self.cx.host.report(self.check, None, self.lifetime)
    }

    /// Reports that the check fails.
    pub fn fail(self, why: impl Display) -> Result<()> {
        self.cx
            .host
            .report(self.check, Some(&why.to_string()), self.lifetime)
    }
}

/// One series of a metric.
#[must_use]
pub struct Series<'a> {
    cx: &'a Context<'a>,
    metric: &'static str,
    labels: Vec<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Measurement {
    Add(f64),
    Set(f64),
    Observe(f64),
    Remove,
}

impl Series<'_> {
    fn record(&self, measurement: Measurement) -> Result<()> {
        self.cx.host.measure(self.metric, &self.labels, measurement)
    }

    /// Adds to a gauge or a counter. For a counter, the amount must not be negative.
    pub fn add(&self, amount: f64) -> Result<()> {
        self.record(Measurement::Add(amount))
    }

    /// Sets a gauge.
    pub fn set(&self, value: f64) -> Result<()> {
        self.record(Measurement::Set(value))
    }

    /// Puts one observation into a histogram.
    pub fn observe(&self, value: f64) -> Result<()> {
        self.record(Measurement::Observe(value))
    }

    /// Removes the series.
    pub fn remove(&self) -> Result<()> {
        self.record(Measurement::Remove)
    }
}
