//! The imports of a replay: each call gets its recorded reply.
//!
//! Other code makes other calls, so a call is matched by what it asks and not by its position. Its
//! place matters only for finding the first departure.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use davit_core::{
    controller::OutcomeKind,
    gate::Interruption,
    guest::imports::{
        ApiError, AsyncCall, Call, Clock, Export, HostImports, Imports, Invocation, LogStatus,
        MAX_RANDOM_BYTES, Operation, PendingReply, Reply,
    },
};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    describe::answer_summary,
    format::{AnyCall, Exchange, Recording},
    redact::without_secrets,
    replay::{Departure, ReplayedCall},
};

const MAX_LISTED_CALLS: usize = 10_000;
/// How long a reply waits for the calls that came before it in the recording.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How long a guest that waits for an answer which never came gets to do something else.
const WAIT_BEFORE_TIMEOUT: Duration = Duration::from_millis(100);

/// The recorded calls of one export.
struct Script {
    exchanges: Vec<Exchange>,
    is_used: Vec<bool>,
    /// The positions of the unused exchanges, by summary.
    unused: HashMap<String, VecDeque<usize>>,
    last_used: HashMap<String, usize>,
    /// The position of the last wait for each end. How often a guest polls a timer depends on
    /// timing, so these are not matched one by one.
    timers: HashMap<u64, usize>,
    /// Everything before this position is used, or routine.
    next: usize,
}

impl Script {
    fn new(exchanges: Vec<Exchange>) -> Self {
        let mut unused = HashMap::<_, VecDeque<_>>::new();
        let mut timers = HashMap::new();
        for (position, exchange) in exchanges.iter().enumerate() {
            if let AnyCall::Async(AsyncCall::SleepUntil(end)) = exchange.call {
                timers.insert(end, position);
                continue;
            }
            unused
                .entry(exchange.call.summary())
                .or_default()
                .push_back(position);
        }
        Self {
            is_used: vec![false; exchanges.len()],
            exchanges,
            unused,
            timers,
            last_used: HashMap::new(),
            next: 0,
        }
    }

    /// The first unused call that is not routine.
    fn expected(&mut self) -> Option<usize> {
        while self.next < self.exchanges.len()
            && (self.is_used[self.next] || self.exchanges[self.next].call.is_routine())
        {
            self.next += 1;
        }
        Some(self.next).filter(|next| *next < self.exchanges.len())
    }
}

struct State {
    setup: Script,
    sync: Script,
    calls: Vec<ReplayedCall>,
    call_count: usize,
    departure: Option<Departure>,
    has_other_writes: bool,
    random: StdRng,
}

pub(super) struct Player {
    host: Arc<HostImports>,
    is_redacted: bool,
    has_timed_out: bool,
    /// For a guest that reads the clock although the recorded one did not.
    recorded_at: u64,
    first_monotonic: u64,
    state: Mutex<State>,
    /// The position of the latest of the sync's recorded calls that has been made.
    reached: watch::Sender<usize>,
}

/// What a replay has shown.
pub(super) struct Played {
    pub(super) calls: Vec<ReplayedCall>,
    pub(super) departure: Option<Departure>,
    pub(super) has_same_writes: bool,
}

impl Player {
    pub(super) fn new(recording: &Recording, host: Arc<HostImports>) -> Self {
        let time: jiff::Timestamp = recording.time.parse().unwrap_or_default();
        let mut exchanges = recording.setup.iter().chain(&recording.calls);
        let first_monotonic =
            exchanges.find_map(|exchange| match (&exchange.call, &exchange.reply) {
                (AnyCall::Immediate(Call::Now(Clock::Monotonic)), Some(Reply::Number(time))) => {
                    Some(*time)
                }
                _ => None,
            });
        Self {
            host,
            // Go's runtime refuses a clock that shows zero.
            first_monotonic: first_monotonic.unwrap_or(1),
            is_redacted: recording.redacted,
            has_timed_out: recording.outcome.kind == OutcomeKind::Timeout,
            recorded_at: time.as_nanosecond().try_into().unwrap_or_default(),
            state: Mutex::new(State {
                setup: Script::new(recording.setup.clone()),
                sync: Script::new(recording.calls.clone()),
                calls: Vec::new(),
                call_count: 0,
                departure: None,
                has_other_writes: false,
                random: StdRng::seed_from_u64(1),
            }),
            reached: watch::Sender::new(0),
        }
    }

    pub(super) fn finish(&self) -> Played {
        let state = &mut *self.state.lock();
        let script = &mut state.sync;
        let left_out = script.expected().map(|position| Departure {
            call: state.call_count + 1,
            recorded: Some(script.exchanges[position].call.details()),
            replayed: None,
        });
        let mut exchanges = script.exchanges.iter().zip(&script.is_used);
        let lacks_writes =
            exchanges.any(|(exchange, is_used)| !is_used && exchange.call.is_write());
        Played {
            calls: std::mem::take(&mut state.calls),
            departure: state.departure.take().or(left_out),
            has_same_writes: !(state.has_other_writes || lacks_writes),
        }
    }

    /// What decides whether two calls are the same. The order of a body's fields does not.
    fn content(&self, call: &AnyCall) -> Value {
        let call = if self.is_redacted {
            &without_secrets(call)
        } else {
            call
        };
        match call {
            AnyCall::Async(AsyncCall::Api(request)) => {
                let operation = request.operation();
                let patch_type = match operation {
                    Operation::Patch(how, _) => Some(how),
                    _ => None,
                };
                let body = operation
                    .body()
                    .map(|body| serde_json::from_slice(body).unwrap_or_else(|_| json!(body[..])));
                json!([
                    request.resource().version,
                    patch_type,
                    request.options(),
                    body
                ])
            }

            call => json!(call),
        }
    }

    /// Finds the exchange that answers `call`, with its position if this is its first use.
    fn play(&self, invocation: &Invocation, call: &AnyCall) -> Option<(Exchange, Option<usize>)> {
        let (state, summary) = (&mut *self.state.lock(), call.summary());
        let is_setup = matches!(invocation.export(), Export::Setup);
        let script = if is_setup {
            &mut state.setup
        } else {
            &mut state.sync
        };
        let expected = script.expected();
        let candidates = script.unused.entry(summary.clone()).or_default();
        let content = self.content(call);
        let same = candidates
            .iter()
            .position(|position| self.content(&script.exchanges[*position].call) == content);
        let position = candidates.remove(same.unwrap_or_default());
        if let Some(position) = position {
            script.is_used[position] = true;
            script.last_used.insert(summary.clone(), position);
            if !is_setup {
                self.reached
                    .send_modify(|reached| *reached = position.max(*reached));
            }
        } else {
            script.unused.remove(&summary);
        }
        let repeated = script
            .last_used
            .get(&summary)
            .copied()
            .filter(|_| !call.is_write());
        let exchange = position
            .or(repeated)
            .map(|position| script.exchanges[position].clone());
        if !is_setup && !call.is_routine() {
            state.call_count += 1;
            state.has_other_writes |= call.is_write() && same.is_none();
            // Requests run side by side, so their order is not the guest's choice.
            let has_any_order = matches!(call, AnyCall::Async(AsyncCall::Http(_)));
            if same.is_none() || (position != expected && !has_any_order) {
                state.departure.get_or_insert_with(|| Departure {
                    call: state.call_count,
                    recorded: expected
                        .map(|position| state.sync.exchanges[position].call.details()),
                    replayed: Some(call.details()),
                });
            }
            if state.calls.len() < MAX_LISTED_CALLS {
                let answer = match &exchange {
                    Some(exchange) => answer_summary(exchange.answer().as_ref()),
                    None if matches!(call, AnyCall::Async(_)) => "not in the recording".into(),
                    None => String::new(),
                };
                state.calls.push(ReplayedCall {
                    call: call.details(),
                    answer,
                });
            }
        }
        Some((exchange?, position))
    }

    fn timer(&self, invocation: &Invocation, end: u64) -> Option<(Exchange, Option<usize>)> {
        let state = self.state.lock();
        let script = if invocation.sync().is_some() {
            &state.sync
        } else {
            &state.setup
        };
        let position = *script.timers.get(&end)?;
        Some((script.exchanges[position].clone(), Some(position)))
    }

    /// Waits until the guest has made the calls that overtook the one at `position`.
    async fn wait_for_overtakers(&self, position: usize, count: usize) {
        let last = {
            let state = self.state.lock();
            let later = state
                .sync
                .exchanges
                .iter()
                .enumerate()
                .skip(position + 1)
                .take(count);
            let mut calls = later.filter(|(_, exchange)| {
                !matches!(exchange.call, AnyCall::Async(AsyncCall::SleepUntil(_)))
            });
            calls.next_back().map(|(last, _)| last)
        };
        if let Some(last) = last {
            let mut reached = self.reached.subscribe();
            let _ = timeout(LONGEST_WAIT, async {
                reached.wait_for(|reached| *reached >= last).await.is_ok()
            })
            .await;
        }
    }
}

impl Imports for Player {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        let played = self.play(invocation, &AnyCall::Immediate(call.clone()));
        let is_first_use = played
            .as_ref()
            .is_some_and(|(_, position)| position.is_some());
        match (call, played.and_then(|(exchange, _)| exchange.answer())) {
            // The revision is a fact about the code, and the code may be another.
            (call @ Call::Revision, _) => self.host.call(invocation, call),
            (Call::Random(length), _) if !is_first_use && length <= MAX_RANDOM_BYTES => {
                let mut bytes = vec![0; length as usize];
                self.state.lock().random.fill_bytes(&mut bytes);
                Ok(Reply::Bytes(bytes.into()))
            }
            (_, Some(answer)) => answer,
            (Call::Now(Clock::Wall), None) => Ok(Reply::Number(self.recorded_at)),
            (Call::Now(Clock::Monotonic), None) => Ok(Reply::Number(self.first_monotonic)),
            (Call::Requeues(_), None) => Ok(Reply::Number(0)),
            (Call::Log(_), None) => Ok(Reply::LogStatus(LogStatus::Accepted)),
            (call, None) if AnyCall::Immediate(call.clone()).is_routine() => {
                self.host.call(invocation, call)
            }
            (_, None) => Ok(Reply::Done),
        }
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        let played = match call {
            AsyncCall::SleepUntil(end) => self.timer(invocation, end),
            _ => self.play(invocation, &AnyCall::Async(call.clone())),
        };
        Box::pin(async move {
            let Some((exchange, position)) = played else {
                return match call {
                    // Not at once, or a timeout would beat the recorded reply that it guards.
                    AsyncCall::SleepUntil(_) => {
                        sleep(LONGEST_WAIT).await;
                        Ok(Reply::Done)
                    }
                    AsyncCall::Guard { .. } => Ok(Reply::Done),
                    _ => Err(ApiError::host(
                        ApiError::UNAVAILABLE,
                        "the recording has no reply to this call",
                    )),
                };
            };
            if let Some(position) = position.filter(|_| invocation.sync().is_some()) {
                self.wait_for_overtakers(position, exchange.overtaken_by)
                    .await;
            }
            if let Some(answer) = exchange.answer() {
                return answer;
            }
            // The recorded sync waited here until its deadline, which need not pass again.
            sleep(WAIT_BEFORE_TIMEOUT).await;
            if self.has_timed_out && self.state.lock().sync.expected().is_none() {
                invocation
                    .sync()
                    .inspect(|sync| sync.permit().revoke(Interruption::Deadline));
            }
            std::future::pending().await
        })
    }
}
