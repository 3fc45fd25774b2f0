//! A store and the task that fills it, which runs while anyone needs it.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{FieldSelector, LabelSelector, Object, Store};
use crate::{ResourceType, task};

/// Which objects an informer follows, and in what form. Equal targets share one informer.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// The kind.
    pub resource: ResourceType,
    /// One namespace; `None` means all.
    pub namespace: Option<String>,
    /// Narrows by label.
    pub labels: LabelSelector,
    /// Narrows by field.
    pub fields: FieldSelector,
    /// Keeps `metadata` alone.
    pub metadata_only: bool,
    /// Keeps `metadata.managedFields`, which are dropped by default.
    pub managed_fields: bool,
}

impl Target {
    /// All objects of a kind.
    pub fn new(resource: ResourceType) -> Self {
        Self {
            resource,
            namespace: None,
            labels: LabelSelector::default(),
            fields: FieldSelector::default(),
            metadata_only: false,
            managed_fields: false,
        }
    }

    /// Narrows to one namespace.
    #[must_use]
    pub fn in_namespace(self, namespace: impl Into<String>) -> Self {
        Self {
            namespace: Some(namespace.into()),
            ..self
        }
    }

    /// Narrows by label.
    #[must_use]
    pub fn with_labels(self, labels: LabelSelector) -> Self {
        Self { labels, ..self }
    }

    /// Whether objects of `namespace` can be among the target's.
    pub fn covers_namespace(&self, namespace: &str) -> bool {
        self.namespace.as_deref().is_none_or(|own| own == namespace)
    }

    pub(crate) fn selects(&self, object: &Object) -> bool {
        self.covers_namespace(object.key().namespace())
            && self.labels.matches(object)
            && self.fields.matches(object)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.resource, self.resource.version)?;
        if let Some(namespace) = &self.namespace {
            write!(f, " in {namespace}")?;
        }
        if !self.labels.is_empty() {
            write!(f, " labelled {}", self.labels)?;
        }
        if !self.fields.is_empty() {
            write!(f, " where {}", self.fields)?;
        }
        match (self.metadata_only, self.managed_fields) {
            (false, false) => Ok(()),
            (true, false) => f.write_str(" (metadata)"),
            (false, true) => f.write_str(" (managedFields)"),
            (true, true) => f.write_str(" (metadata, managedFields)"),
        }
    }
}

type Feed = dyn Fn(Arc<Store>) -> BoxFuture<'static, ()> + Send + Sync;

/// A cache of one [`Target`]. It does nothing until it is started.
pub struct Informer {
    target: Target,
    store: Arc<Store>,
    runtime: Handle,
    feed: Box<Feed>,
    running: Mutex<Weak<task::Task>>,
    /// Keeps a restarted feed from writing before the stopped feed has been dropped.
    writer: Arc<tokio::sync::Mutex<()>>,
    /// Counts the starts, so that a feed which is slow to stop does not empty its successor's
    /// store.
    starts: Arc<Mutex<u64>>,
}

/// Keeps an informer running. The last one to be dropped stops it and frees its objects.
#[must_use]
pub struct Started {
    _task: Arc<task::Task>,
}

impl Informer {
    /// An informer that `feed` fills, on `runtime`, for as long as it is started.
    pub fn new<F>(
        target: Target,
        runtime: Handle,
        feed: impl Fn(Arc<Store>) -> F + Send + Sync + 'static,
    ) -> Arc<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let feed = Box::new(move |store| Box::pin(feed(store)) as BoxFuture<'static, ()>);
        Arc::new(Self {
            target,
            store: Arc::default(),
            runtime,
            feed,
            running: Mutex::default(),
            writer: Arc::default(),
            starts: Arc::default(),
        })
    }

    /// What it follows.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Its objects.
    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// Whether anyone keeps it started.
    pub fn is_running(&self) -> bool {
        self.running.lock().strong_count() > 0
    }

    /// Starts it, unless it runs already.
    pub fn start(&self) -> Started {
        struct ResetOnDrop {
            store: Arc<Store>,
            starts: Arc<Mutex<u64>>,
            start: u64,
        }
        impl Drop for ResetOnDrop {
            fn drop(&mut self) {
                let starts = self.starts.lock();
                if *starts == self.start {
                    self.store.reset();
                }
            }
        }

        let mut running = self.running.lock();
        let task = running.upgrade().unwrap_or_else(|| {
            // The stopped feed may not have been dropped yet, and its state must not be mistaken
            // for the new feed's.
            let start = {
                let mut starts = self.starts.lock();
                *starts += 1;
                self.store.reset();
                *starts
            };
            let (store, starts, writer) =
                (self.store.clone(), self.starts.clone(), self.writer.clone());
            let (feed, target) = ((self.feed)(self.store.clone()), self.target.to_string());
            Arc::new(task::spawn_on(&self.runtime, async move {
                let _writer = writer.lock().await;
                let _reset = ResetOnDrop {
                    store: store.clone(),
                    starts,
                    start,
                };
                // Keep the objects, since a running controller would take an empty store to mean
                // that all were deleted.
                if let Err(panic) = task::catch_panic(feed).await {
                    tracing::error!(
                        informer = target,
                        panic,
                        "the informer panicked; its cache is no longer updated"
                    );
                    store.set_failure(Some(format!("the informer panicked: {panic}")));
                }
                std::future::pending::<()>().await;
            }))
        });
        *running = Arc::downgrade(&task);
        Started { _task: task }
    }
}
