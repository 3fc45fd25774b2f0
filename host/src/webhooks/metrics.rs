//! controller-runtime's metrics of one webhook.

use davit_core::metrics::{Metrics, SeriesOwner};
use http::StatusCode;
use prometheus::{Histogram, IntCounterVec, IntGauge};
use tokio::time::Instant;

pub(super) struct WebhookMetrics {
    path: String,
    requests: IntCounterVec,
    latency: Histogram,
    in_flight: IntGauge,
    _owner: SeriesOwner,
}

/// A request that is being answered. It is counted when this is dropped.
pub(super) struct Measurement<'a> {
    metrics: &'a WebhookMetrics,
    began: Instant,
    pub(super) status: StatusCode,
}

impl WebhookMetrics {
    pub(super) fn new(path: String, metrics: &Metrics) -> Self {
        let owner = metrics.own_series("webhook", &path);
        let requests = metrics.counters(
            "controller_runtime_webhook_requests_total",
            "Requests to a webhook, by HTTP status.",
            &["webhook", "code"],
        );
        // From zero, or an alert on their increase would miss the first.
        for code in ["200", "500"] {
            requests.with_label_values(&[&path, code]);
        }
        let latency = metrics.histograms(
            "controller_runtime_webhook_latency_seconds",
            "How long a webhook took to answer.",
            &["webhook"],
            prometheus::DEFAULT_BUCKETS,
        );
        let in_flight = metrics.int_gauges(
            "controller_runtime_webhook_requests_in_flight",
            "Requests that a webhook is answering or has queued.",
            &["webhook"],
        );
        Self {
            latency: latency.with_label_values(&[&path]),
            in_flight: in_flight.with_label_values(&[&path]),
            requests,
            path,
            _owner: owner,
        }
    }

    pub(super) fn begin(&self) -> Measurement<'_> {
        self.in_flight.inc();
        // This status stays if the client leaves before it has an answer.
        Measurement {
            metrics: self,
            began: Instant::now(),
            status: StatusCode::REQUEST_TIMEOUT,
        }
    }
}

impl Drop for Measurement<'_> {
    fn drop(&mut self) {
        let WebhookMetrics {
            path,
            requests,
            latency,
            in_flight,
            ..
        } = self.metrics;
        in_flight.dec();
        latency.observe(self.began.elapsed().as_secs_f64());
        requests
            .with_label_values(&[path, self.status.as_str()])
            .inc();
    }
}
