//! Copies annotated ConfigMaps and Secrets into other namespaces.
//!
//! Syncing a source creates and repairs its copies. Syncing a copy deletes the copy if its source
//! no longer lists that namespace, even if the source was deleted while the host was down. Both are
//! queued again when an object that they read changes.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use davit_guest::prelude::*;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};

/// On a source: namespaces, separated by commas.
const REPLICATE_TO: &str = "davit.example/replicate-to";
/// On a copy: its source, as `namespace/name`.
const REPLICATED_FROM: &str = "davit.example/replicated-from";

davit_guest::export!(setup);

fn setup(_: &Setup) -> Result<Component> {
    Ok(Component::new()
        .controller(controller::<ConfigMap>())
        .controller(controller::<Secret>()))
}

fn controller<T: Content>() -> Controller {
    Controller::for_each(&T::plural(&()), Watch::<T>::all(), sync)
        .reads::<T>()
        .reads::<Metadata<Namespace>>()
        .may::<T>([Verb::Create, Verb::Update, Verb::Delete])
        .workers(4)
}

fn sync<T: Content>(cx: &Context, object: T) -> Result<Action> {
    match source_of(&object) {
        Some(source) => delete_if_unwanted(cx, &object, &source)?,
        None => copy_to_targets(cx, &object)?,
    }
    Ok(Action::Done)
}

/// Returns the key of the source, if `object` is a copy.
fn source_of(object: &impl Resource) -> Option<Key> {
    let (namespace, name) = object.annotation(REPLICATED_FROM)?.split_once('/')?;
    let own = object.key();
    (name == own.name && namespace != own.namespace && is_namespace_name(namespace))
        .then(|| Key::new(namespace, name))
}

/// The namespaces to copy into. A copy has no targets, so that copies are never copied further.
fn targets(source: &impl Resource) -> BTreeSet<&str> {
    let listed = source
        .annotation(REPLICATE_TO)
        .filter(|_| source_of(source).is_none())
        .unwrap_or_default();
    let own = source.meta().namespace.as_deref();
    listed
        .split(',')
        .map(str::trim)
        .filter(|target| !target.is_empty() && Some(*target) != own)
        .collect()
}

fn is_namespace_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len())
        && text.chars().all(allowed)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

/// Deletes a copy whose source is gone, or no longer lists the namespace of the copy.
fn delete_if_unwanted<T: Content>(cx: &Context, copy: &T, source: &Key) -> Result<()> {
    let wanted = cx
        .get::<T>(source)?
        .is_some_and(|source| targets(&source).contains(copy.key().namespace.as_str()));
    if !wanted && !copy.is_deleting() {
        cx.delete(copy)?;
        info!(source:% = source; "deleted a copy that is no longer wanted");
    }
    Ok(())
}

/// Tries every target, even after one has failed.
fn copy_to_targets<T: Content>(cx: &Context, source: &T) -> Result<()> {
    let (mut written, mut failures) = (vec![], vec![]);
    for namespace in targets(source) {
        match replicate(cx, source, namespace).requeue_if_stale() {
            Ok(true) => written.push(namespace),
            Ok(false) => {}
            Err(error) => failures.push(error.context(format_args!("copying to {namespace}"))),
        }
    }
    if !written.is_empty() {
        cx.normal(
            source,
            "Replicated",
            format_args!("Copied to {}", written.join(", ")),
        );
    }
    // Prefer to report a real failure over a write conflict.
    let count = failures.len();
    match failures.into_iter().min_by_key(Error::is_requeue) {
        None => Ok(()),
        Some(error) => Err(error.context(format_args!("{count} of the targets failed"))),
    }
}

/// Creates or repairs the copy in `namespace`. Returns whether anything was written.
fn replicate<T: Content>(cx: &Context, source: &T, namespace: &str) -> Result<bool> {
    if !is_namespace_name(namespace) {
        cx.warning(
            source,
            "InvalidTarget",
            format_args!("{namespace:?} in {REPLICATE_TO} is not a namespace's name"),
        );
        return Ok(false);
    }
    if cx
        .get::<Metadata<Namespace>>(&Key::cluster(namespace))?
        .is_none_or(|namespace| namespace.is_deleting())
    {
        return Ok(false);
    }
    let (from, to) = (source.key(), Key::new(namespace, source.name_any()));
    if let Some(existing) = cx.get::<T>(&to)? {
        if source_of(&existing).as_ref() != Some(&from) {
            let message = format!("{to} is not a copy of {from}, so it is left alone");
            cx.warning(source, "NotACopy", &message);
            cx.warning(&existing, "NotACopy", &message);
            return Ok(false);
        }
        let repaired = existing.clone().with_content_of(source);
        if repaired == existing || existing.is_deleting() {
            return Ok(false);
        }
        if existing.can_become(source) {
            return cx.update(&repaired).map(|_| true);
        }
        cx.delete(&existing)?;
    }
    let mut copy = T::default().with_content_of(source);
    *copy.meta_mut() = to.metadata();
    copy.annotations_mut()
        .insert(REPLICATED_FROM.into(), from.to_string());
    cx.create(&copy).map(|_| true)
}

/// What differs between ConfigMaps and Secrets.
trait Content: Typed + Default + PartialEq {
    /// Returns the content of `source` with the metadata of `self`.
    fn with_content_of(self, source: &Self) -> Self;

    /// Whether the API server would accept an update to the content of `source`.
    fn can_become(&self, source: &Self) -> bool;
}

impl Content for ConfigMap {
    fn with_content_of(self, source: &Self) -> Self {
        Self {
            metadata: self.metadata,
            ..source.clone()
        }
    }

    fn can_become(&self, _: &Self) -> bool {
        self.immutable != Some(true)
    }
}

impl Content for Secret {
    fn with_content_of(self, source: &Self) -> Self {
        Self {
            metadata: self.metadata,
            ..source.clone()
        }
    }

    fn can_become(&self, source: &Self) -> bool {
        self.immutable != Some(true) && self.type_ == source.type_
    }
}
