//! Objects to cache, and what their changes queue.

use std::{fmt::Display, marker::PhantomData};

use serde::{Serialize, Serializer};

use crate::{Context, Error, Key, Kind, Object, Result, Typed, json};

/// What happened to one object.
#[derive(Clone, Debug)]
pub enum Change<T> {
    /// The object is new. Every cached object is also reported as added at the start, after a swap
    /// and on gaining leadership.
    Added(T),
    /// The old state, then the new. Updates in quick succession may be merged into one.
    Updated(T, T),
    /// The object was deleted. Holds its last known state.
    Deleted(T),
}

impl<T> Change<T> {
    /// The latest state that is known.
    pub fn object(&self) -> &T {
        let (Self::Added(object) | Self::Updated(_, object) | Self::Deleted(object)) = self;
        object
    }

    pub(crate) fn try_map<U>(self, convert: impl Fn(T) -> Result<U>) -> Result<Change<U>> {
        Ok(match self {
            Self::Added(new) => Change::Added(convert(new)?),
            Self::Updated(old, new) => Change::Updated(convert(old)?, convert(new)?),
            Self::Deleted(old) => Change::Deleted(convert(old)?),
        })
    }
}

type Filter = Box<dyn Fn(&Context, Change<Vec<u8>>) -> Result<Vec<Key>>>;
type Indexer = Box<dyn Fn(&[u8]) -> Result<Vec<String>>>;

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Trigger {
    OwnKey,
    Owner(Kind),
    Singleton,
    Filter,
    Readers,
}

/// A watch without its type.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WatchSpec {
    pub(crate) name: String,
    pub(crate) resource: Kind,
    pub(crate) namespace: Option<String>,
    pub(crate) label_selector: String,
    pub(crate) field_selector: String,
    pub(crate) metadata_only: bool,
    managed_fields: bool,
    optional: bool,
    skip_sync: bool,
    pub(crate) only_generation_changes: bool,
    pub(crate) triggers: Vec<Trigger>,
    #[serde(serialize_with = "names")]
    pub(crate) indexes: Vec<(String, Indexer)>,
    #[serde(skip)]
    filters: Vec<Filter>,
}

fn names<S: Serializer>(indexes: &[(String, Indexer)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(indexes.iter().map(|(name, _)| name))
}

impl WatchSpec {
    fn new(resource: Kind, metadata_only: bool) -> Self {
        Self {
            name: format!("{resource}{}", if metadata_only { "-metadata" } else { "" }),
            resource,
            namespace: None,
            label_selector: String::new(),
            field_selector: String::new(),
            metadata_only,
            managed_fields: false,
            optional: false,
            skip_sync: false,
            only_generation_changes: false,
            triggers: vec![],
            indexes: vec![],
            filters: vec![],
        }
    }

    pub(crate) fn trigger(&mut self, trigger: Trigger) {
        if !self.triggers.contains(&trigger) {
            self.triggers.push(trigger);
        }
    }

    pub(crate) fn filter(&self, cx: &Context, change: Change<Vec<u8>>) -> Result<Vec<Key>> {
        let Some((last, others)) = self.filters.split_last() else {
            return Ok(vec![]);
        };
        let mut keys = vec![];
        for filter in others {
            keys.extend(filter(cx, change.clone())?);
        }
        keys.extend(last(cx, change)?);
        Ok(keys)
    }

    pub(crate) fn index(&self, index: &str, object: &[u8]) -> Result<Vec<String>> {
        match self.indexes.iter().find(|(name, _)| name == index) {
            Some((_, indexer)) => indexer(object),
            None => Err(Error::invalid_argument(format!(
                "the watch `{}` has no index named `{index}`",
                self.name
            ))),
        }
    }
}

/// Objects to cache, and what their changes queue. A watch without a trigger only fills the cache.
///
/// A watch is named after its kind, such as `configmaps` or `deployments.apps`. The name ends in
/// `-metadata` if `T` is [`Metadata`](crate::Metadata).
#[must_use]
pub struct Watch<T> {
    pub(crate) spec: WatchSpec,
    object: PhantomData<fn() -> T>,
}

impl<T: Typed> Watch<T> {
    /// All objects of type `T` that the operator allows.
    pub fn all() -> Self {
        Self::of(Kind::of::<T>())
    }
}

impl<T: Object> Watch<T> {
    /// All objects of `kind`, for a type that has no fixed kind, such as kube's `DynamicObject`.
    pub fn of(kind: Kind) -> Self {
        Self {
            spec: WatchSpec::new(kind, T::metadata_api()),
            object: PhantomData,
        }
    }

    fn with(mut self, edit: impl FnOnce(&mut WatchSpec)) -> Self {
        edit(&mut self.spec);
        self
    }

    /// Renames the watch, for [`Context::cache_named`]. To select an object by name, use
    /// [`fields`](Self::fields) instead.
    pub fn alias(self, name: &str) -> Self {
        self.with(|spec| spec.name = name.into())
    }

    /// Only this namespace.
    pub fn within(self, namespace: &str) -> Self {
        self.with(|spec| spec.namespace = Some(namespace.into()))
    }

    /// Only objects with matching labels. An object that stops matching is reported as deleted.
    pub fn labels(self, selector: impl Display) -> Self {
        self.with(|spec| spec.label_selector = selector.to_string())
    }

    /// Only objects with matching fields, such as `metadata.name=settings`.
    pub fn fields(self, selector: impl Display) -> Self {
        self.with(|spec| spec.field_selector = selector.to_string())
    }

    /// Keeps `metadata.managedFields`, which the cache otherwise drops.
    pub fn managed_fields(self) -> Self {
        self.with(|spec| spec.managed_fields = true)
    }

    /// Treats the watch as empty while the cluster does not serve the kind, instead of waiting for
    /// the kind.
    pub fn optional(self) -> Self {
        self.with(|spec| spec.optional = true)
    }

    /// Lets syncs start before this watch has its first list. Until then, reads of the watch fail.
    pub fn skip_sync(self) -> Self {
        self.with(|spec| spec.skip_sync = true)
    }

    /// Ignores updates that leave `metadata.generation` unchanged, such as status updates.
    /// [`triggers_readers`](Self::triggers_readers) still sees them.
    pub fn only_generation_changes(self) -> Self {
        self.with(|spec| spec.only_generation_changes = true)
    }

    /// A change queues the object's own key.
    pub fn triggers_own_key(self) -> Self {
        self.with(|spec| spec.trigger(Trigger::OwnKey))
    }

    /// A change queues the key of the object's controlling owner, if that is of this kind.
    pub fn triggers_owner(self, owner: Kind) -> Self {
        self.with(|spec| spec.trigger(Trigger::Owner(owner)))
    }

    /// A change queues [`Key::SINGLETON`].
    pub fn triggers_singleton(self) -> Self {
        self.with(|spec| spec.trigger(Trigger::Singleton))
    }

    /// A change queues every key whose last sync read the object, found it absent, or made a list
    /// that the change affects.
    pub fn triggers_readers(self) -> Self {
        self.with(|spec| spec.trigger(Trigger::Readers))
    }

    /// A change queues the keys that `filter` returns. `filter` may read the cache. If `filter`
    /// fails, every known key is queued.
    pub fn filter(
        mut self,
        filter: impl Fn(&Context, Change<T>) -> Result<Vec<Key>> + 'static,
    ) -> Self {
        let kind = self.spec.resource.kind.clone();
        self.spec.trigger(Trigger::Filter);
        self.spec.filters.push(Box::new(move |cx, change| {
            filter(
                cx,
                change.try_map(|bytes| json::decode_object(&kind, &bytes))?,
            )
        }));
        self
    }

    /// A change queues the keys that `map` gives for the old and the new state.
    pub fn maps(self, map: impl Fn(&Context, &T) -> Result<Vec<Key>> + 'static) -> Self {
        self.filter(move |cx, change| match &change {
            Change::Updated(old, new) => Ok([map(cx, old)?, map(cx, new)?].concat()),
            _ => map(cx, change.object()),
        })
    }

    /// Indexes each object under the values that `values` returns, for
    /// [`Cache::index`](crate::Cache::index).
    pub fn index(mut self, name: &str, values: impl Fn(&T) -> Vec<String> + 'static) -> Self {
        let kind = self.spec.resource.kind.clone();
        self.spec.indexes.push((
            name.into(),
            Box::new(move |bytes| Ok(values(&json::decode_object(&kind, bytes)?))),
        ));
        self
    }
}
