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
pub(super) struct BlobCache(CacheDir, String);

impl BlobCache {
    pub(super) fn open(cache_dir: &Path, max_bytes: u64) -> io::Result<Self> {
        CacheDir::open(cache_dir.join("oci"), max_bytes).map(|dir| Self(dir, String::new()))
    }

    /// A cached pull needs no login, so one tenant must not find another's.
    pub(super) fn of_tenant(self, namespace: &str) -> Self {
        Self(self.0, format!("{namespace}."))
    }

    fn name(&self, digest: &str, extension: &str) -> String {
        format!(
            "{}{}.{extension}",
            self.1,
            digest.trim_start_matches("sha256:")
        )
    }

    fn blob_name(&self, digest: &str) -> String {
        self.name(digest, "wasm")
    }

    fn record_name(&self, reference: &str) -> String {
        self.name(&davit_wasm::digest(reference.as_bytes()), "ref")
    }

    /// Of a reference, since the same code may be signed in one repository and not in another.
    fn proof_name(&self, reference: &str) -> String {
        self.name(&davit_wasm::digest(reference.as_bytes()), "proof")
    }

    /// What was last pulled for `reference`, with its proof. The caller checks that.
    pub(super) fn last_pull(&self, reference: &str) -> Option<Content> {
        let proof = self
            .read(&self.proof_name(reference))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok());
        Some(Content {
            proof,
            ..self.load(&self.recall(reference)?)?
        })
    }

    /// The digest of what was last pulled for `reference`.
    pub(super) fn recall(&self, reference: &str) -> Option<String> {
        String::from_utf8(self.read(&self.record_name(reference)).ok()?)
            .ok()
            .filter(|digest| is_digest(digest))
    }

    /// A blob that is damaged is removed, and counts as absent.
    pub(super) fn load(&self, digest: &str) -> Option<Content> {
        let content = Content::of(self.read(&self.blob_name(digest)).ok()?);
        if content.digest != digest {
            self.0.remove(self.blob_name(digest));
            return None;
        }
        Some(content)
    }

    pub(super) fn store(&self, reference: &str, content: &Content) -> io::Result<()> {
        if self.0.use_file(&self.blob_name(&content.digest)).is_err() {
            self.0
                .put(&self.blob_name(&content.digest), &content.wasm)?;
        }
        if let Some(proof) = &content.proof {
            self.0
                .put(&self.proof_name(reference), &serde_json::to_vec(proof)?)?;
        }
        if self.recall(reference).as_ref() != Some(&content.digest) {
            self.0
                .put(&self.record_name(reference), content.digest.as_bytes())?;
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
        fs::write(cache.0.path().join(cache.blob_name(&content.digest)), "who").unwrap();
        assert_eq!(stored(&cache, "a:1"), None);
        assert!(
            !cache
                .0
                .path()
                .join(cache.blob_name(&content.digest))
                .exists()
        );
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
