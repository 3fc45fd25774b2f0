//! Removes the records of Components that are gone. Those of other components stay until an operator
//! deletes them, but a tenant cannot do that.

use std::collections::{BTreeMap, HashSet};

use davit_core::BoxError;

use super::{RecordStores, folder::RecordFolder, format::RecordOwner};
use crate::{config::component_name, sources::blocking};

impl RecordStores {
    /// `existing` lists the UIDs of the namespace's Components. It is awaited after the records have
    /// been read, so that it knows every Component that they are of.
    pub(in crate::components) async fn sweep(
        &self,
        namespace: &str,
        leads: bool,
        existing: impl Future<Output = Result<HashSet<String>, BoxError>>,
    ) -> Result<(), BoxError> {
        let map = self
            .shared
            .as_ref()
            .filter(|_| leads)
            .map(|shared| shared.map.of_tenant(namespace));
        let content = match &map {
            Some(map) => map.read().await?.unwrap_or_default(),
            None => Default::default(),
        };
        let cache_dir = self.cache_dir.clone();
        let folders = blocking(move || {
            let folders = cache_dir
                .and_then(|dir| RecordFolder::list(&dir).ok())
                .unwrap_or_default();
            Vec::from_iter(
                folders
                    .into_iter()
                    .filter_map(|folder| Some((folder.read().ok()??.ok()?.owner, folder))),
            )
        });
        let (mut folders, existing) = (folders.await?, existing.await?);
        let is_gone = |owner: &RecordOwner| {
            owner.component.starts_with(&component_name(namespace, ""))
                && owner
                    .uid
                    .as_ref()
                    .is_some_and(|uid| !existing.contains(uid))
        };

        folders
            .retain(|(owner, _)| is_gone(owner) && owner.cluster.as_ref() == Some(&self.cluster));
        blocking(move || folders.iter().try_for_each(|(_, folder)| folder.remove())).await??;
        let gone = content
            .all()
            .filter(|(_, stored)| stored.as_ref().is_ok_and(|stored| is_gone(&stored.owner)));
        let gone: BTreeMap<_, _> = gone.map(|(key, _)| (key.clone(), None)).collect();
        if let Some(map) = map.filter(|_| !gone.is_empty()) {
            map.set(&gone).await?;
        }
        Ok(())
    }
}
