use std::time::Duration;

use futures::FutureExt;

use super::*;
use crate::{ResourceType, cache::Target};

const MI: u64 = 1 << 20;

fn budget(marks: Marks) -> Budget {
    Budget::new(marks, &Metrics::default())
}

fn lease(group: &Group, mebibytes: u64) -> Lease {
    let lease = group.try_lease().unwrap();
    lease.grow(mebibytes * MI).now_or_never().unwrap().unwrap();
    lease
}

fn cache(budget: &Budget, kind: &str) -> CacheAccount {
    budget.cache(&Target::new(ResourceType::namespaced("v1", kind, kind)))
}

#[test]
fn idle_instances_go_first_then_calls_wait_and_then_the_largest_user_is_stopped() {
    let budget = budget(Marks::of_size(100 * MI));
    let (large, small) = (budget.instances_of("large"), budget.instances_of("small"));
    let (first, second, idle) = (lease(&large, 30), lease(&large, 20), lease(&small, 10));
    assert!(idle.rest());
    second.grow(20 * MI).now_or_never().unwrap().unwrap();
    assert!(idle.is_stopped() && !idle.resume());
    drop(idle);

    let newcomer = lease(&small, 10);
    assert!(large.try_lease().is_none() && small.try_lease().is_none());
    assert!(!first.is_stopped() && !second.is_stopped());

    let mut growth = Box::pin(newcomer.grow(35 * MI));
    assert!((&mut growth).now_or_never().is_none());
    assert!(second.is_stopped() && !first.is_stopped());
    assert!(!second.stopped().now_or_never().unwrap().is_own_fault);
    drop(second);
    growth.now_or_never().unwrap().unwrap();
    assert_eq!(budget.totals().used(), 75 * MI);
}

#[test]
fn an_instance_is_at_fault_only_if_it_outgrows_the_budget_by_itself() {
    let budget = budget(Marks::of_size(100 * MI));
    let (group, secrets) = (budget.instances_of("a"), cache(&budget, "Secret"));
    let shortage = |extra| {
        let lease = lease(&group, 1);
        lease.grow(extra * MI).now_or_never().unwrap().unwrap_err()
    };
    assert!(shortage(100).is_own_fault);
    secrets.replace(80 * MI);
    let crowded_out = shortage(30);
    assert!(crowded_out.is_too_large && !crowded_out.is_own_fault);
    assert!(crowded_out.to_string().ends_with("raise --memory-budget"));
}

#[test]
fn a_host_that_nearly_fills_its_cgroup_still_works() {
    let budget = budget(Marks::within_cgroup(1000 * MI));
    let (group, pods) = (budget.instances_of("a"), cache(&budget, "Pod"));
    pods.add_listed(740 * MI, false).unwrap();
    assert!(!budget.is_tight());
    pods.add_listed(190 * MI, false).unwrap();
    let only_one = lease(&group, 30);
    assert!(group.try_lease().is_none() && !only_one.is_stopped());
    let refusal = pods.add_listed(20 * MI, false).unwrap_err().to_string();
    assert!(refusal.contains("Pod") && refusal.contains("container's memory limit"));
}

#[test]
fn small_instances_run_together_and_stay_idle_beside_large_caches() {
    for marks in [Marks::of_size(310 * MI), Marks::within_cgroup(320 * MI)] {
        let budget = budget(marks);
        let (group, pods) = (budget.instances_of("a"), cache(&budget, "Pod"));
        pods.replace(260 * MI);
        assert_eq!(budget.room(), 50 * MI);
        drop(lease(&group, 3));
        let instances: Vec<_> = (0..8).map(|_| lease(&group, 3)).collect();
        assert!(group.try_lease().is_none(), "half of the room stays free");

        assert!(instances.iter().all(Lease::rest));
        budget.measure(|| Some(budget.totals().used()));
        assert!(!instances.iter().any(Lease::is_stopped));

        pods.replace(270 * MI);
        let kept = instances.iter().filter(|instance| !instance.is_stopped());
        assert_eq!(kept.count(), 6);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_does_not_fit_is_refused_alone_and_pauses_before_it_lists_again() {
    let budget = budget(Marks::of_size(80 * MI));
    let (pods, secrets) = (cache(&budget, "Pod"), cache(&budget, "Secret"));
    pods.replace(20 * MI);
    secrets.replace(50 * MI);
    assert!(secrets.change(0, MI).is_err());
    pods.change(0, MI).unwrap();
    pods.may_list().unwrap();
    secrets.change(2 * MI, MI).unwrap();

    tokio::time::advance(Duration::from_millis(4999)).await;
    assert!(secrets.may_list().is_err());
    tokio::time::advance(Duration::from_millis(1)).await;
    secrets.may_list().unwrap();
    drop(secrets);
    assert_eq!(
        Vec::from_iter(budget.cache_sizes().into_values()),
        [21 * MI]
    );
    assert_eq!(budget.totals().used(), 21 * MI);
}

#[test]
fn the_rest_of_the_process_counts_once_it_is_measured_twice() {
    let budget = budget(Marks::of_size(100 * MI));
    let instance = lease(&budget.instances_of("a"), 30);
    budget.measure(|| Some(110 * MI));
    assert!(!instance.is_stopped());
    budget.measure(|| Some(110 * MI));
    assert!(instance.is_stopped());
    assert_eq!(budget.totals().other, 80 * MI);
}

#[test]
fn a_full_cache_can_be_replaced_by_a_list_that_fits() {
    let budget = budget(Marks::of_size(80 * MI));
    let pods = cache(&budget, "Pod");
    pods.replace(70 * MI);
    assert!(pods.add_listed(40 * MI, true).unwrap());
    assert!(pods.add_listed(2 * MI, false).unwrap());
    assert!(!pods.add_listed(9 * MI, false).unwrap());
    assert!(pods.add_listed(30 * MI, false).is_err());
    pods.drop_listed();
    assert_eq!(budget.totals().caches, 70 * MI);
}
