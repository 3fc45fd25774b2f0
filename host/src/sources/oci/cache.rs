//! Pulled components on disk, and what each reference last stood for.
//!
//! A blob is checked against its name before each use. Every function blocks.

use std::{
    io::{self, Read},
    path::Path,
};

use davit_wasm::{CacheDir, MAX_COMPONENT_BYTES};

use crate::sources::{Content, is_digest};

#[derive(Clone)]
pub(super) struct BlobCache(CacheDir);

impl BlobCache {
    pub(super) fn open(cache_dir: &Path, max_bytes: u64) -> io::Result<Self> {
        CacheDir::open(cache_dir.join("oci"), max_bytes).map(Self)
    }

    /// The digest of what was last pulled for `reference`.
    pub(super) fn recall(&self, reference: &str) -> Option<String> {
        String::from_utf8(self.read(&record_name(reference)).ok()?)
            .ok()
            .filter(|digest| is_digest(digest))
    }

    /// A blob that is damaged is removed, and counts as absent.
    pub(super) fn load(&self, digest: &str) -> Option<Content> {
        let content = Content::of(self.read(&blob_name(digest)).ok()?);
        if content.digest != digest {
            self.0.remove(blob_name(digest));
            return None;
        }
        Some(content)
    }

    pub(super) fn store(&self, reference: &str, content: &Content) -> io::Result<()> {
        if self.0.use_file(&blob_name(&content.digest)).is_err() {
            self.0.put(&blob_name(&content.digest), &content.wasm)?;
        }
        if self.recall(reference).as_ref() != Some(&content.digest) {
            self.0
                .put(&record_name(reference), content.digest.as_bytes())?;
        }
        Ok(())
    }

    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0
            .use_file(name)?
            .take(MAX_COMPONENT_BYTES)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

fn blob_name(digest: &str) -> String {
    format!("{}.wasm", digest.trim_start_matches("sha256:"))
}

fn record_name(reference: &str) -> String {
    format!(
        "{}.ref",
        davit_wasm::digest(reference.as_bytes()).trim_start_matches("sha256:")
    )
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, File},
        os::unix::fs::{MetadataExt, PermissionsExt},
        time::SystemTime,
    };

    use super::*;

    fn stored(cache: &BlobCache, reference: &str) -> Option<Vec<u8>> {
        Some(cache.load(&cache.recall(reference)?)?.wasm.into())
    }

    #[test]
    fn a_damaged_blob_is_removed_and_never_served() {
        let dir = tempfile::tempdir().unwrap();
        let (cache, content) = (
            BlobCache::open(dir.path(), 1 << 20).unwrap(),
            Content::of(b"whole".into()),
        );
        cache.store("a:1", &content).unwrap();
        assert_eq!(
            (stored(&cache, "a:1"), stored(&cache, "a:2")),
            (Some(b"whole".into()), None)
        );
        fs::write(cache.0.path().join(blob_name(&content.digest)), "who").unwrap();
        assert_eq!(stored(&cache, "a:1"), None);
        assert!(!cache.0.path().join(blob_name(&content.digest)).exists());
    }

    #[test]
    fn the_least_recently_used_pull_goes_first() {
        let dir = tempfile::tempdir().unwrap();
        let cache = BlobCache::open(dir.path(), 4 * 4096).unwrap();
        let store = |name: &str| cache.store(name, &Content::of(name.into())).unwrap();
        ["a", "b"].into_iter().for_each(store);
        for entry in fs::read_dir(cache.0.path()).unwrap() {
            File::open(entry.unwrap().path())
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
        }
        stored(&cache, "a").unwrap();
        store("c");
        assert_eq!(
            ["a", "b", "c"].map(|name| stored(&cache, name).is_some()),
            [true, false, true]
        );
    }

    #[test]
    fn the_folder_is_private_and_refused_otherwise() {
        let dir = tempfile::tempdir().unwrap();
        let cache = BlobCache::open(dir.path(), 1).unwrap();
        assert_eq!(fs::metadata(cache.0.path()).unwrap().mode() & 0o777, 0o700);
        fs::set_permissions(cache.0.path(), fs::Permissions::from_mode(0o777)).unwrap();
        assert!(
            BlobCache::open(dir.path(), 1)
                .err()
                .unwrap()
                .to_string()
                .contains("other users can write")
        );
    }
}
