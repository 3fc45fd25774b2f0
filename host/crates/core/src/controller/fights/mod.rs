//! Notices a key that fights with another writer, and throttles it.
//!
//! A key that sets a field to the value that it last set there has had its write reverted. So has a
//! key that creates, or deletes, the same object twice in a row. A key that answers other people's
//! edits with new values is in no fight.

mod fields;
mod writers;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

pub(super) use self::fields::Edits;
use self::fields::{Field, FieldChange, hash_of};
pub use self::writers::Writers;
use super::{ControllerSpec, Shared, SyncContext, context::SyncEffects};
use crate::{
    Key,
    event::Event,
    queue::{Exponential, RateLimiter},
    supervisor::RunContext,
};

/// A key that takes longer than this to reach the threshold is not throttled.
const WINDOW: Duration = Duration::from_secs(10);
/// Real edits also wait for a throttled key, so the longest delay is short.
const THROTTLE: Exponential = Exponential {
    base: Duration::from_secs(1),
    max: Duration::from_secs(10),
};
/// Longer than a round takes when both sides are throttled.
const FIGHT_ENDS_AFTER: Duration = Duration::from_secs(60);
const MAX_REMEMBERED_FIELDS: usize = 256;

/// The recent writes of one controller's keys.
pub(super) struct Fights {
    /// The hashes of the keys that have written since `window_began`. Comparing states is costly,
    /// so it begins with a key's second write.
    recent_writers: HashSet<u64>,
    window_began: Instant,
    histories: HashMap<Key, History>,
}

struct History {
    /// The hash of the value that was last written, by the hash of its field.
    written: HashMap<u64, u64>,
    last_change: Instant,
    reverts: u32,
    first_revert: Instant,
    last_revert: Instant,
}

/// What a key's fight calls for.
pub(super) struct Throttle {
    delay: Duration,
    /// Set at a fight's first throttle.
    to_report: Option<FieldChange>,
}

impl Default for Fights {
    fn default() -> Self {
        Self {
            recent_writers: HashSet::new(),
            window_began: Instant::now(),
            histories: HashMap::new(),
        }
    }
}

impl Fights {
    pub(super) fn writes_often(&self, key: &Key) -> bool {
        self.histories.contains_key(key) || self.recent_writers.contains(&hash_of(key))
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.histories.remove(key);
    }

    fn note_writer(&mut self, key: &Key, now: Instant) {
        if now - self.window_began > WINDOW {
            (self.recent_writers, self.window_began) = (HashSet::new(), now);
            self.histories
                .retain(|_, history| now - history.last_change < FIGHT_ENDS_AFTER);
            self.histories.shrink_to_fit();
        }
        self.recent_writers.insert(hash_of(key));
    }

    /// Remembers what one sync changed, and returns a change that repeats the key's last one.
    fn remember(
        &mut self,
        key: &Key,
        changes: Vec<FieldChange>,
        now: Instant,
    ) -> Option<FieldChange> {
        let history = self.histories.entry(key.clone()).or_insert(History {
            written: HashMap::new(),
            last_change: now,
            reverts: 0,
            first_revert: now,
            last_revert: now,
        });
        history.last_change = now;
        let mut repeated = None;
        for change in changes {
            let earlier = history.written.insert(hash_of(&change.field), change.value);
            if earlier == Some(change.value) {
                repeated.get_or_insert(change);
            }
        }
        if history.written.len() > MAX_REMEMBERED_FIELDS {
            history.written = HashMap::new();
        }
        repeated
    }

    /// Counts a revert, and returns by how many the key is past `threshold`.
    fn count_revert(&mut self, key: &Key, threshold: u32, now: Instant) -> Option<u32> {
        let history = self.histories.get_mut(key)?;
        let starts_over = match history.reverts {
            0 => true,
            reverts if reverts < threshold => now - history.first_revert > WINDOW,
            _ => now - history.last_revert > FIGHT_ENDS_AFTER,
        };
        if starts_over {
            (history.reverts, history.first_revert) = (0, now);
        }
        (history.reverts, history.last_revert) = (history.reverts.saturating_add(1), now);
        history.reverts.checked_sub(threshold)
    }
}

/// Judges the writes of a sync that has ended.
pub(super) fn judge(
    controller: &Shared,
    cx: &SyncContext,
    effects: &SyncEffects,
) -> Option<Throttle> {
    let (key, spec, now) = (cx.key(), cx.spec(), Instant::now());
    controller.fights.lock().note_writer(key, now);
    let changes = effects.edits.changes();
    if changes.is_empty() {
        return None;
    }
    // If the cache was behind, the differences may be old ones or somebody else's.
    let are_own_changes = !cx.has_lagging_cache() && !effects.writes.may_be_foreign();
    if are_own_changes {
        let fields = changes.iter().map(|change| &change.field);
        spec.writers.note(&controller.name, key, fields);
    }
    let mut fights = controller.fights.lock();
    let repeated = fights
        .remember(key, changes, now)
        .filter(|_| are_own_changes)?;
    let excess = fights.count_revert(key, spec.hot_loop_threshold, now)?;
    Some(Throttle {
        delay: THROTTLE.delay(key, excess),
        to_report: (excess == 0).then_some(repeated),
    })
}

impl Throttle {
    /// The caller keeps the key claimed meanwhile, so that the other writer cannot queue the key.
    pub(super) async fn wait(
        self,
        controller: &Shared,
        spec: &Arc<ControllerSpec>,
        key: &Key,
        run: &RunContext,
    ) {
        let report = async {
            if let Some(change) = &self.to_report {
                report(controller, spec, key, change).await;
            }
        };
        tokio::select! {
            _ = futures::future::join(tokio::time::sleep(self.delay), report) => {}
            () = run.stopping() => {}
        }
    }
}

async fn report(controller: &Shared, spec: &ControllerSpec, key: &Key, change: &FieldChange) {
    const MESSAGE: &str = "the key is in a fight with another writer and is throttled";
    controller.metrics.hot_loops.inc();
    let other = spec.writers.other_than(&controller.name, key, change).await;
    let Field {
        resource, object, ..
    } = &change.field;
    let (object, path) = (format!("{} {object}", resource.kind), change.field.path());
    let cause = match (path.is_empty(), &change.version) {
        (false, _) => format!("{other} keeps reverting {path} of {object}"),
        (true, Some(_)) => format!("{other} keeps deleting {object}"),
        (true, None) => format!("{other} keeps creating {object}"),
    };
    if spec.allows_log_line(MESSAGE, &cause) {
        tracing::warn!(cause, "{MESSAGE}");
    }
    spec.recorder.record(Event::warning(
        "WriteFight",
        format!("{} is throttled on {key}: {cause}", controller.name),
    ));
}
