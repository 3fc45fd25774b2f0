//! Each documented rule of a rollout, on two hosts.

use super::world::{World, digest, revision};
use crate::components::rollout::messages::{Action, Event, Report};

fn after_a_rollback() -> World {
    let mut world = World::new();
    world.roll_out("bad1");
    world.assert_all_serve("a", "one");
    world
}

#[test]
fn a_new_process_never_switches_to_rolled_back_code() {
    let mut world = after_a_rollback();
    world.restart(0, true);
    world.elect(Some(0));
    world.run();
    assert_eq!(world.hosts[0].switches(), [revision("a", "one")]);
    assert!(world.hosts[0].rollout.problems()[0].contains("was rolled back after 3 traps"));
}

#[test]
fn without_the_last_good_code_nothing_serves_until_an_approval() {
    let mut world = after_a_rollback();
    world.restart(1, false);
    world.run();
    assert_eq!(world.hosts[1].revision(), None);
    let remedy = format!("host approve web {}", digest("bad1"));
    assert!(world.hosts[1].rollout.problems()[0].contains(&remedy));

    world.approve(&digest("bad1")[..20]).unwrap();
    world.run();
    world.assert_all_serve("bad1", "one");
    assert!(!world.hosts[0].is_on_probation);
}

#[test]
fn a_standby_keeps_the_last_good_revision_through_two_bad_ones() {
    let mut world = World::new();
    // As for hosts that may not use the ConfigMap.
    world.is_reachable = false;
    world.roll_out("bad1");
    world.roll_out("bad2");
    world.elect(Some(1));
    world.run();
    world.judge(false);
    assert_eq!(world.hosts[1].revision(), Some(&revision("a", "one")));
}

#[test]
fn code_and_settings_of_one_edit_change_together_and_roll_back_together() {
    for code in ["bad1", "junk"] {
        let mut world = World::new();
        world.set_config("two");
        world.roll_out(code);
        world.restart(1, true);
        world.run();
        for host in &world.hosts {
            assert!(!host.switches().contains(&revision("a", "two")), "{code}");
        }
        assert_eq!(world.hosts[0].revision(), Some(&revision("a", "one")));
    }
}

#[test]
fn a_later_edit_reaches_the_serving_code_while_the_source_is_broken() {
    let mut world = World::new();
    world.push("junk");
    world.set_config("two");
    world.run();
    world.assert_all_serve("a", "two");
}

#[test]
fn a_failed_poll_keeps_the_candidate() {
    let mut world = World::new();
    world.source = digest("b");
    world.read_source(0);
    let candidate = world.hosts[0].loads.last().unwrap().0.clone();
    world.fail_source_once(0);
    assert!(
        !world.hosts[0]
            .actions
            .contains(&Action::Unload(candidate.clone()))
    );
    assert_eq!(world.hosts[0].rollout.next_candidate(), Some(candidate));
}

#[test]
fn rolled_back_code_is_retried_with_new_settings_only_if_it_could_be_rolled_back_again() {
    let mut world = after_a_rollback();
    world.set_config("two");
    world.restart(1, false);
    world.elect(None);
    world.run();
    assert_eq!(world.hosts[0].revision(), Some(&revision("bad1", "two")));
    assert_eq!(world.hosts[1].revision(), None);
}

#[test]
fn rolled_back_code_is_retried_when_it_is_pushed_again_after_other_code_served() {
    for between in ["a", "b"] {
        let mut world = after_a_rollback();
        world.push(between);
        world.push("bad1");
        world.assert_all_serve("bad1", "one");
    }
    for between in ["junk", "bad2"] {
        let mut world = after_a_rollback();
        world.roll_out(between);
        world.push("bad1");
        world.assert_all_serve("a", "one");
    }
}

#[test]
fn a_replica_whose_source_lags_does_not_undo_a_rollback() {
    let mut world = World::new();
    world.source = digest("bad1");
    world.read_source(0);
    world.hosts[0].finish_load(0);
    world.judge(false);
    (0..2).for_each(|_| world.use_store(0));
    world.elect(Some(1));
    (0..3).for_each(|_| world.use_store(1));
    world.run();
    assert_eq!(world.hosts[1].switches(), [revision("a", "one")]);
}

#[test]
fn a_revision_replaced_in_a_clean_probation_is_restored_and_judged_again() {
    let mut world = World::new();
    world.push("b");
    world.hosts[0].handle(Event::ProbationProgress(true));
    world.roll_out("bad1");
    world.assert_all_serve("b", "one");
    world.judge(true);
    world.run();
    world.assert_all_serve("a", "one");
}

#[test]
fn a_requested_rollback_outlasts_edits_and_the_old_file_but_not_new_code() {
    let mut world = World::new();
    world.roll_out("b");
    world.roll_back().unwrap();
    world.run();
    world.assert_all_serve("a", "one");
    assert!(
        world
            .roll_back()
            .unwrap_err()
            .contains("no earlier revision")
    );

    world.set_config("two");
    world.run();
    world.assert_all_serve("a", "two");
    world.push("a");
    world.push("b");
    world.assert_all_serve("a", "two");
    world.roll_out("c");
    world.assert_all_serve("c", "two");
}

#[test]
fn a_requested_rollback_of_settings_leaves_later_edits_free() {
    let mut world = World::new();
    world.set_config("two");
    world.roll_out("a");
    world.roll_back().unwrap();
    world.run();
    world.assert_all_serve("a", "one");
    world.set_config("three");
    world.run();
    world.assert_all_serve("a", "three");
}

#[test]
fn code_that_fails_probation_goes_on_if_nothing_can_replace_it() {
    let mut world = World::new();
    world.source = digest("bad1");
    world.restart(0, false);
    world.elect(Some(0));
    world.roll_out("bad1");
    let leader = &world.hosts[0];
    assert!(leader.is_syncing);
    assert!(leader.rollout.problems()[0].contains("cannot take over"));
    assert_eq!(world.stored.unwrap().last_good, Some(revision("a", "one")));
}

#[test]
fn a_deleted_record_is_written_anew() {
    let mut world = after_a_rollback();
    let before = world.stored.take();
    world.run();
    assert_eq!(world.stored, before);
}

#[test]
fn an_unknown_digest_is_refused_with_the_known_ones() {
    let mut world = after_a_rollback();
    for typed in [digest("c").as_str(), "sha256:", "6261"] {
        let error = world.approve(typed).unwrap_err();
        assert!(
            error.contains(&format!("{} (rolled back)", digest("bad1"))),
            "{error}"
        );
        assert!(
            error.contains(&format!("{} (good)", digest("a"))),
            "{error}"
        );
    }
}

#[test]
fn a_refusal_is_reported_once() {
    let mut world = World::new();
    world.push("junk");
    let reports = world.hosts[0].reports().into_iter();
    let refusals = reports.filter(|report| matches!(report, Report::Refused { .. }));
    assert_eq!(refusals.count(), 1);
}

#[test]
fn an_edit_after_a_rollback_reaches_the_restored_code_once_the_retry_has_failed() {
    let mut world = after_a_rollback();
    world.set_config("two");
    world.roll_out("bad1");
    world.assert_all_serve("a", "two");
}

#[test]
fn a_requested_rollback_never_restores_code_that_is_rolled_back() {
    let mut world = World::new();
    world.roll_out("b");
    world.roll_out("a");
    world.set_config("two");
    world.push("b");
    world.roll_back().unwrap();
    world.run();
    assert!(
        world
            .roll_back()
            .unwrap_err()
            .contains("no earlier revision")
    );
    world.assert_all_serve("a", "one");
}

#[test]
fn an_approval_does_not_cover_a_later_edit() {
    let mut world = World::new();
    world.set_config("bad");
    world.roll_out("a");
    world.set_config("one");
    world.run();
    world.approve(&digest("a")).unwrap();
    world.run();
    world.set_config("bad too");
    world.roll_out("a");
    world.assert_all_serve("a", "one");
}

#[test]
fn approving_rolled_back_settings_lets_them_serve() {
    let mut world = World::new();
    world.set_config("bad");
    world.roll_out("a");
    world.approve(&digest("a")).unwrap();
    world.roll_out("a");
    world.assert_all_serve("a", "bad");
}

#[test]
fn code_that_started_while_the_record_was_unreadable_is_judged_afterwards() {
    let mut world = World::new();
    (world.is_reachable, world.source) = (false, digest("b"));
    world.restart(0, false);
    world.elect(Some(0));
    world.run();
    assert!(world.hosts[0].is_syncing && !world.hosts[0].is_on_probation);
    world.is_reachable = true;
    world.roll_out("b");
    assert_eq!(world.stored.unwrap().last_good, Some(revision("b", "one")));
}

#[test]
fn a_rollback_under_other_secrets_does_not_block_code_that_has_passed_since() {
    let mut world = World::new();
    world.push("b");
    world.judge(true);
    world.run();
    for secrets in ["other", "none"] {
        (world.config.secrets, world.config.access) = (secrets.into(), secrets.into());
        world.roll_out("b");
        world.assert_all_serve("b", "one");
    }
}

#[test]
fn old_settings_do_not_get_an_edits_access_while_the_source_is_read() {
    let mut world = World::new();
    world.config.settings = revision("a", "two").settings;
    world.config.access.push('-');
    world.read_config(0);
    world.hosts[0].finish_load(0);
    assert_eq!(world.hosts[0].serving.as_ref().unwrap().access, "wide");
    world.run();
    world.assert_all_serve("a", "two");
}
