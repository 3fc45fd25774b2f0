use super::*;
use crate::{
    gate::Term,
    shards::{shard_of, tests::hold},
};

/// The names `k0`, `k1` and so on that are in `shard` of two.
fn names_in(shard: u32) -> impl Iterator<Item = String> {
    (0..)
        .map(|number| format!("k{number}"))
        .filter(move |name| shard_of(&key(name), 2) == shard)
}

async fn sharded(spec: ControllerSpec) -> (Rig, Shards, Term) {
    let (rig, shards) = (
        Rig::behind(Gate::closed(), spec),
        Shards::new(Arc::default()),
    );
    rig.controller.set_shards(shards.clone());
    (rig, shards, Gate::always_open().opened().await)
}

#[tokio::test(start_paused = true)]
async fn a_gained_shard_queues_its_own_keys_and_those_deleted_before_the_hand_over() {
    let (own, mut others) = (names_in(0).next().unwrap(), names_in(1));
    let (other, deleted) = (others.next().unwrap(), others.next().unwrap());
    let maps = informer(vec![
        object(&own, 1),
        object(&other, 2),
        object(&deleted, 3),
    ]);
    let (rig, shards, term) = sharded(taking(0).watch(own_key(&maps))).await;
    assert_eq!(rig.synced().await, "");

    hold(&shards, 2, &[0], &term);
    assert_eq!(rig.synced().await, format!("{own}:elected"));
    maps.store().remove(object(&deleted, 4));
    assert_eq!(
        (rig.synced().await, rig.controller.queue().known_len()),
        (String::new(), 0)
    );

    hold(&shards, 2, &[0, 1], &term);
    assert_eq!(
        rig.synced().await,
        format!("{deleted}:deleted {other}:elected")
    );
}

#[tokio::test(start_paused = true)]
async fn a_lost_shard_ends_its_sync_in_flight_and_drops_its_retries_and_failures() {
    let name = names_in(1).next().unwrap();
    let slow_failure = spec(|cx, _| async move {
        pass(100).await;
        assert_eq!(cx.permit().check(), Ok(()));
        failure()
    });
    let (rig, shards, term) = sharded(slow_failure.rate_limiter(backoff_from(1000))).await;
    hold(&shards, 2, &[0, 1], &term);
    rig.add(&name);
    assert_eq!(rig.until(50).await, format!("{name}@0"));
    assert_eq!(hold(&shards, 2, &[0], &term), [1]);

    assert_eq!(rig.until(HOUR).await, "");
    assert_eq!(hold(&shards, 2, &[0], &term), [0; 0]);
    assert_eq!(rig.results("error"), 1.0);
    let activity = rig
        .controller
        .activity_reader()
        .search(&KeyQuery::counts())
        .unwrap();
    assert_eq!(
        (
            activity.keys_with_errors(),
            rig.controller.queue().known_len()
        ),
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_is_asked_back_first_syncs_its_queued_deletions_but_not_for_ever() {
    for (millis, is_synced) in [(5_000, true), (60_000, false)] {
        let names: Vec<_> = names_in(1).take(2).collect();
        let maps = informer(vec![object(&names[0], 1), object(&names[1], 2)]);
        let (rig, shards, term) = sharded(taking(millis).watch(own_key(&maps))).await;
        hold(&shards, 2, &[0, 1], &term);
        rig.until(HOUR).await;
        rig.add(&names[0]);
        maps.store().remove(object(&names[1], 3));
        pass(1).await;

        let mut seconds = 0;
        while hold(&shards, 2, &[0], &term) == [1] {
            pass(1000).await;
            seconds += 1;
        }
        let synced = rig.until(2 * HOUR).await;
        assert_eq!(synced.contains(&names[1]), is_synced, "{synced}");
        assert!(seconds <= 11.max(millis / 1000 + 1), "{seconds}");
    }
}
