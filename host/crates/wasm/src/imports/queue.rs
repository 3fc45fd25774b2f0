//! `davit:controller/queue`.

use std::time::Duration;

use davit_core::guest::imports::{Call, Delay};

use super::GuestResult;
use crate::{
    bindings::wit::{queue::Host, types::Key},
    instance::State,
};

impl State {
    fn enqueue(&self, key: &Key, delay: Delay) -> GuestResult<()> {
        Ok(self.invocation.call(Call::Enqueue(key.checked()?, delay))?)
    }
}

impl Host for State {
    fn add(&mut self, key: Key) -> GuestResult<()> {
        self.enqueue(&key, Delay::None)
    }

    fn add_after(&mut self, key: Key, delay_ms: u64) -> GuestResult<()> {
        self.enqueue(&key, Delay::After(Duration::from_millis(delay_ms)))
    }

    fn add_rate_limited(&mut self, key: Key) -> GuestResult<()> {
        self.enqueue(&key, Delay::Backoff)
    }

    fn requeues(&mut self, key: Key) -> wasmtime::Result<u32> {
        let Ok(key) = key.checked() else { return Ok(0) };
        let requeues: u64 = self.invocation.call(Call::Requeues(key))?;
        Ok(requeues.try_into().unwrap_or(u32::MAX))
    }
}
