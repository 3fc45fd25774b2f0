//! Rolls a Deployment or StatefulSet when the content of a ConfigMap or Secret that it uses
//! changes.
//!
//! The fingerprints of what a workload uses are recorded on the workload, outside its pod template.
//! A sync rolls the workload only if the record and the content differ, so a restart or a swap
//! rolls nothing.

mod content;
#[cfg(test)]
mod tests;
mod unrecorded;
mod uses;
mod workload;

use std::collections::{BTreeMap, BTreeSet};

use davit_guest::prelude::*;
use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, Secret},
};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use self::{content::Content, workload::Workload};

const OPTED_IN: &str = "davit.example/reload=true";
/// On a workload: a JSON map from each use to its fingerprint.
const SEEN: &str = "davit.example/reloader-seen";
/// On a workload, as a label: a checksum of [`SEEN`]. `kubectl rollout undo` restores old
/// annotations but no labels.
const SEEN_CHECKSUM: &str = "davit.example/reloader-checksum";
/// On a pod template: changing it rolls the pods. The workload has a copy, for when a deploy tool
/// replaces only the template.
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
    .may::<ConfigMap>([Verb::List])
    .may::<Secret>([Verb::List])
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
    let record = workload.annotation(SEEN);
    let is_unrecorded = record.is_none();
    let before: Option<BTreeMap<String, String>> = record
        .filter(is_current)
        .and_then(|record| serde_json::from_str(record).ok());

    let (mut seen, mut changed) = (BTreeMap::new(), BTreeSet::new());
    for used in workload.uses() {
        let old = before.as_ref().and_then(|all| all.get(&used.to_string()));
        let new = content::fingerprint(cx, &workload.key(), &used, hash_key.as_deref())?;
        let is_outdated = match (old, &new) {
            (Some(old), Some(new)) => new.outdates(old, &used),
            (None, Some(_)) if is_unrecorded => unrecorded::may_be_outdated(cx, &workload, &used)?,
            _ => false,
        };
        if is_outdated {
            changed.insert(used.to_string());
        }
        let missing = if !used.optional && workload.has_started() {
            content::GONE
        } else {
            content::ABSENT
        };
        // A deleted object keeps its fingerprint, since new pods could not start without it.
        let new = new.map(|new| new.value).or(old.cloned());
        seen.insert(used.to_string(), new.unwrap_or(missing.into()));
    }

    let reloaded_at = if !changed.is_empty() {
        Some(cx.now().to_string())
    } else if before.is_some() && workload.reloaded_at().is_none() {
        // Putting the same time back resumes the roll, and starts no new one.
        workload.annotation(RELOADED_AT).map(String::from)
    } else {
        None
    };
    let record = serde_json::to_string(&seen)?;
    let written = cx.modify(&mut workload, |workload| {
        workload
            .labels_mut()
            .insert(SEEN_CHECKSUM.into(), checksum(&record));
        workload.annotations_mut().insert(SEEN.into(), record);
        if let Some(time) = reloaded_at {
            let template = workload.template_mut().metadata.get_or_insert_default();
            let annotations = template.annotations.get_or_insert_default();
            annotations.insert(RELOADED_AT.into(), time.clone());
            workload.annotations_mut().insert(RELOADED_AT.into(), time);
        } else if workload.reloaded_at().is_none() {
            // An undo restored the copy, which must not come back as a roll.
            workload.annotations_mut().remove(RELOADED_AT);
        }
    });
    if let Err(error) = &written
        && !error.is_requeue()
    {
        cx.warning(&workload, "ReloadFailed", error);
    }
    written?;
    if !changed.is_empty() {
        let changed = Vec::from_iter(changed).join(", ");
        cx.normal(
            &workload,
            "Reloaded",
            format_args!("Rolled for a change of {changed}"),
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
