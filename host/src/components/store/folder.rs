//! One component's folder under `rollouts/` in the cache: its record, and the code that the record
//! names. `--cache-size` does not apply here. Every function blocks.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use davit_wasm::{CacheDir, MAX_COMPONENT_BYTES};

use super::format::{FormatError, RecordOwner, StoredRecord};
use crate::{
    components::rollout::record::Record,
    sources::{Content, signature::Proof},
};

const PROOF_EXTENSION: &str = "proof";
const RECORD: &str = "record.json";
const DAMAGED_RECORD: &str = "record.json.damaged";
const MAX_RECORD_BYTES: u64 = 16 << 20;
/// Another host that shares the folder may be about to record one of the newest files.
const SPARE_FILES: usize = 2;
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq)]
pub(crate) struct RecordFolder(PathBuf);

impl RecordFolder {
    pub(super) fn of(cache_dir: &Path, owner: &RecordOwner) -> Self {
        Self(cache_dir.join("rollouts").join(owner.key()))
    }

    /// The folders of all components.
    pub(crate) fn list(cache_dir: &Path) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(cache_dir.join("rollouts")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        entries.map(|entry| Ok(Self(entry?.path()))).collect()
    }

    /// The readable records of all components in this one's cache folder.
    pub(super) fn all_records(&self) -> io::Result<Vec<StoredRecord>> {
        let folders = Self::list(self.0.ancestors().nth(2).unwrap_or(&self.0))?;
        Ok(folders
            .iter()
            .filter_map(|folder| folder.read().ok()??.ok())
            .collect())
    }

    pub(crate) fn name(&self) -> String {
        self.0
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    }

    pub(super) fn record_path(&self) -> PathBuf {
        self.0.join(RECORD)
    }

    /// Makes the folder, and refuses one that others can write: it decides which code runs.
    fn open(&self) -> io::Result<CacheDir> {
        CacheDir::open(self.0.clone(), u64::MAX)
    }

    fn read_file(&self, name: &str, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
        if !self.0.join(name).try_exists()? {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        let file = self.open()?.open_file(name)?;
        file.take(max_bytes).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    fn write_file(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.open()?.put(name, bytes)?;
        File::open(self.0.join(name))?.sync_all()
    }

    pub(crate) fn read(&self) -> io::Result<Option<Result<StoredRecord, FormatError>>> {
        let json = self.read_file(RECORD, MAX_RECORD_BYTES)?;
        Ok(json.map(|json| StoredRecord::parse(&json)))
    }

    /// Replaces the record with what `change` makes of it, under a lock that all writers take.
    pub(crate) fn update<E: From<io::Error>>(
        &self,
        owner: &RecordOwner,
        change: impl FnOnce(Option<Result<StoredRecord, FormatError>>) -> Result<Record, E>,
    ) -> Result<Record, E> {
        let _lock = self.lock()?;
        let stored = self.read()?;
        let is_damaged = matches!(stored, Some(Err(_)));
        let record = change(stored)?;
        if is_damaged {
            fs::rename(self.record_path(), self.0.join(DAMAGED_RECORD))?;
        }
        let json = StoredRecord::new(owner.clone(), record.clone()).to_json();
        self.write_file(RECORD, json.as_bytes())?;
        Ok(record)
    }

    fn lock(&self) -> io::Result<File> {
        let (folder, began) = (File::open(self.open()?.path())?, Instant::now());
        loop {
            match folder.try_lock() {
                Err(fs::TryLockError::WouldBlock) if began.elapsed() < LOCK_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(fs::TryLockError::WouldBlock) => {
                    return Err(io::Error::other("another process keeps it locked"));
                }
                result => return result.map(|()| folder).map_err(Into::into),
            }
        }
    }

    pub(super) fn code(&self, digest: &str) -> Option<Content> {
        let wasm = self.read_file(&code_name(digest), MAX_COMPONENT_BYTES);
        let content = Some(Content::of(wasm.ok()??)).filter(|content| content.digest == digest)?;
        let proof = self
            .read_file(&proof_name(digest), Proof::MAX_BYTES)
            .ok()
            .flatten();
        Some(Content {
            proof: proof.and_then(|json| serde_json::from_slice(&json).ok()),
            ..content
        })
    }

    pub(super) fn keep_code(&self, content: &Content) -> io::Result<()> {
        if let Some(proof) = &content.proof {
            self.write_file(&proof_name(&content.digest), &serde_json::to_vec(proof)?)?;
        }
        let name = code_name(&content.digest);
        match self.read_file(&name, MAX_COMPONENT_BYTES) {
            Ok(Some(kept)) if kept == content.wasm => Ok(()),
            _ => self.write_file(&name, &content.wasm),
        }
    }

    /// Removes code that no revision in `needed` has.
    pub(super) fn prune(&self, needed: &[String]) -> io::Result<()> {
        let needed: Vec<_> = needed.iter().map(|digest| code_name(digest)).collect();
        let mut unneeded = Vec::new();
        for path in self.code_files()? {
            if !needed.iter().any(|name| path.ends_with(name)) {
                unneeded.push((path.metadata()?.modified()?, path));
            }
        }
        unneeded.sort();
        let mut oldest = unneeded.iter().rev().skip(SPARE_FILES);
        oldest.try_for_each(|(_, path)| {
            // Only signed code has one.
            let _ = fs::remove_file(path.with_extension(PROOF_EXTENSION));
            fs::remove_file(path)
        })
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.0)
    }

    /// Moves the code of `old` here and removes that folder, since the component's source changed.
    pub(super) fn take_over_from(&self, old: &Self) -> io::Result<()> {
        if self == old || !old.0.try_exists()? {
            return Ok(());
        }
        self.open()?;
        for path in old.code_files()? {
            fs::rename(&path, self.0.join(path.file_name().unwrap_or_default()))?;
        }
        fs::remove_dir_all(&old.0)
    }

    fn code_files(&self) -> io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| {
            path.extension()
                .is_some_and(|extension| extension == "wasm")
        });
        Ok(paths)
    }
}

fn proof_name(digest: &str) -> String {
    format!("{}.{PROOF_EXTENSION}", digest.trim_start_matches("sha256:"))
}

fn code_name(digest: &str) -> String {
    format!("{}.wasm", digest.trim_start_matches("sha256:"))
}
