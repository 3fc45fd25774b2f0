//! `host rollback` and `host approve`: edits of a stored rollout record, which its hosts follow.

use std::path::PathBuf;

use davit_cluster::{Client, ClientOptions, ConnectOptions};
use davit_core::{BoxError, metrics::Metrics, text};

use crate::{
    components::{
        rollout::{
            overrule,
            record::{Edit, Record},
        },
        store::{
            LOCAL_CLUSTER, cluster_name,
            config_map::RecordMap,
            folder::RecordFolder,
            format::{FormatError, StoredRecord},
        },
    },
    status,
};

/// Where a record is.
pub struct RecordPlace {
    /// The cluster.
    pub connect: ConnectOptions,
    /// The hosts' namespace; by default the kubeconfig's.
    pub namespace: Option<String>,
    /// The hosts' `--leader-election-id`.
    pub election_id: String,
    /// The cache folder of a host without leader election, in place of the ConfigMap.
    pub cache_dir: Option<PathBuf>,
}

/// What an operator asks for.
pub enum Decision {
    /// Bring the previous revision back.
    RollBack,
    /// Let the revision with this digest, or this start of one, serve.
    Approve(String),
}

impl Decision {
    /// In a rolling update to another source, the hold may not be in the record that was used last.
    fn prefer_holds<T>(&self, records: &mut [(T, StoredRecord)]) {
        if let Self::Approve(digest) = self {
            records.sort_by_key(|(_, stored)| {
                !matches!(
                    overrule::approve(&stored.record, digest),
                    Ok((Some(Edit::Release(_)), _))
                )
            });
        }
    }

    /// Returns the edited record, and what was done.
    fn apply(
        &self,
        stored: Option<Result<StoredRecord, FormatError>>,
    ) -> Result<(Record, String), BoxError> {
        let mut record = stored.ok_or("its record has just been removed")??.record;
        let (edit, summary) = match self {
            Self::RollBack => overrule::roll_back(&record, status::now())
                .map(|(edit, summary)| (Some(edit), summary))?,
            Self::Approve(digest) => overrule::approve(&record, digest)?,
        };
        edit.iter().for_each(|edit| record.apply(edit));
        Ok((record, summary))
    }
}

/// Edits the record of `component`, and says what its hosts will do.
pub async fn decide(
    place: &RecordPlace,
    component: &str,
    decision: &Decision,
) -> Result<String, BoxError> {
    let mut summary = String::new();
    let change = |stored| {
        let applied = decision.apply(stored);
        let (record, done) = applied.map_err(|error| format!("{component}: {error}"))?;
        summary = format!("{component}: {done}");
        Ok::<_, BoxError>(record)
    };
    match &place.cache_dir {
        Some(cache_dir) => {
            let (folder, stored) = find_in_folder(place, cache_dir, component, decision).await?;
            if let Some(original) = &stored.owner.copy_of {
                return Err(format!(
                    "{component} runs with --leader-elect, so its record is {original}; leave out \
                     --cache-dir"
                )
                .into());
            }
            folder.update(&stored.owner, change)?;
        }
        None => {
            let (map, stored) = find_in_cluster(place, component, decision).await?;
            map.update(&stored.owner, None, change).await?;
        }
    }
    Ok(summary)
}

async fn find_in_cluster(
    place: &RecordPlace,
    component: &str,
    decision: &Decision,
) -> Result<(RecordMap, StoredRecord), BoxError> {
    const LONE_HOST: &str = "for a host without --leader-elect, pass its --cache-dir";
    let config = davit_cluster::load_config(&place.connect).await?;
    let config = config
        .ok_or_else(|| format!("no cluster is configured; pass --kubeconfig or, {LONE_HOST}"))?;
    let namespace = place.namespace.clone();
    let namespace = namespace.unwrap_or_else(|| davit_cluster::detect_namespace(Some(&config)));
    text::check_namespace(&namespace)?;
    davit_cluster::ElectionOptions::new(&place.election_id, &namespace, "any").validate()?;
    let client = Client::new(config, ClientOptions::default(), &Metrics::default())?;
    let map = RecordMap::new(client, &namespace, &place.election_id);
    // A Component is called NAMESPACE.NAME.
    if let Some((tenant, _)) = component
        .split_once('.')
        .filter(|(tenant, _)| text::check_namespace(tenant).is_ok())
        && let Ok(Some(content)) = map.of_tenant(tenant).read().await
        && let Ok(mut found) = records_of(
            component,
            "",
            content.all().map(|(key, stored)| (key.clone(), (), stored)),
        )
    {
        decision.prefer_holds(&mut found);
        return Ok((map.of_tenant(tenant), found.swap_remove(0).1));
    }
    let content = map.read().await?.ok_or_else(|| {
        format!(
            "{map} does not exist; check --namespace, --leader-election-id and that the hosts have \
             the RBAC that `host rbac` prints or, {LONE_HOST}"
        )
    })?;
    let records = content.all().map(|(key, stored)| (key.clone(), (), stored));
    let mut found = records_of(component, &map.to_string(), records)?;
    decision.prefer_holds(&mut found);
    Ok((map, found.swap_remove(0).1))
}

async fn find_in_folder(
    place: &RecordPlace,
    cache_dir: &std::path::Path,
    component: &str,
    decision: &Decision,
) -> Result<(RecordFolder, StoredRecord), BoxError> {
    let unreadable = |error| {
        format!(
            "cannot read the records in {}: {error}",
            cache_dir.display()
        )
    };
    let mut records = Vec::new();
    for folder in RecordFolder::list(cache_dir).map_err(unreadable)? {
        if let Some(stored) = folder.read().map_err(unreadable)? {
            records.push((folder.name(), folder, stored));
        }
    }
    let mut found = records_of(component, &cache_dir.to_string_lossy(), records)?;

    let cluster_of = |stored: &StoredRecord| stored.owner.cluster.clone().unwrap_or_default();
    let mut clusters: Vec<_> = found.iter().map(|(_, stored)| cluster_of(stored)).collect();
    clusters.sort();
    clusters.dedup();
    let is_chosen = place.connect.kubeconfig.is_some() || place.connect.context.is_some();
    if clusters.len() > 1 || is_chosen {
        let config = davit_cluster::load_config(&place.connect).await?;
        let cluster = config.as_ref().map(cluster_name).unwrap_or_default();
        // A kubeconfig of `--local-cluster` has an address that the record does not.
        let is_local = cluster.starts_with("127.0.0.1:") && !clusters.contains(&cluster);
        let cluster = if is_local {
            LOCAL_CLUSTER.into()
        } else {
            cluster
        };
        found.retain(|(_, stored)| cluster_of(stored) == cluster);
    }
    decision.prefer_holds(&mut found);
    found.into_iter().next().ok_or_else(|| {
        let clusters = clusters.join(", ");
        format!("{component} has records of the clusters {clusters}; choose one with --kubeconfig")
            .into()
    })
}

/// The records of `component`, with the most recently used source first. There is at least one.
fn records_of<T>(
    component: &str,
    place: &str,
    records: impl IntoIterator<Item = (String, T, Result<StoredRecord, FormatError>)>,
) -> Result<Vec<(T, StoredRecord)>, String> {
    let (mut found, mut others) = (Vec::new(), Vec::new());
    for (key, handle, stored) in records {
        match stored {
            Ok(stored) if stored.owner.component == component => found.push((handle, stored)),
            Ok(stored) => others.push(stored.owner.component),
            Err(error)
                if key
                    .trim_end_matches(".json")
                    .rsplit_once('.')
                    .map(|(name, _)| name)
                    == Some(component) =>
            {
                return Err(format!(
                    "the record {key} in {place} cannot be edited, since {error}"
                ));
            }
            Err(_) => {}
        }
    }
    if found.is_empty() {
        others.sort();
        others.dedup();
        let known = match others.is_empty() {
            true => "it has no records".into(),
            false => format!("it knows {}", others.join(", ")),
        };
        return Err(format!(
            "{place} has no component {}; {known}",
            text::quoted(component)
        ));
    }
    found.sort_by(|(_, a), (_, b)| b.updated.cmp(&a.updated));
    Ok(found)
}
