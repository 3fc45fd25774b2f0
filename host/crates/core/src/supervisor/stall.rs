//! Notices that work cannot run, from a thread that does no work itself.
//!
//! Work is stalled if a runtime that has workers does not start a new task, or if a sync's deadline
//! does not end the sync. Both mean that some code blocks its thread.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch, time::Instant};

use crate::{gate::Permit, task};

/// How late a task or the end of a sync may be.
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const CHECK_INTERVAL_IN_STALL: Duration = Duration::from_secs(1);

/// Watches the workers of one supervisor. Clones share it.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct StallMonitor(Arc<Shared>);

#[derive(Default)]
struct Shared {
    workers: Mutex<Vec<Weak<WatchedWorker>>>,
    stall: watch::Sender<Option<String>>,
}

/// A worker, which is watched until this is dropped.
pub(crate) struct WatchedWorker {
    controller: String,
    runtime: Handle,
    /// The permit of the running sync. Its deadline moves while the sync waits for an instance.
    permit: Mutex<Option<Permit>>,
}

/// Counts a worker as being in a sync, until dropped.
pub(crate) struct WatchedSync<'a>(&'a WatchedWorker);

impl WatchedWorker {
    pub(crate) fn begin_sync(&self, permit: Permit) -> WatchedSync<'_> {
        *self.permit.lock() = Some(permit);
        WatchedSync(self)
    }

    fn sync_deadline(&self) -> Option<Instant> {
        self.permit.lock().as_ref()?.deadline_unless_paused()
    }
}

impl Drop for WatchedSync<'_> {
    fn drop(&mut self) {
        *self.0.permit.lock() = None;
    }
}

/// An empty task, which ends as soon as its runtime can run anything.
struct Ping {
    task: task::Task,
    sent: Instant,
    /// Describes the runtime.
    threads: String,
}

impl StallMonitor {
    /// Says why work cannot run, while it cannot.
    pub fn subscribe(&self) -> watch::Receiver<Option<String>> {
        self.0.stall.subscribe()
    }

    /// Watches the calling worker of `controller`, and its runtime.
    pub(crate) fn watch_worker(&self, controller: &str) -> Arc<WatchedWorker> {
        let worker = Arc::new(WatchedWorker {
            controller: controller.into(),
            runtime: Handle::current(),
            permit: Mutex::default(),
        });
        let mut workers = self.0.workers.lock();
        workers.retain(|worker| worker.strong_count() > 0);
        workers.push(Arc::downgrade(&worker));
        worker
    }

    /// Watches `main` and the workers for ever. Run this on none of their runtimes.
    pub async fn run(&self, main: Handle) {
        let mut pings: HashMap<_, Ping> = HashMap::new();
        let mut last_check = Instant::now();
        loop {
            let now = Instant::now();
            // Two checks must agree, or a process that was frozen would wake up as stalled.
            let is_late = |due: Instant| due < last_check && now - due >= LONGEST_DELAY;
            let workers: Vec<_> = (self.0.workers.lock().iter())
                .filter_map(Weak::upgrade)
                .collect();
            pings.retain(|_, ping| !ping.task.is_finished());
            let late_pings = pings.values().filter(|ping| is_late(ping.sent));
            let late_workers = workers
                .iter()
                .filter(|worker| worker.sync_deadline().is_some_and(is_late));
            let stall = late_pings
                .map(|ping| format!("{} has run no new task for {LONGEST_DELAY:?}", ping.threads))
                .chain(late_workers.map(|worker| {
                    let name = &worker.controller;
                    format!("a sync by {name} still runs {LONGEST_DELAY:?} after its deadline")
                }))
                .min();
            let interval = match stall {
                Some(_) => CHECK_INTERVAL_IN_STALL,
                None => CHECK_INTERVAL,
            };
            self.0
                .stall
                .send_if_modified(|known| std::mem::replace(known, stall) != *known);

            let mut ping = |runtime: &Handle, controller: Option<&str>| {
                if is_asleep(runtime) {
                    return;
                }
                pings.entry(runtime.id()).or_insert_with(|| Ping {
                    task: task::spawn_on(runtime, async {}),
                    sent: now,
                    threads: controller.map_or("the main runtime".into(), |name| {
                        format!("the runtime of the controller {name}")
                    }),
                });
            };
            ping(&main, None);
            for worker in workers {
                ping(&worker.runtime, Some(&worker.controller));
            }
            last_check = now;
            tokio::time::sleep(interval).await;
        }
    }
}

/// Whether all threads of `runtime` wait for work. Then none is blocked, and a ping would only wake them.
fn is_asleep(runtime: &Handle) -> bool {
    let metrics = runtime.metrics();
    (0..metrics.num_workers()).all(|thread| metrics.worker_park_unpark_count(thread) % 2 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        gate::Gate,
        test_support::{ms, pass},
    };

    fn permit_for(milliseconds: u64) -> Permit {
        let term = Gate::always_open().term().unwrap();
        Permit::new(term, task::after(ms(milliseconds)))
    }

    fn start(main: Handle) -> (StallMonitor, impl Fn() -> Option<String>) {
        let monitor = StallMonitor::default();
        let (running, stall) = (monitor.clone(), monitor.subscribe());
        tokio::spawn(async move { running.run(main).await });
        (monitor, move || stall.borrow().clone())
    }

    #[tokio::test(start_paused = true)]
    async fn a_runtime_that_starts_no_task_is_stalled_until_it_does() {
        for (is_main, threads) in [
            (true, "the main runtime"),
            (false, "the runtime of the controller c"),
        ] {
            // Nothing drives this runtime.
            let blocked = tokio::runtime::Builder::new_current_thread()
                .build()
                .unwrap();
            let main = is_main.then(|| blocked.handle().clone());
            let (monitor, stall) = start(main.unwrap_or_else(Handle::current));
            let _worker = {
                let _entered = blocked.enter();
                monitor.watch_worker("c")
            };
            pass(9_900).await;
            assert_eq!(stall(), None);
            pass(200).await;
            let expected = format!("{threads} has run no new task for 10s");
            assert_eq!(stall(), Some(expected));

            let drive = move || blocked.block_on(tokio::task::yield_now());
            std::thread::spawn(drive).join().unwrap();
            pass(1_000).await;
            assert_eq!(stall(), None);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_sync_is_a_stall_only_once_its_deadline_has_failed_to_end_it() {
        let (monitor, stall) = start(Handle::current());
        let worker = monitor.watch_worker("c");
        let sync = worker.begin_sync(permit_for(60_000));
        pass(69_900).await;
        assert_eq!(stall(), None);
        pass(200).await;
        let expected = "a sync by c still runs 10s after its deadline";
        assert_eq!(stall().as_deref(), Some(expected));
        drop(sync);
        pass(1_000).await;
        assert_eq!(stall(), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_for_an_instance_does_not_count_towards_a_stall() {
        let (monitor, stall) = start(Handle::current());
        let (worker, permit) = (monitor.watch_worker("c"), permit_for(10_000));
        let _sync = worker.begin_sync(permit.clone());
        let wait = async {
            pass(59_000).await;
            assert_eq!(stall(), None);
        };
        permit.not_counting(wait).await;
        pass(19_000).await;
        assert_eq!(stall(), None);
        pass(6_000).await;
        let expected = "a sync by c still runs 10s after its deadline";
        assert_eq!(stall().as_deref(), Some(expected));
    }

    #[tokio::test(start_paused = true)]
    async fn a_process_that_was_frozen_does_not_wake_up_as_stalled() {
        let (monitor, stall) = start(Handle::current());
        let worker = monitor.watch_worker("c");
        let _sync = worker.begin_sync(permit_for(1_000));
        pass(1).await;
        tokio::time::advance(ms(3_600_000)).await;
        pass(1).await;
        assert_eq!(stall(), None);
    }
}
