//! `wasi:clocks`.

use std::time::Duration;

use davit_core::guest::imports::{AsyncCall, Call, Clock};
use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime_wasi::p2::{
    DynPollable, Pollable,
    bindings::clocks::{
        monotonic_clock,
        wall_clock::{self, Datetime},
    },
    subscribe,
};

use super::CurrentInvocation;
use crate::instance::State;

pub(super) fn add_to_linker(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    wall_clock::add_to_linker::<_, HasSelf<_>>(linker, |state| state)?;
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker, |state| state)
}

fn datetime(nanoseconds: u64) -> Datetime {
    let time = Duration::from_nanos(nanoseconds);
    Datetime {
        seconds: time.as_secs(),
        nanoseconds: time.subsec_nanos(),
    }
}

impl wall_clock::Host for State {
    fn now(&mut self) -> wasmtime::Result<Datetime> {
        Ok(datetime(self.invocation.call(Call::Now(Clock::Wall))?))
    }

    fn resolution(&mut self) -> wasmtime::Result<Datetime> {
        let resolution = self.invocation.call(Call::Resolution(Clock::Wall))?;
        Ok(datetime(resolution))
    }
}

impl monotonic_clock::Host for State {
    fn now(&mut self) -> wasmtime::Result<u64> {
        Ok(self.invocation.call(Call::Now(Clock::Monotonic))?)
    }

    fn resolution(&mut self) -> wasmtime::Result<u64> {
        Ok(self.invocation.call(Call::Resolution(Clock::Monotonic))?)
    }

    fn subscribe_instant(&mut self, end: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let now = monotonic_clock::Host::now(self)?;
        self.start_timer(now, end)
    }

    fn subscribe_duration(&mut self, duration: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let now = monotonic_clock::Host::now(self)?;
        self.start_timer(now, now.saturating_add(duration))
    }
}

impl State {
    fn start_timer(&mut self, now: u64, end: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let timer = if end > now {
            Timer::Running(self.invocation.clone(), end)
        } else {
            Timer::StartedLate
        };
        let timer = self.table.push(timer)?;
        subscribe(&mut self.table, timer)
    }
}

enum Timer {
    /// Ends at this time of the monotonic clock.
    Running(CurrentInvocation, u64),
    /// The end had passed at the start. The timer still yields once, so that a guest which polls
    /// such timers in a loop lets its HTTP requests run.
    StartedLate,
    Elapsed,
}

#[async_trait::async_trait]
impl Pollable for Timer {
    async fn ready(&mut self) {
        match self {
            Self::Running(invocation, end) => {
                // WASI has no error for a timer, so a refused sleep ends at once.
                let _ = invocation
                    .call_async::<()>(AsyncCall::SleepUntil(*end))
                    .await;
                *self = Self::Elapsed;
            }
            Self::StartedLate => {
                *self = Self::Elapsed;
                tokio::task::yield_now().await;
            }
            Self::Elapsed => {}
        }
    }
}
