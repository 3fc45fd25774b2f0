//! Probation, rollbacks, and the record that makes them last.

mod evidence;
mod namespaces;
mod overrule;
mod record;
mod together;
mod verdicts;

use std::{ffi::OsString, fs, os::unix::fs::DirBuilderExt, path::PathBuf};

use serde_json::{Value, json};

use crate::support::{Host, Scenario, another_build, args, built, eventually, guest, revision};

const CONTROLLER: (&str, &str) = ("controller", "misbehave/main");

/// The revision of `misbehave` as it is built.
pub(crate) fn first_revision() -> String {
    revision(&fs::read(guest("misbehave")).unwrap())
}

/// The revision that [`push`] makes with this tag.
pub(crate) fn tagged(tag: &str) -> String {
    revision(&another_build("misbehave", tag))
}

pub(crate) fn push(scenario: &Scenario, tag: &str) -> String {
    scenario.put("misbehave.wasm", another_build("misbehave", tag));
    tagged(tag)
}

/// A new cache folder, as a new pod has. Only compiled code is shared with the other tests.
pub(crate) fn own_cache(scenario: &Scenario, name: &str) -> PathBuf {
    let (cache, compiled) = (
        scenario.path(name),
        built("tmp").join("cache/davit/compiled"),
    );
    if !cache.exists() {
        let mut private = fs::DirBuilder::new();
        private.recursive(true).mode(0o700);
        private.create(&compiled).unwrap();
        private.create(&cache).unwrap();
        std::os::unix::fs::symlink(compiled, cache.join("compiled")).unwrap();
    }
    cache
}

/// Starts a host on `component` with a cache folder of this name.
pub(crate) fn start_with_cache(
    scenario: &Scenario,
    component: &Value,
    cache: &str,
    flags: &[&str],
) -> Host {
    let flags = flags.iter().map(OsString::from);
    let flags = flags.chain(args!["--cache-dir", own_cache(scenario, cache)]);
    scenario.host(std::slice::from_ref(component), flags)
}

/// Waits for a rollback, and returns the component's status.
pub(crate) async fn wait_for_rollback(host: &Host) -> Value {
    eventually("a rollback", async || {
        let status = host.component("misbehave").await;
        // The history may show the switch a moment before `revision` does.
        let latest = &status["history"][0];
        match latest["outcome"] == "rolledBack" && latest["to"] == status["revision"] {
            true => Ok(status),
            false => Err(status),
        }
    })
    .await
}

/// Waits until the host has no key queued or in a sync, and has synced at least one.
pub(crate) async fn wait_until_idle(host: &Host) {
    eventually("the syncs to end", async || {
        let status = host.status().await;
        let is_idle = |controller: &Value| {
            controller["queueDepth"] == 0
                && controller["awaitingOwnWrites"] == 0
                && controller["inFlight"] == json!([])
        };
        let synced = host.metric("controller_runtime_reconcile_total", &[]).await > Some(0.0);
        synced
            && status["controllers"]
                .as_array()
                .unwrap()
                .iter()
                .all(is_idle)
    })
    .await;
}

/// A host whose first revision, `good`, has synced `object`. That object makes the revision `bad`
/// do `what`.
struct Rollout {
    scenario: Scenario,
    host: Host,
    good: String,
    bad: String,
}

impl Rollout {
    async fn start(scenario: Scenario, what: &str, flags: &[&str]) -> Self {
        Self::configured(scenario, what, json!({}), flags).await
    }

    /// `settings` are added to the component's entry.
    async fn configured(scenario: Scenario, what: &str, settings: Value, flags: &[&str]) -> Self {
        let (good, bad) = (first_revision(), tagged("b"));
        scenario
            .tell("object", json!({"do": what, "only": bad}))
            .await;
        let mut component = scenario.component("misbehave");
        let entry = component.as_object_mut().unwrap();
        entry.extend(settings.as_object().unwrap().clone());
        let host = start_with_cache(&scenario, &component, "cache", flags);
        scenario.wait_synced_by("object", &good).await;
        wait_until_idle(&host).await;
        Self {
            scenario,
            host,
            good,
            bad,
        }
    }

    fn put(&self, tag: &str) -> String {
        push(&self.scenario, tag)
    }

    async fn changes(&self, outcome: &str) -> Option<f64> {
        let labels = [("component", "misbehave"), ("outcome", outcome)];
        self.host
            .metric("davit_revision_changes_total", &labels)
            .await
    }

    async fn rolled_back(&self) -> Value {
        wait_for_rollback(&self.host).await
    }

    /// Waits until what probation waits for holds `text`, and returns all of it.
    async fn waits_for(&self, text: &str) -> Value {
        eventually(&format!("probation to wait for {text}"), async || {
            let status = self.host.component("misbehave").await;
            let waits_for = &status["probationWaitsFor"];
            match waits_for["summary"]
                .as_str()
                .is_some_and(|all| all.contains(text))
            {
                true => Ok(waits_for.clone()),
                false => Err(status),
            }
        })
        .await
    }
}
