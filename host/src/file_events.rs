//! Says when files may have changed, so that an idle host need not poll them often.
//!
//! Network file systems send no notifications, so a slow poll stands behind them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::task;
use notify::{Config, Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, sleep_until},
};

use crate::sources::blocking;

const SLOW_POLL: Duration = Duration::from_secs(10);
/// For files that cannot be watched or are being written. No busy folder wakes a follower more often.
pub(crate) const QUICK_POLL: Duration = Duration::from_millis(200);

/// One for the process, since a user may have only 128 instances of inotify by default.
static WATCHER: Mutex<Option<RecommendedWatcher>> = Mutex::new(None);
static FOLLOWERS: Mutex<BTreeMap<PathBuf, Vec<Weak<Notify>>>> = Mutex::new(BTreeMap::new());

pub(crate) struct FileEvents {
    paths: Vec<PathBuf>,
    poll_interval: Duration,
    /// `None` while a folder is not watched.
    signal: Option<Arc<Notify>>,
}

impl FileEvents {
    /// For files or directories. While one is missing or cannot be watched, `poll_interval` applies.
    pub(crate) fn new(paths: Vec<PathBuf>, poll_interval: Duration) -> Self {
        Self {
            paths,
            poll_interval,
            signal: None,
        }
    }

    pub(crate) fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Waits until the paths should be looked at again. A change from then on ends the next wait.
    pub(crate) async fn next(&mut self) {
        let earliest = task::after(QUICK_POLL);
        match &self.signal {
            None => sleep(self.poll_interval).await,
            Some(signal) => tokio::select! {
                () = signal.notified() => sleep_until(earliest).await,
                () = task::next_tick(SLOW_POLL) => return,
            },
        }
        // A folder may have been replaced, or a link may lead elsewhere now.
        let paths = self.paths.clone();
        self.signal = blocking(move || watch(&paths))
            .await
            .ok()
            .and_then(Result::ok);
    }
}

/// The folders in which a change of `path` shows: its own, its target's, and those of the links on
/// its way. Blocks.
fn folders_of(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    let path = std::path::absolute(path)?;
    let target = path.canonicalize()?;
    let links = path.ancestors().filter(|ancestor| ancestor.is_symlink());
    let parents = links.chain([&*target]).filter_map(Path::parent);
    let itself = target.is_dir().then_some(&*target);
    parents.chain(itself).map(Path::canonicalize).collect()
}

/// Blocks.
fn watch(paths: &[PathBuf]) -> notify::Result<Arc<Notify>> {
    let mut folders = BTreeSet::new();
    for path in paths {
        folders.extend(folders_of(path)?);
    }
    let mut watcher = WATCHER.lock();
    let watcher = match &mut *watcher {
        Some(watcher) => watcher,
        // Reads are left out, or each look at a file would ask for another.
        none => none.insert(RecommendedWatcher::new(
            wake,
            Config::default().with_event_kinds(EventKindMask::CORE),
        )?),
    };
    let signal = Arc::new(Notify::new());
    let unused: Vec<_> = {
        // Not held during the watcher's calls, which wait for the thread that runs `wake`.
        let mut followers = FOLLOWERS.lock();
        for folder in &folders {
            followers
                .entry(folder.clone())
                .or_default()
                .push(Arc::downgrade(&signal));
        }
        let is_unused = |_: &PathBuf, signals: &mut Vec<Weak<Notify>>| {
            signals.retain(|signal| signal.strong_count() > 0);
            signals.is_empty()
        };
        followers.extract_if(.., is_unused).collect()
    };
    for (folder, _) in unused {
        // Fails if the folder is gone.
        let _ = watcher.unwatch(&folder);
    }
    for folder in &folders {
        watcher.watch(folder, RecursiveMode::NonRecursive)?;
    }
    Ok(signal)
}

fn wake(event: notify::Result<Event>) {
    // Without paths, events have been lost.
    let paths = event.map(|event| event.paths).unwrap_or_default();
    for (folder, signals) in FOLLOWERS.lock().iter() {
        if paths.is_empty()
            || paths
                .iter()
                .any(|path| path == folder || path.parent() == Some(folder))
        {
            signals
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|signal| signal.notify_one());
        }
    }
}

/// Waits until all earlier changes have been notified, which a paused clock would not. Blocks.
#[cfg(test)]
pub(crate) fn flush() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("folder");
    std::fs::create_dir(&folder).unwrap();
    let signal = watch(std::slice::from_ref(&folder)).unwrap();
    std::fs::remove_dir(folder).unwrap();
    while futures::FutureExt::now_or_never(signal.notified()).is_none() {
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_way_to_replace_a_file_sends_a_notification() {
        let relink = |dir: &Path, link| {
            symlink(dir.join("two"), dir.join("two/next")).unwrap();
            fs::rename(dir.join("two/next"), dir.join(link)).unwrap();
        };
        let changes: [&dyn Fn(&Path); 6] = [
            &|dir| fs::write(dir.join("one/file"), "in place").unwrap(),
            &|dir| fs::rename(dir.join("two/file"), dir.join("one/file")).unwrap(),
            &|dir| fs::remove_file(dir.join("one/file")).unwrap(),
            &|dir| fs::rename(dir.join("one"), dir.join("two/one")).unwrap(),
            &|dir| relink(dir, "volume/..data"),
            &|dir| relink(dir, "links/current"),
        ];
        for (number, change) in changes.into_iter().enumerate() {
            let dir = tempfile::tempdir().unwrap();
            let at = |name: &str| dir.path().join(name);
            for folder in ["one", "two", "volume", "links"] {
                fs::create_dir(at(folder)).unwrap();
            }
            for file in ["one/file", "two/file"] {
                fs::write(at(file), "").unwrap();
            }
            symlink(at("one"), at("volume/..data")).unwrap();
            symlink("..data/file", at("volume/file")).unwrap();
            symlink(at("volume"), at("links/current")).unwrap();
            let signal = watch(&[at("links/current/file")]).unwrap();
            assert!(signal.notified().now_or_never().is_none() && watch(&[at("absent")]).is_err());
            change(dir.path());
            let notified = tokio::time::timeout(Duration::from_secs(60), signal.notified());
            assert!(notified.await.is_ok(), "change {number}");
        }
    }
}
