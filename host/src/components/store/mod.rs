//! Stores rollout records: in the cache folder and, with leader election, in a ConfigMap.
//!
//! With leader election the ConfigMap counts, and the cache folder holds a copy for when it cannot
//! be read. A record that cannot be used is reported, and never stops a component.

pub(crate) mod config_map;
pub(crate) mod folder;
pub(crate) mod format;
mod shared;
mod sweep;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::{
    gate::Gate,
    task::{self, Task},
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

use self::{
    config_map::RecordMap,
    folder::RecordFolder,
    format::{FormatError, RecordOwner, StoredRecord, apply_edits},
    shared::SharedRecords,
};
use super::rollout::record::{Edit, Record};
use crate::{
    ComponentConfig, Error,
    environment::Environment,
    sources::{Content, blocking},
    status::ComponentState,
};

/// How often a host looks for the edits of other hosts and of `host rollback`.
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Each start of `--local-cluster` has a new address, but is the same cluster to its user.
pub(crate) const LOCAL_CLUSTER: &str = "local";

#[derive(Clone, Debug, thiserror::Error)]
enum StoreError {
    #[error("RBAC forbids it")]
    Forbidden,
    #[error("this host is not the leader")]
    NotLeader,
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("{0}")]
    Unavailable(String),
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// Where this host keeps records. By default, nowhere.
#[derive(Default)]
pub(super) struct RecordStores {
    cache_dir: Option<PathBuf>,
    cluster: String,
    shared: Option<Arc<SharedRecords>>,
    /// By namespace, for as long as a Component uses them.
    of_tenants: Mutex<HashMap<String, Weak<SharedRecords>>>,
}

impl RecordStores {
    pub(super) fn new(environment: &Environment) -> Result<Self, Error> {
        let options = &environment.options;
        if !options.keeps_rollout_record {
            return Ok(Self::default());
        }
        let cluster = match &environment.cluster {
            _ if options.local_cluster => LOCAL_CLUSTER.into(),
            Some(cluster) => cluster_name(&cluster.config),
            None => String::new(),
        };
        let mut shared = None;
        if let Some(election) = &options.election {
            let client = environment.host_client("leader election")?;
            let map = RecordMap::new(client, &environment.namespace, &election.id);
            shared = Some(Arc::new(SharedRecords::new(map)));
        }
        Ok(Self {
            cache_dir: options.compile.cache_dir.clone(),
            cluster,
            shared,
            of_tenants: Mutex::default(),
        })
    }

    fn shared_for(&self, config: &ComponentConfig) -> Option<Arc<SharedRecords>> {
        let (own, Some(tenancy)) = (self.shared.as_ref()?, &config.tenancy) else {
            return self.shared.clone();
        };
        let (namespace, mut known) = (&tenancy.resource.namespace, self.of_tenants.lock());
        known.retain(|_, shared| shared.strong_count() > 0);
        let shared = known.get(namespace).and_then(Weak::upgrade);
        let shared =
            shared.unwrap_or_else(|| Arc::new(SharedRecords::new(own.map.of_tenant(namespace))));
        known.insert(namespace.clone(), Arc::downgrade(&shared));
        Some(shared)
    }

    pub(super) fn open(
        &self,
        config: &ComponentConfig,
        state: &Arc<ComponentState>,
    ) -> RecordStore {
        let mut local_owner = RecordOwner::new(config, Some(self.cluster.clone()));
        let shared = self.shared_for(config);
        local_owner.copy_of = shared.as_ref().map(|shared| shared.map.to_string());
        let folder = self.cache_dir.as_deref();
        RecordStore(Arc::new(Locations {
            folder: folder.map(|cache_dir| RecordFolder::of(cache_dir, &local_owner)),
            local_owner,
            shared,
            shared_owner: RecordOwner::new(config, None),
            state: state.clone(),
        }))
    }
}

/// What tells one cluster's records from another's in the cache folder.
pub(crate) fn cluster_name(config: &kube::Config) -> String {
    // A proxy such as Rancher's tells clusters apart by the path.
    let path = config.cluster_url.path().trim_end_matches('/');
    format!("{}{path}", davit_cluster::server_of(config))
}

/// The stored record of one component with one source.
#[derive(Clone)]
pub(super) struct RecordStore(Arc<Locations>);

struct Locations {
    folder: Option<RecordFolder>,
    local_owner: RecordOwner,
    shared: Option<Arc<SharedRecords>>,
    shared_owner: RecordOwner,
    state: Arc<ComponentState>,
}

impl RecordStore {
    pub(super) fn exists(&self) -> bool {
        self.0.folder.is_some() || self.0.shared.is_some()
    }

    /// The cache folder's copy of the ConfigMap's record.
    pub(super) async fn cached(&self) -> Option<Record> {
        self.0.shared.as_ref()?;
        self.read_folder().await
    }

    pub(super) async fn read_now(&self) -> Option<Record> {
        self.read(Duration::ZERO).await
    }

    /// The record's file, unless the record is in the cluster.
    pub(super) fn file(&self) -> Option<std::path::PathBuf> {
        let folder = self.0.folder.as_ref().filter(|_| self.0.shared.is_none());
        folder.map(RecordFolder::record_path)
    }

    pub(super) async fn poll(&self) -> Option<Record> {
        self.read(POLL_INTERVAL / 2).await
    }

    async fn read(&self, max_age: Duration) -> Option<Record> {
        let Some(shared) = &self.0.shared else {
            return self.read_folder().await;
        };
        let stored = shared.read(max_age).await;
        let stored = stored.map(|content| content.get(&self.0.shared_owner));
        self.usable(&shared.map.to_string(), stored)
    }

    /// The latest record of this component under another source from which something has served.
    pub(super) async fn predecessor(&self) -> Option<Record> {
        let (own, all): (_, Vec<_>) = match &self.0.shared {
            Some(shared) => {
                let content = shared.read(POLL_INTERVAL / 2).await.ok()?;
                (
                    &self.0.shared_owner,
                    content
                        .all()
                        .filter_map(|(_, stored)| stored.ok())
                        .collect(),
                )
            }
            None => {
                let all = self.in_folder(|folder, _| Ok(folder.all_records()?));
                (&self.0.local_owner, all.await?.ok()?)
            }
        };
        let is_earlier = |stored: &StoredRecord| {
            let owner = &stored.owner;
            (&owner.component, &owner.cluster, &owner.uid)
                == (&own.component, &own.cluster, &own.uid)
                && owner.source != own.source
                && stored.record.last_good.is_some()
        };
        let latest = all
            .into_iter()
            .filter(is_earlier)
            .max_by(|a, b| a.updated.cmp(&b.updated));
        latest.map(|stored| stored.record)
    }

    async fn read_folder(&self) -> Option<Record> {
        let place = self.0.folder.as_ref()?.record_path();
        let stored = self.in_folder(|folder, _| Ok(folder.read()?)).await?;
        self.usable(&place.to_string_lossy(), stored)
    }

    fn usable(
        &self,
        place: &str,
        stored: Result<Option<Result<StoredRecord, FormatError>>, StoreError>,
    ) -> Option<Record> {
        match stored.and_then(|stored| Ok(stored.transpose()?)) {
            Ok(stored) => return stored.map(|stored| stored.record),
            Err(StoreError::Format(error)) => {
                let message = format!("the rollout record in {place} is ignored, since {error}");
                self.0.state.report_unusable_record(message);
            }
            // The save that follows a failed read reports the cause.
            Err(error) => tracing::debug!(%error, place, "the rollout record was not read"),
        }
        None
    }

    /// Applies `edits` to the stored record, or stores `copy` if there is none.
    pub(super) async fn save(&self, edits: Vec<Edit>, copy: Record) -> Option<Record> {
        self.save_behind(self.0.state.rollout_gate(), edits, copy)
            .await
    }

    /// As [`Self::save`], while `gate` is open.
    pub(super) async fn save_behind(
        &self,
        gate: &Gate,
        edits: Vec<Edit>,
        copy: Record,
    ) -> Option<Record> {
        let (place, result) = match (&self.0.shared, &self.0.folder) {
            (Some(shared), _) => {
                let result = shared.save(gate, &self.0.shared_owner, &edits, &copy).await;
                (shared.map.to_string(), result)
            }
            (None, Some(folder)) => {
                let save = self.in_folder(move |folder, owner| {
                    folder.update(owner, |stored| Ok(apply_edits(stored, &edits, &copy)?))
                });
                (folder.record_path().display().to_string(), save.await?)
            }
            (None, None) => return Some(copy),
        };
        match &result {
            Ok(_) => _ = self.0.state.set_save_error(None),
            Err(StoreError::NotLeader) => {}
            Err(error) => {
                let message = format!("the rollout record is not stored in {place}: {error}");
                let is_first = self.0.state.set_save_error(Some(message.clone()));
                // A missing RBAC rule and a record that is too new have warnings of their own.
                if is_first && matches!(error, StoreError::Unavailable(_)) {
                    tracing::warn!("{message}");
                }
            }
        }
        result.ok()
    }

    pub(super) async fn keep_code(&self, content: Content) {
        let kept = self.in_folder(move |folder, _| Ok(folder.keep_code(&content)?));
        if let Some(Err(error)) = kept.await {
            tracing::warn!(%error, "the code is not kept for a later rollback; see --cache-dir");
        }
    }

    pub(super) async fn kept_code(&self, digest: &str) -> Option<Content> {
        let digest = digest.to_owned();
        let code = self.in_folder(move |folder, _| Ok(folder.code(&digest)));
        code.await?.ok()?
    }

    /// Takes the kept code of the component's earlier source.
    pub(super) async fn take_over_from(&self, old: &Self) {
        let Some(old) = old.0.folder.clone() else {
            return;
        };
        let moved = self.in_folder(move |folder, _| Ok(folder.take_over_from(&old)?));
        if let Some(Err(error)) = moved.await {
            tracing::warn!(%error, "the code of the earlier source is not kept; see --cache-dir");
        }
    }

    /// `None` if there is no folder.
    async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&RecordFolder, &RecordOwner) -> Result<T, StoreError> + Send + 'static,
    ) -> Option<Result<T, StoreError>> {
        let (folder, owner) = (self.0.folder.clone()?, self.0.local_owner.clone());
        let result = blocking(move || work(&folder, &owner)).await;
        Some(result.map_err(StoreError::Unavailable).flatten())
    }
}

/// Keeps the cache folder in step with a host's copy of the record, in the background.
pub(super) struct CacheUpdater {
    wanted: watch::Sender<Option<CacheContent>>,
    task: Task,
}

#[derive(Clone)]
struct CacheContent {
    store: RecordStore,
    record: Record,
    /// The digests of the revisions that the host has loaded.
    loaded: Vec<String>,
}

impl CacheUpdater {
    pub(super) fn new() -> Self {
        let (wanted, mut changes) = watch::channel(None::<CacheContent>);
        let follow = async move {
            while changes.changed().await.is_ok() {
                let content = changes.borrow_and_update().clone();
                if let Some(content) = content {
                    content.write().await;
                }
            }
        };
        Self {
            wanted,
            task: task::spawn(follow.in_current_span()),
        }
    }

    pub(super) fn update(&self, store: &RecordStore, record: &Record, loaded: Vec<String>) {
        self.wanted.send_if_modified(|wanted| {
            let is_same = wanted.as_ref().is_some_and(|wanted| {
                Arc::ptr_eq(&wanted.store.0, &store.0) && wanted.record == *record
            });
            let (store, record) = (store.clone(), record.clone());
            // An empty copy only means that nothing has been read yet.
            let has_changed = !is_same && record.last_good.is_some();
            *wanted = Some(CacheContent {
                store,
                record,
                loaded,
            });
            has_changed
        });
    }

    /// Waits until the last update has been written.
    pub(super) async fn finish(self) {
        drop(self.wanted);
        let _ = self.task.await;
    }
}

impl CacheContent {
    async fn write(self) {
        let (record, mut needed) = (self.record, self.loaded);
        let is_copy = self.store.0.shared.is_some();
        let written = self.store.in_folder(move |folder, owner| {
            needed.extend(record.revisions().map(|revision| revision.digest.clone()));
            if is_copy {
                folder.update(owner, |stored| match stored {
                    Some(Err(error @ FormatError::TooNew(_))) => Err(StoreError::from(error)),
                    _ => Ok(record),
                })?;
            }
            Ok(folder.prune(&needed)?)
        });
        if let Some(Err(error)) = written.await {
            tracing::debug!(%error, "the cache folder was not updated");
        }
    }
}
