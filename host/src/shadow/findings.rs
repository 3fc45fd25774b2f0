//! Sums up a run, and judges it against the limits of a shadow run.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashSet},
    hash::{BuildHasher, RandomState},
};

use davit_core::{Key, text::truncate};
use serde::{Deserialize, Serialize};

use super::change::{Change, ChangeVerb, Difference};
use crate::{Allowance, ShadowLimits, redaction::SecretValues};

const MAX_MESSAGE_BYTES: usize = 300;
const CUT: &str = "@@ the rest of this diff is left out @@\n";

/// How much a run keeps of what it finds. It counts everything.
#[derive(Clone, Copy)]
pub(crate) struct Detail {
    /// Of each verb, and of each kind of trouble.
    pub(crate) entries: usize,
    pub(crate) bytes_per_diff: usize,
    pub(crate) diff_bytes: usize,
}

impl Detail {
    /// Small enough for the rollout record.
    pub(crate) const SAMPLE: Self = Self {
        entries: 5,
        bytes_per_diff: 1 << 10,
        diff_bytes: 20 << 10,
    };
    pub(crate) const FULL: Self = Self {
        entries: 250_000,
        bytes_per_diff: 4 << 20,
        diff_bytes: 256 << 20,
    };
}

/// A key that failed, or of which nothing can be said.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct KeyTrouble {
    /// As `COMPONENT/NAME`.
    pub controller: String,
    pub key: String,
    pub message: String,
}

/// How many objects and keys a run has found. An object counts once, however many keys write it.
/// Each object that is shown to webhooks or converted counts as a key.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Counts {
    pub keys: usize,
    /// Created and updated objects.
    pub changed: usize,
    pub deleted: usize,
    pub status_only: usize,
    pub failed: usize,
    pub inconclusive: usize,
    /// Existing objects that a webhook would deny.
    #[serde(default)]
    pub denied: usize,
}

impl Counts {
    /// The limits that are exceeded, in words.
    pub(crate) fn exceeded(&self, limits: &ShadowLimits) -> Vec<String> {
        let failing = match (self.failed, self.inconclusive) {
            (_, 0) => "fails on",
            (0, _) => "is inconclusive on",
            _ => "fails or is inconclusive on",
        };
        let rows = [
            (
                "would delete",
                self.deleted,
                "object",
                "maxDeleted",
                limits.max_deleted,
            ),
            (
                "would change",
                self.changed,
                "object",
                "maxChanged",
                limits.max_changed,
            ),
            (
                failing,
                self.failed + self.inconclusive,
                "key",
                "maxFailed",
                limits.max_failed,
            ),
            (
                "would deny",
                self.denied,
                "existing object",
                "maxFailed",
                limits.max_failed,
            ),
        ];
        let describe = |(verb, count, noun, name, allowance): (_, usize, _, _, Allowance)| {
            let plural = if count == 1 { "" } else { "s" };
            let base = match allowance {
                Allowance::Count(_) => String::new(),
                Allowance::Percent(_) => format!(" of {} keys", self.keys),
            };
            (count > allowance.of(self.keys)).then(|| {
                format!("it {verb} {count} {noun}{plural}, and {name} is {allowance}{base}")
            })
        };
        rows.into_iter().filter_map(describe).collect()
    }
}

/// What a run has found.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Findings {
    pub counts: Counts,
    pub changes: Vec<Change>,
    /// Changes to `status` alone.
    pub status_changes: Vec<Change>,
    pub failed: Vec<KeyTrouble>,
    pub inconclusive: Vec<KeyTrouble>,
    #[serde(default)]
    pub denied: Vec<KeyTrouble>,
    /// Whether RBAC refused dry runs, so that the host worked the results out.
    pub estimated: bool,
}

impl Findings {
    /// Some of the changes and troubled keys, on one line.
    pub(crate) fn examples(&self) -> String {
        let changes = self.changes.iter().map(Change::to_string);
        let troubles = self
            .denied
            .iter()
            .chain(&self.failed)
            .chain(&self.inconclusive);
        let troubles = troubles.map(|trouble| format!("{}: {}", trouble.key, trouble.message));
        Vec::from_iter(changes.take(3).chain(troubles.take(1))).join(", ")
    }
}

pub(super) enum Trouble {
    Failed(String),
    Inconclusive(String),
    Denied(String),
}

/// Collects [`Findings`].
pub(crate) struct Collector {
    pub(super) findings: Findings,
    detail: Detail,
    hasher: RandomState,
    counted: HashSet<u64>,
    listed: BTreeMap<(ChangeVerb, bool), usize>,
    diff_bytes: usize,
}

impl Collector {
    pub(crate) fn new(detail: Detail) -> Self {
        Self {
            findings: Findings::default(),
            detail,
            hasher: RandomState::new(),
            counted: HashSet::new(),
            listed: BTreeMap::new(),
            diff_bytes: 0,
        }
    }

    /// Adds the result of one key. `secrets` is called only if something of the result is kept.
    pub(super) fn add(
        &mut self,
        (controller, key): (&str, &Key),
        differences: Vec<Difference<'_>>,
        trouble: Option<Trouble>,
        secrets: impl FnOnce() -> SecretValues,
    ) {
        let kept: Vec<_> = differences
            .into_iter()
            .filter(|found| self.count(found))
            .collect();
        let mut written = SecretValues::default();
        kept.iter()
            .for_each(|found| found.add_secrets_to(&mut written));
        let redactor = LazyCell::new(|| secrets().with(written).masked());
        for difference in kept {
            let (mut change, is_status_only) = (
                difference.describe(controller, key),
                difference.is_status_only,
            );
            let room = self.detail.diff_bytes.saturating_sub(self.diff_bytes);
            let diff = difference.diff(|object| redactor.object(object));
            change.diff = cut(diff, room.min(self.detail.bytes_per_diff));
            self.diff_bytes += change.diff.len();
            match is_status_only {
                true => self.findings.status_changes.push(change),
                false => self.findings.changes.push(change),
            }
        }
        let Findings {
            counts,
            failed,
            inconclusive,
            denied,
            ..
        } = &mut self.findings;
        let (count, listed, message) = match trouble {
            Some(Trouble::Failed(message)) => (&mut counts.failed, failed, message),
            Some(Trouble::Inconclusive(message)) => {
                (&mut counts.inconclusive, inconclusive, message)
            }
            Some(Trouble::Denied(message)) => (&mut counts.denied, denied, message),
            None => return,
        };
        *count += 1;
        if listed.len() < self.detail.entries {
            let message = redactor.text(&message);
            listed.push(KeyTrouble {
                controller: controller.into(),
                key: key.to_string(),
                message: truncate(
                    message.lines().next().unwrap_or_default(),
                    MAX_MESSAGE_BYTES,
                )
                .into(),
            });
        }
    }

    /// Returns whether the difference is to be listed too.
    fn count(&mut self, difference: &Difference<'_>) -> bool {
        let (verb, is_status_only) = (difference.verb, difference.is_status_only);
        let is_delete = verb == ChangeVerb::Delete;
        if !self.counted.insert(
            self.hasher
                .hash_one((difference.id, is_delete, is_status_only)),
        ) {
            return false;
        }
        let counts = &mut self.findings.counts;
        *match (is_delete, is_status_only) {
            (true, _) => &mut counts.deleted,
            (_, true) => &mut counts.status_only,
            _ => &mut counts.changed,
        } += 1;
        let listed = self.listed.entry((verb, is_status_only)).or_default();
        *listed += 1;
        *listed <= self.detail.entries
    }

    pub(crate) fn counts(&self) -> Counts {
        self.findings.counts
    }

    /// Deletions come first.
    pub(crate) fn sorted(&self) -> Findings {
        let mut findings = self.findings.clone();
        for changes in [&mut findings.changes, &mut findings.status_changes] {
            changes.sort_by(|a, b| {
                (a.verb, &a.kind, &a.namespace, &a.name).cmp(&(
                    b.verb,
                    &b.kind,
                    &b.namespace,
                    &b.name,
                ))
            });
        }
        for troubles in [
            &mut findings.failed,
            &mut findings.inconclusive,
            &mut findings.denied,
        ] {
            troubles.sort_by(|a, b| (&a.controller, &a.key).cmp(&(&b.controller, &b.key)));
        }
        findings
    }
}

fn cut(diff: String, max_bytes: usize) -> String {
    if diff.len() <= max_bytes {
        return diff;
    }
    let whole_lines = truncate(&diff, max_bytes).rsplit_once('\n');
    whole_lines.map_or(CUT.into(), |(lines, _)| format!("{lines}\n{CUT}"))
}
