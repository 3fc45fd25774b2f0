//! Syncs every key with its writes captured: on a candidate alone, or also on the serving revision.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use davit_core::{
    Key,
    cache::Cache,
    controller::{
        Controller, SyncError,
        detached::{self, KeyCollector},
    },
    gate::Interruption,
    queue::Cause,
    task,
};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::Instrument;

use super::{
    change::{began_apart, differences},
    findings::{Collector, Trouble},
    imports::{Capture, Effects},
    inputs::{Inputs, SyncInputs, Turn},
};
use crate::redaction::SecretValues;

const MAX_CONFLICTS: u32 = 3;
const MAX_KEYS: usize = 1_000_000;
const PAUSE_AFTER_CONFLICT: Duration = Duration::from_millis(250);
const PAUSE_IN_OUTAGE: Duration = Duration::from_secs(2);

/// A controller whose imports are captured. It has no workers, and no part in the live one.
pub(crate) struct ShadowController {
    /// As the guest declared it.
    pub(crate) name: String,
    pub(crate) controller: Controller,
    pub(crate) caches: Vec<Cache>,
    pub(crate) workers: usize,
    /// Keys that the triggers may not give again, such as those with a timer.
    pub(crate) known_keys: Vec<Key>,
    /// Whether the live controller's last sync of a key has failed.
    pub(crate) is_failing: Box<dyn Fn(&Key) -> bool + Send + Sync>,
}

/// What came of one captured sync.
#[derive(Default)]
struct Synced {
    failure: Option<String>,
    effects: Effects,
}

impl ShadowController {
    async fn sync(&self, key: &Key, cause: Cause, inputs: SyncInputs) -> Synced {
        let effects = Mutex::default();
        let capture = Arc::new(Capture { inputs, effects });
        let (result, _) =
            detached::sync(&self.controller, key.clone(), cause, Some(capture.clone())).await;
        let mut effects = std::mem::take(&mut *capture.effects.lock());
        if let Err(SyncError::Interrupted(Interruption::Memory(shortage))) = &result {
            effects.outage = Some(shortage.clone());
        }
        Synced {
            failure: result.err().map(|error| error.to_string()),
            effects,
        }
    }

    /// Whether a sync of `key` succeeds, or `None` if the cluster keeps that from being known.
    pub(crate) async fn succeeds_on(&self, key: &Key) -> Option<bool> {
        let inputs = SyncInputs::new(Inputs::new(), Turn::Alone);
        let Synced { failure, effects } = self.sync(key, "swap", inputs).await;
        let is_certain =
            !effects.lost_race && effects.outage.is_none() && effects.unsent.is_empty();
        is_certain.then_some(failure.is_none())
    }
}

/// A controller in both revisions. One may lack it.
struct Pair {
    serving: Option<ShadowController>,
    candidate: Option<ShadowController>,
}

impl Pair {
    /// Pairs controllers by name, and then the rest in their order, since those may be renamed.
    fn all(mut serving: Vec<ShadowController>, candidates: Vec<ShadowController>) -> Vec<Self> {
        let with_namesake = |candidate: ShadowController| {
            let namesake = serving.iter().position(|old| old.name == candidate.name);
            Self {
                serving: namesake.map(|position| serving.remove(position)),
                candidate: Some(candidate),
            }
        };
        let mut pairs: Vec<_> = candidates.into_iter().map(with_namesake).collect();
        for old in serving {
            match pairs.iter_mut().find(|pair| pair.serving.is_none()) {
                Some(pair) => pair.serving = Some(old),
                None => pairs.push(Self {
                    serving: Some(old),
                    candidate: None,
                }),
            }
        }
        pairs
    }

    fn sides(&self) -> impl Iterator<Item = &ShadowController> {
        self.candidate.iter().chain(&self.serving)
    }

    fn name(&self) -> &str {
        self.sides()
            .next()
            .map_or("", |side| side.controller.name())
    }

    fn has_stale_cache(&self) -> bool {
        self.sides()
            .flat_map(|side| &side.caches)
            .any(Cache::is_stale)
    }
}

/// A key of the pair at this position.
type Job = (usize, Key);

#[derive(Default)]
struct KeyState {
    /// The serving revision runs only on its own keys. On others it might repeat the mistake of a
    /// candidate that queues too much.
    is_served: bool,
    conflicts: u32,
    /// Why the key has no result yet.
    awaits: Option<String>,
    is_done: bool,
}

#[derive(Default)]
struct Keys {
    states: HashMap<Job, KeyState>,
    next_round: Vec<Job>,
    pause: Duration,
}

impl Keys {
    /// Returns false if there is no room for the key.
    fn add(&mut self, job: Job, is_served: bool) -> bool {
        if let Some(state) = self.states.get_mut(&job) {
            state.is_served |= is_served;
        } else if self.states.len() < MAX_KEYS {
            self.next_round.push(job.clone());
            self.states.insert(
                job,
                KeyState {
                    is_served,
                    ..KeyState::default()
                },
            );
        } else {
            return false;
        }
        true
    }
}

/// How far a run has come.
#[derive(Default)]
pub struct Progress {
    done: AtomicUsize,
    total: AtomicUsize,
}

impl Progress {
    /// The keys that have a result, and all keys that are known so far.
    pub fn keys(&self) -> (usize, usize) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }
}

/// One run. It has no deadline: the caller drops the future, and then calls [`Self::give_up`].
pub(crate) struct Run {
    pairs: Vec<Pair>,
    cause: Cause,
    /// If set, keys that the guest queues are not run.
    only_key: Option<Key>,
    keys: Mutex<Keys>,
    collector: Arc<Mutex<Collector>>,
    progress: Arc<Progress>,
}

impl Run {
    /// `serving` is empty for a candidate that is judged alone.
    pub(crate) fn new(
        serving: Vec<ShadowController>,
        candidate: Vec<ShadowController>,
        only_key: Option<Key>,
        collector: Arc<Mutex<Collector>>,
        progress: Arc<Progress>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cause: if serving.is_empty() {
                "initial"
            } else {
                "swap"
            },
            pairs: Pair::all(serving, candidate),
            only_key,
            keys: Mutex::default(),
            collector,
            progress,
        })
    }

    /// Finds the keys of both revisions, and returns how many there are.
    pub(crate) async fn list_keys(&self) -> Result<usize, String> {
        for (index, pair) in self.pairs.iter().enumerate() {
            // The serving revision collects first and last. Otherwise an object that comes or goes
            // meanwhile could give a key to the candidate alone.
            let mut collectors = Vec::new();
            for (side, is_served) in [(&pair.serving, true), (&pair.candidate, false)] {
                if let Some(side) = side {
                    let collector = KeyCollector::start(&side.controller).await;
                    collectors.push((
                        side,
                        is_served,
                        collector.map_err(|error| error.to_string())?,
                    ));
                }
            }
            for (side, is_served, collector) in collectors.into_iter().rev() {
                let found = collector
                    .finish()
                    .await
                    .into_iter()
                    .chain(side.known_keys.clone());
                let mut wanted =
                    found.filter(|key| self.only_key.as_ref().is_none_or(|only| only == key));
                let mut keys = self.keys.lock();
                if !wanted.all(|key| keys.add((index, key), is_served)) {
                    return Err(format!("there are more than {MAX_KEYS} keys"));
                }
            }
        }
        Ok(self.keys.lock().states.len())
    }

    /// Adds a key to every controller, although no trigger has queued it. Returns their number.
    pub(crate) fn add_key(&self, key: &Key) -> usize {
        for index in 0..self.pairs.len() {
            self.keys.lock().add((index, key.clone()), true);
        }
        self.pairs.len()
    }

    /// Runs the keys in rounds. Retries, and keys that syncs have queued, go into the next round.
    pub(crate) async fn sync_keys(self: &Arc<Self>) -> Result<(), String> {
        let workers = self
            .pairs
            .iter()
            .flat_map(Pair::sides)
            .map(|side| side.workers);
        let lanes = workers.max().unwrap_or_default().clamp(2, 8);
        let mut counted = 0;
        loop {
            let (mut round, pause, total) = {
                let keys = &mut *self.keys.lock();
                (
                    std::mem::take(&mut keys.next_round),
                    std::mem::take(&mut keys.pause),
                    keys.states.len(),
                )
            };
            let new_keys = total - std::mem::replace(&mut counted, total);
            self.progress.total.fetch_add(new_keys, Relaxed);
            self.collector.lock().findings.counts.keys += new_keys;
            if round.is_empty() {
                return Ok(());
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            // A key that hangs takes two deadlines, and must not keep healthy keys from their turn.
            round.sort_by_cached_key(|job| (self.is_failing_already(job), job.clone()));
            let jobs = Arc::new(Mutex::new(round.into_iter()));
            let start_lane = |_| {
                let (run, jobs) = (self.clone(), jobs.clone());
                let lane = async move {
                    let next = || jobs.lock().next();
                    while let Some(job) = next() {
                        run.sync_key(job).await;
                    }
                };
                task::spawn(lane.in_current_span())
            };
            let ended = futures::future::try_join_all((0..lanes).map(start_lane)).await;
            ended.map_err(|error| format!("the run failed: {error}"))?;
        }
    }

    fn is_failing_already(&self, (index, key): &Job) -> bool {
        let serving = self.pairs[*index].serving.as_ref();
        serving.is_some_and(|serving| (serving.is_failing)(key))
    }

    async fn sync_key(&self, job: Job) {
        let (pair, key) = (&self.pairs[job.0], &job.1);
        if pair.has_stale_cache() {
            return self.retry(job, "a cache is stale".into(), PAUSE_IN_OUTAGE);
        }
        let is_served = self
            .keys
            .lock()
            .states
            .get(&job)
            .is_some_and(|state| state.is_served);
        let (serving, inputs) = (pair.serving.as_ref().filter(|_| is_served), Inputs::new());
        let sync = async |side: Option<&ShadowController>, turn| match side {
            Some(side) => {
                side.sync(key, self.cause, SyncInputs::new(inputs.clone(), turn))
                    .await
            }
            None => Synced::default(),
        };
        let first_turn = if serving.is_some() {
            Turn::First
        } else {
            Turn::Alone
        };
        let new = sync(pair.candidate.as_ref(), first_turn).await;
        let old = sync(serving, Turn::Second).await;
        self.conclude(job, old, new);
    }

    fn conclude(&self, job: Job, old: Synced, new: Synced) {
        let (before, after) = (&old.effects, &new.effects);
        if let Some(outage) = after.outage.as_ref().or(before.outage.as_ref()) {
            return self.retry(job, outage.clone(), PAUSE_IN_OUTAGE);
        }
        let lost_race =
            after.lost_race || before.lost_race || began_apart(&before.overlay, &after.overlay);
        let mut keys = self.keys.lock();
        let state = keys.states.entry(job.clone()).or_default();
        state.conflicts += u32::from(lost_race);

        if lost_race && state.conflicts < MAX_CONFLICTS {
            drop(keys);
            return self.retry(
                job,
                "its objects changed during its sync".into(),
                PAUSE_AFTER_CONFLICT,
            );
        }
        state.is_done = true;
        let queued = [(&before.queued, true), (&after.queued, false)].into_iter();
        let has_room = self.only_key.is_some()
            || (queued.flat_map(|(all, is_served)| all.iter().map(move |key| (key, is_served))))
                .all(|(key, is_served)| keys.add((job.0, key.clone()), is_served));
        drop(keys);

        let unsent =
            only_in(&after.unsent, &before.unsent).or(only_in(&before.unsent, &after.unsent));
        let doubt = (lost_race
            .then(|| format!("its objects changed during each of {MAX_CONFLICTS} tries")))
        .or_else(|| after.overflow().or(before.overflow()))
        .or_else(|| unsent.map(|(request, _)| format!("{request} cannot be tried safely")))
        .or_else(|| (!has_room).then(|| format!("it queues more than {MAX_KEYS} keys")));
        let failure = new.failure.filter(|_| old.failure.is_none());
        let unanswered = only_in(&after.unanswered, &before.unanswered);
        let trouble = (doubt.map(Trouble::Inconclusive))
            .or(failure.map(Trouble::Failed))
            .or(unanswered
                .map(|write| Trouble::Inconclusive(format!("the API server failed on {write}"))));
        self.progress.done.fetch_add(1, Relaxed);
        let found = match lost_race {
            true => Vec::new(),
            false => differences(&before.overlay, &after.overlay),
        };
        let secrets = || {
            let mut values = SecretValues::default();
            values.add_names_of(&job.1);
            [before, after]
                .iter()
                .for_each(|effects| effects.add_secrets_to(&mut values));
            values
        };
        let mut collector = self.collector.lock();
        collector.findings.estimated |= after.lacked_permission;
        collector.add((self.pairs[job.0].name(), &job.1), found, trouble, secrets);
    }

    fn retry(&self, job: Job, why: String, pause: Duration) {
        let mut keys = self.keys.lock();
        keys.states.entry(job.clone()).or_default().awaits = Some(why);
        keys.next_round.push(job);
        keys.pause = keys.pause.max(pause);
    }

    /// Counts the keys that have no result as inconclusive, unless they were left for last because
    /// the serving revision fails on them.
    pub(crate) fn give_up(&self, after: Duration) {
        let (keys, mut collector) = (self.keys.lock(), self.collector.lock());
        for ((index, key), state) in keys.states.iter().filter(|(job, state)| {
            !state.is_done && (state.awaits.is_some() || !self.is_failing_already(job))
        }) {
            let why = state
                .awaits
                .as_ref()
                .map(|why| format!(": {why}"))
                .unwrap_or_default();
            let trouble = Trouble::Inconclusive(format!("no result within {after:?}{why}"));
            let origin = (self.pairs[*index].name(), key);
            collector.add(origin, Vec::new(), Some(trouble), SecretValues::default);
        }
    }
}

/// The first of `these` that is not among `those`.
fn only_in<'a, T: Eq + Hash>(these: &'a [T], those: &[T]) -> Option<&'a T> {
    let those: HashSet<_> = those.iter().collect();
    these.iter().find(|item| !those.contains(item))
}
