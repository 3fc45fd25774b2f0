//! Keeps a rollback from restoring code that cannot convert what the cluster has stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::record::RevisionId;
use crate::webhooks::set::Versions;

/// The record's part on custom resources that need conversion. It is there for `host rollback`,
/// which sees neither the code nor the CRDs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Conversions {
    /// The versions in which objects may be stored.
    pub(crate) stored: Versions,
    /// What each revision converts, by a digest of the revision.
    by_revision: BTreeMap<String, Versions>,
}

/// What the leader knows of the revision that serves.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ConversionFacts {
    pub(crate) revision: RevisionId,
    pub(crate) converts: Versions,
    /// Of the CRDs that have been read.
    pub(crate) stored: Versions,
}

fn key_of(revision: &RevisionId) -> String {
    davit_wasm::digest(
        serde_json::json!([revision.digest, revision.settings.config])
            .to_string()
            .as_bytes(),
    )
}

/// Why code that converts `converts` cannot serve while objects are stored in `stored`, if so.
pub(crate) fn check_stored(stored: &Versions, converts: &Versions) -> Result<(), String> {
    let unconverted = stored
        .iter()
        .find(|(crd, stored)| match converts.get(*crd) {
            Some(converted) => !stored.is_subset(converted),
            None => stored.len() > 1,
        });
    unconverted.map_or(Ok(()), |(crd, stored)| {
        Err(format!(
            "it cannot convert all of {}, the stored versions of {crd}",
            Vec::from_iter(stored.iter().cloned()).join(" and ")
        ))
    })
}

impl Conversions {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn check(&self, revision: &RevisionId) -> Result<(), String> {
        check_stored(
            &self.stored,
            self.by_revision
                .get(&key_of(revision))
                .unwrap_or(&Versions::new()),
        )
    }

    /// These facts in place of the older ones. Only what concerns `recorded` revisions is kept.
    pub(super) fn with<'a>(
        &self,
        facts: &ConversionFacts,
        recorded: impl Iterator<Item = &'a RevisionId>,
    ) -> Self {
        let mut by_revision: BTreeMap<_, _> = recorded
            .map(key_of)
            .filter_map(|key| Some((key.clone(), self.by_revision.get(&key)?.clone())))
            .collect();
        if !facts.converts.is_empty() {
            by_revision.insert(key_of(&facts.revision), facts.converts.clone());
        }
        let stored = facts.converts.keys().filter_map(|crd| {
            Some((
                crd.clone(),
                facts.stored.get(crd).or(self.stored.get(crd))?.clone(),
            ))
        });
        Self {
            stored: stored.collect(),
            by_revision,
        }
    }
}
