use std::{
    collections::VecDeque,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use futures::{future::BoxFuture, poll};

use super::*;

const TICK: Duration = Duration::from_millis(10);

/// Spinning calls on two threads, in simulated time.
struct Simulation {
    accounts: CpuAccounts<&'static str>,
    running: VecDeque<&'static str>,
}

impl Simulation {
    fn new() -> Self {
        Self {
            accounts: CpuAccounts::new(2),
            running: VecDeque::new(),
        }
    }

    fn start(&mut self, component: &'static str, calls: usize) {
        (0..calls).for_each(|_| self.accounts.enqueue(component, component));
    }

    /// How many of the next `slices` go to `component`.
    fn slices_of(&mut self, component: &str, slices: usize) -> usize {
        let run_one = |_: &usize| {
            self.running
                .extend(std::iter::from_fn(|| self.accounts.next()));
            assert_eq!(
                self.running.len(),
                2,
                "each thread has a call, and only one"
            );
            let ran = self.running.pop_front().unwrap();
            self.accounts.charge(ran, TICK);
            self.accounts.enqueue(ran, ran);
            self.accounts.release_turn();
            ran == component
        };
        (0..slices).filter(run_one).count()
    }
}

#[test]
fn one_call_gets_as_much_as_another_components_many() {
    let mut simulation = Simulation::new();
    simulation.start("greedy", 256);
    simulation.start("modest", 1);
    let slices = simulation.slices_of("modest", 1000);
    assert!((490..=510).contains(&slices), "{slices}");
}

#[test]
fn a_newcomer_goes_first_but_cannot_claim_the_time_that_it_was_away() {
    let mut simulation = Simulation::new();
    simulation.start("old", 4);
    assert_eq!(simulation.slices_of("old", 10_000), 10_000);
    simulation.start("new", 4);
    assert_eq!(simulation.slices_of("new", 4), 3, "one slice was under way");
    let slices = simulation.slices_of("new", 100);
    assert!((45..=55).contains(&slices), "{slices}");
}

/// Acts like a guest in an endless loop, and counts its time slices.
fn spin(slices: &AtomicUsize) -> impl Future<Output = ()> {
    std::future::poll_fn(move |cx| {
        slices.fetch_add(1, SeqCst);
        slice_is_used_up();
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

async fn poll_often(call: &mut BoxFuture<'_, ()>) {
    for _ in 0..10 {
        assert!(poll!(&mut *call).is_pending());
    }
}

#[tokio::test]
async fn only_a_component_whose_calls_wait_is_held_up_and_a_dropped_call_passes_its_turn_on() {
    let (scheduler, slices) = (FairScheduler::new(1), [0; 3].map(AtomicUsize::new));
    let [mut holder, mut dropped, mut last] = slices
        .each_ref()
        .map(|count| scheduler.clone().share("a".into(), spin(count)).boxed());
    for call in [&mut holder, &mut dropped, &mut last] {
        poll_often(call).await;
    }
    assert_eq!(
        [&slices[1], &slices[2]].map(|count| count.load(SeqCst)),
        [1, 0]
    );
    assert_eq!(
        scheduler.clone().share("b".into(), async {}).now_or_never(),
        Some(())
    );

    drop((dropped, holder));
    poll_often(&mut last).await;
    assert!(slices[2].load(SeqCst) > 1);
}

#[tokio::test]
async fn a_call_within_a_call_needs_no_turn_of_its_own() {
    let (scheduler, slices) = (FairScheduler::new(1), [0; 2].map(AtomicUsize::new));
    let share = |call| scheduler.clone().share("a".into(), call).boxed();
    let mut calls = slices
        .each_ref()
        .map(|count| share(share(spin(count).boxed())));
    for _ in 0..20 {
        for call in &mut calls {
            assert!(poll!(call).is_pending());
        }
    }
    assert!(
        slices.iter().all(|count| count.load(SeqCst) >= 4),
        "{slices:?}"
    );
}
