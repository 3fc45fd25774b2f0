//! One controller's view of some informers.

use std::sync::Arc;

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

    /// Whether an informer in this state can answer for this cache.
    #[doc(hidden)]
    pub fn accepts(&self, state: &SyncState) -> bool {
        state.synced || (self.optional && state.problem == Some(Problem::NotServed))
    }

    /// Whether all its informers can answer.
    pub fn is_synced(&self) -> bool {
        self.informers
            .iter()
            .all(|informer| self.accepts(&informer.store().state()))
    }

    /// Waits until its informers can answer and its indexes are built.
    pub async fn synced(&self) {
        for informer in self.informers.iter() {
            informer
                .store()
                .wait_until(|store| self.accepts(&store.state()))
                .await;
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
