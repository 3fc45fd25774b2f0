//! What each key's last syncs did, for `/status`. The keys that were synced longest ago are
//! forgotten first.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;
use serde::{Deserialize, Serialize, Serializer};

use super::{Action, SyncError};
use crate::{
    Key,
    gate::Interruption,
    queue::{Cause, NextSync},
    text::truncate,
};

const SYNCS_PER_KEY: usize = 10;
/// A sync lists this many reads, and this many writes. It only counts the rest.
const ACCESSES_PER_SYNC: usize = 20;
const MAX_TEXT_BYTES: usize = 300;
/// The map's node, the allocator's headers, and the key's reference counts.
const BYTES_PER_KEY: usize = 160;

/// One read or write by a sync.
#[derive(Clone, Debug, Serialize)]
#[doc(hidden)]
pub struct Access {
    /// The API's verb, or `cached get` or `cached list`.
    pub verb: &'static str,
    /// The resource, or the name of the watch.
    pub resource: Arc<str>,
    /// For a collection, the name is empty.
    #[serde(rename = "object", serialize_with = "describe_target")]
    pub key: Key,
    /// The selector of a list, or why a call failed.
    pub note: Option<Box<str>>,
}

fn describe_target<S: Serializer>(key: &Key, to: S) -> Result<S::Ok, S::Error> {
    match (key.namespace(), key.name()) {
        ("", "") => to.serialize_str("*"),
        (namespace, "") => to.collect_str(&format_args!("{namespace}/*")),
        _ => to.collect_str(key),
    }
}

/// The first reads or writes of a sync.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Accesses {
    listed: Vec<Access>,
    omitted: usize,
}

impl Accesses {
    pub(super) fn add(&mut self, access: impl FnOnce() -> Access) {
        if self.listed.len() == ACCESSES_PER_SYNC {
            self.omitted += 1;
            return;
        }
        let mut access = access();
        access.note = (access.note).map(|note| truncate(&note, MAX_TEXT_BYTES).into());
        // Most syncs have one access, and a `Vec` would make room for four.
        self.listed.reserve_exact(1);
        self.listed.push(access);
    }

    fn bytes(&self) -> usize {
        let texts = self.listed.iter().map(|access| {
            let note = access.note.as_deref().unwrap_or_default();
            access.resource.len() + key_bytes(&access.key) + note.len()
        });
        size_of_val(&self.listed[..]) + texts.sum::<usize>()
    }
}

fn key_bytes(key: &Key) -> usize {
    key.namespace().len() + key.name().len()
}

/// The ways in which a sync can end. Recordings store these names.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[doc(hidden)]
pub enum OutcomeKind {
    Done,
    Requeue,
    Error,
    Terminal,
    Panic,
    Timeout,
    Interrupted,
}

/// A sync that has ended.
#[derive(Clone)]
pub(super) struct PastSync {
    ended: Instant,
    seconds: f32,
    outcome: OutcomeKind,
    cause: Cause,
    revision: Option<Arc<str>>,
    /// `None` for a clean sync that wrote nothing.
    details: Option<Box<(String, Accesses)>>,
}

impl PastSync {
    pub(super) fn new(
        cause: Cause,
        revision: Option<Arc<str>>,
        took: Duration,
        result: &Result<Action, SyncError>,
        requeue_reason: &str,
        writes: Accesses,
    ) -> Self {
        let outcome = match result {
            Ok(Action::Done | Action::RequeueAfter(_)) => OutcomeKind::Done,
            Ok(Action::Requeue) => OutcomeKind::Requeue,
            Err(SyncError::Failed(_)) => OutcomeKind::Error,
            Err(SyncError::Terminal(_)) => OutcomeKind::Terminal,
            Err(SyncError::Panicked(_)) => OutcomeKind::Panic,
            Err(SyncError::Interrupted(Interruption::Deadline)) => OutcomeKind::Timeout,
            Err(SyncError::Interrupted(_)) => OutcomeKind::Interrupted,
        };
        let error = result.as_ref().err().map(ToString::to_string);
        let first_line = error.as_deref().unwrap_or(requeue_reason).lines().next();
        let message = truncate(first_line.unwrap_or_default(), MAX_TEXT_BYTES);
        let has_details = !(message.is_empty() && writes.listed.is_empty());
        Self {
            ended: Instant::now(),
            seconds: took.as_secs_f32(),
            outcome,
            cause,
            revision,
            details: has_details.then(|| Box::new((message.into(), writes))),
        }
    }

    fn bytes(&self) -> usize {
        let details = self.details.as_deref();
        size_of::<Self>() + details.map_or(0, |all| size_of_val(all) + all.0.len() + all.1.bytes())
    }

    fn status(&self) -> SyncStatus {
        let (message, writes) = self.details.as_deref().cloned().unwrap_or_default();
        SyncStatus {
            seconds_ago: self.ended.elapsed().as_millis() as f64 / 1000.0,
            seconds: self.seconds,
            cause: self.cause,
            revision: self.revision.clone(),
            outcome: self.outcome,
            message: Some(message).filter(|message| !message.is_empty()),
            writes,
        }
    }
}

#[derive(Default)]
struct Entry {
    /// Newest first.
    syncs: VecDeque<PastSync>,
    /// Of the newest sync.
    reads: Accesses,
    bytes: usize,
}

/// The histories of one controller's keys.
pub(super) struct KeyHistories {
    keys: LruCache<Key, Entry>,
    bytes: usize,
}

impl Default for KeyHistories {
    fn default() -> Self {
        Self {
            keys: LruCache::unbounded(),
            bytes: 0,
        }
    }
}

impl KeyHistories {
    pub(super) fn add(&mut self, key: &Key, sync: PastSync, reads: Accesses, max_bytes: usize) {
        if !self.keys.contains(key) {
            // A copy, since a clone would keep the memory around a replaced object from being freed.
            self.keys
                .put(Key::new(key.namespace(), key.name()), Entry::default());
        }
        let Some(entry) = self.keys.get_mut(key) else {
            return;
        };
        entry.syncs.truncate(SYNCS_PER_KEY - 1);
        entry.syncs.reserve_exact(1);
        entry.syncs.push_front(sync);
        entry.reads = reads;
        let syncs: usize = entry.syncs.iter().map(PastSync::bytes).sum();
        self.bytes -= entry.bytes;
        entry.bytes = BYTES_PER_KEY + key_bytes(key) + syncs + entry.reads.bytes();
        self.bytes += entry.bytes;
        while self.bytes > max_bytes
            && let Some((_, oldest)) = self.keys.pop_lru()
        {
            self.bytes -= oldest.bytes;
        }
    }

    /// `None` if there is neither a past sync nor a next one.
    pub(super) fn status(&self, key: &Key, next: Option<NextSync>) -> Option<KeyStatus> {
        let entry = self.keys.peek(key);
        let syncs = entry.iter().flat_map(|entry| &entry.syncs);
        (entry.is_some() || next.is_some()).then(|| KeyStatus {
            key: key.to_string(),
            syncs: syncs.map(PastSync::status).collect(),
            reads: entry.map(|entry| entry.reads.clone()).unwrap_or_default(),
            next,
        })
    }
}

/// One key in `/status`.
#[derive(Clone, Debug, Serialize)]
pub(super) struct KeyStatus {
    key: String,
    syncs: Vec<SyncStatus>,
    reads: Accesses,
    next: Option<NextSync>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct SyncStatus {
    seconds_ago: f64,
    seconds: f32,
    cause: Cause,
    revision: Option<Arc<str>>,
    outcome: OutcomeKind,
    message: Option<String>,
    writes: Accesses,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(histories: &mut KeyHistories, name: &str, writes: usize) {
        let (key, mut accesses) = (Key::new("team", name), Accesses::default());
        for _ in 0..writes {
            accesses.add(|| Access {
                verb: "patch",
                resource: "pods".into(),
                key: key.clone(),
                note: Some("é".repeat(5000).into()),
            });
        }
        let done = Ok(Action::Done);
        let sync = PastSync::new("added", None, Duration::ZERO, &done, "", accesses);
        histories.add(&key, sync, Accesses::default(), 100_000);
    }

    #[test]
    fn a_busy_key_keeps_only_its_last_syncs_and_leaves_room_for_a_quiet_one() {
        let mut histories = KeyHistories::default();
        add(&mut histories, "quiet", 1);
        (0..1000).for_each(|_| add(&mut histories, "busy", 25));
        let status = |name| histories.status(&Key::new("team", name), None).unwrap();
        assert_eq!(status("quiet").syncs.len(), 1);
        let busy = status("busy").syncs;
        assert_eq!(busy.len(), SYNCS_PER_KEY);
        assert_eq!(
            (busy[0].writes.listed.len(), busy[0].writes.omitted),
            (20, 5)
        );
    }

    #[test]
    fn past_the_limit_the_key_that_was_synced_longest_ago_is_forgotten() {
        let mut histories = KeyHistories::default();
        (0..5000).for_each(|number| add(&mut histories, &number.to_string(), number % 3));
        assert!((50_000..=100_000).contains(&histories.bytes));
        let knows = |name| histories.status(&Key::new("team", name), None).is_some();
        assert!(knows("4999") && !knows("0"));
    }
}
