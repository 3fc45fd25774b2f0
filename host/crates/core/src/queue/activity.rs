//! What a queue is doing, for `/status`.

use serde::Serialize;

use super::{
    Cause,
    failures::FailureKind,
    timeline::{Recent, Series},
};

/// A queue at one moment. Times are in seconds from that moment.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct QueueActivity {
    pub(super) queue_depth: usize,
    pub(super) delayed: usize,
    pub(super) awaiting_own_writes: usize,
    pub(super) in_flight: Vec<InFlight>,
    pub(super) failing_total: usize,
    pub(super) failing: Vec<FailingKey>,
    #[serde(flatten)]
    pub(super) recent: Recent,
    pub(super) timeline: Series,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct InFlight {
    pub(super) key: String,
    pub(super) cause: Cause,
    pub(super) seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct FailingKey {
    pub(super) key: String,
    pub(super) kind: FailureKind,
    pub(super) last_error: Option<Box<str>>,
    pub(super) attempts: u32,
    pub(super) failing_seconds: f64,
    pub(super) retry_in_seconds: Option<f64>,
    pub(super) cause: Cause,
}
