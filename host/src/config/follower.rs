//! Follows the configuration file and the directories, by polling.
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
    ComponentConfig, ConfigError, Desired, Source,
    directory::{self, Expansion, Listing},
};
use crate::sources::Fingerprint;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The first half of a YAML file is often valid, and would remove the components of the second.
const SETTLE_TIME: Duration = Duration::from_millis(500);
/// How long a file may be missing from a directory before its component goes.
const ABSENCE_GRACE: Duration = Duration::from_secs(2);

type Answer = Result<Vec<ComponentConfig>, ConfigError>;

/// Tells when the list of components changes.
pub(crate) struct DesiredFollower {
    answers: watch::Receiver<Answer>,
    last: Answer,
    _task: Task,
}

impl DesiredFollower {
    /// `current` is what `desired` last stood for.
    pub(crate) fn new(desired: Desired, current: Vec<ComponentConfig>) -> Self {
        let (sender, answers) = watch::channel(Ok(current.clone()));
        Self {
            answers,
            _task: task::spawn(follow(Survey::new(desired, &current), sender)),
            last: Ok(current),
        }
    }

    /// Waits for an answer that differs from the last one. Dropping the future loses nothing.
    pub(crate) async fn next(&mut self) -> Answer {
        loop {
            let ended = self.answers.has_changed().is_err();
            let answer = self.answers.borrow_and_update().clone();
            if answer != self.last {
                self.last.clone_from(&answer);
                return answer;
            }
            if ended {
                std::future::pending::<()>().await;
            }
            let _ = self.answers.changed().await;
        }
    }
}

async fn follow(mut survey: Survey, answers: watch::Sender<Answer>) {
    let mut reported = Vec::new();
    loop {
        let now = Instant::now();
        let polled =
            tokio::task::spawn_blocking(move || (survey.poll(now), survey.can_change(), survey))
                .await;
        let Ok((expansion, can_change, returned)) = polled else {
            return;
        };
        survey = returned;
        if let Some(expansion) = expansion {
            let answer = expansion.map(|Expansion { components, skipped }| {
                for (file, problem) in skipped.iter().filter(|it| !reported.contains(*it)) {
                    tracing::warn!(file = %file.display(), problem, "a file is left out; rename it");
                }
                reported = skipped;
                components
            });
            answers.send_if_modified(|last| std::mem::replace(last, answer) != *last);
        }
        if !can_change {
            return;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// What is known of the file system between polls.
struct Survey {
    desired: Desired,
    file: Option<Sighting>,
    /// The entries, once the file has settled.
    entries: Option<Answer>,
    directories: HashMap<PathBuf, Members>,
}

/// Since when a file has looked like this.
#[derive(Clone, Copy)]
struct Sighting(Fingerprint, Instant);

impl Sighting {
    fn renew(earlier: Option<Self>, path: &Path, now: Instant) -> Self {
        let fingerprint = Fingerprint::of(path);
        earlier
            .filter(|earlier| earlier.0 == fingerprint)
            .unwrap_or(Self(fingerprint, now))
    }

    fn has_settled(self, now: Instant) -> bool {
        now - self.1 >= SETTLE_TIME
    }
}

#[derive(Clone, Default)]
struct Members {
    /// The files that are components, and when each was last there.
    admitted: BTreeMap<PathBuf, Instant>,
    /// New files, which may still be growing.
    arriving: HashMap<PathBuf, Sighting>,
}

impl Survey {
    fn new(desired: Desired, current: &[ComponentConfig]) -> Self {
        let mut directories = HashMap::<PathBuf, Members>::new();
        let folders = desired.fixed.iter().filter_map(|entry| entry.source.path());
        directories.extend(folders.map(|path| (path.into(), Members::default())));
        for file in current
            .iter()
            .filter_map(|component| component.source.path())
        {
            let members = directories
                .entry(file.parent().unwrap_or(file).into())
                .or_default();
            members.admitted.insert(file.into(), Instant::now());
        }
        Self {
            desired,
            file: None,
            entries: None,
            directories,
        }
    }

    /// `None` while the configuration file may be half written.
    fn poll(&mut self, now: Instant) -> Option<Result<Expansion, ConfigError>> {
        if let Some(path) = &self.desired.file {
            let sighting = Sighting::renew(self.file, path, now);
            if self
                .file
                .replace(sighting)
                .is_none_or(|earlier| earlier.0 != sighting.0)
            {
                self.entries = None;
            }
            if !sighting.has_settled(now) {
                return None;
            }
        }
        // An error may be the machine's fault, and pass without any change to the file.
        if !matches!(self.entries, Some(Ok(_))) {
            let entries = self.desired.entries();
            if self.desired.file.as_deref().map(Fingerprint::of)
                != self.file.map(|sighting| sighting.0)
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
            let first_sight = !self.directories.contains_key(path);
            let members = visited
                .entry(path.to_owned())
                .or_insert_with(|| self.directories.get(path).cloned().unwrap_or_default());
            members.list(path, first_sight, now)
        });
        if expansion.is_ok() {
            self.directories = visited;
        }
        Some(expansion)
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

impl Members {
    /// At `first_sight` all files count at once, so that moving an entry to another directory
    /// replaces its components rather than removing and adding them.
    fn list(&mut self, path: &Path, first_sight: bool, now: Instant) -> Listing {
        let listing = directory::list(path)?;
        let earlier = std::mem::take(&mut self.arriving);
        for file in listing.iter().flatten() {
            let arrival = (!first_sight && !self.admitted.contains_key(file))
                .then(|| Sighting::renew(earlier.get(file).copied(), file, now))
                .filter(|sighting| !sighting.has_settled(now));
            match arrival {
                Some(sighting) => drop(self.arriving.insert(file.clone(), sighting)),
                None => drop(self.admitted.insert(file.clone(), now)),
            }
        }
        self.admitted
            .retain(|_, last_seen| now - *last_seen < ABSENCE_GRACE);
        // The directory itself may be away for a moment.
        Ok((listing.is_some() || !self.admitted.is_empty())
            .then(|| self.admitted.keys().cloned().collect()))
    }
}
