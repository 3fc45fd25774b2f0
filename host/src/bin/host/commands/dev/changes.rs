//! Detects saved source files. Polling works on every file system and with every editor's way of
//! saving.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{task::JoinError, time::sleep};

use super::cluster::CRD_FILE;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Long enough for an editor to save several files, and for file timestamps to advance.
const SETTLE_TIME: Duration = Duration::from_millis(50);
const MAX_DEPTH: u32 = 16;
/// Only these files count. Otherwise a log written into the project would trigger endless builds.
const SOURCE_EXTENSIONS: [&str; 6] = ["go", "py", "rs", "sh", "toml", "wit"];
const SOURCE_NAMES: [&str; 6] = [
    CRD_FILE,
    "go.mod",
    "go.sum",
    "manifests.yaml",
    "role.yaml",
    "requirements.txt",
];

pub(super) struct Changes {
    folders: Vec<PathBuf>,
    seen: Option<u64>,
}

impl Changes {
    pub(super) fn new(folders: Vec<PathBuf>) -> Self {
        Self {
            folders,
            seen: None,
        }
    }

    /// The first call returns at once. A later call returns when the sources have changed since the
    /// previous call returned, so a save between two calls is not missed.
    pub(super) async fn next(&mut self) -> Result<(), JoinError> {
        loop {
            let now = self.scan().await?;
            if self.seen == Some(now) {
                sleep(POLL_INTERVAL).await;
                continue;
            }
            sleep(SETTLE_TIME).await;
            if self.scan().await? == now {
                self.seen = Some(now);
                return Ok(());
            }
        }
    }

    async fn scan(&self) -> Result<u64, JoinError> {
        let folders = self.folders.clone();
        let scan = move || {
            folders
                .iter()
                .map(|folder| fingerprint(folder, MAX_DEPTH, false))
                .fold(0, u64::wrapping_add)
        };
        tokio::task::spawn_blocking(scan).await
    }
}

/// Adds up the files' hashes, so that the order of the listing does not matter.
fn fingerprint(folder: &Path, depth: u32, in_src: bool) -> u64 {
    let of_entry = |entry: fs::DirEntry| {
        let (path, name) = (entry.path(), entry.file_name());
        let name = name.to_string_lossy();
        // Editors' swap and backup files.
        if name.starts_with(['.', '#']) || name.ends_with('~') {
            return None;
        }
        if entry.file_type().ok()?.is_dir() {
            let is_made = name == "__pycache__"
                || (name == "target" && !in_src)
                || ["CACHEDIR.TAG", "pyvenv.cfg"]
                    .iter()
                    .any(|marker| path.join(marker).exists());
            return (depth > 0 && !is_made).then(|| {
                fingerprint(&path, depth - 1, in_src || name == "src" || name == "bases")
            });
        }
        let has_extension = path
            .extension()
            .is_some_and(|extension| SOURCE_EXTENSIONS.iter().any(|known| extension == *known));
        let file = (in_src || has_extension || SOURCE_NAMES.contains(&&*name))
            .then(|| path.metadata())?
            .ok()?;
        let mut hasher = DefaultHasher::new();
        (
            path,
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
            file.modified().ok(),
        )
            .hash(&mut hasher);
        Some(hasher.finish())
    };
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(of_entry)
        .fold(0, u64::wrapping_add)
}
