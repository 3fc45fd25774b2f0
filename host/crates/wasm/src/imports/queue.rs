//! `davit:controller/queue`.

use std::time::Duration;

use davit_core::{effects::ApiError, queue::Queue};

use super::Answer;
use crate::{
    bindings::wit::{queue::Host, types::Key},
    instance::State,
};

/// A guest cannot add to a queue that knows this many keys. The cluster's own changes still can.
pub(crate) const MAX_KNOWN_KEYS: usize = 250_000;

impl State {
    fn queue_with_room(&self) -> Result<&Queue, ApiError> {
        let queue = self.scope.sync()?.queue();
        if queue.known_len() >= MAX_KNOWN_KEYS {
            return Err(ApiError::limit(format!("the queue knows {MAX_KNOWN_KEYS} keys already")));
        }
        Ok(queue)
    }
}

impl Host for State {
    fn add(&mut self, key: Key) -> Answer<()> {
        self.queue_with_room()?.add(key.checked()?);
        Ok(())
    }

    fn add_after(&mut self, key: Key, delay_ms: u64) -> Answer<()> {
        self.queue_with_room()?.add_after(key.checked()?, Duration::from_millis(delay_ms));
        Ok(())
    }

    fn add_rate_limited(&mut self, key: Key) -> Answer<()> {
        self.queue_with_room()?.add_rate_limited(key.checked()?);
        Ok(())
    }

    fn requeues(&mut self, key: Key) -> u32 {
        self.scope.sync.as_ref().zip(key.checked().ok()).map_or(0, |(sync, key)| sync.queue().requeues(&key))
    }
}
