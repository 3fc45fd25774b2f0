//! Rolls a Deployment or StatefulSet when the content of a ConfigMap or Secret that it uses
//! changes.
//!
//! The fingerprints of what a workload uses are recorded on the workload, outside its pod template.
//! A sync rolls the workload only if the record and the content differ, so a restart or a swap
//! rolls nothing.

mod content;
#[cfg(test)]
mod tests;
mod uses;

use std::collections::BTreeMap;

use davit_guest::prelude::*;
use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, PodTemplateSpec, Secret},
};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use self::{content::Content, uses::Use};

const OPTED_IN: &str = "davit.example/reload=true";
/// On a workload: a JSON map from each use to its fingerprint.
const SEEN: &str = "davit.example/reloader-seen";
/// On a workload, as a label: a checksum of [`SEEN`]. `kubectl rollout undo` restores old
/// annotations but no labels.
const SEEN_CHECKSUM: &str = "davit.example/reloader-checksum";
/// On a pod template: changing it rolls the pods.
const RELOADED_AT: &str = "davit.example/reloaded-at";
const BY_USED_OBJECT: &str = "uses";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Config {
    /// The name of one of the operator's `secrets`.
    hash_key_secret: Option<String>,
}

davit_guest::export!(setup);

fn setup(cx: &Setup) -> Result<Component> {
    let config: Config = cx.config()?;
    Ok(Component::new()
        .controller(controller::<Deployment>(config.clone()))
        .controller(controller::<StatefulSet>(config)))
}

fn controller<W: Workload>(config: Config) -> Controller {
    let objects = |workload: &W| {
        workload
            .uses()
            .iter()
            .map(|used| used.source.object(used.name))
            .collect()
    };
    let workloads = Watch::all().labels(OPTED_IN).index(BY_USED_OBJECT, objects);
    Controller::for_each(&W::plural(&()), workloads, move |cx, workload| {
        sync(cx, workload, &config)
    })
    .watch(Watch::all().filter(users::<W, ConfigMap>))
    .watch(Watch::all().filter(users::<W, Secret>))
    .may::<W>([Verb::Patch])
    .workers(2)
}

/// Returns the workloads that use the changed object. Deletions and changes to metadata are
/// ignored.
fn users<W: Workload, C: Content>(cx: &Context, change: Change<C>) -> Result<Vec<Key>> {
    let object = match &change {
        Change::Updated(old, new) if old.entries() == new.entries() => return Ok(vec![]),
        Change::Deleted(_) => return Ok(vec![]),
        _ => change.object().key(),
    };
    let users = cx
        .cache::<Metadata<W>>()
        .within(&object.namespace)
        .index(BY_USED_OBJECT, C::SOURCE.object(&object.name));
    users.list()?.map(|workload| Ok(workload?.key())).collect()
}

fn sync(cx: &Context, mut workload: impl Workload, config: &Config) -> Result<Action> {
    if workload.is_deleting() {
        return Ok(Action::Done);
    }
    let hash_key = config
        .hash_key_secret
        .as_ref()
        .map(|name| cx.secret(name))
        .transpose()?;
    if hash_key.as_ref().is_some_and(|key| key.len() < 16) {
        return Err(Error::new(
            "the secret that `hashKeySecret` names must hold at least 16 random bytes",
        ));
    }
    // Ignore a record that is damaged, or was restored by `kubectl rollout undo`. A new record is
    // then written, and nothing rolls.
    let is_current = |record: &&str| {
        workload
            .labels()
            .get(SEEN_CHECKSUM)
            .is_none_or(|label| *label == checksum(record))
    };
    let record = workload
        .annotation(SEEN)
        .filter(is_current)
        .and_then(|record| serde_json::from_str(record).ok());
    let before: BTreeMap<String, String> = record.unwrap_or_default();

    let (mut seen, mut changed) = (BTreeMap::new(), vec![]);
    for used in workload.uses() {
        let old = before.get(&used.to_string());
        // A deleted object keeps its fingerprint, since new pods could not start without it.
        let new = content::fingerprint(cx, &workload.key(), &used, hash_key.as_deref())?;
        let new = new.or(old.cloned()).unwrap_or(content::ABSENT.into());
        if old.is_some_and(|old| content::has_changed(old, &new)) {
            changed.push(used.to_string());
        }
        seen.insert(used.to_string(), new);
    }

    let record = serde_json::to_string(&seen)?;
    cx.modify(&mut workload, |workload| {
        workload
            .labels_mut()
            .insert(SEEN_CHECKSUM.into(), checksum(&record));
        workload.annotations_mut().insert(SEEN.into(), record);
        if !changed.is_empty() {
            let annotations = workload
                .template_mut()
                .metadata
                .get_or_insert_default()
                .annotations
                .get_or_insert_default();
            annotations.insert(RELOADED_AT.into(), cx.now().to_string());
        }
    })?;
    if !changed.is_empty() {
        cx.normal(
            &workload,
            "Reloaded",
            format_args!("Rolled for a change of {}", changed.join(", ")),
        );
    }
    Ok(Action::Done)
}

fn checksum(record: &str) -> String {
    Sha256::digest(record)
        .iter()
        .take(8)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

trait Workload: Typed {
    fn template(&self) -> Option<&PodTemplateSpec>;

    fn template_mut(&mut self) -> &mut PodTemplateSpec;

    fn uses(&self) -> Vec<Use<'_>> {
        self.template()
            .and_then(|template| template.spec.as_ref())
            .into_iter()
            .flat_map(uses::of)
            .collect()
    }
}

impl Workload for Deployment {
    fn template(&self) -> Option<&PodTemplateSpec> {
        Some(&self.spec.as_ref()?.template)
    }

    fn template_mut(&mut self) -> &mut PodTemplateSpec {
        &mut self.spec.get_or_insert_default().template
    }
}

impl Workload for StatefulSet {
    fn template(&self) -> Option<&PodTemplateSpec> {
        Some(&self.spec.as_ref()?.template)
    }

    fn template_mut(&mut self) -> &mut PodTemplateSpec {
        &mut self.spec.get_or_insert_default().template
    }
}
