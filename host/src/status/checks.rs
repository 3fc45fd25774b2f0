//! The failing health checks of `/status`.

use davit_core::{health::Health, text};
use serde::Serialize;

const MAX_REASON_BYTES: usize = 2 << 10;

#[derive(Serialize)]
pub(super) struct FailingCheck {
    pub(super) name: String,
    pub(super) probe: &'static str,
    pub(super) reason: String,
}

pub(super) fn failing(health: &Health) -> Vec<FailingCheck> {
    let probes = [
        ("liveness", &health.liveness),
        ("readiness", &health.readiness),
    ];
    let mut failing = Vec::new();
    for (probe, checks) in probes {
        for (name, reason) in checks.failing() {
            let reason = text::truncate(&reason, MAX_REASON_BYTES).into();
            failing.push(FailingCheck {
                name,
                probe,
                reason,
            });
        }
    }
    failing
}
