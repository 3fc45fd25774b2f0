//! One controller's view of some informers.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};

use super::{Indexer, Informer, LabelSelector, Object, Problem, SyncState, index::Index};
use crate::{Key, guest::imports::ApiError, text::quoted};

/// Which cached objects a list returns. The default is all of them.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub struct Query {
    /// Only those of one namespace.
    pub namespace: Option<String>,
    /// Only those with these labels.
    pub labels: LabelSelector,
    /// Only those with a given value in an index, as `(index, value)`.
    pub index: Option<(String, String)>,
}

impl Query {
    fn matches(&self, object: &Object) -> bool {
        self.namespace
            .as_deref()
            .is_none_or(|namespace| namespace == object.key().namespace())
            && self.labels.matches(object)
    }
}

/// Objects of one kind under a name. It has several informers when it spans several namespaces.
#[derive(Clone)]
pub struct Cache {
    name: Arc<str>,
    informers: Arc<[Arc<Informer>]>,
    indexes: Vec<Arc<Index>>,
    optional: bool,
    survives_forbidden_namespaces: bool,
}

impl From<Arc<Informer>> for Cache {
    fn from(informer: Arc<Informer>) -> Self {
        Self::new(&informer.target().to_string(), vec![informer])
    }
}

impl Cache {
    /// A view of `informers`, which must not overlap.
    pub fn new(name: &str, informers: Vec<Arc<Informer>>) -> Self {
        Self {
            name: name.into(),
            informers: informers.into(),
            indexes: Vec::new(),
            optional: false,
            survives_forbidden_namespaces: false,
        }
    }

    /// Counts as synced, and empty, while the cluster does not serve the kind.
    #[must_use]
    pub fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }

    /// Counts as synced while some of its namespaces are forbidden, as long as one is not. Callers
    /// must then [check](Self::check_readable) each read, or they would take those for empty.
    #[doc(hidden)]
    #[must_use]
    pub fn surviving_forbidden_namespaces(self) -> Self {
        Self {
            survives_forbidden_namespaces: self.informers.len() > 1,
            ..self
        }
    }

    /// Adds an index, and starts building it on the current runtime.
    #[must_use]
    pub fn with_index(mut self, name: &str, indexer: impl Indexer + 'static) -> Self {
        self.indexes.push(Arc::new(Index::start(
            name,
            &self.informers,
            Arc::new(indexer),
        )));
        self
    }

    /// Its name, unique within a controller.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn shared_name(&self) -> &Arc<str> {
        &self.name
    }

    /// The informers behind this cache.
    pub fn informers(&self) -> &[Arc<Informer>] {
        &self.informers
    }

    pub(crate) fn indexes(&self) -> &[Arc<Index>] {
        &self.indexes
    }

    /// Whether the cache need not wait for an informer in this state.
    #[doc(hidden)]
    pub fn accepts(&self, state: &SyncState) -> bool {
        self.has_list(state)
            || (self.is_lost(state) && self.states().any(|other| self.has_list(&other)))
    }

    fn has_list(&self, state: &SyncState) -> bool {
        state.synced || (self.optional && state.problem == Some(Problem::NotServed))
    }

    fn is_lost(&self, state: &SyncState) -> bool {
        self.survives_forbidden_namespaces && state.forbidden
    }

    fn states(&self) -> impl Iterator<Item = SyncState> {
        (self.informers.iter()).map(|informer| informer.store().state())
    }

    /// The informers that can be lost without the whole cache: all of them, or none.
    pub(crate) fn dispensable_informers(&self) -> &[Arc<Informer>] {
        if self.survives_forbidden_namespaces {
            &self.informers
        } else {
            &[]
        }
    }

    /// The namespaces that the cache goes on without, because they are forbidden.
    #[doc(hidden)]
    pub fn forbidden_namespaces(&self) -> impl Iterator<Item = &str> {
        let informers = self.dispensable_informers().iter();
        informers
            .filter(|informer| informer.store().state().forbidden)
            .filter_map(|informer| informer.target().namespace.as_deref())
    }

    /// Fails if a read of `namespace`, or of all namespaces, would touch a forbidden one.
    #[doc(hidden)]
    pub fn check_readable(&self, namespace: Option<&str>) -> Result<(), ApiError> {
        for informer in self.dispensable_informers() {
            let target = informer.target();
            if namespace.is_none_or(|namespace| target.covers_namespace(namespace))
                && informer.store().state().forbidden
            {
                let message = format!(
                    "the watch {} cannot answer, because the host is forbidden to list {target}; \
                     grant that with RBAC, or remove the namespace from the component",
                    self.name
                );
                return Err(ApiError::host(ApiError::UNAVAILABLE, message));
            }
        }
        Ok(())
    }

    /// Fails if objects of `namespace`, or of any namespace, may be missing for lack of memory.
    #[doc(hidden)]
    pub fn check_complete(&self, namespace: Option<&str>) -> Result<(), ApiError> {
        for informer in self.informers.iter() {
            let target = informer.target();
            if namespace.is_none_or(|namespace| target.covers_namespace(namespace))
                && informer.store().state().incomplete
            {
                let message = format!(
                    "the watch {} cannot answer, because the memory budget has no room for all of \
                     {target}; narrow the watch, or raise --memory-budget",
                    self.name
                );
                return Err(ApiError::host(ApiError::UNAVAILABLE, message));
            }
        }
        Ok(())
    }

    /// Whether reads may be answered from old data, or no namespace is left to read.
    #[doc(hidden)]
    pub fn is_stale(&self) -> bool {
        let mut readable = self
            .states()
            .filter(|state| !self.is_lost(state))
            .peekable();
        (self.survives_forbidden_namespaces && readable.peek().is_none())
            || readable.any(|state| {
                state
                    .problem
                    .is_some_and(|cause| cause != Problem::NotServed)
            })
    }

    /// Whether all its informers can answer.
    pub fn is_synced(&self) -> bool {
        self.informers
            .iter()
            .all(|informer| self.accepts(&informer.store().state()))
    }

    /// Waits until its informers can answer and its indexes are built.
    pub async fn synced(&self) {
        let stores = || self.informers.iter().map(|informer| informer.store());
        for store in stores() {
            let is_settled = |state: SyncState| self.has_list(&state) || self.is_lost(&state);
            store.wait_until(|store| is_settled(store.state())).await;
        }
        if self.survives_forbidden_namespaces {
            let mut lists = FuturesUnordered::new();
            for store in stores() {
                lists.push(store.wait_until(|store| self.has_list(&store.state())));
            }
            lists.next().await;
        }
        for index in &self.indexes {
            index.caught_up().await;
        }
    }

    /// One object. Within a sync, prefer [`SyncContext::get`](crate::controller::SyncContext::get).
    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.informers
            .iter()
            .find_map(|informer| informer.store().get(key))
    }

    /// A snapshot in key order. Fails only if the query names an unknown index.
    pub async fn list(&self, query: &Query) -> Result<Vec<Arc<Object>>, ApiError> {
        let mut objects = match &query.index {
            Some((index, value)) => self.index(index)?.lookup(value).await,
            None => self
                .informers
                .iter()
                .flat_map(|informer| informer.store().list(query.namespace.as_deref()))
                .collect(),
        };
        objects.retain(|object| query.matches(object));
        if self.informers.len() > 1 {
            objects.sort_by(|a, b| a.key().cmp(b.key()));
        }
        Ok(objects)
    }

    /// Answers `query` from objects that were read live, as [`Self::list`] would from the cache.
    #[doc(hidden)]
    pub async fn select(
        &self,
        query: &Query,
        objects: Vec<Arc<Object>>,
    ) -> Result<Vec<Arc<Object>>, ApiError> {
        let mut selected = Vec::new();
        for object in objects.into_iter().filter(|object| query.matches(object)) {
            let indexed = match &query.index {
                Some((index, value)) => self.index(index)?.values_of(&object).await.contains(value),
                None => true,
            };
            selected.extend(indexed.then_some(object));
        }
        selected.sort_by(|a, b| a.key().cmp(b.key()));
        Ok(selected)
    }

    fn index(&self, name: &str) -> Result<&Index, ApiError> {
        let index = self.indexes.iter().find(|index| index.name() == name);
        index.map(|index| &**index).ok_or_else(|| {
            ApiError::invalid(format!(
                "watch {} declares no index {}",
                quoted(&self.name),
                quoted(name)
            ))
        })
    }
}
