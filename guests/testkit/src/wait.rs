//! Waiting for a condition, with a deadline.

use std::{fmt::Debug, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

/// How long any wait may take. Generous, to allow for a slow and busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// What [`eventually`] waits for: `true`, `Some` or `Ok`.
pub trait Attempt {
    /// What a success holds.
    type Output;

    /// The success, or a description of the failure.
    fn outcome(self) -> Result<Self::Output, String>;
}

impl Attempt for bool {
    type Output = ();
    fn outcome(self) -> Result<(), String> {
        self.then_some(()).ok_or_else(|| "false".into())
    }
}

impl<T> Attempt for Option<T> {
    type Output = T;
    fn outcome(self) -> Result<T, String> {
        self.ok_or_else(|| "None".into())
    }
}

impl<T, E: Debug> Attempt for Result<T, E> {
    type Output = T;
    fn outcome(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Repeats `attempt` until it succeeds.
///
/// # Panics
/// After [`PATIENCE`], with `what` and the last failure.
pub async fn eventually<A: Attempt>(what: &str, mut attempt: impl AsyncFnMut() -> A) -> A::Output {
    let outcome = retry(async || attempt().await.outcome()).await;
    outcome.unwrap_or_else(|last| panic!("gave up waiting for {what}; last: {last}"))
}

pub(crate) async fn retry<T>(
    mut attempt: impl AsyncFnMut() -> Result<T, String>,
) -> Result<T, String> {
    let (started, mut last) = (Instant::now(), String::from("no attempt ended"));
    while started.elapsed() < PATIENCE {
        match timeout_at(started + PATIENCE, attempt()).await {
            Ok(Ok(output)) => return Ok(output),
            Ok(Err(why)) => last = why,
            Err(_) => break,
        }
        sleep((started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)))
            .await;
    }
    Err(last)
}
