//! Makes the loss of a guest's state look like the restart of a native controller.

use std::time::Duration;

use davit_core::{
    controller::Controller,
    task::{self, Task},
};
use davit_wasm::Guest;
use tokio::time::{sleep, timeout};

/// As the kubelet's, since a key that ends every instance would otherwise queue all keys in a loop.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const HEALTHY_AFTER: Duration = Duration::from_secs(600);

/// Lives while a revision with a single instance serves.
pub(super) struct Restarts {
    guest: Guest,
    _task: Task,
}

impl Restarts {
    pub(super) fn watch(guest: &Guest, controllers: Vec<Controller>) -> Option<Self> {
        let mut restarts = guest.restarts()?;
        let task = task::spawn(async move {
            let mut pause = FIRST_PAUSE;
            loop {
                match timeout(HEALTHY_AFTER, restarts.changed()).await {
                    Err(_) => pause = FIRST_PAUSE,
                    Ok(Err(_)) => return,
                    Ok(Ok(())) => {
                        tracing::warn!(
                            "the instance that held the guest's state is gone, so every key is queued"
                        );
                        controllers.iter().for_each(Controller::start_over);
                        sleep(pause).await;
                        pause = (pause * 2).min(LONGEST_PAUSE);
                    }
                }
            }
        });
        Some(Self {
            guest: guest.clone(),
            _task: task,
        })
    }
}

impl Drop for Restarts {
    /// After a rollback, the state would not know what the other revision has done.
    fn drop(&mut self) {
        self.guest.forget_state();
    }
}
