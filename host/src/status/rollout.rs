//! A component's shadow run, probation and rollout record in `/status`.

use std::{sync::Arc, time::Duration};

use serde::Serialize;

use crate::{
    components::rollout::{
        probation::ControllerProgress,
        record::{Record, RevisionId, RollbackReason},
        shadow::{Hold, ShadowVerdict},
    },
    shadow::run::Progress,
};

/// A candidate that has no verdict yet.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ShadowRunStatus {
    revision: String,
    /// `None` while this host waits for the leader's verdict.
    keys_done: Option<usize>,
    keys: Option<usize>,
}

impl ShadowRunStatus {
    pub(super) fn new((revision, progress): &(String, Option<Arc<Progress>>)) -> Self {
        let (keys_done, keys) = progress.as_deref().map(Progress::keys).unzip();
        Self {
            revision: revision.clone(),
            keys_done,
            keys,
        }
    }
}

#[derive(Serialize)]
pub(super) struct HeldStatus {
    revision: String,
    alone: bool,
    #[serde(flatten)]
    hold: Hold,
}

impl HeldStatus {
    pub(super) fn new(verdict: ShadowVerdict) -> Option<Self> {
        Some(Self {
            revision: verdict.digest,
            alone: verdict.alone,
            hold: verdict.hold?,
        })
    }
}

/// What a probation still waits for.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProbationStatus {
    /// All the rest as one line.
    summary: String,
    seconds_left: f64,
    /// Why time does not count at the moment.
    clock_stopped: Option<&'static str>,
    controllers: Vec<ControllerProgress>,
}

impl ProbationStatus {
    pub(super) fn of_other_shards(self) -> Self {
        Self {
            summary: "the shards of other replicas".into(),
            seconds_left: 0.0,
            clock_stopped: None,
            controllers: Vec::new(),
        }
    }

    pub(crate) fn new(
        time_left: Duration,
        clock_stopped: Option<&'static str>,
        controllers: Vec<ControllerProgress>,
    ) -> Self {
        let seconds_left = time_left.as_millis() as f64 / 1000.0;
        let mut parts = Vec::new();
        if !time_left.is_zero() {
            parts.push(format!("{} s of syncing", seconds_left.ceil()));
        }
        for controller in &controllers {
            let (name, examples) = (&controller.name, controller.example_keys.join(", "));
            parts.push(match controller.keys_left {
                None => format!("the keys of {name}"),
                Some(0) => continue,
                Some(1) if examples.is_empty() => format!("1 key of {name}"),
                Some(1) => format!("the key {examples} of {name}"),
                Some(count) if examples.is_empty() => format!("{count} keys of {name}"),
                Some(count) => format!("{count} keys of {name}, such as {examples}"),
            });
        }
        if parts.is_empty() {
            parts.push("the syncs in flight".into());
        }
        let mut summary = parts.join("; ");
        if let Some(why) = clock_stopped {
            summary += &format!(" (time does not count while {why})");
        }
        Self {
            summary,
            seconds_left,
            clock_stopped,
            controllers,
        }
    }
}

/// The record without its revisions' `config`, which `/status` never shows.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RecordStatus {
    last_good: Option<String>,
    previous: Option<String>,
    /// Newest first.
    rolled_back: Vec<RolledBackStatus>,
    /// Why the record is not stored.
    pub(super) error: Option<String>,
}

#[derive(Serialize)]
struct RolledBackStatus {
    revision: String,
    #[serde(flatten)]
    reason: RollbackReason,
}

impl RecordStatus {
    pub(super) fn new(record: &Record, error: Option<String>) -> Self {
        let digest = |revision: &Option<RevisionId>| Some(revision.as_ref()?.digest.clone());
        let rolled_back = record.rolled_back.iter().rev();
        let rolled_back = rolled_back.map(|rollback| RolledBackStatus {
            revision: rollback.digest.clone(),
            reason: rollback.reason.clone(),
        });
        Self {
            last_good: digest(&record.last_good),
            previous: digest(&record.previous),
            rolled_back: rolled_back.collect(),
            error,
        }
    }
}
