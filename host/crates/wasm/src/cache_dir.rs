//! A bounded folder that all hosts of one user share. Every function blocks.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

/// What even a tiny file takes on disk.
const BLOCK_BYTES: u64 = 4096;

/// Holds files that decide which code a host runs, so no other user may write to the folder. Each
/// file is put in place by a rename, so a reader never sees half of one.
#[derive(Clone, Debug)]
pub struct CacheDir {
    path: PathBuf,
    max_bytes: u64,
}

impl CacheDir {
    /// Creates the folder if it is missing. Fails if other users can write to the folder.
    pub fn open(path: PathBuf, max_bytes: u64) -> io::Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)?;
        check_private(&path, &fs::metadata(&path)?)?;
        Ok(Self { path, max_bytes })
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens a file for reading. It is refused if other users can write to it.
    pub fn open_file(&self, name: &str) -> io::Result<File> {
        let path = self.path.join(name);
        let file = File::open(&path)?;
        check_private(&path, &file.metadata()?)?;
        Ok(file)
    }

    /// As [`Self::open_file`], and marks the file as used.
    pub fn use_file(&self, name: &str) -> io::Result<File> {
        let file = self.open_file(name)?;
        // Ignore a failure, so that a read-only cache can still be used.
        let _ = file.set_modified(SystemTime::now());
        Ok(file)
    }

    /// Writes a file. If the folder is then too large, removes the least recently used files,
    /// including any that a killed host left half written. A host that has a removed file open or
    /// mapped can still use it.
    pub fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
        file.write_all(bytes)?;
        file.persist(self.path.join(name))?;

        let describe = |entry: fs::DirEntry| {
            entry
                .metadata()
                .and_then(|file| Ok((file.modified()?, file.len(), entry.file_name())))
                .ok()
        };
        let mut files: Vec<_> = fs::read_dir(&self.path)?
            .flatten()
            .filter_map(describe)
            .collect();
        files.sort();
        let mut total = 0;
        for (_, bytes, name) in files.into_iter().rev() {
            total += bytes.max(BLOCK_BYTES);
            if total > self.max_bytes {
                self.remove(name);
            }
        }
        Ok(())
    }

    /// Removes a file, unless another host has done so first.
    pub fn remove(&self, name: impl AsRef<Path>) {
        let _ = fs::remove_file(self.path.join(name));
    }
}

fn check_private(path: &Path, metadata: &fs::Metadata) -> io::Result<()> {
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!(
            "other users can write to {}",
            path.display()
        )));
    }
    Ok(())
}
