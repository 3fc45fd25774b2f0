//! Owner references.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::Value;

use crate::{Error, ObjectExt, Result, Typed};

/// As in controller-runtime, an owner is known by its group, kind and name.
pub(crate) fn set_controller(child: &mut impl Resource, owner: &impl Typed) -> Result<()> {
    let (key, owner_key) = (child.key(), owner.key());
    let Some(mut reference) = owner.controller_owner_ref(&()) else {
        return Err(Error::new(format!(
            "{owner_key} has no UID; only a stored object can be an owner"
        )));
    };
    if !owner_key.namespace.is_empty() && owner_key.namespace != key.namespace {
        return Err(Error::new(format!(
            "{owner_key} cannot own {key}, which is outside its namespace"
        )));
    }
    if let Some(other) = child.controller_ref()
        && !is_same_owner(other, &reference)
    {
        return Err(Error::new(format!(
            "{key} is already controlled by the {} {}",
            other.kind, other.name
        )));
    }
    reference.block_owner_deletion = Some(true);
    let references = child.owner_references_mut();
    match references
        .iter_mut()
        .find(|known| is_same_owner(known, &reference))
    {
        Some(known) => *known = reference,
        None => references.push(reference),
    }
    Ok(())
}

fn is_same_owner(one: &OwnerReference, other: &OwnerReference) -> bool {
    let [group, other_group] =
        [one, other].map(|owner| owner.api_version.split_once('/').map(|(group, _)| group));
    one.uid == other.uid || (group, &one.kind, &one.name) == (other_group, &other.kind, &other.name)
}

/// Whether `error` may be the admission plugin `OwnerReferencesPermissionEnforcement` refusing
/// `blockOwnerDeletion`. Adding the field to an existing reference also needs the right to delete.
pub(crate) fn forbids_blocking(error: &Error) -> bool {
    let message = error.to_string();
    error.code() == Some(403)
        && (message.contains("cannot set blockOwnerDeletion")
            || message.contains("cannot set an ownerRef"))
}

/// Removes `blockOwnerDeletion` from the controlling owner in an object or a merge patch. Returns
/// `None` if the field is not set.
pub(crate) fn without_blocking(body: &[u8]) -> Option<Vec<u8>> {
    let mut body: Value = serde_json::from_slice(body).ok()?;
    let references = body.pointer_mut("/metadata/ownerReferences")?;
    let controller = references
        .as_array_mut()?
        .iter_mut()
        .find(|reference| reference["controller"] == true)?;
    let was_blocking = controller.as_object_mut()?.remove("blockOwnerDeletion")? == true;
    was_blocking.then(|| body.to_string().into_bytes())
}
