//! Follows a local file, however it is replaced: in place, by rename, or behind a symlink.

use std::{
    fs::Metadata,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use davit_core::guest::limits::Limit;
use flate2::read::MultiGzDecoder;
use tokio::time::Instant;

use super::{Content, SizeLimit, backoff, blocking};
use crate::file_events::{FileEvents, QUICK_POLL};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// A file must stand still this long before it is read. That outlasts the clock tick behind its
/// timestamps, so no later write can look like the version that was read.
const SETTLE_TIME: Duration = Duration::from_millis(30);
/// A read can fail for reasons that pass without a change to the file.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Differs whenever a file may have changed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fingerprint(Result<[i128; 5], io::ErrorKind>);

impl Fingerprint {
    /// Blocks.
    pub(crate) fn of(path: &Path) -> Self {
        Self::from(std::fs::metadata(path))
    }

    fn is_fresh(self) -> bool {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.0.is_ok_and(|[.., changed_at]| {
            now.saturating_sub(SETTLE_TIME).as_nanos() < changed_at.unsigned_abs()
        })
    }
}

impl From<io::Result<Metadata>> for Fingerprint {
    fn from(metadata: io::Result<Metadata>) -> Self {
        let nanos =
            |seconds: i64, nanos: i64| i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
        let describe = |metadata: Metadata| {
            [
                metadata.dev().into(),
                metadata.ino().into(),
                metadata.len().into(),
                nanos(metadata.mtime(), metadata.mtime_nsec()),
                nanos(metadata.ctime(), metadata.ctime_nsec()),
            ]
        };
        Self(metadata.map(describe).map_err(|error| error.kind()))
    }
}

pub(super) struct FileFollower {
    path: PathBuf,
    size: SizeLimit,
    seen: Option<Fingerprint>,
    failures: u32,
}

impl FileFollower {
    pub(super) fn new(path: PathBuf, size: SizeLimit) -> Self {
        Self {
            path,
            size,
            seen: None,
            failures: 0,
        }
    }

    /// What the file holds: at once the first time, and then whenever it may have changed.
    pub(super) async fn next(&mut self) -> Result<Content, String> {
        let retry_at = (self.failures > 0)
            .then(|| Instant::now() + backoff(self.failures, FIRST_RETRY, LONGEST_RETRY));
        let mut events = FileEvents::new(vec![self.path.clone()], QUICK_POLL);
        loop {
            let before = self.fingerprint().await;
            if self.seen == Some(before) && retry_at.is_none_or(|at| Instant::now() < at) {
                match retry_at {
                    Some(_) => tokio::time::sleep(QUICK_POLL).await,
                    None => events.next().await,
                }
                continue;
            }
            if self.seen.is_some() || before.is_fresh() {
                tokio::time::sleep(SETTLE_TIME).await;
                if self.fingerprint().await != before {
                    continue;
                }
            }
            let (path, size) = (self.path.clone(), self.size.clone());
            let content = blocking(move || read(&path, &size)).await.flatten();
            if self.fingerprint().await == before {
                self.seen = Some(before);
                self.failures = if content.is_ok() {
                    0
                } else {
                    self.failures.saturating_add(1)
                };
                return content;
            }
        }
    }

    async fn fingerprint(&self) -> Fingerprint {
        tokio::fs::metadata(&self.path).await.into()
    }
}

/// Blocks.
pub(super) fn read(path: &Path, size: &SizeLimit) -> Result<Content, String> {
    let unreadable = |error: io::Error| {
        let remedy = match error.kind() {
            io::ErrorKind::NotFound => {
                "check the path, or build the guest with `cargo build --release --target wasm32-wasip2`"
            }
            _ => "let the host's user read it",
        };
        format!("cannot read {}: {error}; {remedy}", path.display())
    };
    // Opening a pipe would wait for ever.
    let metadata = std::fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(format!(
            "{} is not a regular file; name a .wasm file",
            path.display()
        ));
    }
    size.check(metadata.len())
        .map_err(|problem| format!("{}: {problem}", path.display()))?;
    // If it grows meanwhile, its fingerprint changes and it is read again.
    let mut wasm = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(size.bytes()).read_to_end(&mut wasm))
        .map_err(unreadable)?;
    if wasm.starts_with(&GZIP_MAGIC) {
        wasm = unpack(&wasm, size).map_err(|problem| format!("{}: {problem}", path.display()))?;
    }
    Ok(Content::of(wasm))
}

fn unpack(packed: &[u8], size: &SizeLimit) -> Result<Vec<u8>, String> {
    let mut wasm = Vec::new();
    let unpacked = MultiGzDecoder::new(packed)
        .take(size.bytes() + 1)
        .read_to_end(&mut wasm);
    unpacked.map_err(|error| format!("it is gzipped, and cannot be unpacked: {error}"))?;
    if wasm.len() as u64 > size.bytes() {
        return Err(format!(
            "it is too large once unpacked: {}",
            size.0.hit(Limit::ComponentSize)
        ));
    }
    Ok(wasm)
}
