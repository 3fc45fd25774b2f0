//! One key's history as text.

use std::fmt;

use davit_core::text::printable;
use serde::Deserialize;

use super::tables::duration;
use crate::commands::output::table;

#[derive(Deserialize)]
pub(super) struct KeyHistory {
    key: String,
    syncs: Vec<PastSync>,
    reads: Accesses,
    next: Option<NextSync>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PastSync {
    seconds_ago: f64,
    seconds: f64,
    cause: String,
    revision: Option<String>,
    outcome: String,
    message: Option<String>,
    writes: Accesses,
}

#[derive(Deserialize)]
struct Accesses {
    listed: Vec<Access>,
    omitted: usize,
}

#[derive(Deserialize)]
struct Access {
    verb: String,
    resource: String,
    object: String,
    note: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NextSync {
    state: String,
    cause: Option<String>,
    in_seconds: Option<f64>,
}

impl Accesses {
    fn lines(&self) -> impl Iterator<Item = String> {
        let listed = self.listed.iter().map(|access| {
            let note = access
                .note
                .as_ref()
                .map(|note| format!(" ({note})"))
                .unwrap_or_default();
            format!(
                "{} {} {}{note}",
                access.verb, access.resource, access.object
            )
        });
        listed.chain((self.omitted > 0).then(|| format!("and {} more", self.omitted)))
    }
}

impl KeyHistory {
    pub(super) fn describe(&self, controller: &str) -> String {
        let next = match &self.next {
            None => "when something queues it".into(),
            Some(next) => {
                let when = match next.state.as_str() {
                    "running" => "it is being synced".into(),
                    "delayed" => format!("in {}", duration(next.in_seconds)),
                    "awaitingOwnWrites" => "not before the caches show its writes".into(),
                    _ => "it is in the queue".into(),
                };
                next.cause
                    .iter()
                    .fold(when, |when, cause| format!("{when} ({cause})"))
            }
        };
        let [key, controller, next] = [&self.key, controller, &next].map(printable);
        format!("{key} in {controller}\nNext sync: {next}\n{self}")
    }
}

impl fmt::Display for KeyHistory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for sync in &self.syncs {
            let mut details = sync.message.clone().into_iter().chain(sync.writes.lines());
            rows.push([
                format!("{} ago", duration(Some(sync.seconds_ago))),
                duration(Some(sync.seconds)),
                sync.revision
                    .as_deref()
                    .unwrap_or("-")
                    .chars()
                    .take("sha256:".len() + 12)
                    .collect(),
                sync.cause.clone(),
                sync.outcome.clone(),
                details.next().unwrap_or("-".into()),
            ]);
            for detail in details {
                let mut row: [String; 6] = Default::default();
                row[5] = detail;
                rows.push(row);
            }
        }
        table(
            f,
            [
                "SYNCED",
                "TOOK",
                "REVISION",
                "CAUSE",
                "OUTCOME",
                "ERROR AND WRITES",
            ],
            rows,
        )?;
        table(
            f,
            ["READ BY THE LAST SYNC"],
            self.reads.lines().map(|line| [line]),
        )
    }
}
