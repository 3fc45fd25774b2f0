//! Measures the process for the memory budget, and returns freed memory to the system. Both concern
//! the whole process, so only the binary does them.

use std::time::{Duration, Instant};

use davit_core::memory::{Budget, resident_bytes};
use davit_core::task::next_tick;
use rustix::time::{ClockId, clock_gettime};
use tokio::task::spawn_blocking;

const TRIM_INTERVAL: Duration = Duration::from_secs(10);
/// A process that has used less CPU time than this since the last trim has freed next to nothing.
const WORK_BEFORE_TRIM: Duration = Duration::from_millis(10);
/// Applies without a budget, or once memory use has been low and steady for this long.
const MEASURE_INTERVAL_WHEN_CALM: Duration = Duration::from_secs(5);
const MEASURE_INTERVAL: Duration = Duration::from_millis(500);
const MEASURE_INTERVAL_WHEN_TIGHT: Duration = Duration::from_millis(50);

/// Never returns.
pub(crate) async fn measure_and_trim_regularly(budget: Budget) {
    // Freed objects must not count against the budget, so this much new heap is trimmed at once.
    let tolerance = budget.limit().map_or(u64::MAX, |limit| limit / 64);
    let measure = || budget.measure(|| resident_bytes(None));
    let (mut last_trim, mut lowest) = (Instant::now(), u64::MAX);
    let (mut calm_since, mut cpu_at_trim) = (Instant::now(), Duration::ZERO);
    // The budget takes the lower of the last two measurements, so it needs two before the first list.
    measure();
    loop {
        let uncounted = measure();
        lowest = lowest.min(uncounted);
        if uncounted - lowest > tolerance
            || budget
                .limit()
                .is_some_and(|limit| budget.totals().used() > limit / 4)
        {
            calm_since = Instant::now();
        }
        let is_due = last_trim.elapsed() + MEASURE_INTERVAL >= TRIM_INTERVAL
            && cpu_time() >= cpu_at_trim + WORK_BEFORE_TRIM;
        if uncounted - lowest > tolerance || is_due {
            let _ = spawn_blocking(trim_heap).await;
            (last_trim, lowest, cpu_at_trim) = (Instant::now(), measure(), cpu_time());
        }
        let pause = if budget.is_tight() {
            MEASURE_INTERVAL_WHEN_TIGHT
        } else if budget.limit().is_none() || calm_since.elapsed() >= MEASURE_INTERVAL_WHEN_CALM {
            MEASURE_INTERVAL_WHEN_CALM
        } else {
            MEASURE_INTERVAL
        };
        next_tick(pause).await;
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// Unless asked, glibc keeps memory that is freed below the top of its heap, such as the old
/// objects after a relist.
fn trim_heap() {
    // SAFETY: `malloc_trim` has no precondition, and takes the allocator's own locks.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}
