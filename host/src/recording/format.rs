//! A recording as it is stored. Users keep these files in their tests: keep old ones readable.
//! The SDK's `Harness` reads them too.

use std::{collections::BTreeMap, fmt};

use davit_core::{
    Key,
    controller::{Action, OutcomeKind, SyncContext, SyncError},
    gate::Interruption,
    guest::imports::{ApiError, AsyncCall, Call, Reply},
    text::truncate,
};
use serde::{Deserialize, Serialize};

use crate::ProcessConfig;

const FORMAT: &str = "davit-recording";
/// Raise this when an older reader would misread a recording, and go on reading older versions.
const VERSION: u64 = 1;
/// The calls and replies of one recording, as JSON.
pub(super) const MAX_CONTENT_BYTES: usize = 16 << 20;
/// A file also has a header, and may have been reformatted.
pub(super) const MAX_FILE_BYTES: usize = 4 * MAX_CONTENT_BYTES;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub(super) enum AnyCall {
    Immediate(Call),
    Async(AsyncCall),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Exchange {
    pub(super) call: AnyCall,
    /// Without a reply and an error, the call never ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reply: Option<Reply>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<ApiError>,
    /// How many later calls the guest began before this one ended.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) overtaken_by: usize,
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

impl Exchange {
    pub(super) fn answer(&self) -> Option<Result<Reply, ApiError>> {
        self.error.clone().map(Err).or(self.reply.clone().map(Ok))
    }
}

/// How a sync ended.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Outcome {
    /// What kind of end it was.
    pub kind: OutcomeKind,
    /// The error, the reason for a requeue, or the delay.
    pub message: String,
}

impl Outcome {
    /// `result` is `None` if the sync was dropped.
    pub(super) fn of(cx: &SyncContext, result: Option<Result<&Action, &SyncError>>) -> Self {
        let interruption = cx
            .permit()
            .check()
            .err()
            .filter(|cause| *cause != Interruption::Ended);
        let (kind, message) = match (result, interruption) {
            (Some(Ok(Action::RequeueAfter(delay))), _) => {
                (OutcomeKind::Done, format!("again after {delay:?}"))
            }
            (Some(Ok(Action::Requeue)), _) => (OutcomeKind::Requeue, cx.requeue_reason()),
            (Some(Ok(_)), _) => (OutcomeKind::Done, String::new()),
            (Some(Err(SyncError::Interrupted(Interruption::Deadline))), _)
            | (_, Some(Interruption::Deadline)) => (OutcomeKind::Timeout, String::new()),
            (Some(Err(error @ SyncError::Panicked(_))), _) => {
                (OutcomeKind::Panic, error.to_string())
            }
            (Some(Err(error @ SyncError::Terminal(_))), None) => {
                (OutcomeKind::Terminal, error.to_string())
            }
            (Some(Err(error @ SyncError::Failed(_))), None) => {
                (OutcomeKind::Error, error.to_string())
            }
            _ => (OutcomeKind::Interrupted, String::new()),
        };
        Self { kind, message }
    }

    /// Whether the code is the likely cause of a failure.
    pub(super) fn is_failure(&self) -> bool {
        !matches!(
            self.kind,
            OutcomeKind::Done | OutcomeKind::Requeue | OutcomeKind::Interrupted
        )
    }

    /// A backtrace differs between builds, so only a panic's first line counts.
    pub(super) fn matches(&self, other: &Self) -> bool {
        let has_same_start = self.message.lines().next() == other.message.lines().next();
        self == other
            || (self.kind == OutcomeKind::Panic && other.kind == self.kind && has_same_start)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.serialize(&mut *f)?;
        match self.message.as_str() {
            "" => Ok(()),
            message => write!(f, ": {message}"),
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Recording {
    pub(super) component: String,
    pub(super) revision: String,
    pub(super) controller: String,
    /// The namespace and the name.
    pub(super) key: (String, String),
    pub(super) time: String,
    pub(super) redacted: bool,
    /// JSON text.
    pub(super) config: String,
    #[serde(default, skip_serializing_if = "ProcessConfig::is_empty")]
    pub(super) process: ProcessConfig,
    pub(super) host_namespace: String,
    /// Those that were set.
    pub(super) limits: BTreeMap<String, u64>,
    pub(super) outcome: Outcome,
    pub(super) setup: Vec<Exchange>,
    pub(super) calls: Vec<Exchange>,
}

#[derive(Serialize)]
struct Versioned<T> {
    format: String,
    version: u64,
    #[serde(flatten)]
    content: T,
}

impl Recording {
    pub(super) fn key(&self) -> Result<Key, String> {
        Key::checked(&self.key.0, &self.key.1)
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        let file = Versioned {
            format: FORMAT.into(),
            version: VERSION,
            content: self,
        };
        let mut json = serde_json::to_vec(&file).expect("a recording has only string keys");
        json.push(b'\n');
        json
    }

    /// The error completes "FILE".
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: String,
            version: u64,
        }
        let damaged = |problem: &dyn fmt::Display| {
            format!("is damaged: {}", truncate(&problem.to_string(), 300))
        };
        match serde_json::from_str::<Header>(text) {
            Ok(Header { format, version }) if format == FORMAT && version > VERSION => {
                return Err(format!(
                    "has version {version}, and this host reads only up to {VERSION}; upgrade the host"
                ));
            }
            Ok(Header { format, .. }) if format == FORMAT => {}
            Err(error) if text.contains(FORMAT) => return Err(damaged(&error)),
            _ => {
                return Err(
                    "is not a Davit recording; `host diff --record` and --record-dir make one"
                        .into(),
                );
            }
        }
        let json = &mut serde_json::Deserializer::from_str(text);
        serde_path_to_error::deserialize(json).map_err(|error| damaged(&error))
    }
}
