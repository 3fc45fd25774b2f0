//! How long a failing key waits.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Key;

/// As long as an informer's backoff gets, so that keys and caches recover from an outage together.
const LONGEST_DELAY_IN_OUTAGE: Duration = Duration::from_secs(30);

/// Chooses the delay of a retry. The queue keeps the counts, so they outlive a change of limiter.
pub trait RateLimiter: Send + Sync {
    /// The delay for a key that has been retried `earlier_retries` times since it last succeeded.
    fn delay(&self, key: &Key, earlier_retries: u32) -> Duration;

    /// The longest delay after a sync that failed because the API server is down.
    #[doc(hidden)]
    fn longest_delay_in_outage(&self) -> Duration {
        Duration::MAX
    }
}

/// Doubles with each retry of a key.
#[derive(Clone, Copy, Debug)]
pub struct Exponential {
    /// The first delay.
    pub base: Duration,
    /// The longest delay.
    pub max: Duration,
}

impl RateLimiter for Exponential {
    fn delay(&self, _: &Key, earlier_retries: u32) -> Duration {
        self.base
            .saturating_mul(2u32.saturating_pow(earlier_retries))
            .min(self.max)
    }
}

/// Allows a burst, then a steady rate.
#[derive(Debug)]
pub struct TokenBucket {
    interval: Duration,
    burst_span: Duration,
    /// When all tokens taken so far will have been replaced.
    refilled_at: Mutex<Instant>,
}

impl TokenBucket {
    /// A full bucket of `burst` tokens that gains one each `interval`.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            burst_span: interval.saturating_mul(burst),
            refilled_at: Mutex::new(Instant::now()),
        }
    }

    /// Takes a token, borrowing from the future, and returns how long to wait for it.
    pub fn reserve(&self) -> Duration {
        let mut refilled_at = self.refilled_at.lock();
        let debt = self.debt_after(1, *refilled_at);
        *refilled_at = crate::task::after(debt);
        debt.saturating_sub(self.burst_span)
    }

    /// Waits until there is a token, and takes it. Unlike [`Self::reserve`], a caller that gives up
    /// leaves no debt for later callers. `on_wait` is called before each wait.
    #[doc(hidden)]
    pub async fn take(&self, mut on_wait: impl FnMut()) {
        // A bucket without a burst never holds a token, but must still admit one each interval.
        let allowed = self.burst_span.max(self.interval);
        loop {
            let wait = {
                let mut refilled_at = self.refilled_at.lock();
                let debt = self.debt_after(1, *refilled_at);
                if debt <= allowed {
                    *refilled_at = crate::task::after(debt);
                    return;
                }
                debt - allowed
            };
            on_wait();
            tokio::time::sleep_until(crate::task::after(wait)).await;
        }
    }

    /// Takes a token if there is one now.
    pub fn try_take(&self) -> bool {
        self.try_take_many(1)
    }

    pub(crate) fn try_take_many(&self, tokens: u32) -> bool {
        let mut refilled_at = self.refilled_at.lock();
        let debt = self.debt_after(tokens, *refilled_at);
        let available = debt <= self.burst_span;
        if available {
            *refilled_at = crate::task::after(debt);
        }
        available
    }

    fn debt_after(&self, tokens: u32, refilled_at: Instant) -> Duration {
        refilled_at
            .saturating_duration_since(Instant::now())
            .saturating_add(self.interval.saturating_mul(tokens))
    }
}

/// A backoff for each key, which other keys do not affect.
///
/// While the API server is down, a key that is retried without limit waits at most 30 s, or its
/// first delay if that is longer.
#[derive(Debug)]
pub struct DefaultLimiter {
    per_key: Exponential,
}

impl DefaultLimiter {
    /// The default limiter with another curve.
    pub fn with_backoff(per_key: Exponential) -> Self {
        Self { per_key }
    }
}

impl Default for DefaultLimiter {
    /// From 5 ms to 1000 s.
    fn default() -> Self {
        Self::with_backoff(Exponential {
            base: Duration::from_millis(5),
            max: Duration::from_secs(1000),
        })
    }
}

impl RateLimiter for DefaultLimiter {
    fn delay(&self, key: &Key, earlier_retries: u32) -> Duration {
        self.per_key.delay(key, earlier_retries)
    }

    fn longest_delay_in_outage(&self) -> Duration {
        self.per_key.base.max(LONGEST_DELAY_IN_OUTAGE)
    }
}
