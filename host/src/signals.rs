//! SIGTERM and SIGINT.

use std::{io, time::Duration};

use davit_core::{supervisor::RunContext, task};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A stop that can run at all ends within half a second of the grace period.
const LONGEST_OVERRUN: Duration = Duration::from_secs(5);

pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub(crate) fn install() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Calls `stop` at the first signal. Returns true if the process must exit now, because a
    /// second signal has come or the stop is stuck.
    pub(crate) async fn handle(
        mut self,
        cx: &RunContext,
        grace: Duration,
        stop: impl FnOnce(),
    ) -> bool {
        let signal = tokio::select! {
            signal = self.next() => signal,
            () = cx.stopping() => return false,
        };
        stop();
        tracing::info!(signal, "received a signal");
        let stop_is_stuck = async {
            // Two waits, so that a process that was frozen gets time to stop after it wakes up.
            tokio::time::sleep_until(task::after(grace)).await;
            tokio::time::sleep(LONGEST_OVERRUN).await;
        };
        tokio::select! {
            biased;
            () = cx.stopping() => return false,
            signal = self.next() => tracing::error!(signal, "a second signal; exiting at once"),
            () = stop_is_stuck => {
                tracing::error!(?grace, "a blocked thread keeps the host from stopping; exiting");
            }
        }
        true
    }

    async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
    }
}
