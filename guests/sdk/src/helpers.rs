//! Common writes. Those that change an object fail if the object has changed since it was read.

use serde_json::{Map, Value, json};

use crate::{
    Action, Api, Context, Error, Object, ObjectExt, Patch, Propagation, Result, ResultExt, Typed,
    api::Operation,
    bindings::davit::controller::client::PatchType,
    json,
    unknown_fields::{Original, replaces_objects_in_list},
};

impl<T: Object> Api<'_, T> {
    /// Runs `edit` on `object`, and patches what changed. Writes nothing if nothing changed.
    /// Returns whether a patch was sent, and updates `object` to the stored state. Needs permission
    /// to patch.
    ///
    /// Fields that `T` does not know are kept, also in the items of a list.
    ///
    /// If the object was changed or recreated since it was read, nothing is written and the error
    /// is marked [requeue](Error::requeue).
    pub fn modify(&self, object: &mut T, edit: impl FnOnce(&mut T)) -> Result<bool> {
        let mut edited = object.clone();
        edit(&mut edited);
        let (old, new) = (json::encode(object)?, json::encode(&edited)?);
        // Most syncs change nothing, and bytes are much quicker to compare than trees.
        if old == new {
            return Ok(false);
        }
        let mut states = [serde_json::from_slice(&old)?, serde_json::from_slice(&new)?];
        let patch_between = |states: &[Value; 2]| {
            let [old, new] = states.clone().map(without_empty_metadata);
            patch_with_preconditions(&old, &new, self.subresource == "status")
        };
        let mut patch = patch_between(&states)?;
        if patch
            .as_ref()
            .is_some_and(|patch| replaces_objects_in_list(&states[0], patch))
        {
            let original = self.original(object).requeue_if_stale()?;
            states.iter_mut().for_each(|state| original.restore(state));
            patch = patch_between(&states)?;
        }
        let Some(patch) = patch else {
            return Ok(false);
        };
        *object = self
            .patch(&object.key(), Patch::Merge(patch))
            .requeue_if_stale()?;
        Ok(true)
    }

    fn original(&self, object: &T) -> Result<Original> {
        if let Some(original) = self.find_original(object)? {
            return Ok(original);
        }
        // The guest may lack permission to get. The dry run of an empty patch returns the object.
        let (uid, version) = (&object.meta().uid, &object.meta().resource_version);
        let patch = json::encode(&json!({"metadata": {"uid": uid, "resourceVersion": version}}))?;
        let operation = Operation::Patch(PatchType::Merge, &patch);
        Original::new::<T>(&self.clone().dry_run().call(operation, &object.key())?)
    }

    /// Like [`Self::modify`], for `status`. Needs
    /// [`writes_status`](crate::Controller::writes_status).
    pub fn modify_status(&self, object: &mut T, edit: impl FnOnce(&mut T)) -> Result<bool> {
        self.clone().subresource::<T>("status").modify(object, edit)
    }

    /// Adds the finalizer `name`, with no prefix, through [`Self::modify`].
    pub fn add_finalizer(&self, object: &mut T, name: &str) -> Result<bool> {
        if has_finalizer(object, name) {
            return Ok(false);
        }
        self.modify(object, |object| {
            object
                .meta_mut()
                .finalizers
                .get_or_insert_default()
                .push(name.into())
        })
    }

    /// Removes the finalizer `name` through [`Self::modify`]. Succeeds if the object no longer
    /// exists.
    pub fn remove_finalizer(&self, object: &mut T, name: &str) -> Result<bool> {
        let remove = |object: &mut T| {
            object
                .meta_mut()
                .finalizers
                .iter_mut()
                .for_each(|all| all.retain(|finalizer| finalizer != name))
        };
        Ok(self.modify(object, remove).optional()?.unwrap_or(false))
    }

    /// If the object is not being deleted, adds the finalizer `name` and runs `apply`. If the
    /// object is being deleted, runs `cleanup`, and removes the finalizer when `cleanup` succeeds.
    /// Either function may run more than once.
    pub fn with_finalizer(
        &self,
        name: &str,
        mut object: T,
        apply: impl FnOnce(T) -> Result<Action>,
        cleanup: impl FnOnce(&T) -> Result<()>,
    ) -> Result<Action> {
        if !object.is_deleting() {
            self.add_finalizer(&mut object, name)?;
            return apply(object);
        }
        if has_finalizer(&object, name) {
            cleanup(&object)?;
            self.remove_finalizer(&mut object, name)?;
        }
        Ok(Action::Done)
    }
}

fn delete_as_read<T: Object>(api: Api<T>, object: &T) -> Result<()> {
    let (Some(uid), Some(version)) = (&object.meta().uid, &object.meta().resource_version) else {
        return Err(Error::new(format!(
            "{} was never read; `api().delete(key)` deletes by name",
            object.key()
        )));
    };
    api.uid(uid)
        .resource_version(version)
        .delete(&object.key())
        .optional()
        .requeue_if_stale()
        .map(drop)
}

fn has_finalizer(object: &impl Object, name: &str) -> bool {
    object
        .meta()
        .finalizers
        .iter()
        .flatten()
        .any(|finalizer| finalizer == name)
}

/// `labels_mut` and similar methods leave empty collections behind. The server drops those, so they
/// must not count as a change.
fn without_empty_metadata(mut object: Value) -> Value {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|_, value| {
            !value.as_object().is_some_and(Map::is_empty)
                && !value.as_array().is_some_and(Vec::is_empty)
        });
    }
    object
}

fn patch_with_preconditions(old: &Value, new: &Value, status_only: bool) -> Result<Option<Value>> {
    let Some(Value::Object(mut patch)) = json::diff(old, new) else {
        return Ok(None);
    };
    patch.retain(|field, _| !status_only || field == "status");
    if patch.is_empty() {
        return Ok(None);
    }
    let mut patch = Value::Object(patch);
    // The UID alone is not enough: a custom resource's status endpoint ignores it in a patch.
    for field in ["uid", "resourceVersion"] {
        let Some(value) = old["metadata"].get(field) else {
            return Err(Error::new(format!(
                "{} has no {field}; read it before changing it",
                json::key_of(old)
            )));
        };
        patch["metadata"][field] = value.clone();
    }
    Ok(Some(patch))
}

impl Context<'_> {
    /// See [`Api::create`].
    pub fn create<T: Typed>(&self, object: &T) -> Result<T> {
        self.api().create(object)
    }

    /// See [`Api::update`].
    pub fn update<T: Typed>(&self, object: &T) -> Result<T> {
        self.api().update(object)
    }

    /// See [`Api::apply`].
    pub fn apply<T: Typed>(&self, manager: &str, object: &T) -> Result<T> {
        self.api().apply(manager, object)
    }

    /// Deletes the object, provided that its UID and version are still those that were read.
    /// Otherwise the error is marked [requeue](Error::requeue). Succeeds if the object no longer
    /// exists.
    pub fn delete<T: Typed>(&self, object: &T) -> Result<()> {
        delete_as_read(self.api(), object)
    }

    /// Like [`Self::delete`], with a policy for the object's dependents. Without one, a Job's pods
    /// are left behind.
    pub fn delete_with<T: Typed>(&self, object: &T, policy: Propagation) -> Result<()> {
        delete_as_read(self.api().propagation(policy), object)
    }

    /// See [`Api::modify`].
    pub fn modify<T: Typed>(&self, object: &mut T, edit: impl FnOnce(&mut T)) -> Result<bool> {
        self.api().modify(object, edit)
    }

    /// See [`Api::modify_status`].
    pub fn modify_status<T: Typed>(
        &self,
        object: &mut T,
        edit: impl FnOnce(&mut T),
    ) -> Result<bool> {
        self.api().modify_status(object, edit)
    }

    /// See [`Api::add_finalizer`].
    pub fn add_finalizer<T: Typed>(&self, object: &mut T, name: &str) -> Result<bool> {
        self.api().add_finalizer(object, name)
    }

    /// See [`Api::remove_finalizer`].
    pub fn remove_finalizer<T: Typed>(&self, object: &mut T, name: &str) -> Result<bool> {
        self.api().remove_finalizer(object, name)
    }

    /// See [`Api::with_finalizer`].
    pub fn with_finalizer<T: Typed>(
        &self,
        name: &str,
        object: T,
        apply: impl FnOnce(T) -> Result<Action>,
        cleanup: impl FnOnce(&T) -> Result<()>,
    ) -> Result<Action> {
        self.api().with_finalizer(name, object, apply, cleanup)
    }
}
