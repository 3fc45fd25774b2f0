//! Typed reads from the host's informers.

use std::{fmt::Display, marker::PhantomData};

use crate::{
    Context, Controller, Error, Key, Kind, Object, Result, Typed, context::Options,
    declare::WatchSpec, json,
};

impl Context<'_> {
    /// Reads one object from the cache of the declared watch of `T`.
    ///
    /// The cache lags behind the cluster, so a sync does not see its own writes there. The next
    /// sync of the same key does see them.
    pub fn get<T: Typed>(&self, key: &Key) -> Result<Option<T>> {
        self.cache().get(key)
    }

    /// The cache of the declared watch of `T`. [`Metadata`](crate::Metadata) can also be read from
    /// a watch of whole objects.
    pub fn cache<T: Typed>(&self) -> Cache<'_, T> {
        Cache::new(self, Source::Kind(Kind::of::<T>(), T::metadata_api()))
    }

    /// The cache of the watch with this name. Use this for untyped objects, or when a kind is
    /// watched twice.
    pub fn cache_named<T: Object>(&self, watch: &str) -> Cache<'_, T> {
        Cache::new(self, Source::Name(watch.into()))
    }
}

enum Source {
    Kind(Kind, bool),
    Name(String),
}

impl Source {
    fn resolve<'a>(&self, controller: &'a Controller) -> Result<&'a WatchSpec> {
        let (kind, metadata_suffices) = match self {
            Self::Kind(kind, metadata_suffices) => (kind, *metadata_suffices),
            Self::Name(name) => return controller.watch_named(name),
        };
        for metadata_only in [metadata_suffices, false] {
            let watches = controller.watches.iter();
            let mut found = watches
                .filter(|watch| watch.resource == *kind && watch.metadata_only == metadata_only);
            match (found.next(), found.next()) {
                (Some(watch), None) => return Ok(watch),
                (Some(_), Some(_)) => {
                    let message = format!(
                        "this controller watches {kind} more than once; choose with `cache_named`"
                    );
                    return Err(Error::invalid_argument(message));
                }
                _ => {}
            }
        }
        Err(Error::not_granted(format!(
            "this controller has no watch that holds {kind} in this form; \
             declare `.reads::<{}>()` in `setup`",
            kind.kind
        )))
    }
}

/// The objects of one watch. The setters narrow [`Self::list`].
#[must_use]
pub struct Cache<'a, T> {
    cx: &'a Context<'a>,
    source: Source,
    options: Options,
    object: PhantomData<fn() -> T>,
}

impl<'a, T: Object> Cache<'a, T> {
    fn new(cx: &'a Context<'a>, source: Source) -> Self {
        Self {
            cx,
            source,
            options: Options::default(),
            object: PhantomData,
        }
    }

    /// Only objects in this namespace.
    pub fn within(mut self, namespace: &str) -> Self {
        self.options.set("namespace", namespace.into());
        self
    }

    /// Only objects that match this label selector: text such as `app=web,!canary`, or kube's
    /// `Selector`.
    pub fn labels(mut self, selector: impl Display) -> Self {
        self.options.set("labelSelector", selector.to_string());
        self
    }

    /// Only objects for which the watch's [index](crate::Watch::index) gave this value.
    pub fn index(mut self, index: &str, value: impl Display) -> Self {
        self.options.set("index", index.into());
        self.options.set("indexValue", value.to_string());
        self
    }

    /// Reads one object, or `None` if the cache does not hold it.
    pub fn get(&self, key: &Key) -> Result<Option<T>> {
        let watch = self.source.resolve(self.cx.controller)?;
        let found = self.cx.host.cache_get(&watch.name, key)?;
        found
            .map(|bytes| json::decode_object(&watch.resource.kind, &bytes))
            .transpose()
    }

    /// Lists a snapshot of the cache, sorted by namespace and name.
    pub fn list(&self) -> Result<Listing<'a, T>> {
        let watch = self.source.resolve(self.cx.controller)?;
        let pages = Box::new(
            self.cx
                .host
                .cache_list(&watch.name, &self.options)?
                .flatten(),
        );
        Ok(Listing {
            kind: &watch.resource.kind,
            pages,
            object: PhantomData,
        })
    }
}

/// A cached list, fetched a page at a time so that it need not fit in memory.
///
/// An object that cannot be decoded as `T` yields an `Err`, and the list continues.
pub struct Listing<'a, T> {
    kind: &'a str,
    pages: Box<dyn Iterator<Item = Vec<u8>>>,
    object: PhantomData<fn() -> T>,
}

impl<T: Object> Listing<'_, T> {
    /// Skips each object that cannot be decoded as `T`, and logs a warning.
    pub fn skip_invalid(self) -> impl Iterator<Item = T> {
        self.filter_map(|item| {
            item.inspect_err(|error| log::warn!("skipped: {error}"))
                .ok()
        })
    }
}

impl<T: Object> Iterator for Listing<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.pages
            .next()
            .map(|bytes| json::decode_object(self.kind, &bytes))
    }
}
