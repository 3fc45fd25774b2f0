//! The status of a Component, and the events that follow from a change of it. Nothing here does I/O.
//!
//! A status holds nothing that differs between replicas or changes with time alone, so it is written
//! only when something has happened.

use std::collections::BTreeMap;

use davit_core::{event::Event, guest::grants::Grant, text::truncate};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    ComponentConfig,
    status::{Phase, Summary},
};

pub(super) const APPROVE: &str = "davit.example/approve";
pub(super) const ROLL_BACK: &str = "davit.example/rollback";
const MAX_MESSAGE_BYTES: usize = 4 << 10;
/// A guest chooses how many rights it asks for.
const MAX_RIGHTS_SHOWN: usize = 100;
const MAX_RIGHT_BYTES: usize = 1 << 10;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    observed_generation: i64,
    state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signer: Option<String>,
    probation: bool,
    pub(super) failing_keys: usize,
    /// With sharding, the part of `failing_keys` that each of the other replicas has reported.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) failing_keys_by_replica: BTreeMap<String, usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failing_checks: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    held: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_rollback: Option<Value>,
    rights: Rights,
    /// By annotation.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) requests: BTreeMap<String, Request>,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
struct Rights {
    requested: Vec<String>,
    granted: Vec<String>,
}

/// What came of an annotation.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(super) struct Request {
    pub(super) digest: String,
    pub(super) done: bool,
    pub(super) message: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    type_: String,
    status: String,
    reason: String,
    message: String,
    observed_generation: i64,
    last_transition_time: String,
}

pub(super) struct Facts<'a> {
    pub(super) generation: i64,
    pub(super) refusal: Option<&'a str>,
    pub(super) missing_secret: Option<String>,
    /// `None` if nothing runs for the Component.
    pub(super) running: Option<(&'a ComponentConfig, &'a Summary)>,
    pub(super) now: &'a str,
}

fn lines(grants: &[Grant]) -> Vec<String> {
    let shown = grants
        .iter()
        .filter(|line| **line != Grant::Liveness)
        .take(MAX_RIGHTS_SHOWN);
    shown
        .map(|line| truncate(&line.to_string(), MAX_RIGHT_BYTES).into())
        .collect()
}

impl Status {
    /// The status that follows this one. It keeps the counts of failing keys and the requests.
    pub(super) fn next(&self, facts: &Facts) -> Self {
        let (config, summary) = facts.running.unzip();
        let serves =
            summary.is_some_and(|summary| matches!(summary.phase, Phase::Running | Phase::Standby));
        let (reason, message) = readiness(facts, serves);
        let revision = summary.and_then(|summary| summary.revision.clone());
        let serving = match &revision {
            Some(revision) if serves => ("Serving", format!("{revision} serves")),
            _ => (reason, "no revision serves".into()),
        };
        let mut conditions = vec![
            ("Ready", reason == "Serving", reason, message.clone()),
            ("Serving", serves, serving.0, serving.1),
        ];
        // Flux reads these two, which exist only while they are true.
        match reason {
            "Serving" => {}
            "InvalidSpec" | "Held" | "RolledBack" => {
                conditions.push(("Stalled", true, reason, message))
            }
            _ => conditions.push(("Reconciling", true, reason, message)),
        }
        let condition = |(type_, is_true, reason, message): (&str, bool, &str, String)| {
            let status = if is_true { "True" } else { "False" };
            let unchanged = self
                .condition(type_)
                .filter(|earlier| earlier.status == status);
            Condition {
                type_: type_.into(),
                status: status.into(),
                reason: reason.into(),
                message: truncate(&message, MAX_MESSAGE_BYTES).into(),
                observed_generation: facts.generation,
                last_transition_time: unchanged
                    .map_or(facts.now, |earlier| &earlier.last_transition_time)
                    .into(),
            }
        };
        let state = match (summary.map(|summary| summary.phase), reason) {
            _ if serves && config.is_some_and(|config| config.paused) => "Paused",
            (Some(Phase::Running | Phase::Standby), "Serving" | "Progressing") => "Running",
            (Some(Phase::Running | Phase::Standby), reason) => reason,
            (Some(Phase::Waiting), _) => "Waiting",
            (Some(Phase::Failed) | None, _) => "Failed",
        };
        let held = summary.and_then(|summary| summary.held.as_ref()).and_then(|verdict| {
            let hold = verdict.hold.as_ref()?;
            Some(json!({"revision": verdict.digest, "message": hold.message, "summary": hold.sample.examples(), "time": hold.time}))
        });
        let last_rollback = summary.and_then(|summary| summary.last_rollback.as_ref()).map(|rollback| {
            let reason = &rollback.reason;
            json!({"revision": rollback.digest, "cause": reason.cause, "message": reason.message, "time": reason.time})
        });
        Self {
            observed_generation: facts.generation,
            state: state.into(),
            revision,
            signer: summary.and_then(|summary| summary.signer.clone()),
            probation: summary.is_some_and(|summary| summary.is_on_probation),
            failing_checks: summary
                .map(|summary| summary.failing_checks.clone())
                .unwrap_or_default(),
            held,
            // An approval takes the rollback out of the record.
            last_rollback: last_rollback.or(self.last_rollback.clone()),
            rights: Rights {
                requested: lines(
                    summary
                        .and_then(|summary| summary.requested.as_deref())
                        .unwrap_or_default(),
                ),
                granted: lines(
                    config
                        .and_then(|config| config.grants.as_deref())
                        .unwrap_or_default(),
                ),
            },
            conditions: conditions.into_iter().map(condition).collect(),
            ..self.clone()
        }
    }

    fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == type_)
    }

    /// Whether the two differ in more than their counts of failing keys.
    pub(super) fn differs_beyond_counts(&self, other: &Self) -> bool {
        let uncounted = |status: &Self| Self {
            failing_keys: 0,
            failing_keys_by_replica: BTreeMap::new(),
            ..status.clone()
        };
        uncounted(self) != uncounted(other)
    }

    pub(super) fn events_since(&self, earlier: &Self) -> Vec<Event> {
        let mut events = Vec::new();
        for (annotation, request) in &self.requests {
            if request.done && earlier.requests.get(annotation) != Some(request) {
                events.push(Event::normal(
                    "Requested",
                    format!("{annotation}: {}", request.message),
                ));
            }
        }
        match (&earlier.revision, &self.revision) {
            (None, Some(new)) => events.push(Event::normal("Started", format!("{new} serves"))),
            (Some(old), Some(new)) if old != new => {
                events.push(Event::normal("Swapped", format!("from {old} to {new}")))
            }
            _ => {}
        }
        let problem = |status: &Self| {
            let ready = status.condition("Ready").filter(|ready| {
                !matches!(&*ready.reason, "Serving" | "Progressing" | "ShadowRun")
            })?;
            Some((ready.reason.clone(), ready.message.clone()))
        };
        if let Some((reason, mut message)) =
            problem(self).filter(|new| Some(new) != problem(earlier).as_ref())
        {
            if let Some(examples) = self
                .held
                .as_ref()
                .and_then(|held| held["summary"].as_str())
                .filter(|examples| !examples.is_empty())
            {
                message += &format!("; for example: {examples}");
            }
            events.push(Event::warning(reason, message));
        }
        events
    }
}

/// The reason and the message of the condition `Ready`.
fn readiness(facts: &Facts, serves: bool) -> (&'static str, String) {
    let (config, summary) = match (facts.refusal, facts.running) {
        (None, Some(running)) => running,
        (refusal, _) => return ("InvalidSpec", refusal.unwrap_or_default().into()),
    };
    let reason = match summary {
        _ if serves && summary.serves_wanted && summary.is_registered => "Serving",
        Summary {
            awaits_approval: true,
            held: Some(_),
            ..
        } => "Held",
        Summary {
            awaits_approval: true,
            ..
        } => "RolledBack",
        Summary {
            has_failed: true, ..
        }
        | Summary {
            phase: Phase::Failed,
            ..
        } => "Refused",
        Summary {
            is_in_shadow_run: true,
            ..
        } => "ShadowRun",
        _ => "Progressing",
    };
    if let Some(problem) = facts.missing_secret.clone().filter(|_| reason == "Serving") {
        return ("SecretMissing", problem);
    }
    let plain = match reason {
        "Serving" => "the wanted revision serves",
        "ShadowRun" => "the wanted revision is in its shadow run",
        _ => "the wanted revision is being loaded",
    };
    // A tenant cannot run that command.
    let command = format!("`host approve {} ", config.name);
    let error = summary
        .error
        .as_ref()
        .map(|error| error.replace(&command, &format!("the annotation `{APPROVE}: ")));
    (reason, error.unwrap_or(plain.into()))
}
