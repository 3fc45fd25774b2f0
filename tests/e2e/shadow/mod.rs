//! `host diff`, shadow runs, the record of writes, and replay.

mod audit;
mod diff;
mod history;
mod holds;
mod recordings;

use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Answer, Host, Scenario, args, eventually};

pub(crate) fn replay(file: &Path, component: &Path) -> Answer {
    Answer::of("replay", args![file, "--component", component])
}

/// Gives `exercise` an order with these steps.
async fn order(scenario: &Scenario, name: &str, steps: Value, end: Option<&str>) {
    let mut data = json!({"steps": steps.to_string()});
    if let Some(end) = end {
        data["end"] = end.into();
    }
    let order = json!({"metadata": {"name": name, "labels": {"order": "main"}}, "data": data});
    scenario.objects("v1", "configmaps").create(order).await;
}

/// A step of `exercise`.
fn call(verb: &str, name: &str, body: Value) -> Value {
    json!({"call": {"verb": verb, "name": name, "body": body}})
}

/// Each change as `VERB KIND NAME`.
fn listed(changes: &Value) -> Vec<String> {
    let text = |change: &Value| {
        ["verb", "kind", "name"]
            .map(|field| change[field].as_str().unwrap())
            .join(" ")
    };
    changes.as_array().unwrap().iter().map(text).collect()
}

/// Waits until `revision` is held, and returns the component's status.
async fn wait_for_hold(host: &Host, component: &str, revision: &str) -> Value {
    eventually(&format!("{revision} to be held"), async || {
        let status = host.component(component).await;
        let is_held =
            status["held"]["revision"] == revision && status["history"][0]["outcome"] == "held";
        if is_held { Ok(status) } else { Err(status) }
    })
    .await
}

async fn status_text(host: &Host, flags: &[&str]) -> String {
    let address = host.address("metrics").await.to_string();
    Answer::of("status", [&[address.as_str()], flags].concat()).success()
}
