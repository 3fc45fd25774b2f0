//! Gives the two syncs of a key the same reads, clock and random bytes, so that their results
//! differ only where their code does.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::SystemTime,
};

use bytes::Bytes;
use davit_core::{
    Key,
    cache::Query,
    guest::imports::{ApiError, Reply},
};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use sha2::{Digest, Sha256};

/// Past this, each sync reads for itself.
const MAX_KEPT_BYTES: usize = 16 << 20;
const BYTES_PER_READ: usize = 256;
/// A guest that reads the clock this often may be waiting for it, so the clock starts to run.
const MAX_FROZEN_READS: u32 = 100_000;

/// What a read asks for. A cache is known by a hash of what it holds, since names may differ.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) enum Question {
    CacheGet(u64, Key),
    CacheList(u64, Query),
    /// The call as JSON.
    Other(String),
}

type Answer = Result<Reply, ApiError>;

#[derive(Default)]
struct Answers {
    by_question: HashMap<Question, VecDeque<Answer>>,
    bytes: usize,
}

/// The inputs of one key.
pub(super) struct Inputs {
    /// Nanoseconds since the Unix epoch.
    began: u64,
    seed: [u8; 32],
    answers: Mutex<Answers>,
}

impl Inputs {
    pub(super) fn new() -> Arc<Self> {
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Arc::new(Self {
            began: began.as_nanos().try_into().unwrap_or(u64::MAX),
            seed: rand::random(),
            answers: Mutex::default(),
        })
    }

    /// The time at which the syncs began, as the API server writes it.
    pub(super) fn timestamp(&self) -> String {
        let time = jiff::Timestamp::from_nanosecond(self.began.into());
        format!("{:.0}", time.unwrap_or_default())
    }

    /// The same bytes for the same `purpose`.
    pub(super) fn random(&self, purpose: &str, length: usize) -> Bytes {
        let seed = Sha256::new().chain_update(self.seed).chain_update(purpose);
        let mut bytes = vec![0; length];
        StdRng::from_seed(seed.finalize().into()).fill_bytes(&mut bytes);
        bytes.into()
    }

    fn keep(&self, question: Question, answer: &Answer) {
        let answer_bytes = match answer {
            Ok(Reply::Bytes(body)) => body.len(),
            Ok(Reply::Http(response)) => response.body.len(),
            // The cache shares the objects themselves.
            Ok(Reply::Objects(objects)) => size_of_val(&objects[..]),
            _ => 0,
        };
        let question_bytes = match &question {
            Question::Other(json) => json.len(),
            _ => 0,
        };
        let mut answers = self.answers.lock();
        answers.bytes += BYTES_PER_READ + question_bytes + answer_bytes;
        if answers.bytes <= MAX_KEPT_BYTES {
            let earlier = answers.by_question.entry(question).or_default();
            earlier.push_back(answer.clone());
        }
    }

    fn take(&self, question: &Question) -> Option<Answer> {
        self.answers
            .lock()
            .by_question
            .get_mut(question)?
            .pop_front()
    }
}

/// Which of a key's syncs this is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Alone,
    First,
    Second,
}

/// One sync's view of its [`Inputs`].
pub(super) struct SyncInputs {
    pub(super) shared: Arc<Inputs>,
    turn: Turn,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    clock_reads: u32,
    latest_monotonic: u64,
    slept: u64,
    /// How often random bytes of each length were drawn.
    draws: HashMap<u64, u64>,
}

impl SyncInputs {
    pub(super) fn new(shared: Arc<Inputs>, turn: Turn) -> Self {
        Self {
            shared,
            turn,
            used: Mutex::default(),
        }
    }

    /// The first sync's answers go to the second, in their order.
    pub(super) async fn read(
        &self,
        question: Option<Question>,
        ask: impl Future<Output = Answer>,
    ) -> Answer {
        match (self.turn, question) {
            (Turn::First, Some(question)) => {
                let answer = ask.await;
                self.shared.keep(question, &answer);
                answer
            }
            (Turn::Second, Some(question)) => match self.shared.take(&question) {
                Some(answer) => answer,
                None => ask.await,
            },
            _ => ask.await,
        }
    }

    /// The clock moves only while the guest sleeps. `None` once the real clock has taken over.
    pub(super) fn wall_clock(&self) -> Option<u64> {
        let mut used = self.used.lock();
        used.clock_reads = used.clock_reads.saturating_add(1);
        (used.clock_reads <= MAX_FROZEN_READS).then(|| self.shared.began.saturating_add(used.slept))
    }

    pub(super) fn note_monotonic_clock(&self, now: u64) {
        self.used.lock().latest_monotonic = now;
    }

    /// The length of a sleep that begins now. Unlike a measured one, it is the same in both syncs.
    pub(super) fn sleep_length(&self, end: u64) -> u64 {
        end.saturating_sub(self.used.lock().latest_monotonic)
    }

    pub(super) fn note_sleep(&self, length: u64) {
        let mut used = self.used.lock();
        used.slept = used.slept.saturating_add(length);
    }

    /// Draws are counted by length. A new instance draws a seed for its hash maps, and that must
    /// not shift the bytes that follow.
    pub(super) fn random(&self, length: u64) -> Bytes {
        let mut used = self.used.lock();
        let count = used.draws.entry(length).or_default();
        *count += 1;
        self.shared
            .random(&format!("{length} {count}"), length as usize)
    }
}
