//! Time that goes on while the machine sleeps.
//!
//! The monotonic clock, and with it every Tokio timer, stops during a suspend. That suits the
//! deadline of work, which is suspended too. It does not suit a wait for something in the outside
//! world, such as the expiry of a certificate. Setting the wall clock affects nothing here.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use crate::task;

/// How long after waking a timer may take to notice. Shorter timers do not check.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Less is treated as noise, until it adds up.
const SHORTEST_SLEEP: Duration = Duration::from_secs(1);

static ASLEEP_MILLIS: AtomicU64 = AtomicU64::new(0);
static WOKE: LazyLock<watch::Sender<()>> = LazyLock::new(|| watch::Sender::new(()));
static IS_WATCHED: Mutex<bool> = Mutex::new(false);

/// How long the machine has slept since this was first called. Never decreases.
pub fn time_asleep() -> Duration {
    // The two clocks are read in opposite orders at the start and now. So a delay between two
    // readings can only make the result smaller.
    static START: LazyLock<(std::time::Instant, Duration)> =
        LazyLock::new(|| (std::time::Instant::now(), since_boot()));
    let (awake_start, boot_start) = *START;
    let passed = since_boot().saturating_sub(boot_start);
    let measured = passed.saturating_sub(awake_start.elapsed());
    if measured >= known_time_asleep() + SHORTEST_SLEEP {
        ASLEEP_MILLIS.fetch_max(measured.as_millis() as u64, Ordering::Relaxed);
        WOKE.send_replace(());
    }
    let asleep = known_time_asleep();
    #[cfg(test)]
    let asleep = asleep + tests::PRETENDED.get();
    asleep
}

fn known_time_asleep() -> Duration {
    Duration::from_millis(ASLEEP_MILLIS.load(Ordering::Relaxed))
}

/// Reads the system's clock that counts time asleep. The C library is asked, as it is for
/// `Instant`, so that a tool which fakes time changes both clocks alike.
#[allow(unsafe_code, reason = "std has no clock that counts time asleep")]
fn since_boot() -> Duration {
    #[cfg(target_os = "linux")]
    const CLOCK: libc::clockid_t = libc::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;
    // SAFETY: zeroes are a valid `timespec`, and the call writes only to that value.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(CLOCK, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Waits until `due` on Tokio's clock, or until [`time_asleep`] exceeds `asleep`.
pub(crate) async fn sleep_until_or_wake(due: Instant, asleep: Duration) {
    if due <= task::after(CHECK_INTERVAL) {
        return tokio::time::sleep_until(due).await;
    }
    let mut woke = WOKE.subscribe();
    watch_for_sleep();
    let _ = tokio::time::timeout_at(due, async {
        // Cannot fail: the sender is static.
        while time_asleep() <= asleep && woke.changed().await.is_ok() {}
    })
    .await;
}

/// One thread checks the clock for all long timers, and ends when there are none.
fn watch_for_sleep() {
    let check = || {
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            time_asleep();
            let mut is_watched = IS_WATCHED.lock();
            if WOKE.receiver_count() == 0 {
                *is_watched = false;
                return;
            }
        }
    };
    let mut is_watched = IS_WATCHED.lock();
    if !*is_watched {
        // If no thread can start, the next long timer tries again.
        let thread = std::thread::Builder::new().name("davit-clock".into());
        *is_watched = thread.spawn(check).is_ok();
    }
}

/// The end of a period that counts time asleep.
#[derive(Clone, Copy, Debug)]
pub struct Expiry(Instant);

impl Expiry {
    /// The end of a period that starts now. The length saturates at ten years.
    pub fn after(length: Duration) -> Self {
        Self(task::after(length) + time_asleep())
    }

    /// Whether the period is over.
    pub fn has_passed(self) -> bool {
        Instant::now() + time_asleep() >= self.0
    }

    /// Waits for the end of the period, or for up to 5 s more if the machine slept through it.
    pub async fn passed(self) {
        loop {
            let (now, asleep) = (Instant::now(), time_asleep());
            let left = self.0.saturating_duration_since(now + asleep);
            sleep_until_or_wake(now + left, asleep).await;
            if self.has_passed() {
                return;
            }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::cell::Cell;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    thread_local! {
        pub(super) static PRETENDED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    }

    /// Suspends the machine, as far as this test's thread can tell.
    pub(crate) fn pretend_to_sleep(length: Duration) {
        PRETENDED.set(PRETENDED.get() + length);
        WOKE.send_replace(());
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_is_shortened_by_the_time_asleep_during_it() {
        pretend_to_sleep(5 * HOUR);
        let (start, expiry) = (Instant::now(), Expiry::after(4 * HOUR));
        tokio::join!(expiry.passed(), async {
            tokio::time::sleep(HOUR).await;
            pretend_to_sleep(2 * HOUR);
            assert!(!expiry.has_passed());
        });
        assert_eq!(start.elapsed(), 2 * HOUR);
    }

    #[tokio::test(start_paused = true)]
    async fn a_term_does_not_outlast_a_sleep() {
        let (gate, without_election) = (
            crate::gate::Gate::closed(),
            crate::gate::Gate::always_open(),
        );
        let term = gate.open(task::after(Duration::from_secs(10)));
        pretend_to_sleep(HOUR);
        assert!(!term.is_current() && !term.extend(task::after(HOUR)));
        assert!(without_election.term().is_some());
        assert!(gate.open(task::after(HOUR)).is_current());
    }
}
