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
fn stamp(own: bool) -> Stamp {
    Stamp::new("uid", Some(if own { "1" } else { "2" }))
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

#[derive(Default)]
struct Model {
    now: u64,
    /// In the order in which workers get them.
    ready: Vec<(Id, Priority)>,
    /// In the order in which they fire.
    timers: Vec<(Id, u64)>,
    /// What has asked for each claimed key since, and whether that was a write of its own.
    claimed: BTreeMap<Id, Vec<(Priority, bool)>>,
    retries: BTreeMap<Id, u32>,
}

/// Puts `id` behind all of its rank, unless it has that rank or a better one already.
fn place<R: Copy + Ord>(list: &mut Vec<(Id, R)>, id: Id, rank: R) {
    if !list.iter().any(|it| it.0 == id && it.1 <= rank) {
        list.retain(|it| it.0 != id);
        list.push((id, rank));
        list.sort_by_key(|it| it.1);
    }
}

impl Model {
    fn add(&mut self, id: Id, priority: Priority, own: bool) {
        match self.claimed.get_mut(&id) {
            Some(requests) => requests.push((priority, own)),
            None => place(&mut self.ready, id, priority),
        }
    }

    fn add_after(&mut self, id: Id, delay: u64) {
        match delay {
            0 => self.add(id, Priority::Normal, false),
            _ => place(&mut self.timers, id, self.now + delay),
        }
    }

    fn pass(&mut self, time: u64) {
        self.now += time;
        while self.timers.first().is_some_and(|(_, due)| *due <= self.now) {
            let (id, _) = self.timers.remove(0);
            self.add(id, Priority::Normal, false);
        }
    }

    fn claim(&mut self) -> Option<Id> {
        let (id, _) = (!self.ready.is_empty()).then(|| self.ready.remove(0))?;
        self.claimed.insert(id, Vec::new());
        Some(id)
    }

    fn release(&mut self, id: Id, wrote: bool) -> Again {
        let requests = self.claimed.remove(&id).unwrap();
        match requests.iter().filter(|(_, own)| !(wrote && *own)).min() {
            Some((priority, _)) => {
                self.add(id, *priority, false);
                Again::Queued
            }
            None if requests.is_empty() => Again::Nothing,
            None => Again::Echo,
        }
    }

    fn known(&self) -> BTreeSet<Id> {
        let waiting = self
            .ready
            .iter()
            .map(|it| it.0)
            .chain(self.timers.iter().map(|it| it.0));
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
                    queue.add_for_changes(key_of(id), "test", Priority::Normal, &[stamp(own)]);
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
                    // The order among them is the queue's to choose.
                    let (mut known, order) = (Vec::from_iter(model.known()), ready());
                    known.sort_by_key(|id| order.iter().position(|it| it == id));
                    known
                        .into_iter()
                        .for_each(|id| model.add(id, Priority::Low, false));
                }
                Step::Pass(time) => {
                    pass(time).await;
                    model.pass(time);
                }
                Step::Claim => {
                    let claim = queue.claim().now_or_never();
                    assert_eq!(claim.as_ref().map(|it| id_of(&it.key)), model.claim());
                    claims.extend(claim);
                }
                Step::Release { .. } | Step::Abandon(_) if claims.is_empty() => {}
                Step::Release { claim, wrote } => {
                    let claim = claims.remove(claim.index(claims.len()));
                    let expected = model.release(id_of(&claim.key), wrote);
                    assert_eq!(
                        claim.release(wrote.then(|| stamp(true)).as_slice()),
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
        assert_eq!(
            ready(),
            model.ready.iter().map(|it| it.0).collect::<Vec<_>>()
        );
        assert_eq!(
            metric(&metrics, "workqueue_depth"),
            model.ready.len() as f64
        );
        assert!(
            (0..KEYS)
                .all(|id| queue.requeues(&key_of(id))
                    == model.retries.get(&id).copied().unwrap_or(0))
        );
    });
}

/// One worker's time with one key.
struct Work {
    id: Id,
    time: std::ops::Range<Instant>,
}

/// Nothing but the queue wakes these workers, and looking into it would, so all is judged afterwards.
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
                    at(work.time.start).filter(|it| it.id == work.id).count(),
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
