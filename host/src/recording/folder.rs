//! One component's recordings on disk: at most one for each key. Every function blocks.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use davit_core::Key;

use super::format::Recording;

pub(super) const MAX_RECORDINGS: usize = 20;
const MAX_BYTES: u64 = 64 << 20;
const EXTENSION: &str = ".recording.json";

/// Makes a folder that only this user can enter.
pub(super) fn create_private(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
}

pub(super) struct RecordingFolder(PathBuf);

impl RecordingFolder {
    pub(super) fn new(root: &Path, component: &str) -> Self {
        Self(root.join(component))
    }

    /// A key may hold any character, so the name has only a readable hint of it, and a digest.
    fn prefix(key: &Key) -> String {
        let hint = key
            .name()
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || *c == '-');
        let digest = davit_wasm::digest(
            serde_json::json!([key.namespace(), key.name()])
                .to_string()
                .as_bytes(),
        );
        format!(
            "{}_{}.",
            hint.take(40).collect::<String>(),
            &digest["sha256:".len()..][..16]
        )
    }

    /// Stores a recording, and removes the oldest ones that are past the limits.
    pub(super) fn put(&self, recording: &Recording) -> Result<PathBuf, String> {
        let controller = davit_core::text::truncate(&recording.controller, 128);
        let path = self.0.join(format!(
            "{}{controller}{EXTENSION}",
            Self::prefix(&recording.key()?)
        ));
        let write = || {
            create_private(&self.0)?;
            // Only its owner can read a temporary file.
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(&recording.to_json())?;
            file.persist(&path)?;
            let mut bytes = 0;
            for (position, (_, size, old)) in self.newest_first()?.into_iter().enumerate() {
                bytes += size;
                if old != path && (position >= MAX_RECORDINGS || bytes > MAX_BYTES) {
                    let _ = fs::remove_file(old);
                }
            }
            Ok(())
        };
        write()
            .map_err(|error: io::Error| format!("cannot write in {}: {error}", self.0.display()))?;
        Ok(path)
    }

    fn newest_first(&self) -> io::Result<Vec<(SystemTime, u64, PathBuf)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry
                .ok()
                .filter(|entry| entry.file_name().to_string_lossy().ends_with(EXTENSION))?;
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.0)?.filter_map(describe).collect();
        files.sort_by(|a, b| b.cmp(a));
        Ok(files)
    }

    /// The recordings of `key` under `root`, by their controllers as `COMPONENT/NAME`.
    pub(super) fn find(root: &Path, key: &Key) -> io::Result<Vec<(String, PathBuf)>> {
        let (prefix, mut found) = (Self::prefix(key), Vec::new());
        for component in fs::read_dir(root)? {
            let component = component?;
            for (.., path) in Self(component.path()).newest_first().unwrap_or_default() {
                let name = path
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned();
                if let Some(controller) = name
                    .strip_prefix(&prefix)
                    .and_then(|rest| rest.strip_suffix(EXTENSION))
                {
                    found.push((
                        format!("{}/{controller}", component.file_name().display()),
                        path,
                    ));
                }
            }
        }
        found.sort();
        Ok(found)
    }
}
