//! Machine code on disk, shared by all hosts of one user.
//!
//! Wasmtime runs these files unchecked, so each name carries a checksum that is verified before
//! use.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    path::Path,
};

use sha2::{Digest, Sha256};
use wasmtime::component::Component;

use crate::{CacheDir, code::hex};

pub(super) struct CodeCache {
    dir: CacheDir,
    engine: wasmtime::Engine,
    engine_id: u64,
}

impl CodeCache {
    pub(super) fn open(
        cache_dir: &Path,
        engine: &wasmtime::Engine,
        max_bytes: u64,
    ) -> io::Result<Self> {
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        Ok(Self {
            dir: CacheDir::open(cache_dir.join("compiled"), max_bytes)?,
            engine: engine.clone(),
            engine_id: hasher.finish(),
        })
    }

    /// A file's name is this prefix followed by the file's checksum.
    fn prefix(&self, digest: &str) -> String {
        format!(
            "{}-{:016x}-",
            digest.trim_start_matches("sha256:"),
            self.engine_id
        )
    }

    /// A file that is damaged is removed, and counts as absent.
    pub(super) fn load(&self, digest: &str) -> Option<Component> {
        let prefix = self.prefix(digest);
        fs::read_dir(self.dir.path())
            .ok()?
            .flatten()
            .find_map(|entry| {
                let name = entry.file_name().into_string().ok()?;
                self.load_file(&name, name.strip_prefix(&prefix)?)
                    .inspect_err(|_| self.dir.remove(&name))
                    .ok()
            })
    }

    #[allow(unsafe_code)]
    fn load_file(&self, name: &str, checksum: &str) -> wasmtime::Result<Component> {
        let (mut file, path) = (self.dir.use_file(name)?, self.dir.path().join(name));
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        wasmtime::ensure!(hex(&hasher.finalize()) == checksum, "the checksum differs");
        // SAFETY: only this user can write the file, its checksum matches, and no host changes a
        // file in place.
        let mapped = unsafe { Component::deserialize_file(&self.engine, &path) };
        // Mapping fails on a file system that is mounted noexec.
        mapped.or_else(|_| {
            let machine_code = fs::read(&path)?;
            wasmtime::ensure!(
                hex(&Sha256::digest(&machine_code)) == checksum,
                "the checksum differs"
            );
            super::deserialize(&self.engine, &machine_code)
        })
    }

    pub(super) fn store(&self, digest: &str, machine_code: &[u8]) -> io::Result<()> {
        self.dir.put(
            &(self.prefix(digest) + &hex(&Sha256::digest(machine_code))),
            machine_code,
        )
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::PermissionsExt, path::PathBuf, time::SystemTime};

    use super::*;
    use crate::engine::wasmtime_engine;

    const EMPTY_COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

    fn cache_with_room_for(files: u64) -> (tempfile::TempDir, CodeCache, Vec<u8>) {
        let (dir, engine) = (tempfile::tempdir().unwrap(), wasmtime_engine().unwrap());
        let machine_code = engine.precompile_component(EMPTY_COMPONENT).unwrap();
        let cache = CodeCache::open(
            dir.path(),
            &engine,
            files * machine_code.len().max(4096) as u64,
        )
        .unwrap();
        (dir, cache, machine_code)
    }

    fn files(cache: &CodeCache) -> Vec<PathBuf> {
        fs::read_dir(cache.dir.path())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    #[test]
    fn a_damaged_file_is_removed_and_never_run() {
        let (_dir, cache, mut machine_code) = cache_with_room_for(2);
        cache.store("sha256:a", &machine_code).unwrap();
        assert!(cache.load("sha256:a").is_some());
        assert!(cache.load("sha256:b").is_none());

        machine_code.push(0);
        fs::write(&files(&cache)[0], machine_code).unwrap();
        assert!(cache.load("sha256:a").is_none());
        assert_eq!(files(&cache), Vec::<PathBuf>::new());
    }

    #[test]
    fn the_least_recently_used_file_goes_first() {
        let (_dir, cache, machine_code) = cache_with_room_for(2);
        for digest in ["sha256:a", "sha256:b"] {
            cache.store(digest, &machine_code).unwrap();
        }
        for path in files(&cache) {
            File::open(path)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
        }
        cache.load("sha256:a").unwrap();
        cache.store("sha256:c", &machine_code).unwrap();
        assert_eq!(
            ["sha256:a", "sha256:b", "sha256:c"].map(|digest| cache.load(digest).is_some()),
            [true, false, true]
        );
    }

    #[test]
    fn a_folder_that_others_can_write_is_refused() {
        let (dir, cache, _) = cache_with_room_for(1);
        fs::set_permissions(cache.dir.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let error = CodeCache::open(dir.path(), &cache.engine, 1).err().unwrap();
        assert!(
            error.to_string().contains("other users can write"),
            "{error}"
        );
    }
}
