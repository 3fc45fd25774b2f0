//! Two hosts, a source and a stored record, with a driver that takes one step at a time.

use std::collections::{BTreeMap, BTreeSet};

use crate::components::rollout::{
    messages::{
        AccessFit, Action, Event, LoadKey, LoadRefusal, LoadState, Report, RolloutConfig, ShadowRun,
    },
    overrule,
    record::{Edit, Record, RevisionId, RevisionSettings, RollbackCause, RollbackReason},
    shadow::Hold,
    state::Rollout,
};

/// Code whose name starts with `bad` fails probation, and `junk` does not load.
pub(super) fn digest(code: &str) -> String {
    let hex: String = code.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("sha256:{hex:0<64}")
}

/// A `config` that starts with `bad` fails probation.
pub(super) fn revision(code: &str, config: &str) -> RevisionId {
    RevisionId {
        digest: digest(code),
        settings: RevisionSettings {
            process: Default::default(),
            config: config.into(),
            limits: BTreeMap::new(),
            workers: None,
            controller_workers: BTreeMap::new(),
        },
    }
}

fn is_named(digest: &str, start: &str) -> bool {
    digest.starts_with(self::digest(start).trim_end_matches('0'))
}

pub(super) fn is_bad(revision: &RevisionId) -> bool {
    is_named(&revision.digest, "bad") || revision.settings.config.starts_with("bad")
}

/// Code or a `config` whose name starts with `wrong` is held, and would pass probation.
pub(super) fn is_wrong(revision: &RevisionId) -> bool {
    is_named(&revision.digest, "wrong") || revision.settings.config.starts_with("wrong")
}

pub(super) struct Host {
    pub(super) rollout: Rollout,
    /// The host's view of the configuration and the source, which may lag.
    config: RolloutConfig,
    source: Option<String>,
    pub(super) loads: Vec<(LoadKey, LoadState)>,
    pub(super) serving: Option<LoadKey>,
    pub(super) is_syncing: bool,
    pub(super) is_on_probation: bool,
    pub(super) checks_rollback: bool,
    pub(super) shadow_run: Option<ShadowRun>,
    pub(super) save: Option<(Vec<Edit>, Record)>,
    /// The digests in its cache folder.
    kept: BTreeSet<String>,
    /// Everything that it has been told to do.
    pub(super) actions: Vec<Action>,
}

pub(super) struct World {
    pub(super) hosts: [Host; 2],
    pub(super) leader: Option<usize>,
    pub(super) config: RolloutConfig,
    pub(super) source: String,
    pub(super) stored: Option<Record>,
    pub(super) is_reachable: bool,
    clock: u32,
}

impl Host {
    fn new(config: &RolloutConfig, cached: Option<Record>, kept: BTreeSet<String>) -> Self {
        Self {
            rollout: Rollout::new("web", config.clone(), cached),
            config: config.clone(),
            source: None,
            loads: Vec::new(),
            serving: None,
            is_syncing: false,
            is_on_probation: false,
            checks_rollback: false,
            shadow_run: None,
            save: None,
            kept,
            actions: Vec::new(),
        }
    }

    pub(super) fn revision(&self) -> Option<&RevisionId> {
        self.serving.as_ref().map(|key| &key.revision)
    }

    pub(super) fn handle(&mut self, event: Event) {
        for action in self.rollout.handle(event) {
            self.perform(&action);
            self.actions.push(action);
        }
        let is_loaded = |key| self.loads.contains(&(key, LoadState::Ready));
        assert!(
            self.serving.clone().is_none_or(is_loaded),
            "what serves stays loaded"
        );
    }

    fn perform(&mut self, action: &Action) {
        match action {
            Action::Load(key) => {
                assert!(self.loads.iter().all(|(loaded, _)| loaded != key));
                self.loads.push((key.clone(), LoadState::Loading));
            }
            Action::Unload(key) => self.loads.retain(|(loaded, _)| loaded != key),
            Action::Switch(key) => {
                assert!(self.loads.contains(&(key.clone(), LoadState::Ready)));
                assert_eq!(key.access, self.config.access, "access never rolls back");
                self.serving = Some(key.clone());
                (self.is_on_probation, self.checks_rollback) = (false, false);
            }
            Action::Stop => self.serving = None,
            Action::SetSyncing(is_syncing) => self.is_syncing = *is_syncing,
            Action::StartProbation { .. } => self.is_on_probation = true,
            Action::EndProbation => self.is_on_probation = false,
            Action::CheckRollback => self.checks_rollback = true,
            Action::ReadRecord => self.save = None,
            Action::SaveRecord { edits, record } => {
                assert!(
                    self.save
                        .replace((edits.clone(), *record.clone()))
                        .is_none()
                );
            }
            Action::SetShadowRun(run) => {
                let keys = run
                    .iter()
                    .flat_map(|run| run.baseline.iter().chain([&run.candidate]));
                for key in keys {
                    assert!(self.loads.contains(&(key.clone(), LoadState::Ready)));
                }
                self.shadow_run = run.as_deref().cloned();
            }
            Action::Resync | Action::Report(_) => {}
        }
    }

    /// Ends one of the loads that are under way, or tries a refused one again.
    pub(super) fn finish_load(&mut self, choice: usize) {
        let pending = self.loads.iter_mut();
        let mut pending: Vec<_> = pending
            .filter(|(_, state)| *state != LoadState::Ready)
            .collect();
        let count = pending.len().max(1);
        let Some((key, state)) = pending.get_mut(choice % count) else {
            return;
        };
        let digest = &key.revision.digest;
        let is_available = self.kept.contains(digest) || self.source.as_ref() == Some(digest);
        *state = if is_available && !is_named(digest, "junk") {
            self.kept.insert(digest.clone());
            LoadState::Ready
        } else {
            let (cause, message) = ("file", format!("{digest} cannot be loaded"));
            LoadState::Refused(LoadRefusal { cause, message })
        };
        let event = Event::LoadChanged(key.clone(), state.clone());
        self.handle(event);
    }

    pub(super) fn reports(&self) -> Vec<&Report> {
        let reports = self.actions.iter().filter_map(|action| match action {
            Action::Report(report) => Some(report),
            _ => None,
        });
        reports.collect()
    }

    /// Every revision that it has switched to, in order.
    pub(super) fn switches(&self) -> Vec<RevisionId> {
        let switches = self.actions.iter().filter_map(|action| match action {
            Action::Switch(key) => Some(key.revision.clone()),
            _ => None,
        });
        switches.collect()
    }
}

impl World {
    /// Host 0 leads, and both serve the code `a` with the config `one`.
    pub(super) fn new() -> Self {
        let config = RolloutConfig {
            source: "web.wasm".into(),
            pin: None,
            pull_secrets: Vec::new(),
            starts_from_record: false,
            settings: revision("a", "one").settings,
            secrets: "none".into(),
            access: "wide".into(),
            has_probation: true,
            shadow: None,
            reach: None,
            paused: false,
        };
        let mut world = Self {
            hosts: [(); 2].map(|()| Host::new(&config, None, BTreeSet::new())),
            leader: None,
            config,
            source: digest("a"),
            stored: None,
            is_reachable: true,
            clock: 0,
        };
        world.elect(Some(0));
        world.run();
        world
    }

    pub(super) fn elect(&mut self, leader: Option<usize>) {
        if let Some(former) = std::mem::replace(&mut self.leader, leader) {
            self.hosts[former].handle(Event::Deposed);
        }
        if let Some(leader) = leader {
            self.hosts[leader].handle(Event::Elected);
        }
    }

    pub(super) fn restart(&mut self, host: usize, keeps_cache: bool) {
        let old = &self.hosts[host];
        let cached = keeps_cache.then(|| old.rollout.record().clone());
        let kept = if keeps_cache {
            old.kept.clone()
        } else {
            BTreeSet::new()
        };
        self.hosts[host] = Host::new(&self.config, cached, kept);
        self.hosts[host].handle(Event::Deposed);
        self.leader.take_if(|leader| *leader == host);
    }

    /// Lets a host see the current configuration.
    pub(super) fn read_config(&mut self, host: usize) {
        let host = &mut self.hosts[host];
        if host.config == self.config {
            return;
        }
        if host.config.needs_source_read(&self.config) {
            host.source = None;
        }
        host.config = self.config.clone();
        let is_narrowed =
            (host.serving.as_ref()).is_some_and(|key| key.access != self.config.access);
        let fit = if is_narrowed {
            AccessFit::Exceeds
        } else {
            AccessFit::Within
        };
        let (config, gains_access) = (self.config.clone(), false);
        host.handle(Event::Configured {
            config,
            fit,
            gains_access,
        });
    }

    /// Lets a host see what the source holds.
    pub(super) fn read_source(&mut self, host: usize) {
        let host = &mut self.hosts[host];
        if host.source.replace(self.source.clone()).as_ref() != Some(&self.source) {
            host.handle(Event::SourceHolds(self.source.clone()));
        }
    }

    pub(super) fn fail_source_once(&mut self, host: usize) {
        let host = &mut self.hosts[host];
        host.source = None;
        let (digest, message) = (None, "the registry does not answer".into());
        host.handle(Event::SourceFailed { digest, message });
    }

    /// Ends the host's save if it has one in flight, and otherwise reads the record.
    pub(super) fn use_store(&mut self, host: usize) {
        let event = match self.hosts[host].save.take() {
            Some(_) if !self.is_reachable => Event::RecordSaved(None),
            Some((edits, copy)) => {
                let has_verdict = edits.iter().any(Edit::is_verdict);
                assert!(
                    self.leader == Some(host) || has_verdict,
                    "only the leader writes"
                );
                match &mut self.stored {
                    Some(stored) => edits.iter().for_each(|edit| stored.apply(edit)),
                    None => self.stored = Some(copy),
                }
                Event::RecordSaved(self.stored.clone())
            }
            None => Event::RecordRead(self.stored.clone().filter(|_| self.is_reachable)),
        };
        self.hosts[host].handle(event);
    }

    fn time(&mut self) -> String {
        self.clock += 1;
        self.clock.to_string()
    }

    /// Ends the leader's probation. Returns the revision, and whether it passed.
    pub(super) fn judge(&mut self, blames_good_code: bool) -> Option<(RevisionId, bool)> {
        let time = self.time();
        let host = &mut self.hosts[self.leader?];
        let revision = host.revision()?.clone();
        if !(host.is_syncing && host.is_on_probation) {
            return None;
        }
        let passes = !is_bad(&revision) && !blames_good_code;
        if passes {
            host.handle(Event::ProbationPassed);
        } else {
            host.is_on_probation = false;
            let (cause, message) = (RollbackCause::Traps, "3 traps".into());
            host.handle(Event::ProbationFailed(RollbackReason {
                cause,
                message,
                time,
            }));
        }
        Some((revision, passes))
    }

    /// Ends a host's shadow run, if it has one.
    pub(super) fn end_shadow_run(&mut self, host: usize) {
        let time = self.time();
        let host = &mut self.hosts[host];
        if let Some(run) = &host.shadow_run {
            let hold = is_wrong(&run.candidate.revision).then(|| Hold {
                message: "it would delete 1 object".into(),
                time,
                sample: Default::default(),
            });
            host.handle(Event::ShadowRunEnded(hold.map(Box::new)));
        }
    }

    pub(super) fn roll_back(&mut self) -> Result<Edit, String> {
        let time = self.time();
        let stored = self.stored.as_mut().ok_or("no record")?;
        let (edit, _) = overrule::roll_back(stored, time)?;
        stored.apply(&edit);
        Ok(edit)
    }

    pub(super) fn approve(&mut self, digest: &str) -> Result<(), String> {
        let stored = self.stored.as_mut().ok_or("no record")?;
        let (edit, _) = overrule::approve(stored, digest)?;
        edit.iter().for_each(|edit| stored.apply(edit));
        Ok(())
    }

    /// Lets both hosts do all that they can short of ending a probation.
    pub(super) fn run(&mut self) {
        for round in 0..12 {
            for host in 0..2 {
                self.read_config(host);
                self.use_store(host);
                self.read_source(host);
                self.hosts[host].finish_load(round);
                self.end_shadow_run(host);
            }
        }
    }

    /// Replaces the source's code, and lets the hosts switch to it.
    pub(super) fn push(&mut self, code: &str) {
        self.source = digest(code);
        self.run();
    }

    /// As [`Self::push`], and then ends the probation.
    pub(super) fn roll_out(&mut self, code: &str) {
        self.push(code);
        self.judge(false);
        self.run();
    }

    pub(super) fn set_config(&mut self, config: &str) {
        self.config.settings.config = config.into();
    }

    #[track_caller]
    pub(super) fn assert_all_serve(&self, code: &str, config: &str) {
        for host in &self.hosts {
            assert_eq!(
                host.revision(),
                Some(&revision(code, config)),
                "{:#?}",
                host.actions
            );
        }
    }
}
