//! Tasks that have an owner, and deadlines that cannot overflow.

use std::{panic::AssertUnwindSafe, sync::LazyLock, task::Poll, time::Duration};

use futures::FutureExt;
use tokio::{runtime::Handle, time::Instant};
use tracing::instrument::WithSubscriber;

use crate::text::panic_message;

pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A task that ends when this handle is dropped.
pub type Task<T = ()> = tokio_util::task::AbortOnDropHandle<T>;

/// Starts an owned task on the current runtime. It logs where its parent logs.
pub fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> Task<T> {
    spawn_on(&Handle::current(), future)
}

/// As [`spawn`], on another runtime.
pub fn spawn_on<T: Send + 'static>(
    runtime: &Handle,
    future: impl Future<Output = T> + Send + 'static,
) -> Task<T> {
    Task::new(runtime.spawn(future.with_current_subscriber()))
}

/// The time after `delay`, which saturates at ten years.
pub fn after(delay: Duration) -> Instant {
    Instant::now() + delay.min(LONGEST_DELAY)
}

/// Lets the other tasks of this thread run first. After Tokio's own yield, this task would be the
/// next to run.
pub(crate) async fn step_back() {
    let mut has_waited = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Runs the embedder's code, and turns its panic into the panic's message.
pub async fn catch_panic<T>(future: impl Future<Output = T>) -> Result<T, String> {
    AssertUnwindSafe(future)
        .catch_unwind()
        .await
        .map_err(|payload| panic_message(&*payload))
}

/// Waits until the process's age is a multiple of `period`, so that regular chores share a wake-up.
pub async fn next_tick(period: Duration) {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    let passed = (Instant::now() - Instant::from_std(*START)).as_nanos() % period.as_nanos();
    tokio::time::sleep(period - Duration::from_nanos(passed as u64)).await;
}
