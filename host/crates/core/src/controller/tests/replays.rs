use futures::FutureExt;

use super::*;

fn slowly_filtered(maps: &Arc<Informer>) -> ControllerSpec {
    taking(HOUR).watch(Watch::new(maps.clone()).filter(SlowFilter(100)))
}

async fn names_after_replay(rig: &Rig) -> String {
    let keys = tokio::time::timeout(ms(10_000), rig.controller.keys_after_replay());
    let mut keys = keys.await.expect("the wait did not end");
    keys.sort();
    keys.iter().map(Key::name).collect()
}

#[tokio::test(start_paused = true)]
async fn a_paused_standby_reports_the_keys_of_its_start_and_of_a_swap() {
    let first = informer(vec![object("a", 1), object("b", 2)]);
    let rig = Rig::behind(Gate::closed(), slowly_filtered(&first));
    rig.controller.set_paused(true);
    assert!(rig.controller.keys_after_replay().now_or_never().is_none());
    assert_eq!(names_after_replay(&rig).await, "ab");

    let second = informer(vec![object("c", 1), object("d", 2)]);
    rig.replace(slowly_filtered(&second));
    assert_eq!(names_after_replay(&rig).await, "abcd");
}

#[tokio::test(start_paused = true)]
async fn the_keys_of_an_election_that_has_only_just_happened_are_reported() {
    let (gate, maps) = (Gate::closed(), informer(vec![object("a", 1)]));
    gate.open(task::after(ms(HOUR)));
    let rig = Rig::behind(gate.clone(), taking(0).watch(own_key(&maps)));
    assert_eq!(rig.synced().await, "a:initial");
    rig.controller.set_paused(true);
    gate.open(task::after(ms(HOUR)));
    assert_eq!(names_after_replay(&rig).await, "a");
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_replays_ends_although_changes_outrun_the_filter() {
    let maps = informer(vec![object("a", 1)]);
    let rig = Rig::start(slowly_filtered(&maps));
    settle().await;
    let _writer = task::spawn(async move {
        for version in 2.. {
            maps.store().apply(object("a", version));
            pass(10).await;
        }
    });
    assert_eq!(names_after_replay(&rig).await, "a");
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_replays_ends_when_the_controller_stops() {
    let rig = Rig::start(taking(0).watch(own_key(&never_syncing("things"))));
    let stop = async {
        pass(100).await;
        rig.stop.cancel();
    };
    assert_eq!(tokio::join!(names_after_replay(&rig), stop).0, "");
    assert_eq!(names_after_replay(&rig).await, "");
}
