//! Notices when the content of files changes.
//!
//! Files are polled and compared by SHA-256, through symbolic links. So a touch, or a link that is
//! moved to equal content as in a mounted ConfigMap, is no change, and a dangling link is an absent
//! file.

use std::{
    collections::VecDeque,
    fmt,
    fs::File,
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use prometheus::IntCounterVec;
use sha2::{Digest, Sha256};
use tokio::{task::JoinHandle, time::Instant};

use crate::{metrics::Metrics, task::after};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// The digest of a file, or `None` if it is absent.
type Content = Option<[u8; 32]>;

/// Why a file cannot be observed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ObserverError {
    /// The path is empty.
    #[error("the path of a file to observe is empty")]
    EmptyPath,
    /// The path leads to a directory, a pipe or a device.
    #[error(
        "cannot observe {}: it is not a regular file; name each file that matters",
        .0.display()
    )]
    NotAFile(PathBuf),
    /// The file is there, but reading it fails.
    #[error("cannot read the observed file {}: {source}", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// Reading the files did not finish.
    #[error(
        "reading the observed files did not finish within {READ_TIMEOUT:?}; check their file system"
    )]
    Stalled,
}

/// How a file changed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It was absent, and now exists, even if empty.
    Created,
    /// Its content differs.
    Modified,
    /// It is gone.
    Deleted,
}

impl ChangeKind {
    fn word(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        }
    }
}

/// One change, displayed as `file PATH was modified`.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct FileChange {
    /// The file, as it was given.
    pub path: PathBuf,
    /// What happened to the file.
    pub kind: ChangeKind,
}

impl fmt::Display for FileChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "file {} was {}", self.path.display(), self.kind.word())
    }
}

/// Polls a set of files.
pub struct FileObserver {
    interval: Duration,
    files: Vec<(PathBuf, Content)>,
    next_poll: Instant,
    /// Kept here so that a cancelled wait neither loses a round nor starts a second.
    reading: Option<JoinHandle<Vec<Result<Content, ObserverError>>>>,
    unreported: VecDeque<Result<FileChange, ObserverError>>,
    changes: Option<IntCounterVec>,
}

impl FileObserver {
    /// An observer of no files yet. An `interval` of less than 10 ms counts as 10 ms.
    pub fn new(interval: Duration) -> Self {
        Self {
            interval: interval.max(SHORTEST_INTERVAL),
            files: Vec::new(),
            next_poll: Instant::now(),
            reading: None,
            unreported: VecDeque::new(),
            changes: None,
        }
    }

    /// Counts changes in `davit_observed_file_changes_total`.
    #[must_use]
    pub fn with_metrics(self, metrics: &Metrics) -> Self {
        let help = "Changes that were noticed in observed files.";
        Self {
            changes: Some(metrics.counters(
                "davit_observed_file_changes_total",
                help,
                &["file", "change"],
            )),
            ..self
        }
    }

    /// Observes `path`, which need not exist, from its present state on. If it is observed already,
    /// the earlier baseline is kept.
    pub fn observe(&mut self, path: impl Into<PathBuf>) -> Result<(), ObserverError> {
        let path = path.into();
        let baseline = read(&path)?;
        self.add(path, baseline);
        Ok(())
    }

    /// As [`observe`](Self::observe), but from the `content` that the caller has read, so that a
    /// change since then is noticed. Empty content also stands for a file that is absent now.
    pub fn observe_from(
        &mut self,
        path: impl Into<PathBuf>,
        content: impl AsRef<[u8]>,
    ) -> Result<(), ObserverError> {
        let (path, content) = (path.into(), content.as_ref());
        let existed = read(&path)?.is_some() || !content.is_empty();
        self.add(path, existed.then(|| Sha256::digest(content).into()));
        Ok(())
    }

    fn add(&mut self, path: PathBuf, baseline: Content) {
        if self.files.iter().all(|(known, _)| *known != path) {
            self.files.push((path, baseline));
        }
    }

    /// Waits for the next change, for ever if no file is observed. The first call polls at once.
    ///
    /// It may be cancelled, and called again after a change or an error; no change is lost.
    pub async fn changed(&mut self) -> Result<FileChange, ObserverError> {
        loop {
            if let Some(report) = self.unreported.pop_front() {
                return report;
            }
            if self.files.is_empty() {
                return std::future::pending().await;
            }
            if Instant::now() < self.next_poll {
                tokio::time::sleep_until(self.next_poll).await;
            }
            self.poll().await?;
        }
    }

    async fn poll(&mut self) -> Result<(), ObserverError> {
        let reading = self.reading.get_or_insert_with(|| {
            let paths: Vec<_> = self.files.iter().map(|(path, _)| path.clone()).collect();
            tokio::task::spawn_blocking(move || paths.iter().map(|path| read(path)).collect())
        });
        let round = tokio::time::timeout(READ_TIMEOUT, reading)
            .await
            .map_err(|_| ObserverError::Stalled)?;
        self.reading = None;
        self.next_poll = after(self.interval);
        for ((path, known), found) in self
            .files
            .iter_mut()
            .zip(round.map_err(|_| ObserverError::Stalled)?)
        {
            let kind = match found.map(|found| (std::mem::replace(known, found), found)) {
                Ok((old, new)) if old == new => continue,
                Ok((None, _)) => ChangeKind::Created,
                Ok((_, None)) => ChangeKind::Deleted,
                Ok(_) => ChangeKind::Modified,
                Err(error) => {
                    self.unreported.push_back(Err(error));
                    continue;
                }
            };
            if let Some(changes) = &self.changes {
                changes
                    .with_label_values(&[&*path.to_string_lossy(), kind.word()])
                    .inc();
            }
            self.unreported.push_back(Ok(FileChange {
                path: path.clone(),
                kind,
            }));
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<Content, ObserverError> {
    if path.as_os_str().is_empty() {
        return Err(ObserverError::EmptyPath);
    }
    // Check the file's type before opening it, since opening a pipe would wait for a writer.
    let digest = match path.metadata() {
        Ok(metadata) if !metadata.is_file() => return Err(ObserverError::NotAFile(path.into())),
        metadata => metadata.and_then(|_| digest(File::open(path)?)),
    };
    match digest {
        Ok(digest) => Ok(Some(digest)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(source) => Err(ObserverError::Unreadable {
            path: path.into(),
            source,
        }),
    }
}

fn digest(mut file: File) -> io::Result<[u8; 32]> {
    let (mut hasher, mut buffer) = (Sha256::new(), [0; 16 * 1024]);
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Ok(hasher.finalize().into()),
            Ok(length) => hasher.update(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use futures::FutureExt;
    use tokio::time::timeout;

    use super::*;

    const INTERVAL: Duration = Duration::from_secs(5);

    /// The next change within three polls.
    async fn next(observer: &mut FileObserver) -> Option<ChangeKind> {
        Some(
            timeout(3 * INTERVAL, observer.changed())
                .await
                .ok()?
                .unwrap()
                .kind,
        )
    }

    #[tokio::test(start_paused = true)]
    async fn polls_at_once_and_then_each_interval() {
        let (folder, metrics) = (tempfile::tempdir().unwrap(), Metrics::default());
        let (path, start) = (folder.path().join("a"), Instant::now());
        let mut observer = FileObserver::new(INTERVAL).with_metrics(&metrics);
        observer.observe(&path).unwrap();
        observer.observe(&path).unwrap();
        let steps = [
            (Some(""), "created"),
            (Some("x"), "modified"),
            (Some(""), "modified"),
            (None, "deleted"),
        ];
        for (polls, (content, word)) in (0..).zip(steps) {
            content
                .map_or_else(
                    || fs::remove_file(&path),
                    |content| fs::write(&path, content),
                )
                .unwrap();
            assert_eq!(
                observer.changed().await.unwrap().to_string(),
                format!("file {} was {word}", path.display())
            );
            assert_eq!(start.elapsed(), polls * INTERVAL);
        }
        assert_eq!(next(&mut observer).await, None);
        let sample =
            format!("davit_observed_file_changes_total{{change=\"modified\",file={path:?}}} 2");
        assert!(metrics.encode().unwrap().contains(&sample));
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_content_behind_a_link_counts() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        let point_at = |target| {
            symlink(target, at("new"))
                .and_then(|()| fs::rename(at("new"), at("link")))
                .unwrap()
        };
        for (name, content) in [("a", "1"), ("b", "1"), ("c", "2")] {
            fs::write(at(name), content).unwrap();
        }
        point_at("a");
        let mut observer = FileObserver::new(INTERVAL);
        observer.observe(at("link")).unwrap();
        for (target, change) in [
            ("b", None),
            ("c", Some(ChangeKind::Modified)),
            ("gone", Some(ChangeKind::Deleted)),
        ] {
            point_at(target);
            assert_eq!(next(&mut observer).await, change);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn given_content_is_the_baseline() {
        let cases = [
            ("1", Some("1"), None),
            ("1", Some("2"), Some(ChangeKind::Modified)),
            ("1", None, Some(ChangeKind::Deleted)),
            ("", Some("1"), Some(ChangeKind::Modified)),
            ("", Some(""), None),
            ("", None, None),
        ];
        for (given, on_disk, change) in cases {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("a");
            on_disk.inspect(|content| fs::write(&path, content).unwrap());
            let mut observer = FileObserver::new(INTERVAL);
            observer.observe_from(&path, given).unwrap();
            assert_eq!(
                next(&mut observer).await,
                change,
                "{given:?} against {on_disk:?}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn neither_a_cancellation_nor_another_files_error_loses_a_change() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["a", "b"].map(|name| folder.path().join(name));
        let mut observer = FileObserver::new(INTERVAL);
        observer
            .observe(&first)
            .and_then(|()| observer.observe(&second))
            .unwrap();
        fs::create_dir(&first)
            .and_then(|()| fs::write(&second, ""))
            .unwrap();
        let report = loop {
            match observer.changed().now_or_never() {
                Some(report) => break report,
                None => tokio::task::yield_now().await,
            }
        };
        assert!(matches!(report, Err(ObserverError::NotAFile(path)) if path == first));
        assert_eq!(
            observer.changed().await.unwrap(),
            FileChange {
                path: second,
                kind: ChangeKind::Created
            }
        );
    }

    #[test]
    fn what_cannot_be_observed_is_an_error() {
        let (folder, mut observer) = (tempfile::tempdir().unwrap(), FileObserver::new(INTERVAL));
        let circle = folder.path().join("circle");
        symlink(&circle, &circle).unwrap();
        assert!(matches!(
            observer.observe(""),
            Err(ObserverError::EmptyPath)
        ));
        assert!(matches!(
            observer.observe(folder.path()),
            Err(ObserverError::NotAFile(_))
        ));
        assert!(matches!(
            observer.observe_from(circle, "x"),
            Err(ObserverError::Unreadable { .. })
        ));
    }
}
