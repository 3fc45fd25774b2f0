//! Replicas, an API server and faults, on a simulated clock. A seed decides everything.

mod server;
mod world;

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use self::world::{Fault, World};
use super::{
    leases::{pack, unpack},
    table::Offer,
};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn offer(components: usize, shards: u32) -> Offer {
    (0..components)
        .map(|number| (format!("component-{number}"), shards))
        .collect()
}

fn settled(seed: u64, replicas: usize, offer: Offer) -> World {
    let mut world = World::new(seed, offer);
    for _ in 0..replicas {
        world.start_replica();
    }
    world.settle();
    world
}

fn inject_some_fault(world: &mut World, rng: &mut Rng) {
    let length = Duration::from_millis(rng.u64(100..25_000));
    match rng.u8(..6) {
        0 => world.inject(Fault::Crash),
        1 => world.inject(Fault::Stop),
        2 => world.inject(Fault::Pause(length)),
        3 => world.inject(Fault::Partition(length)),
        4 => world.inject(Fault::LoseAnswers(length)),
        _ => world.inject(Fault::FreezeWatches(length)),
    }
    while world.replicas() < world.wanted_replicas {
        world.start_replica();
    }
}

#[test]
fn two_hundred_replicas_never_share_one_of_ten_thousand_shards_and_end_balanced() {
    let (mut world, mut rng) = (settled(1, 200, offer(20, 500)), Rng::with_seed(1));
    world.wanted_replicas = 200;
    for _ in 0..12 {
        (0..5).for_each(|_| inject_some_fault(&mut world, &mut rng));
        world.run_for(Duration::from_millis(rng.u64(..8000)));
    }
    world.settle();
    assert!(world.takeovers > 10, "{} takeovers", world.takeovers);

    let packed = pack(&world.table());
    println!("the table takes {} bytes", packed.len());
    assert!(packed.len() < 128 << 10, "{} bytes", packed.len());
    assert_eq!(unpack(&packed).as_ref(), Some(&*world.table()));
}

#[test]
fn no_mix_of_faults_edits_and_hosts_without_sharding_gives_two_writers() {
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let mut world = World::new(seed, offer(rng.usize(1..5), rng.u32(1..6)));
        world.wanted_replicas = rng.usize(1..8);
        for _ in 0..25 {
            match rng.u8(..16) {
                0 => world.offer = offer(rng.usize(1..5), rng.u32(1..6)).into(),
                1 => world.toggle_plain_host(),
                2 => world.delete_a_lease(),
                3 => world.wanted_replicas = rng.usize(..8),
                4 => world.cut_off_all(Duration::from_millis(rng.u64(..30_000))),
                _ => inject_some_fault(&mut world, &mut rng),
            }
            let longest = [200, 3000, 20_000][rng.usize(..3)];
            world.run_for(Duration::from_millis(rng.u64(..longest)));
        }
        if world.has_plain_host() {
            world.toggle_plain_host();
        }
        world.start_replica();
        world.settle();
    }
}

#[test]
fn a_joining_replica_gets_its_part_and_nothing_else_moves() {
    for offer in [offer(1, 120), offer(120, 1), offer(24, 5)] {
        let mut world = settled(2, 1, offer);
        for replicas in 2..=12 {
            let before = world.openings;
            world.start_replica();
            world.settle();
            let (moved, part) = (world.openings - before, 120 / replicas);
            assert!(
                moved <= part + part / 4 + 1,
                "{moved} moved to replica {replicas}"
            );
        }
    }
}

#[test]
fn each_of_eight_replicas_caches_at_most_its_own_components_and_as_many_others() {
    let mut world = settled(3, 2, offer(40, 1));
    for _ in 2..8 {
        world.start_replica();
        world.settle();
    }
    for member in &world.table().members {
        assert_eq!(member.owns.len(), 5);
        assert!((4..=6).contains(&member.standby.len()), "{member:?}");
    }
}

#[test]
fn a_killed_replica_is_replaced_within_the_lease_duration_even_if_it_led() {
    for position in [0, 1, 5] {
        let mut world = settled(4, 6, offer(3, 8));
        world.crash_member(position);
        world.run_for(seconds(15));
        assert_eq!(world.unheld_shards(), 0, "position {position}");
    }
}

#[test]
fn replicas_that_outlive_all_observers_take_over() {
    let mut world = settled(5, 12, offer(2, 12));
    (0..9).for_each(|position| world.crash_member(position));
    world.run_for(seconds(40));
    assert_eq!(world.unheld_shards(), 0);
}

#[test]
fn an_outage_of_the_api_server_moves_no_shard() {
    let mut world = settled(6, 6, offer(3, 8));
    let before = world.table();
    world.cut_off_all(seconds(60));
    world.run_for(seconds(70));
    assert_eq!((world.unheld_shards(), world.table()), (0, before));
}

#[test]
fn the_last_replica_to_stop_releases_the_election_and_leaves_no_lease_of_its_own() {
    let mut world = settled(7, 3, offer(2, 4));
    world.toggle_plain_host();
    for _ in 0..3 {
        assert!(!world.plain_host_leads());
        world.inject(Fault::Stop);
        world.run_for(seconds(5));
    }
    assert!(world.plain_host_leads());
    assert_eq!(world.replica_leases(), 0);
}

#[test]
fn steady_traffic_grows_with_the_replicas_alone() {
    let mut traffic = BTreeMap::new();
    for (replicas, components, shards) in [(10, 1, 1), (10, 50, 100), (40, 1, 1)] {
        let mut world = settled(8, replicas, offer(components, shards));
        world.run_for(seconds(40));
        let (before, table) = (world.messages, world.table());
        world.run_for(seconds(60));
        assert_eq!(world.table(), table);
        traffic.insert((replicas, components), (world.messages - before) as f64);
    }
    assert!(traffic[&(10, 50)] < 1.1 * traffic[&(10, 1)], "{traffic:?}");
    assert!(traffic[&(40, 1)] < 4.5 * traffic[&(10, 1)], "{traffic:?}");
}
