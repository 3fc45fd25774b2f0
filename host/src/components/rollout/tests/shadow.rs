//! Shadow runs and holds.

use davit_properties::check;
use proptest::{collection::vec, prelude::*, sample::select};

use super::world::{World, digest, is_wrong, revision};
use crate::components::rollout::messages::{AccessFit, Action, Event, Report};

fn with_shadow_runs() -> World {
    let mut world = World::new();
    world.config.shadow = Some("default".into());
    world.run();
    world
}

fn runs(world: &World, host: usize) -> usize {
    let actions = world.hosts[host].actions.iter();
    actions
        .filter(|action| matches!(action, Action::SetShadowRun(Some(_))))
        .count()
}

#[test]
fn only_the_leader_runs_a_candidate_and_the_standby_follows_its_verdict() {
    let mut world = with_shadow_runs();
    world.roll_out("b");
    world.assert_all_serve("b", "one");
    world.push("wrong");
    world.assert_all_serve("b", "one");
    assert_eq!((runs(&world, 0), runs(&world, 1)), (2, 0));
    for host in &world.hosts {
        let holds = host
            .reports()
            .into_iter()
            .filter(|report| matches!(report, Report::Held(..)));
        assert_eq!(holds.count(), 1);
        assert!(host.rollout.problems()[0].contains("`host approve web sha256:"));
    }
}

#[test]
fn a_hold_outlasts_a_failover_and_a_restart_and_ends_with_an_approval() {
    let mut world = with_shadow_runs();
    world.push("wrong");
    world.restart(0, true);
    world.elect(Some(1));
    world.run();
    world.assert_all_serve("a", "one");
    assert_eq!((runs(&world, 0), runs(&world, 1)), (0, 0));

    world.approve(&digest("wrong")).unwrap();
    world.run();
    world.assert_all_serve("wrong", "one");
    assert!(world.hosts[1].is_on_probation);
}

#[test]
fn a_newer_push_or_new_limits_end_a_hold() {
    let mut world = with_shadow_runs();
    world.push("wrong");
    world.config.shadow = Some("wider".into());
    world.run();
    assert_eq!(runs(&world, 0), 2);
    world.push("b");
    world.assert_all_serve("b", "one");
    assert!(world.hosts[0].rollout.problems().is_empty());
    assert!(world.approve(&digest("wrong")).is_err());
}

#[test]
fn a_new_process_starts_the_last_good_revision_and_then_runs_the_sources() {
    let mut world = with_shadow_runs();
    world.source = digest("b");
    world.restart(0, true);
    world.elect(Some(0));
    world.run();
    assert_eq!(
        world.hosts[0].switches(),
        [revision("a", "one"), revision("b", "one")]
    );
}

#[test]
fn a_standby_without_the_last_good_code_judges_alone_and_can_be_overruled() {
    let mut world = with_shadow_runs();
    world.source = digest("wrong");
    world.restart(1, false);
    // The leader's source has not changed, as in a rolling update with a new image.
    for round in 0..12 {
        world.use_store(1);
        world.read_source(1);
        world.hosts[1].finish_load(round);
        world.end_shadow_run(1);
    }
    assert!(world.hosts[1].rollout.held().unwrap().alone);
    assert_eq!(world.hosts[1].revision(), None);
    world.approve(&digest("wrong")).unwrap();
    world.use_store(1);
    assert_eq!(world.hosts[1].revision(), Some(&revision("wrong", "one")));
}

#[test]
fn edits_get_a_run_unless_they_only_take_access_away_and_rollbacks_get_none() {
    let mut world = with_shadow_runs();
    world.set_config("wrong");
    world.run();
    world.assert_all_serve("a", "one");
    world.set_config("one");
    world.config.access.push('-');
    world.run();
    assert_eq!(world.hosts[0].serving.as_ref().unwrap().access, "wide-");
    world.roll_out("bad");
    world.assert_all_serve("a", "one");
    assert_eq!(runs(&world, 0), 2);

    let mut world = with_shadow_runs();
    let mut config = world.config.clone();
    config.access = "wider".into();
    world.hosts[0].handle(Event::Configured {
        config,
        fit: AccessFit::Within,
        gains_access: true,
    });
    world.hosts[0].handle(Event::SourceHolds(digest("a")));
    world.hosts[0].finish_load(0);
    let run = world.hosts[0].shadow_run.clone().unwrap();
    assert_eq!(
        (run.baseline.unwrap().access, run.candidate.access),
        ("wide".into(), "wider".into())
    );
}

#[test]
fn wider_access_is_gated_for_the_last_good_revision_too() {
    let mut world = with_shadow_runs();
    world.push("b");
    let host = &mut world.hosts[0];
    let mut config = world.config.clone();
    config.access = "wider".into();
    host.handle(Event::Configured {
        config,
        fit: AccessFit::Within,
        gains_access: true,
    });
    host.handle(Event::SourceHolds(digest("b")));
    (0..4).rev().for_each(|load| host.finish_load(load));
    assert_eq!(host.serving.as_ref().unwrap().access, "wide");
    assert!(host.shadow_run.is_some() && host.is_syncing);
}

#[test]
fn a_revision_that_took_over_while_runs_were_off_is_not_held_when_they_return() {
    let mut world = with_shadow_runs();
    world.push("wrong");
    let limits = world.config.shadow.take();
    world.run();
    world.config.shadow = limits;
    world.run();
    world.assert_all_serve("wrong", "one");
    assert!(world.hosts[0].is_syncing && world.hosts[0].rollout.problems().is_empty());
}

#[test]
fn a_standby_that_cannot_read_the_record_makes_its_own_verdicts() {
    let mut world = with_shadow_runs();
    world.is_reachable = false;
    world.restart(1, false);
    world.run();
    world.push("b");
    world.push("wrong");
    world.assert_all_serve("b", "one");
    assert_eq!(runs(&world, 1), 2);
}

#[derive(Clone, Debug)]
enum Step {
    Push(&'static str),
    EditConfig(&'static str),
    EditAccess,
    ToggleOutage,
    Elect(Option<usize>),
    Restart(usize, bool),
    /// Some of a host's pending steps, by the bits of the number.
    Advance(usize, u8),
    Judge,
    RollBack,
    Approve(&'static str),
}

fn step() -> impl Strategy<Value = Step> {
    let (host, code) = (
        0..2_usize,
        select(&["a", "b", "bad", "junk", "wrong1", "wrong2"][..]),
    );
    prop_oneof![
        6 => code.clone().prop_map(Step::Push),
        2 => select(&["one", "two", "wrong"][..]).prop_map(Step::EditConfig),
        1 => Just(Step::EditAccess),
        1 => Just(Step::ToggleOutage),
        4 => proptest::option::weighted(0.9, host.clone()).prop_map(Step::Elect),
        2 => (host.clone(), any::<bool>()).prop_map(|(host, keeps_cache)| Step::Restart(host, keeps_cache)),
        40 => (host, any::<u8>(), any::<u8>()).prop_map(|(host, a, b)| Step::Advance(host, a | b)),
        5 => Just(Step::Judge),
        1 => Just(Step::RollBack),
        1 => code.prop_map(Step::Approve),
    ]
}

fn advance(world: &mut World, host: usize, steps: u8) {
    for bit in (0..8).filter(|bit| steps >> bit & 1 == 1) {
        match bit {
            0 => world.read_config(host),
            1 | 7 => world.use_store(host),
            2 => world.read_source(host),
            6 => world.end_shadow_run(host),
            load => world.hosts[host].finish_load(load),
        }
    }
}

#[test]
fn a_wrong_revision_never_syncs_unless_it_is_approved_and_a_good_push_serves() {
    let holds = std::cell::Cell::new(0);
    check(400, vec(step(), 20..150), |steps| {
        let (mut world, mut approved) = (with_shadow_runs(), Vec::new());
        for step in steps {
            match step {
                Step::Push(code) => world.source = digest(code),
                Step::EditConfig(config) => world.set_config(config),
                Step::EditAccess => world.config.access.push('-'),
                Step::ToggleOutage => world.is_reachable ^= true,
                Step::Elect(leader) => world.elect(leader),
                // With neither a cache nor the record, a start is a first install.
                Step::Restart(host, keeps_cache) => {
                    world.restart(host, keeps_cache);
                    let was_reachable = std::mem::replace(&mut world.is_reachable, true);
                    world.use_store(host);
                    world.is_reachable = was_reachable;
                }
                Step::Advance(host, steps) => advance(&mut world, host, steps),
                Step::Judge => drop(world.judge(false)),
                Step::RollBack => drop(world.roll_back()),
                Step::Approve(code) => {
                    approved.extend(world.approve(&digest(code)).map(|()| digest(code)))
                }
            }
            for host in &world.hosts {
                holds.set(holds.get() + usize::from(host.rollout.held().is_some()));
                if let Some(serving) = host.revision().filter(|serving| is_wrong(serving)) {
                    assert!(
                        approved.contains(&serving.digest),
                        "{serving:?} serves: {:#?}",
                        host.actions
                    );
                }
            }
        }
        world.is_reachable = true;
        world.set_config("final");
        world.elect(Some(0));
        world.source = digest("final");
        world.run();
        world.roll_out("final");
        world.assert_all_serve("final", "final");
        assert!(world.hosts.iter().all(|host| host.shadow_run.is_none()));
    });
    assert!(holds.get() > 1000, "too few holds to show anything");
}
