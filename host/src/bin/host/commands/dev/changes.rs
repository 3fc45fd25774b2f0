//! Notices saves. Polling works on every file system and with every editor's way of saving.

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
/// Lets a save of several files end, and outlasts the clock tick behind their timestamps.
const SETTLE_TIME: Duration = Duration::from_millis(50);
const DEEPEST: u32 = 16;
/// Not every file, since a log that is written into the project would start build after build.
const SOURCE_EXTENSIONS: [&str; 5] = ["py", "rs", "sh", "toml", "wit"];
const SOURCE_NAMES: [&str; 2] = [CRD_FILE, "requirements.txt"];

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

    /// Returns at once the first time, and then when the sources differ from those at its last return.
    /// So a save between two calls counts.
    pub(super) async fn next(&mut self) -> Result<(), JoinError> {
        loop {
            let now = self.look().await?;
            if self.seen == Some(now) {
                sleep(POLL_INTERVAL).await;
                continue;
            }
            sleep(SETTLE_TIME).await;
            if self.look().await? == now {
                self.seen = Some(now);
                return Ok(());
            }
        }
    }

    async fn look(&self) -> Result<u64, JoinError> {
        let folders = self.folders.clone();
        let look = move || {
            folders
                .iter()
                .map(|it| fingerprint(it, DEEPEST, false))
                .fold(0, u64::wrapping_add)
        };
        tokio::task::spawn_blocking(look).await
    }
}

/// A sum, so that the order of the listing does not matter.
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
                    .any(|it| path.join(it).exists());
            return (depth > 0 && !is_made)
                .then(|| fingerprint(&path, depth - 1, in_src || name == "src"));
        }
        let has_extension = path
            .extension()
            .is_some_and(|it| SOURCE_EXTENSIONS.iter().any(|known| it == *known));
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
