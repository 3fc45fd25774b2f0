//! Machine code on disk, shared by all hosts of one user.
//!
//! Wasmtime runs these files unchecked. So the folder is private, a file appears only by rename,
//! and its name carries a checksum that is verified before each use.

use std::{
    fs::{self, DirBuilder, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use sha2::{Digest, Sha256};
use wasmtime::component::Component;

use crate::code::hex;

pub(super) struct CodeCache {
    dir: PathBuf,
    engine: wasmtime::Engine,
    engine_id: u64,
    max_bytes: u64,
}

impl CodeCache {
    pub(super) fn open(cache_dir: &Path, engine: &wasmtime::Engine, max_bytes: u64) -> io::Result<Self> {
        let dir = cache_dir.join("compiled");
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        if !is_private(&fs::metadata(&dir)?) {
            return Err(io::Error::other(format!("other users can write to {}", dir.display())));
        }
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        Ok(Self { dir, engine: engine.clone(), engine_id: hasher.finish(), max_bytes })
    }

    /// A file's name is this, then its checksum.
    fn prefix(&self, digest: &str) -> String {
        format!("{}-{:016x}-", digest.trim_start_matches("sha256:"), self.engine_id)
    }

    /// A file that is damaged is removed, and counts as absent.
    pub(super) fn load(&self, digest: &str) -> Option<Component> {
        let prefix = self.prefix(digest);
        fs::read_dir(&self.dir).ok()?.flatten().find_map(|entry| {
            let checksum = entry.file_name().to_str()?.strip_prefix(&prefix)?.to_owned();
            let loaded = self.load_file(&entry.path(), &checksum);
            loaded.inspect_err(|_| drop(fs::remove_file(entry.path()))).ok()
        })
    }

    #[allow(unsafe_code)]
    fn load_file(&self, path: &Path, checksum: &str) -> wasmtime::Result<Component> {
        let mut file = File::open(path)?;
        wasmtime::ensure!(is_private(&file.metadata()?), "the file is not private");
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        wasmtime::ensure!(hex(&hasher.finalize()) == checksum, "the checksum differs");
        // The time of the last use decides what is evicted; a read-only cache still serves.
        let _ = file.set_modified(SystemTime::now());
        // SAFETY: only this user can write the file, its checksum matches, and no host changes a
        // file in place.
        let mapped = unsafe { Component::deserialize_file(&self.engine, path) };
        // Mapping fails on a file system that is mounted noexec.
        mapped.or_else(|_| {
            let machine_code = fs::read(path)?;
            wasmtime::ensure!(hex(&Sha256::digest(&machine_code)) == checksum, "the checksum differs");
            super::deserialize(&self.engine, &machine_code)
        })
    }

    pub(super) fn store(&self, digest: &str, machine_code: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(machine_code)?;
        file.persist(self.dir.join(self.prefix(digest) + &hex(&Sha256::digest(machine_code))))?;
        self.evict()
    }

    /// A host that has mapped a file keeps it, even once it is removed here.
    fn evict(&self) -> io::Result<()> {
        let describe =
            |entry: fs::DirEntry| entry.metadata().and_then(|it| Ok((it.modified()?, it.len(), entry.path()))).ok();
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(describe).collect();
        files.sort();
        let mut total = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            total += bytes;
            if total > self.max_bytes {
                // Another host may have removed it first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::engine::wasmtime_engine;

    const EMPTY_COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

    fn cache_with_room_for(files: u64) -> (tempfile::TempDir, CodeCache, Vec<u8>) {
        let (dir, engine) = (tempfile::tempdir().unwrap(), wasmtime_engine().unwrap());
        let machine_code = engine.precompile_component(EMPTY_COMPONENT).unwrap();
        let cache = CodeCache::open(dir.path(), &engine, files * machine_code.len() as u64).unwrap();
        (dir, cache, machine_code)
    }

    fn files(cache: &CodeCache) -> Vec<PathBuf> {
        fs::read_dir(&cache.dir).unwrap().map(|entry| entry.unwrap().path()).collect()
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
            File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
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
        fs::set_permissions(&cache.dir, fs::Permissions::from_mode(0o777)).unwrap();
        let refusal = CodeCache::open(dir.path(), &cache.engine, 1).err().unwrap();
        assert!(refusal.to_string().contains("other users can write"), "{refusal}");
    }
}
