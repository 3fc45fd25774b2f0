//! A rollout record as it is stored: one JSON document, in a file or under a key of a ConfigMap.

use davit_core::text::{quoted, truncate};
use serde::{Deserialize, Serialize};

use crate::{
    ComponentConfig, Source,
    components::rollout::record::{Edit, Record},
    sources::is_digest,
    status,
};

/// Raise this when an older host would misread a record, and go on reading the older versions.
const VERSION: u64 = 1;
/// With the digest and the extension, this fits a file's name and a ConfigMap's key.
const MAX_NAME_BYTES: usize = 200;

/// Whose record it is.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct RecordOwner {
    pub(crate) component: String,
    pub(crate) source: String,
    /// Set only in the cache folder, which hosts of several clusters may share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) cluster: Option<String>,
    /// Set for a tenant's component, so that a Component which is made again starts anew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uid: Option<String>,
    /// Set if this is only a copy, to say where the record itself is.
    #[serde(default, rename = "copyOf", skip_serializing_if = "Option::is_none")]
    pub(crate) copy_of: Option<String>,
}

impl RecordOwner {
    pub(super) fn new(config: &ComponentConfig, cluster: Option<String>) -> Self {
        let source = match &config.source {
            // The same relative path means other files in other working directories.
            Source::Path(path) => Source::Path(std::path::absolute(path).unwrap_or(path.clone())),
            source => source.clone(),
        };
        Self {
            component: config.name.clone(),
            source: source.to_string(),
            cluster,
            copy_of: None,
            uid: config
                .tenancy
                .as_ref()
                .map(|tenancy| tenancy.resource.uid.clone()),
        }
    }

    /// Such as `web.0f1e2d3c4b5a6978`.
    pub(super) fn key(&self) -> String {
        let identity = match &self.uid {
            None => serde_json::json!([self.component, self.source, self.cluster]),
            Some(uid) => serde_json::json!([self.component, self.source, self.cluster, uid]),
        };
        let digest = davit_wasm::digest(identity.to_string().as_bytes());
        let digits = &digest.trim_start_matches("sha256:")[..16];
        format!("{}.{digits}", truncate(&self.component, MAX_NAME_BYTES))
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct StoredRecord {
    version: u64,
    #[serde(flatten)]
    pub(crate) owner: RecordOwner,
    /// Tells which of a component's sources is in use.
    pub(crate) updated: String,
    #[serde(flatten)]
    pub(crate) record: Record,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum FormatError {
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has version {0}, and this host reads only up to {VERSION}; upgrade the host")]
    TooNew(u64),
}

impl StoredRecord {
    pub(super) fn new(owner: RecordOwner, record: Record) -> Self {
        Self {
            version: VERSION,
            owner,
            updated: status::now(),
            record,
        }
    }

    pub(super) fn parse(json: &[u8]) -> Result<Self, FormatError> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let damaged = |error: serde_json::Error| {
            FormatError::Damaged(truncate(&error.to_string(), 300).into())
        };
        let Header { version } = serde_json::from_slice(json).map_err(damaged)?;
        if version > VERSION {
            return Err(FormatError::TooNew(version));
        }
        let stored: Self = serde_json::from_slice(json).map_err(damaged)?;
        stored.check().map_err(FormatError::Damaged)?;
        Ok(stored)
    }

    /// Digests become file names and parts of URLs.
    fn check(&self) -> Result<(), String> {
        let record = &self.record;
        let rolled_back = record.rolled_back.iter().map(|rollback| &rollback.digest);
        let revisions = record
            .revisions()
            .chain(record.newest())
            .map(|revision| &revision.digest);
        if let Some(digest) = revisions
            .chain(rolled_back)
            .chain(record.manifests.values())
            .find(|digest| !is_digest(digest))
        {
            return Err(format!("{} is not a digest", quoted(digest)));
        }
        (record.revisions()).try_for_each(|revision| revision.settings.parse().map(drop))
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a record has only string keys") + "\n"
    }
}

/// What a save makes of the stored record. A missing or damaged one becomes the host's `copy`.
pub(super) fn apply_edits(
    stored: Option<Result<StoredRecord, FormatError>>,
    edits: &[Edit],
    copy: &Record,
) -> Result<Record, FormatError> {
    match stored {
        Some(Ok(StoredRecord { mut record, .. })) => {
            edits.iter().for_each(|edit| record.apply(edit));
            Ok(record)
        }
        None | Some(Err(FormatError::Damaged(_))) => Ok(copy.clone()),
        Some(Err(error @ FormatError::TooNew(_))) => Err(error),
    }
}
