//! Notices a key that keeps itself busy: each sync succeeds, writes, and is queued by that write.

use std::{collections::HashMap, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use crate::{
    Key,
    cache::Object,
    queue::{Exponential, RateLimiter},
};

/// A key that takes longer than this to reach the threshold is not throttled.
const WINDOW: Duration = Duration::from_secs(10);
const THROTTLE: Exponential = Exponential {
    base: Duration::from_secs(1),
    max: Duration::from_secs(300),
};
const MAX_REPORTED_FIELDS: usize = 10;

pub(super) enum Pace {
    Immediate,
    Throttle { delay: Duration, is_first: bool },
}

struct Streak {
    rounds: u32,
    since: Instant,
    /// An outside change caused the last sync, so that sync's write is no sign of a loop.
    had_outside_change: bool,
}

#[derive(Default)]
pub(in crate::controller) struct HotLoops(HashMap<Key, Streak>);

impl HotLoops {
    /// Counts a sync that only its own writes ask to repeat.
    pub(super) fn count_round(&mut self, key: &Key, threshold: u32, now: Instant) -> Pace {
        let streak = self.0.entry(key.clone()).or_insert(Streak {
            rounds: 0,
            since: now,
            had_outside_change: false,
        });
        if streak.rounds < threshold && now - streak.since > WINDOW {
            *streak = Streak {
                rounds: 0,
                since: now,
                had_outside_change: false,
            };
        }
        let counts = !std::mem::take(&mut streak.had_outside_change);
        streak.rounds = streak.rounds.saturating_add(counts.into());
        match streak.rounds.checked_sub(threshold) {
            None => Pace::Immediate,
            Some(excess) => Pace::Throttle {
                delay: THROTTLE.delay(key, excess),
                is_first: counts && excess == 0,
            },
        }
    }

    /// Notes that something else queued the key. Its next write does not count, but earlier ones
    /// still do.
    pub(super) fn note_outside_change(&mut self, key: &Key) {
        if let Some(streak) = self.0.get_mut(key) {
            streak.had_outside_change = true;
        }
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }
}

/// The paths at which two states differ. Values are left out, since they may be secret.
pub(super) fn changed_fields(before: &Object, after: &Object) -> Vec<String> {
    let tree = |object: &Object| serde_json::from_slice(&object.to_json()).unwrap_or(Value::Null);
    let (before, mut after) = (tree(before), tree(after));
    // A cache of metadata alone says nothing about the rest.
    if before["kind"] == "PartialObjectMetadata" {
        after = serde_json::json!({"metadata": after["metadata"]});
    }
    let mut paths = Vec::new();
    compare("", &before, &after, &mut paths);
    paths
}

fn compare(path: &str, before: &Value, after: &Value, paths: &mut Vec<String>) {
    const BOOKKEEPING: [&str; 5] = [
        ".apiVersion",
        ".kind",
        ".metadata.resourceVersion",
        ".metadata.generation",
        ".metadata.managedFields",
    ];
    if before == after || paths.len() >= MAX_REPORTED_FIELDS || BOOKKEEPING.contains(&path) {
        return;
    }
    match (before, after) {
        (Value::Object(old), Value::Object(new)) => {
            for name in old
                .keys()
                .chain(new.keys().filter(|name| !old.contains_key(*name)))
            {
                compare(
                    &format!("{path}.{name}"),
                    &before[name],
                    &after[name],
                    paths,
                );
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (position, (old, new)) in old.iter().zip(new).enumerate() {
                compare(&format!("{path}[{position}]"), old, new, paths);
            }
        }
        _ => paths.push(path.trim_start_matches('.').into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a key is throttled if something else queues it after each `rounds` of its own.
    fn is_throttled(rounds: usize) -> bool {
        let (mut loops, key, now) = (HotLoops::default(), Key::singleton(), Instant::now());
        (0..100).any(|_| {
            loops.note_outside_change(&key);
            (0..rounds).any(|_| matches!(loops.count_round(&key, 20, now), Pace::Throttle { .. }))
        })
    }

    #[test]
    fn another_writer_does_not_hide_a_loop_but_answering_it_is_none() {
        assert!(is_throttled(2));
        assert!(!is_throttled(1));
    }
}
