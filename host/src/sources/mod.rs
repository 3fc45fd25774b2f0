//! Fetches a component's bytes, and follows its source for changes.

mod file;

use bytes::Bytes;

use self::file::FileFollower;
pub(crate) use self::file::Fingerprint;
use crate::{ComponentConfig, Source, start::Environment};

/// A component's bytes, read once.
#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) wasm: Bytes,
    pub(crate) digest: String,
}

/// Follows the source of one component.
pub(crate) struct SourceFollower(FileFollower);

impl SourceFollower {
    pub(crate) fn new(config: &ComponentConfig, _environment: &Environment) -> Self {
        let Source::Path(path) = &config.source;
        Self(FileFollower::new(path.clone()))
    }

    /// What the source holds: at once the first time, and then whenever it may have changed.
    /// Dropping the future loses nothing.
    pub(crate) async fn next(&mut self) -> Result<Content, String> {
        self.0.next().await
    }
}
