//! The rollout under random orders of pushes, edits, crashes, outages, failovers and restarts.
//!
//! [`Auditor`] keeps its own list of what was rolled back, so it does not rely on the record that
//! it checks.

use std::collections::HashSet;

use davit_properties::check;
use proptest::{collection::vec, prelude::*, sample::select};

use super::world::{World, digest, revision};
use crate::components::rollout::{
    messages::{Action, Event, Report},
    record::{Edit, RevisionId},
};

const CODES: &[&str] = &["a", "b", "c", "bad1", "bad2", "junk"];
const CONFIGS: &[&str] = &["one", "two", "bad"];

#[derive(Clone, Debug)]
enum Step {
    Push(&'static str),
    EditConfig(&'static str),
    PushWithConfig(&'static str, &'static str),
    EditAccess,
    TogglePause,
    ToggleOutage,
    Elect(Option<usize>),
    Restart {
        host: usize,
        keeps_cache: bool,
    },
    ReadConfig(usize),
    ReadSource(usize),
    FailSource(usize),
    FinishLoad(usize, usize),
    UseStore(usize),
    /// Every pending step of one host, in the usual order.
    CatchUp(usize),
    SyncAllKeys,
    Judge {
        blames_good_code: bool,
    },
    RestoredFailsToo,
    RollBack,
    Approve(&'static str),
}

fn step() -> impl Strategy<Value = Step> {
    let (host, code, config) = (0..2_usize, select(CODES), select(CONFIGS));
    prop_oneof![
        6 => code.clone().prop_map(Step::Push),
        2 => config.clone().prop_map(Step::EditConfig),
        1 => (code.clone(), config).prop_map(|(code, config)| Step::PushWithConfig(code, config)),
        1 => Just(Step::EditAccess),
        1 => Just(Step::TogglePause),
        1 => Just(Step::ToggleOutage),
        4 => proptest::option::weighted(0.9, host.clone()).prop_map(Step::Elect),
        2 => (host.clone(), any::<bool>())
            .prop_map(|(host, keeps_cache)| Step::Restart { host, keeps_cache }),
        2 => host.clone().prop_map(Step::ReadConfig),
        3 => host.clone().prop_map(Step::ReadSource),
        1 => host.clone().prop_map(Step::FailSource),
        4 => (host.clone(), 0..4_usize).prop_map(|(host, load)| Step::FinishLoad(host, load)),
        4 => host.clone().prop_map(Step::UseStore),
        18 => host.prop_map(Step::CatchUp),
        2 => Just(Step::SyncAllKeys),
        10 => proptest::bool::weighted(0.1)
            .prop_map(|blames_good_code| Step::Judge { blames_good_code }),
        1 => Just(Step::RestoredFailsToo),
        1 => Just(Step::RollBack),
        1 => code.prop_map(Step::Approve),
    ]
}

struct Ban {
    revision: RevisionId,
    /// An operator's rollback of code holds whatever the settings are.
    is_for_any_settings: bool,
    is_stored: bool,
    /// The hosts that made it, have read it, or would have read it but for no outage.
    binds: [bool; 2],
    /// Another revision has been in the source and has served since.
    is_superseded: bool,
}

impl Ban {
    fn covers(&self, revision: &RevisionId) -> bool {
        self.revision == *revision
            || (self.is_for_any_settings && self.revision.digest == revision.digest)
    }
}

struct Auditor {
    world: World,
    bans: Vec<Ban>,
    /// What may become the last good revision: it passed probation, or its digest was approved.
    passed: HashSet<RevisionId>,
    approved: HashSet<String>,
    last_good: RevisionId,
    /// Whether each host's latest read of the record failed, so that it acts on older knowledge.
    is_uninformed: [bool; 2],
    /// How many of each host's actions have been looked at.
    seen: [usize; 2],
    last_serving: [Option<RevisionId>; 2],
    rollbacks: usize,
}

impl Auditor {
    fn new() -> Self {
        let first = revision("a", "one");
        Self {
            world: World::new(),
            bans: Vec::new(),
            passed: HashSet::new(),
            approved: HashSet::new(),
            last_good: first.clone(),
            is_uninformed: [false; 2],
            seen: [0; 2],
            last_serving: [Some(first.clone()), Some(first)],
            rollbacks: 0,
        }
    }

    fn take(&mut self, step: Step) {
        let world = &mut self.world;
        match step {
            Step::Push(code) => world.source = digest(code),
            Step::EditConfig(config) => world.set_config(config),
            Step::PushWithConfig(code, config) => {
                world.source = digest(code);
                world.set_config(config);
            }
            Step::EditAccess => world.config.access.push('-'),
            Step::TogglePause => world.config.paused ^= true,
            Step::ToggleOutage => world.is_reachable ^= true,
            Step::Elect(leader) => self.elect(leader),
            Step::Restart { host, keeps_cache } => {
                world.restart(host, keeps_cache);
                (self.seen[host], self.last_serving[host]) = (0, None);
                for ban in &mut self.bans {
                    ban.binds[host] &= keeps_cache && ban.is_stored;
                }
            }
            Step::ReadConfig(host) => world.read_config(host),
            Step::ReadSource(host) => world.read_source(host),
            Step::FailSource(host) => world.fail_source_once(host),
            Step::FinishLoad(host, load) => world.hosts[host].finish_load(load),
            Step::UseStore(host) => self.use_store(host),
            Step::CatchUp(host) => self.catch_up(host),
            Step::SyncAllKeys => {
                if let Some(leader) = world.leader {
                    world.hosts[leader].handle(Event::ProbationProgress(true));
                }
            }
            Step::Judge { blames_good_code } => {
                if let Some((revision, true)) = world.judge(blames_good_code) {
                    // A verdict that no other host has heard of loses against a pass.
                    self.bans
                        .retain(|ban| ban.is_stored || !ban.covers(&revision));
                    self.passed.insert(revision);
                }
            }
            Step::RestoredFailsToo => self.clear_latest_rollback(),
            Step::RollBack => self.roll_back(),
            Step::Approve(code) => {
                if world.approve(&digest(code)).is_ok() {
                    self.bans.retain(|ban| ban.revision.digest != digest(code));
                    self.approved.insert(digest(code));
                }
            }
        }
        self.audit();
    }

    fn catch_up(&mut self, host: usize) {
        self.take(Step::ReadConfig(host));
        self.take(Step::UseStore(host));
        self.take(Step::ReadSource(host));
        for load in 0..3 {
            self.take(Step::FinishLoad(host, load));
        }
        self.take(Step::UseStore(host));
    }

    fn elect(&mut self, leader: Option<usize>) {
        self.world.elect(leader);
        let Some(leader) = leader else { return };
        // A new leader must learn of every stored rollback before it syncs.
        self.is_uninformed[leader] = false;
        for ban in self.bans.iter_mut().filter(|ban| ban.is_stored) {
            ban.binds[leader] = true;
        }
    }

    fn use_store(&mut self, host: usize) {
        let saved = self.world.hosts[host].save.clone();
        self.world.use_store(host);
        self.is_uninformed[host] = !self.world.is_reachable;
        if !self.world.is_reachable {
            return;
        }
        let edits = saved.map(|(edits, _)| edits).unwrap_or_default();
        for ban in &mut self.bans {
            ban.is_stored |= (edits.iter())
                .any(|edit| matches!(edit, Edit::RollBack { bad, .. } if *bad == ban.revision));
            ban.binds[host] |= ban.is_stored;
        }
        let last_good = self
            .world
            .stored
            .as_ref()
            .and_then(|stored| stored.last_good.clone());
        let last_good = last_good.expect("the last good revision is never forgotten");
        if last_good != self.last_good {
            let is_proven =
                self.passed.contains(&last_good) || self.approved.contains(&last_good.digest);
            assert!(is_proven, "{last_good:?} became good without a probation");
            self.last_good = last_good.clone();
        }
        // A late verdict on a revision that has passed since then is void.
        self.bans
            .retain(|ban| ban.revision != last_good || ban.is_for_any_settings);
    }

    fn clear_latest_rollback(&mut self) {
        let Some(leader) = self.world.leader else {
            return;
        };
        let host = &mut self.world.hosts[leader];
        if std::mem::take(&mut host.checks_rollback) {
            host.handle(Event::RestoredFailsToo);
            if let Some(Report::Retried(digest, _)) = host
                .reports()
                .into_iter()
                .rev()
                .find(|report| matches!(report, Report::Retried(..)))
            {
                self.bans
                    .retain(|ban| ban.is_for_any_settings || ban.revision.digest != *digest);
            }
        }
    }

    fn roll_back(&mut self) {
        if let Ok(Edit::RollBack { bad, restored, .. }) = self.world.roll_back() {
            self.bans.push(Ban {
                is_for_any_settings: bad.digest != restored.digest,
                revision: bad,
                is_stored: true,
                binds: [false; 2],
                is_superseded: false,
            });
            self.last_good = restored;
        }
    }

    /// Notes what the hosts have done in the last step, and checks what they run now.
    fn audit(&mut self) {
        for (index, host) in self.world.hosts.iter().enumerate() {
            let actions = &host.actions[self.seen[index]..];
            self.seen[index] = host.actions.len();
            let before = std::mem::replace(&mut self.last_serving[index], host.revision().cloned());
            for action in actions {
                match action {
                    Action::CheckRollback => {
                        self.rollbacks += 1;
                        self.bans.push(Ban {
                            revision: before.clone().expect("a revision served"),
                            is_for_any_settings: false,
                            is_stored: false,
                            binds: [index == 0, index == 1],
                            is_superseded: false,
                        });
                    }
                    // Allowed only for a push that follows another revision; the check comes below.
                    Action::Report(Report::Retried(digest, _)) => {
                        self.bans
                            .retain(|ban| !(ban.is_superseded && ban.revision.digest == *digest));
                    }
                    _ => {}
                }
            }
            assert!(host.loads.len() <= 6, "{:#?}", host.loads);
            let Some(serving) = host.revision() else {
                continue;
            };
            let is_leader = self.world.leader == Some(index);
            assert!(is_leader || !host.is_syncing, "a standby syncs");
            for ban in &mut self.bans {
                let is_wanted = host.rollout.wanted().as_ref() == Some(serving);
                ban.is_superseded |= is_leader && is_wanted && !ban.covers(serving);
                let is_bound = ban.binds[index] && !(self.is_uninformed[index] && ban.is_stored);
                assert!(
                    !(host.is_syncing && is_bound && ban.covers(serving)),
                    "host {index} syncs with the rolled-back {serving:?}"
                );
            }
        }
    }
}

#[test]
fn rolled_back_code_stays_out_the_last_good_is_kept_and_a_good_push_serves() {
    let rollbacks = std::cell::Cell::new(0);
    check(400, vec(step(), 20..120), |steps| {
        let mut auditor = Auditor::new();
        steps.into_iter().for_each(|step| auditor.take(step));
        rollbacks.set(rollbacks.get() + auditor.rollbacks);

        let mut world = auditor.world;
        (world.is_reachable, world.config.paused) = (true, false);
        world.set_config("final");
        world.elect(Some(0));
        world.roll_out("final");
        world.assert_all_serve("final", "final");
        assert!(world.hosts[0].is_syncing);
        assert_eq!(
            world.stored.unwrap().last_good,
            Some(revision("final", "final"))
        );
        for host in &world.hosts {
            assert_eq!((host.loads.len(), host.rollout.problems()), (1, Vec::new()));
        }
    });
    assert!(rollbacks.get() > 100, "too few rollbacks to show anything");
}
