//! Enforces one component's limits.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::time::Instant;

use super::{Limit, Limits, host_log::HostLog};
use crate::{guest::imports::ApiError, metrics::Metrics, queue::TokenBucket};

/// Roughly the bytes that the log adds to each line, so that short lines count too.
pub const LOG_LINE_OVERHEAD: usize = 128;
const SECOND: Duration = Duration::from_secs(1);
const LOG_BURST_SECONDS: u32 = 10;
/// A guest can hit a limit in a tight loop, so each limit is logged at most this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// A limit that was reached. Its text gives the name, the value and the way to raise it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Exceeded {
    limit: Limit,
    value: u64,
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.limit.name();
        write!(
            f,
            "the {name} limit of {} is reached; raise it with ",
            self.limit.unit().format(self.value)
        )?;
        if !self.limit.is_host_wide() {
            write!(f, "the component's `limits.{name}`, or ")?;
        }
        match self.limit {
            Limit::Memory => f.write_str("--memory-limit"),
            Limit::SyncTimeout => f.write_str("--sync-timeout"),
            _ => write!(f, "--limit {name}=VALUE"),
        }
    }
}

impl std::error::Error for Exceeded {}

impl From<Exceeded> for ApiError {
    fn from(exceeded: Exceeded) -> Self {
        Self::limit(exceeded.to_string())
    }
}

/// The [`Limits`] of one component, with its rates and its counts of hits.
pub struct Quota {
    limits: Limits,
    /// In the order of [`Limit::ALL`].
    hits: Vec<IntCounter>,
    reported: Mutex<BTreeMap<Limit, Instant>>,
    log_bytes: TokenBucket,
    host_log: HostLog,
    /// Callers wait for the lock first, so a caller that is cancelled there takes no token.
    api_calls: tokio::sync::Mutex<TokenBucket>,
}

impl Quota {
    /// Applies `limits` to `component`.
    pub fn new(component: &str, limits: Limits, metrics: &Metrics) -> Arc<Self> {
        let hits = metrics.counters(
            "davit_limit_hits_total",
            "Times that a component was stopped, refused, cut or held back by a limit.",
            &["component", "limit"],
        );
        let bucket = |limit, burst_seconds: u32| {
            let rate = u32::try_from(limits.get(limit)).unwrap_or(u32::MAX);
            TokenBucket::new(SECOND / rate, rate.saturating_mul(burst_seconds))
        };
        let log_rate = Exceeded {
            limit: Limit::LogRate,
            value: limits.get(Limit::LogRate),
        };
        let log_burst = log_rate.value.saturating_mul(LOG_BURST_SECONDS.into());
        Arc::new(Self {
            hits: Limit::NAMES
                .iter()
                .map(|name| hits.with_label_values(&[component, name]))
                .collect(),
            reported: Mutex::default(),
            log_bytes: bucket(Limit::LogRate, LOG_BURST_SECONDS),
            host_log: HostLog::new(
                component,
                log_rate,
                bucket(Limit::LogRate, LOG_BURST_SECONDS),
                log_burst.try_into().unwrap_or(u32::MAX),
            ),
            api_calls: bucket(Limit::ApiRate, 1).into(),
            limits,
        })
    }

    /// The value of each limit.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Counts a hit whose error the caller will log.
    pub fn hit(&self, limit: Limit) -> Exceeded {
        self.hits[limit as usize].inc();
        Exceeded {
            limit,
            value: self.limits.get(limit),
        }
    }

    /// Counts a hit that the caller will not log, and logs `consequence` at most every 10 s.
    pub fn report(&self, limit: Limit, consequence: &str) -> Exceeded {
        let exceeded = self.hit(limit);
        let mut reported = self.reported.lock();
        if reported
            .get(&limit)
            .is_none_or(|at| at.elapsed() >= REPORT_INTERVAL)
        {
            reported.insert(limit, Instant::now());
            drop(reported);
            tracing::warn!(limit = limit.name(), cause = %exceeded, "{consequence}");
        }
        exceeded
    }

    /// Refuses one more item if the number already `held` has reached `limit`.
    pub fn allow_another(&self, limit: Limit, held: usize) -> Result<(), Exceeded> {
        if held < self.limits.count(limit) {
            Ok(())
        } else {
            Err(self.report(limit, "a call was refused"))
        }
    }

    /// Whether a line of this length is within [`Limit::LogRate`].
    pub fn allows_log_line(&self, bytes: usize) -> bool {
        let allowed = self
            .log_bytes
            .try_take_many((bytes + LOG_LINE_OVERHEAD).try_into().unwrap_or(u32::MAX));
        if !allowed {
            self.report(Limit::LogRate, "some of the guest's output is dropped");
        }
        allowed
    }

    /// Whether a line of the host's about one of the component's keys or objects is within
    /// [`Limit::LogRate`]. If not, the line is counted in a summary, which follows within 10 s.
    pub fn allows_host_line(&self, message: &'static str, details: &str) -> bool {
        let allowed = self.host_log.allows(message, details);
        if !allowed {
            self.hit(Limit::LogRate);
        }
        allowed
    }

    /// Waits until an API call is within [`Limit::ApiRate`].
    pub async fn pace_api_call(&self) {
        let bucket = self.api_calls.lock().await;
        let report = || {
            self.report(Limit::ApiRate, "the component's API calls are held back");
        };
        bucket.take(report).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(limit: Limit, value: u64) -> Arc<Quota> {
        let mut limits = Limits::default();
        limits.set(limit, value).unwrap();
        Quota::new("a", limits, &Metrics::default())
    }

    #[tokio::test(start_paused = true)]
    async fn api_calls_pass_in_a_burst_and_then_at_the_rate() {
        let (quota, started) = (quota(Limit::ApiRate, 10), Instant::now());
        for (calls, elapsed) in [(10, Duration::ZERO), (20, 2 * SECOND)] {
            for _ in 0..calls {
                quota.pace_api_call().await;
            }
            assert_eq!(started.elapsed(), elapsed);
        }
        assert_eq!(quota.hits[Limit::ApiRate as usize].get(), 20);
    }

    #[tokio::test(start_paused = true)]
    async fn output_passes_in_a_burst_and_then_at_the_rate() {
        let quota = quota(Limit::LogRate, 10_000);
        let lines = || {
            (0..1000)
                .filter(|_| quota.allows_log_line(1000 - LOG_LINE_OVERHEAD))
                .count()
        };
        assert_eq!(lines(), 100);
        tokio::time::advance(2 * SECOND).await;
        assert_eq!(lines(), 20);
    }
}
