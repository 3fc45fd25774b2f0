//! Copies annotated ConfigMaps and Secrets into other namespaces.
//!
//! Syncing a source creates and repairs its copies. Syncing a copy deletes the copy if its source
//! no longer lists that namespace, even if the source was deleted while the host was down. Both are
//! queued again when an object that they read changes.
//!
//! A sync has a deadline, so targets that hang could use up all of a source's time. When targets
//! are slow or failing, each gets a key of its own, with its own deadline and backoff.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use davit_guest::prelude::*;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};

/// On a source: namespaces, separated by commas.
const REPLICATE_TO: &str = "davit.example/replicate-to";
/// On a copy: its source, as `namespace/name`.
const REPLICATED_FROM: &str = "davit.example/replicated-from";
/// In the key of one target: `SOURCE_NAMESPACE->TARGET_NAMESPACE/NAME`.
const ARROW: &str = "->";

davit_guest::export!(setup);

fn setup(_: &Setup) -> Result<Component> {
    Ok(Component::new()
        .controller(controller::<ConfigMap>())
        .controller(controller::<Secret>()))
}

fn controller<T: Content>() -> Controller {
    Controller::new(&T::plural(&()), sync::<T>)
        .manages::<T>()
        .reads::<T>()
        .reads::<Metadata<Namespace>>()
        .may::<T>([Verb::Create, Verb::Update, Verb::Delete])
        .workers(4)
}

fn sync<T: Content>(cx: &Context, key: &Key) -> Result<Action> {
    let (namespace, only_target) = match key.namespace.split_once(ARROW) {
        Some((namespace, target)) => (namespace, Some(target)),
        None => (key.namespace.as_str(), None),
    };
    let Some(object) = cx.get::<T>(&Key::new(namespace, &key.name))? else {
        return Ok(Action::Done);
    };
    let (outcome, reason) = match source_of(&object) {
        Some(source) => (delete_if_unwanted(cx, &object, &source), "DeleteFailed"),
        None => (copy_to_targets(cx, &object, only_target), "CopyFailed"),
    };
    // Whoever annotated the object may not be able to read the host's log.
    if let Err(error) = &outcome
        && !error.is_requeue()
    {
        cx.warning(&object, reason, error);
    }
    outcome.map(|()| Action::Done)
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

/// Tries every target, or just `only_target`, even after one has failed.
fn copy_to_targets<T: Content>(cx: &Context, source: &T, only_target: Option<&str>) -> Result<()> {
    let (mut outdated, mut written, mut failures) = (vec![], vec![], vec![]);
    let mut fail = |namespace: &str, error: Error| {
        failures.push(error.context(format_args!("copying to {namespace}")))
    };
    for namespace in targets(source) {
        if only_target.is_none_or(|only| only == namespace) {
            match needs_write(cx, source, namespace) {
                Ok(true) => outdated.push(namespace),
                Ok(false) => {}
                Err(error) => fail(namespace, error),
            }
        }
    }

    let (from, time_at_start) = (source.key(), cx.time_left());
    let is_retry_of_several = outdated.len() > 1 && cx.requeues(&from) > 0;
    for namespace in outdated {
        let own_key = Key::new(format!("{}{ARROW}{namespace}", from.namespace), &from.name);
        let is_slow = cx.time_left() < time_at_start / 4 * 3;
        let needs_own_key = is_slow || is_retry_of_several || cx.requeues(&own_key) > 0;
        let outcome = if needs_own_key && only_target.is_none() {
            cx.enqueue(&own_key)
        } else {
            write_copy(cx, source, namespace).map(|()| written.push(namespace))
        };
        if let Err(error) = outcome.requeue_if_stale() {
            fail(namespace, error);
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

/// Whether `namespace` can take a copy, and its copy is missing or differs.
fn needs_write<T: Content>(cx: &Context, source: &T, namespace: &str) -> Result<bool> {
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
    let Some(existing) = cx.get::<T>(&to)? else {
        return Ok(true);
    };
    if source_of(&existing).as_ref() != Some(&from) {
        let message = format!("{to} is not a copy of {from}, so it is left alone");
        cx.warning(source, "NotACopy", &message);
        cx.warning(&existing, "NotACopy", &message);
        return Ok(false);
    }
    Ok(!existing.is_deleting() && existing.clone().with_content_of(source) != existing)
}

/// Creates or repairs the copy in `namespace`.
fn write_copy<T: Content>(cx: &Context, source: &T, namespace: &str) -> Result<()> {
    let (from, to) = (source.key(), Key::new(namespace, source.name_any()));
    // The copies are read again, since all of them together might not fit in memory.
    let existing = cx.get::<T>(&to)?;
    if let Some(existing) = existing.filter(|copy| source_of(copy).as_ref() == Some(&from)) {
        if existing.can_become(source) {
            return cx.update(&existing.with_content_of(source)).map(drop);
        }
        cx.delete(&existing)?;
    }
    let mut copy = T::default().with_content_of(source);
    *copy.meta_mut() = to.metadata();
    copy.annotations_mut()
        .insert(REPLICATED_FROM.into(), from.to_string());
    cx.create(&copy).map(drop)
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
