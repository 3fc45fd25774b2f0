//! `davit:controller/queue`.

use std::time::Duration;

use davit_core::{guest::imports::ApiError, queue::Queue};

use super::Answer;
use crate::{
    bindings::wit::{queue::Host, types::Key},
    instance::State,
};

impl State {
    fn admit(&self, key: &Key, delayed: bool) -> Result<(&Queue, davit_core::Key), ApiError> {
        let (sync, key) = (self.scope.sync()?, key.checked()?);
        sync.admit(&key, delayed)?;
        Ok((sync.queue(), key))
    }
}

impl Host for State {
    fn add(&mut self, key: Key) -> Answer<()> {
        let (queue, key) = self.admit(&key, false)?;
        queue.add(key);
        Ok(())
    }

    fn add_after(&mut self, key: Key, delay_ms: u64) -> Answer<()> {
        let (queue, key) = self.admit(&key, delay_ms > 0)?;
        queue.add_after(key, Duration::from_millis(delay_ms));
        Ok(())
    }

    fn add_rate_limited(&mut self, key: Key) -> Answer<()> {
        let (queue, key) = self.admit(&key, true)?;
        queue.add_rate_limited(key);
        Ok(())
    }

    fn requeues(&mut self, key: Key) -> u32 {
        self.scope
            .sync
            .as_ref()
            .zip(key.checked().ok())
            .map_or(0, |(sync, key)| sync.queue().requeues(&key))
    }
}
