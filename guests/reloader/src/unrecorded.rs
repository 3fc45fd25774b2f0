//! Decides for a workload without a record, which is either new or was replaced by a deploy tool.
//!
//! A replace erases all that the reloader wrote, and cancels a roll in progress. What remains is
//! the time at which the API server saw the content change.

use davit_guest::{
    jiff::{SignedDuration, Timestamp},
    prelude::*,
};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use crate::{
    uses::{Source, Use},
    workload::Workload,
};

/// Older edits are ignored, so that installing the reloader does not roll every old workload.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
/// `kubectl rollout restart` sets this on the pod template.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

/// Whether the workload's pods may have started before the last edit of `used`.
pub(crate) fn may_be_outdated(cx: &Context, workload: &impl Workload, used: &Use) -> Result<bool> {
    if !workload.may_have_been_replaced() {
        return Ok(false);
    }
    let key = Key::new(workload.key().namespace, used.name);
    let metadata = match used.source {
        Source::ConfigMap => live_metadata::<ConfigMap>(cx, &key)?,
        Source::Secret => live_metadata::<Secret>(cx, &key)?,
    };
    let Some(edited) = edited_at(&metadata, used) else {
        return Ok(false);
    };
    let rolls = [
        workload.reloaded_at(),
        workload.template_annotation(RESTARTED_AT),
    ];
    let rolled = rolls
        .into_iter()
        .filter_map(|time| time?.parse().ok())
        .max();
    let started = created_at(workload.meta()).max(rolled);
    if workload.is_rolling() {
        // The pods are being replaced anyway, so an edit within the same second counts too.
        return Ok(Some(edited) >= started);
    }
    // No container starts before an object that it requires exists.
    let started = started.max(created_at(&metadata).filter(|_| !used.optional));
    Ok(Some(edited) > started && cx.now().duration_since(edited) < RECENT)
}

/// Asks the API server, because the cache has no `managedFields`. Lists, because the watch needs
/// that permission anyway.
fn live_metadata<T: Typed>(cx: &Context, key: &Key) -> Result<ObjectMeta> {
    let api = cx
        .api_of::<Metadata<T>>(Kind::of::<T>())
        .within(&key.namespace);
    let mut found = api
        .fields(format_args!("metadata.name={}", key.name))
        .list();
    let object = found.next().transpose()?;
    Ok(object.map(|object| object.metadata).unwrap_or_default())
}

fn created_at(metadata: &ObjectMeta) -> Option<Timestamp> {
    metadata.creation_timestamp.as_ref().map(|time| time.0)
}

/// The last write by any of the managers of the used content.
fn edited_at(metadata: &ObjectMeta, used: &Use) -> Option<Timestamp> {
    let managers = metadata.managed_fields.iter().flatten();
    managers
        .filter_map(|manager| {
            let fields = &manager.fields_v1.as_ref()?.0;
            let manages = |map: &str| match used.key {
                Some(key) => fields[map].get(format!("f:{key}")).is_some(),
                None => fields.get(map).is_some(),
            };
            let maps = ["f:data", "f:binaryData", "f:stringData"];
            let time = manager.time.as_ref()?.0;
            maps.into_iter().any(manages).then_some(time)
        })
        .max()
}
