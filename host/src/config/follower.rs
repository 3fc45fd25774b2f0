//! Follows the configuration file and the directories.
//!
//! A writer is given time to finish, and a file that vanishes is given time to come back.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use davit_core::task::{self, Task};
use tokio::{sync::watch, time::Instant};

use super::{
    ComponentConfig, ConfigError, Configured, Desired, Source,
    directory::{self, Expansion, Listing},
};
use crate::{
    file_events::{FileEvents, QUICK_POLL},
    sources::Fingerprint,
};

/// The first half of a YAML file is often valid, and would remove the components of the second.
const SETTLE_TIME: Duration = Duration::from_millis(500);
/// How long a file may be missing from a directory before its component is removed.
const ABSENCE_GRACE: Duration = Duration::from_secs(2);

type Resolved = Result<Configured, ConfigError>;

/// Reports when the list of components changes.
pub(crate) struct DesiredFollower {
    updates: watch::Receiver<Resolved>,
    last: Resolved,
    _task: Task,
}

impl DesiredFollower {
    /// `current` is the list that `desired` last resolved to.
    pub(crate) fn new(desired: Desired, current: Configured) -> Self {
        let (sender, updates) = watch::channel(Ok(current.clone()));
        Self {
            updates,
            _task: task::spawn(follow(
                ConfigPoller::new(desired, &current.components),
                sender,
            )),
            last: Ok(current),
        }
    }

    /// Waits for a list or an error that differs from the last one. Dropping the future loses
    /// nothing.
    pub(crate) async fn next(&mut self) -> Resolved {
        loop {
            let ended = self.updates.has_changed().is_err();
            let update = self.updates.borrow_and_update().clone();
            if update != self.last {
                self.last.clone_from(&update);
                return update;
            }
            if ended {
                std::future::pending::<()>().await;
            }
            let _ = self.updates.changed().await;
        }
    }
}

async fn follow(mut poller: ConfigPoller, updates: watch::Sender<Resolved>) {
    let mut reported = Vec::new();
    let mut events = FileEvents::new(Vec::new(), QUICK_POLL);
    loop {
        let now = Instant::now();
        let polled =
            tokio::task::spawn_blocking(move || (poller.poll(now), poller.can_change(), poller))
                .await;
        let Ok((expansion, can_change, returned)) = polled else {
            return;
        };
        poller = returned;
        if let Some(expansion) = expansion {
            poller.has_failed = expansion.is_err();
            let update = expansion.map(|expansion| {
                let Expansion {
                    configured,
                    skipped,
                } = expansion;
                for (file, problem) in skipped.iter().filter(|entry| !reported.contains(*entry)) {
                    tracing::warn!(
                        file = %file.display(),
                        problem,
                        "a file is left out; rename it"
                    );
                }
                reported = skipped;
                configured
            });
            if updates.send_if_modified(|last| std::mem::replace(last, update) != *last) {
                // If only the slow poll has found this, the watches are on the wrong folders.
                events = FileEvents::new(Vec::new(), QUICK_POLL);
            }
        }
        if !can_change {
            return;
        }
        if poller.is_waiting() {
            tokio::time::sleep(QUICK_POLL).await;
            continue;
        }
        let paths = poller.paths();
        if paths != events.paths() {
            events = FileEvents::new(paths, QUICK_POLL);
        }
        events.next().await;
    }
}

/// Polls the configuration file and the directories, and remembers what the last poll saw.
struct ConfigPoller {
    desired: Desired,
    file: Option<FileStamp>,
    /// The entries, once the file has settled.
    entries: Option<Resolved>,
    directories: HashMap<PathBuf, DirectoryFiles>,
    has_failed: bool,
}

/// A file's fingerprint, and when that fingerprint was first seen.
#[derive(Clone, Copy)]
struct FileStamp {
    fingerprint: Fingerprint,
    since: Instant,
}

impl FileStamp {
    fn refresh(earlier: Option<Self>, path: &Path, now: Instant) -> Self {
        let fingerprint = Fingerprint::of(path);
        earlier
            .filter(|earlier| earlier.fingerprint == fingerprint)
            .unwrap_or(Self {
                fingerprint,
                since: now,
            })
    }

    fn has_settled(self, now: Instant) -> bool {
        now - self.since >= SETTLE_TIME
    }
}

#[derive(Clone, Default)]
struct DirectoryFiles {
    /// The files that are components. A missing one has the time at which that was first seen.
    accepted: BTreeMap<PathBuf, Option<Instant>>,
    /// New files, which may still be growing.
    settling: HashMap<PathBuf, FileStamp>,
}

impl ConfigPoller {
    fn new(desired: Desired, current: &[ComponentConfig]) -> Self {
        let mut directories = HashMap::<PathBuf, DirectoryFiles>::new();
        let folders = desired.fixed.iter().filter_map(|entry| entry.source.path());
        directories.extend(folders.map(|path| (path.into(), DirectoryFiles::default())));
        for file in current
            .iter()
            .filter_map(|component| component.source.path())
        {
            let files = directories
                .entry(file.parent().unwrap_or(file).into())
                .or_default();
            files.accepted.insert(file.into(), None);
        }
        Self {
            desired,
            file: None,
            entries: None,
            directories,
            has_failed: false,
        }
    }

    /// `None` while the configuration file may be half written.
    fn poll(&mut self, now: Instant) -> Option<Result<Expansion, ConfigError>> {
        if let Some(path) = &self.desired.file {
            let stamp = FileStamp::refresh(self.file, path, now);
            if self
                .file
                .replace(stamp)
                .is_none_or(|earlier| earlier.fingerprint != stamp.fingerprint)
            {
                self.entries = None;
            }
            if !stamp.has_settled(now) {
                return None;
            }
        }
        // Read again after an error, which may be temporary even if the file does not change.
        if !matches!(self.entries, Some(Ok(_))) {
            let entries = self.desired.entries();
            if self.desired.file.as_deref().map(Fingerprint::of)
                != self.file.map(|stamp| stamp.fingerprint)
            {
                return None;
            }
            self.entries = Some(entries);
        }
        let entries = match self.entries.as_ref()? {
            Ok(entries) => entries,
            Err(error) => return Some(Err(error.clone())),
        };
        let mut visited = HashMap::new();
        let expansion = directory::expand(entries, |path| {
            let is_new_directory = !self.directories.contains_key(path);
            let files = visited
                .entry(path.to_owned())
                .or_insert_with(|| self.directories.get(path).cloned().unwrap_or_default());
            files.list(path, is_new_directory, now)
        });
        if expansion.is_ok() {
            self.directories = visited;
        }
        Some(expansion)
    }

    /// Whether time alone can change the result, so that no notification would announce it.
    fn is_waiting(&self) -> bool {
        let is_unsettled = |files: &DirectoryFiles| {
            !files.settling.is_empty() || files.accepted.values().any(Option::is_some)
        };
        self.has_failed || self.entries.is_none() || self.directories.values().any(is_unsettled)
    }

    fn paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::from_iter(self.directories.keys().chain(&self.desired.file).cloned());
        paths.sort();
        paths
    }

    /// A path that is absent may yet become a directory.
    fn can_change(&self) -> bool {
        let mut paths = self
            .desired
            .fixed
            .iter()
            .map(|entry| &entry.source)
            .filter_map(Source::path);
        self.desired.file.is_some() || paths.any(|path| !path.is_file())
    }
}

impl DirectoryFiles {
    /// In a directory that was not polled before, files count without waiting to settle. Pointing
    /// an entry at another directory then swaps its components instead of removing and adding them.
    fn list(&mut self, path: &Path, is_new_directory: bool, now: Instant) -> Listing {
        let listing = directory::list(path)?;
        let earlier = std::mem::take(&mut self.settling);
        self.accepted
            .values_mut()
            .for_each(|missing_since| _ = missing_since.get_or_insert(now));
        for file in listing.iter().flatten() {
            let unsettled = (!is_new_directory && !self.accepted.contains_key(file))
                .then(|| FileStamp::refresh(earlier.get(file).copied(), file, now))
                .filter(|stamp| !stamp.has_settled(now));
            match unsettled {
                Some(stamp) => drop(self.settling.insert(file.clone(), stamp)),
                None => drop(self.accepted.insert(file.clone(), None)),
            }
        }
        self.accepted.retain(|_, missing_since| {
            missing_since.is_none_or(|since| now - since < ABSENCE_GRACE)
        });
        // The directory itself may be missing for a moment.
        Ok((listing.is_some() || !self.accepted.is_empty())
            .then(|| self.accepted.keys().cloned().collect()))
    }
}
