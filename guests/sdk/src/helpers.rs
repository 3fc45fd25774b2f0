//! The writes that every operator makes, each tied to the very object that was read.

use serde_json::{Map, Value};

use crate::{
    Action, Api, Context, Error, Object, ObjectExt, Patch, Result, ResultExt, Typed, json,
};

impl<T: Object> Api<'_, T> {
    /// Writes what `edit` changes, and nothing if it changes nothing. Returns whether it wrote, and leaves the stored
    /// state in `object`. It needs permission to patch.
    ///
    /// If the object has changed or was made anew since it was read, nothing lands and the error is a
    /// [requeue](Error::requeue).
    pub fn modify(&self, object: &mut T, edit: impl FnOnce(&mut T)) -> Result<bool> {
        let mut edited = object.clone();
        edit(&mut edited);
        let [old, new] = [json::tree(object)?, json::tree(&edited)?].map(without_empty_metadata);
        let Some(patch) = tied_patch(&old, &new, self.subresource == "status")? else {
            return Ok(false);
        };
        *object = self
            .patch(&object.key(), Patch::Merge(patch))
            .requeue_if_stale()?;
        Ok(true)
    }

    /// As [`Self::modify`], for `status`. It needs [`writes_status`](crate::Controller::writes_status).
    pub fn modify_status(&self, object: &mut T, edit: impl FnOnce(&mut T)) -> Result<bool> {
        self.clone().subresource::<T>("status").modify(object, edit)
    }

    /// Adds the finalizer `name`, verbatim, as [`Self::modify`] does.
    pub fn add_finalizer(&self, object: &mut T, name: &str) -> Result<bool> {
        if has_finalizer(object, name) {
            return Ok(false);
        }
        self.modify(object, |it| {
            it.meta_mut()
                .finalizers
                .get_or_insert_default()
                .push(name.into())
        })
    }

    /// Removes the finalizer `name`, as [`Self::modify`] does. An object that is gone is no error.
    pub fn remove_finalizer(&self, object: &mut T, name: &str) -> Result<bool> {
        let remove = |it: &mut T| {
            it.meta_mut()
                .finalizers
                .iter_mut()
                .for_each(|all| all.retain(|it| it != name))
        };
        Ok(self.modify(object, remove).optional()?.unwrap_or(false))
    }

    /// Runs `apply` on a living object, once it carries the finalizer `name`. On a deleted one it runs `cleanup`, and
    /// removes the finalizer if that succeeds. Either may run more than once.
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

fn has_finalizer(object: &impl Object, name: &str) -> bool {
    object
        .meta()
        .finalizers
        .iter()
        .flatten()
        .any(|it| it == name)
}

/// `labels_mut` and its kin leave empty collections behind, which the server drops: they are no change.
fn without_empty_metadata(mut object: Value) -> Value {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|_, it| {
            !it.as_object().is_some_and(Map::is_empty) && !it.as_array().is_some_and(Vec::is_empty)
        });
    }
    object
}

fn tied_patch(old: &Value, new: &Value, status_only: bool) -> Result<Option<Value>> {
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

    /// Deletes the object as it was read: its UID and version are preconditions, and if they fail the error is a
    /// [requeue](Error::requeue). An object that is gone is no error.
    pub fn delete<T: Typed>(&self, object: &T) -> Result<()> {
        let (Some(uid), Some(version)) = (&object.meta().uid, &object.meta().resource_version)
        else {
            return Err(Error::new(format!(
                "{} was never read; `api().delete(key)` deletes by name",
                object.key()
            )));
        };
        self.api::<T>()
            .uid(uid)
            .resource_version(version)
            .delete(&object.key())
            .optional()
            .requeue_if_stale()
            .map(drop)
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
