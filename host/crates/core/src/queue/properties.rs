//! The queue against a model made of plain lists, and under workers that wait on it.

use std::collections::{BTreeMap, BTreeSet};

use davit_properties::check_paused;
use futures::FutureExt;
use proptest::{collection::vec, prelude::*, sample::Index};

use super::*;
use crate::{
    cache::fixtures::key,
    task,
    test_support::{metric, ms, pass, settle},
};

type Id = u8;
const KEYS: Id = 5;
const FIRST_BACKOFF: u64 = 2;
const LONGEST_BACKOFF: u64 = 16;

fn new_queue(metrics: &Metrics) -> Queue {
    Queue::new(
        "q",
        Arc::new(Exponential {
            base: ms(FIRST_BACKOFF),
            max: ms(LONGEST_BACKOFF),
        }),
        metrics,
    )
}

fn key_of(id: Id) -> Key {
    key(&id.to_string())
}

fn id_of(key: &Key) -> Id {
    key.name().parse().unwrap()
}

/// There are two versions of one object, and only a write of the first is ever a sync's own.
fn change_id(own: bool) -> ChangeId {
    ChangeId::new("uid", Some(if own { "1" } else { "2" }))
}

#[derive(Clone, Debug)]
enum Step {
    Add(Id, Priority),
    Change { id: Id, own: bool },
    AddAfter(Id, u64),
    Retry(Id),
    Forget(Id),
    AddAllKnown,
    Pass(u64),
    Claim,
    Release { claim: Index, wrote: bool },
    Abandon(Index),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (0..KEYS).prop_map(|id| Step::Add(id, Priority::Normal)),
        3 => (0..KEYS).prop_map(|id| Step::Add(id, Priority::Low)),
        3 => (0..KEYS, any::<bool>()).prop_map(|(id, own)| Step::Change { id, own }),
        3 => (0..KEYS, 0..12_u64).prop_map(|(id, delay)| Step::AddAfter(id, delay)),
        2 => (0..KEYS).prop_map(Step::Retry),
        1 => (0..KEYS).prop_map(Step::Forget),
        1 => Just(Step::AddAllKnown),
        4 => (1..6_u64).prop_map(Step::Pass),
        7 => Just(Step::Claim),
        5 => any::<(Index, bool)>().prop_map(|(claim, wrote)| Step::Release { claim, wrote }),
        1 => any::<Index>().prop_map(Step::Abandon),
    ]
}

#[derive(Clone, Default)]
struct Model {
    now: u64,
    /// One lane for each priority, in order of arrival. A key may be in several.
    lanes: [Vec<Id>; 3],
    /// How many changes in a row have gone ahead of another lane.
    changes_in_a_row: usize,
    low_is_next: bool,
    /// In the order in which they fire.
    timers: Vec<(Id, u64)>,
    /// What has asked for each claimed key since, and whether that was a write of its own.
    claimed: BTreeMap<Id, Vec<(Priority, bool)>>,
    retries: BTreeMap<Id, u32>,
}

impl Model {
    fn add(&mut self, id: Id, priority: Priority, own: bool) {
        let lane = priority as usize;
        match self.claimed.get_mut(&id) {
            Some(requests) => requests.push((priority, own)),
            None if self.lanes[..=lane].concat().contains(&id) => {}
            None => self.lanes[lane].push(id),
        }
    }

    fn add_after(&mut self, id: Id, delay: u64) {
        let due = self.now + delay;
        if delay == 0 {
            self.add(id, Priority::Repeat, false);
        } else if !self
            .timers
            .iter()
            .any(|timer| timer.0 == id && timer.1 <= due)
        {
            self.timers.retain(|timer| timer.0 != id);
            self.timers.push((id, due));
            self.timers.sort_by_key(|timer| timer.1);
        }
    }

    fn pass(&mut self, time: u64) {
        self.now += time;
        while self.timers.first().is_some_and(|(_, due)| *due <= self.now) {
            let (id, _) = self.timers.remove(0);
            self.add(id, Priority::Repeat, false);
        }
    }

    fn claim(&mut self) -> Option<Id> {
        let fronts = self.lanes.each_ref().map(|lane| lane.first().copied());
        let (id, changes_in_a_row, low_is_next) = match fronts {
            [change, None, None] => (change, 0, false),
            [Some(change), ..] if self.changes_in_a_row < 3 => {
                (Some(change), self.changes_in_a_row + 1, self.low_is_next)
            }
            [_, Some(repeat), Some(_)] if !self.low_is_next => (Some(repeat), 0, true),
            [_, _, Some(id)] | [_, Some(id), None] => (Some(id), 0, false),
        };
        (self.changes_in_a_row, self.low_is_next) = (changes_in_a_row, low_is_next);
        let id = id?;
        for lane in &mut self.lanes {
            lane.retain(|other| *other != id);
        }
        self.claimed.insert(id, Vec::new());
        Some(id)
    }

    /// The ready keys, in the order in which workers would get them.
    fn ready(&self) -> Vec<Id> {
        let mut model = self.clone();
        std::iter::from_fn(|| model.claim()).collect()
    }

    fn release(&mut self, id: Id, wrote: bool) -> AfterRelease {
        let requests = self.claimed.remove(&id).unwrap();
        match requests.iter().filter(|(_, own)| !(wrote && *own)).min() {
            Some((priority, _)) => {
                self.add(id, *priority, false);
                AfterRelease::Queued
            }
            None if requests.is_empty() => AfterRelease::Idle,
            None => AfterRelease::OwnWritesOnly,
        }
    }

    fn known(&self) -> BTreeSet<Id> {
        let timers = self.timers.iter().map(|(id, _)| *id);
        let waiting = self.lanes.concat().into_iter().chain(timers);
        waiting.chain(self.claimed.keys().copied()).collect()
    }
}

#[test]
fn the_queue_hands_out_what_a_simple_model_does() {
    check_paused(1000, vec(step(), 0..80), async |steps| {
        let metrics = Metrics::default();
        let (queue, mut model, mut claims) =
            (new_queue(&metrics), Model::default(), Vec::<Claim>::new());
        let ready = || queue.ready_keys().iter().map(id_of).collect::<Vec<_>>();
        for step in steps {
            match step {
                Step::Add(id, priority) => {
                    queue.add_because(key_of(id), "test", priority, None);
                    model.add(id, priority, false);
                }
                Step::Change { id, own } => {
                    queue.add_for_changes(key_of(id), "test", Priority::Normal, &[change_id(own)]);
                    model.add(id, Priority::Normal, own);
                }
                Step::AddAfter(id, delay) => {
                    queue.add_after(key_of(id), ms(delay));
                    model.add_after(id, delay);
                }
                Step::Retry(id) => {
                    queue.add_rate_limited(key_of(id));
                    let earlier = model.retries.get(&id).copied().unwrap_or(0);
                    model.retries.insert(id, earlier + 1);
                    model.add_after(id, (FIRST_BACKOFF << earlier).min(LONGEST_BACKOFF));
                }
                Step::Forget(id) => {
                    queue.forget(&key_of(id));
                    model.retries.remove(&id);
                }
                Step::AddAllKnown => {
                    queue.add_all_known("test");
                    // The queue may add these keys in any order, so the model copies that order.
                    let mut not_ready = Vec::from_iter(model.known());
                    not_ready.retain(|id| !model.lanes.concat().contains(id));
                    let order = ready();
                    not_ready.sort_by_key(|id| order.iter().position(|other| other == id));
                    for id in not_ready {
                        model.add(id, Priority::Low, false);
                    }
                }
                Step::Pass(time) => {
                    pass(time).await;
                    model.pass(time);
                }
                Step::Claim => {
                    let claim = queue.claim().now_or_never();
                    assert_eq!(claim.as_ref().map(|claim| id_of(&claim.key)), model.claim());
                    claims.extend(claim);
                }
                Step::Release { .. } | Step::Abandon(_) if claims.is_empty() => {}
                Step::Release { claim, wrote } => {
                    let claim = claims.remove(claim.index(claims.len()));
                    let expected = model.release(id_of(&claim.key), wrote);
                    assert_eq!(
                        claim.release(wrote.then(|| change_id(true)).as_slice()),
                        expected
                    );
                }
                Step::Abandon(claim) => {
                    let id = id_of(&claims.remove(claim.index(claims.len())).key);
                    model.add(id, Priority::Normal, false);
                    model.release(id, false);
                }
            }
            assert_eq!(queue.known_len(), model.known().len());
        }
        assert_eq!(ready(), model.ready());
        assert_eq!(
            metric(&metrics, "workqueue_depth"),
            model.ready().len() as f64
        );
        assert!(
            (0..KEYS)
                .all(|id| queue.requeues(&key_of(id))
                    == model.retries.get(&id).copied().unwrap_or(0))
        );
    });
}

/// Checks that each key is claimed within the bound of every lane that the key entered.
#[derive(Default)]
struct Deadlines {
    claims: usize,
    /// For each lane, the claim by which each of its keys must have been handed out.
    lanes: [BTreeMap<Id, usize>; 3],
}

impl Deadlines {
    fn add(&mut self, queue: &Queue, id: Id, priority: Priority) {
        queue.add_because(key_of(id), "test", priority, None);
        let lane = priority as usize;
        if !self.lanes[..=lane]
            .iter()
            .any(|keys| keys.contains_key(&id))
        {
            let position = self.lanes[lane].len() + 1;
            let bound = match priority {
                Priority::Normal => position + position.div_ceil(3),
                Priority::Repeat | Priority::Low => 8 * position,
            };
            self.lanes[lane].insert(id, self.claims + bound);
        }
    }

    fn claim(&mut self, queue: &Queue) -> Option<Id> {
        let claim = queue.claim().now_or_never()?;
        let id = id_of(&claim.key);
        claim.release(&[]);
        self.claims += 1;
        for lane in &mut self.lanes {
            lane.remove(&id);
            let overdue = lane.iter().find(|(_, deadline)| **deadline <= self.claims);
            assert_eq!(overdue, None, "a key starved");
        }
        Some(id)
    }
}

#[test]
fn no_key_waits_longer_than_its_bound_however_busy_the_other_keys_are() {
    const CROWD: Id = 40;
    let priority =
        || proptest::sample::select(&[Priority::Normal, Priority::Repeat, Priority::Low][..]);
    let additions = |most| vec((0..CROWD, priority()), 0..most);
    // Most keys come straight back after each sync, each with a priority of its own.
    let comebacks = vec(
        proptest::option::weighted(0.8, priority()),
        usize::from(CROWD),
    );
    let inputs = (additions(80), comebacks, vec(additions(2), 200));
    check_paused(100, inputs, async |(backlog, comebacks, rounds)| {
        let (queue, mut deadlines) = (new_queue(&Metrics::default()), Deadlines::default());
        for additions in [backlog].into_iter().chain(rounds) {
            for (id, priority) in additions {
                deadlines.add(&queue, id, priority);
            }
            match deadlines.claim(&queue) {
                Some(id) => comebacks[usize::from(id)]
                    .into_iter()
                    .for_each(|priority| deadlines.add(&queue, id, priority)),
                None => assert!(deadlines.lanes.iter().all(BTreeMap::is_empty)),
            }
        }
    });
}

/// One worker's time with one key.
struct Work {
    id: Id,
    time: std::ops::Range<Instant>,
}

/// Inspecting the queue would wake a worker and hide a lost wake-up, so the checks come at the end.
#[test]
fn waiting_workers_lose_no_key_share_none_and_never_idle_beside_one() {
    let additions = vec(
        (0..KEYS, prop_oneof![Just(0_u64), 1..30_u64], 0..10_u64),
        1..30,
    );
    check_paused(
        500,
        (vec(1..12_u64, 1..4), additions),
        async |(paces, additions)| {
            let (queue, done) = (
                new_queue(&Metrics::default()),
                Arc::new(Mutex::new(Vec::new())),
            );
            let worker = |&pace: &u64| {
                let (queue, done) = (queue.clone(), done.clone());
                task::spawn(async move {
                    loop {
                        let claim = queue.claim().await;
                        done.lock().push(Work {
                            id: id_of(&claim.key),
                            time: Instant::now()..task::after(ms(pace)),
                        });
                        pass(pace).await;
                        claim.release(&[]);
                    }
                })
            };
            let _workers: Vec<task::Task> = paces.iter().map(worker).collect();
            settle().await;
            let mut requests = Vec::new();
            for (id, delay, pause) in additions {
                queue.add_after(key_of(id), ms(delay));
                requests.push((id, Instant::now(), task::after(ms(delay))));
                pass(pause).await;
            }
            pass(1000).await;

            let done = done.lock();
            assert_eq!(queue.known_len(), 0);
            assert!(done.len() <= requests.len());
            let at = |time: Instant| done.iter().filter(move |work| work.time.contains(&time));
            for work in done.iter() {
                assert_eq!(
                    at(work.time.start)
                        .filter(|other| other.id == work.id)
                        .count(),
                    1,
                    "two workers had {}",
                    work.id
                );
            }
            for (id, asked, due) in requests {
                let served = done
                    .iter()
                    .find(|work| work.id == id && work.time.start >= asked);
                let served = served
                    .unwrap_or_else(|| panic!("key {id} was lost"))
                    .time
                    .start;
                for time in (0..)
                    .map(|waited| due + ms(waited))
                    .take_while(|time| *time < served)
                {
                    let excused =
                        at(time).count() == paces.len() || at(time).any(|work| work.id == id);
                    assert!(excused, "key {id} waited beside an idle worker");
                }
            }
        },
    );
}
