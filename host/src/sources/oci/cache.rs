//! Pulled components on disk, and what each reference last stood for.
//!
//! All hosts of one user share the folder. A file appears only by rename, and a blob is checked
//! against its name before each use. Every function blocks.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use davit_wasm::MAX_COMPONENT_BYTES;

use crate::sources::{Content, is_digest};

/// What even a tiny file takes on disk.
const BLOCK_BYTES: u64 = 4096;

#[derive(Clone)]
pub(super) struct BlobCache {
    dir: PathBuf,
    max_bytes: u64,
}

impl BlobCache {
    pub(super) fn open(cache_dir: &Path, max_bytes: u64) -> io::Result<Self> {
        let dir = cache_dir.join("oci");
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let metadata = fs::metadata(&dir)?;
        // Whoever can write here decides what a tag stands for while its registry is down.
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("other users can write to {}", dir.display())));
        }
        Ok(Self { dir, max_bytes })
    }

    /// The digest of what was last pulled for `reference`.
    pub(super) fn recall(&self, reference: &str) -> Option<String> {
        String::from_utf8(read(&self.record(reference)).ok()?).ok().filter(|digest| is_digest(digest))
    }

    /// A blob that is damaged is removed, and counts as absent.
    pub(super) fn load(&self, digest: &str) -> Option<Content> {
        let content = Content::of(read(&self.blob(digest)).ok()?);
        if content.digest != digest {
            let _ = fs::remove_file(self.blob(digest));
            return None;
        }
        Some(content)
    }

    pub(super) fn store(&self, reference: &str, content: &Content) -> io::Result<()> {
        if !self.blob(&content.digest).exists() {
            self.write(self.blob(&content.digest), &content.wasm)?;
        }
        if self.recall(reference).as_ref() != Some(&content.digest) {
            self.write(self.record(reference), content.digest.as_bytes())?;
        }
        self.evict()
    }

    fn blob(&self, digest: &str) -> PathBuf {
        self.dir.join(digest.trim_start_matches("sha256:")).with_extension("wasm")
    }

    fn record(&self, reference: &str) -> PathBuf {
        self.blob(&davit_wasm::digest(reference.as_bytes())).with_extension("ref")
    }

    fn write(&self, path: PathBuf, bytes: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    }

    /// The least recently used go first, and with them whatever a killed host left half written.
    fn evict(&self) -> io::Result<()> {
        let describe =
            |entry: fs::DirEntry| entry.metadata().and_then(|it| Ok((it.modified()?, it.len(), entry.path()))).ok();
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(describe).collect();
        files.sort();
        let mut total = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            total += bytes.max(BLOCK_BYTES);
            if total > self.max_bytes {
                // Another host may have removed it first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // Marks the use; a read-only cache still serves.
    let _ = file.set_modified(SystemTime::now());
    file.take(MAX_COMPONENT_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn stored(cache: &BlobCache, reference: &str) -> Option<Vec<u8>> {
        Some(cache.load(&cache.recall(reference)?)?.wasm.into())
    }

    #[test]
    fn a_damaged_blob_is_removed_and_never_served() {
        let dir = tempfile::tempdir().unwrap();
        let (cache, content) = (BlobCache::open(dir.path(), 1 << 20).unwrap(), Content::of(b"whole".into()));
        cache.store("a:1", &content).unwrap();
        assert_eq!((stored(&cache, "a:1"), stored(&cache, "a:2")), (Some(b"whole".into()), None));
        fs::write(cache.blob(&content.digest), "who").unwrap();
        assert_eq!(stored(&cache, "a:1"), None);
        assert!(!cache.blob(&content.digest).exists());
    }

    #[test]
    fn the_least_recently_used_pull_goes_first() {
        let dir = tempfile::tempdir().unwrap();
        let cache = BlobCache::open(dir.path(), 4 * BLOCK_BYTES).unwrap();
        let store = |name: &str| cache.store(name, &Content::of(name.into())).unwrap();
        ["a", "b"].into_iter().for_each(store);
        for entry in fs::read_dir(&cache.dir).unwrap() {
            File::open(entry.unwrap().path()).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        stored(&cache, "a").unwrap();
        store("c");
        assert_eq!(["a", "b", "c"].map(|name| stored(&cache, name).is_some()), [true, false, true]);
    }

    #[test]
    fn the_folder_is_private_and_refused_otherwise() {
        let dir = tempfile::tempdir().unwrap();
        let cache = BlobCache::open(dir.path(), 1).unwrap();
        assert_eq!(fs::metadata(&cache.dir).unwrap().mode() & 0o777, 0o700);
        fs::set_permissions(&cache.dir, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(BlobCache::open(dir.path(), 1).err().unwrap().to_string().contains("other users can write"));
    }
}
