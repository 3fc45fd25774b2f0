//! The last ten minutes of a queue, in a ring of buckets.
//!
//! The ring advances when it is written or read. It needs no timer, and does not allocate.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

const STEP: Duration = Duration::from_secs(5);
const BUCKETS: u64 = 120;
/// This many full buckets, plus the current one, cover at least the last minute.
const RECENT_BUCKETS: u64 = 12;

#[derive(Clone, Copy, Default)]
struct Bucket {
    syncs: u32,
    errors: u32,
    deepest: u32,
    busy_seconds: f32,
    longest_seconds: f32,
}

pub(super) struct Timeline {
    ring: Box<[Bucket; BUCKETS as usize]>,
    /// The number of the bucket that is filling, counted from the start, and when it ends.
    current: u64,
    ends: Instant,
    depth: u32,
}

/// Rates and durations over about the last minute.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Recent {
    syncs_per_second: f64,
    errors_per_second: f64,
    mean_sync_seconds: Option<f64>,
    longest_sync_seconds: Option<f64>,
}

/// One number for each step, oldest first.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Series {
    step_seconds: u64,
    /// How much of the last step has passed.
    last_step_seconds: f64,
    syncs: Vec<u32>,
    errors: Vec<u32>,
    queue_depth: Vec<u32>,
}

impl Timeline {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            ring: Box::new([Bucket::default(); _]),
            current: 0,
            ends: now + STEP,
            depth: 0,
        }
    }

    pub(super) fn note_depth(&mut self, depth: usize, now: Instant) {
        let depth = depth.try_into().unwrap_or(u32::MAX);
        let bucket = self.advance_to(now);
        bucket.deepest = bucket.deepest.max(depth);
        self.depth = depth;
    }

    pub(super) fn note_sync(&mut self, took: Duration, now: Instant) {
        let bucket = self.advance_to(now);
        bucket.syncs = bucket.syncs.saturating_add(1);
        bucket.busy_seconds += took.as_secs_f32();
        bucket.longest_seconds = bucket.longest_seconds.max(took.as_secs_f32());
    }

    pub(super) fn note_error(&mut self, now: Instant) {
        let bucket = self.advance_to(now);
        bucket.errors = bucket.errors.saturating_add(1);
    }

    /// Returns the bucket for `now`. Skipped buckets get the depth that the queue last had.
    fn advance_to(&mut self, now: Instant) -> &mut Bucket {
        if now >= self.ends {
            let steps = (now - self.ends).as_secs() / STEP.as_secs() + 1;
            for step in 1..=steps.min(BUCKETS) {
                self.ring[((self.current + step) % BUCKETS) as usize] = Bucket {
                    deepest: self.depth,
                    ..Bucket::default()
                };
            }
            self.current += steps;
            self.ends += Duration::from_secs(steps * STEP.as_secs());
        }
        &mut self.ring[(self.current % BUCKETS) as usize]
    }

    /// The bucket that is filling and up to `earlier` before it, oldest first.
    fn last(&self, earlier: u64) -> impl Iterator<Item = &Bucket> + Clone {
        (self.current.saturating_sub(earlier)..=self.current)
            .map(|number| &self.ring[(number % BUCKETS) as usize])
    }

    pub(super) fn read(&mut self, now: Instant) -> (Recent, Series) {
        self.advance_to(now);
        let last_step = STEP.saturating_sub(self.ends - now);

        let recent = self.last(RECENT_BUCKETS);
        let span = (STEP * self.current.min(RECENT_BUCKETS) as u32 + last_step)
            .max(STEP)
            .as_secs_f64();
        let sum = |value: fn(&Bucket) -> f64| recent.clone().map(value).sum::<f64>();
        let syncs = sum(|bucket| bucket.syncs.into());
        let longest = recent
            .clone()
            .map(|bucket| bucket.longest_seconds)
            .fold(0.0, f32::max);
        let recent = Recent {
            syncs_per_second: rounded(syncs / span),
            errors_per_second: rounded(sum(|bucket| bucket.errors.into()) / span),
            mean_sync_seconds: (syncs > 0.0)
                .then(|| rounded(sum(|bucket| bucket.busy_seconds.into()) / syncs)),
            longest_sync_seconds: (syncs > 0.0).then(|| rounded(longest.into())),
        };

        let all = |value: fn(&Bucket) -> u32| self.last(BUCKETS - 1).map(value).collect();
        let series = Series {
            step_seconds: STEP.as_secs(),
            last_step_seconds: rounded(last_step.as_secs_f64()),
            syncs: all(|bucket| bucket.syncs),
            errors: all(|bucket| bucket.errors),
            queue_depth: all(|bucket| bucket.deepest),
        };
        (recent, series)
    }
}

/// To millionths, which keeps the JSON short.
fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}
