//! Which watchdogs exist, who uses them, and what each must do next.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{CheckResult, MAX_WATCHDOGS, WatchdogError};
use crate::{
    clock::time_asleep,
    gate::{Interruption, Permit},
    task::{Task, after},
};

/// One watchdog, told apart from earlier and later ones of its namespace.
#[derive(Clone)]
pub(super) struct Id {
    pub(super) namespace: Arc<str>,
    serial: u64,
}

pub(super) enum NextStep {
    Check,
    Sleep(Instant),
    End,
}

/// Work that is guarded, or waits to be.
pub(super) struct User {
    key: String,
    permit: Permit,
    reply: Option<oneshot::Sender<CheckResult>>,
}

impl User {
    pub(super) fn new(key: &str, permit: Permit, reply: oneshot::Sender<CheckResult>) -> Self {
        Self {
            key: key.into(),
            permit,
            reply: Some(reply),
        }
    }

    fn notify(&mut self, result: &CheckResult) {
        match (self.reply.take(), result) {
            (Some(reply), _) => drop(reply.send(result.clone())),
            (None, Ok(())) => {}
            (None, Err(failure)) => {
                tracing::warn!(key = self.key, error = %failure, "a watchdog interrupts work");
                self.permit
                    .revoke(Interruption::Watchdog(failure.to_string()));
            }
        }
    }
}

struct Watchdog {
    serial: u64,
    owner: String,
    users: HashMap<u64, User>,
    /// The latest check's result, and when it goes stale.
    latest: Option<(CheckResult, Instant)>,
    /// A result from before the machine slept is stale too.
    asleep_at_latest: Duration,
    /// Applies only while there are no users.
    expires: Instant,
    wake: Arc<Notify>,
    _task: Task,
}

impl Watchdog {
    fn fresh_result(&self) -> Option<&(CheckResult, Instant)> {
        self.latest
            .as_ref()
            .filter(|(_, stale_at)| Instant::now() < *stale_at)
            .filter(|_| time_asleep() == self.asleep_at_latest)
    }
}

pub(super) struct State {
    interval: Duration,
    idle_timeout: Duration,
    watchdogs: HashMap<Arc<str>, Watchdog>,
    serials: u64,
    shut_down: bool,
}

impl State {
    pub(super) fn new(interval: Duration, idle_timeout: Duration) -> Self {
        Self {
            interval,
            idle_timeout,
            watchdogs: HashMap::new(),
            serials: 0,
            shut_down: false,
        }
    }

    /// Adds a user. The user gets the latest result if that is fresh, and otherwise the next one.
    pub(super) fn join(
        &mut self,
        namespace: &str,
        owner: &str,
        mut user: User,
        start: impl FnOnce(Id, Arc<Notify>) -> Task,
    ) -> Result<(Id, u64), WatchdogError> {
        if self.shut_down {
            return Err(WatchdogError::ShutDown);
        }
        self.make_room(namespace, owner)?;
        self.serials += 1;
        let (namespace, serial) = (Arc::<str>::from(namespace), self.serials);
        let watchdog = self.watchdogs.entry(namespace.clone()).or_insert_with(|| {
            let wake = Arc::new(Notify::new());
            Watchdog {
                serial,
                owner: owner.into(),
                users: HashMap::new(),
                latest: None,
                asleep_at_latest: Duration::ZERO,
                expires: after(self.idle_timeout),
                _task: start(
                    Id {
                        namespace: namespace.clone(),
                        serial,
                    },
                    wake.clone(),
                ),
                wake,
            }
        });
        watchdog.wake.notify_one();
        if let Some((result, _)) = watchdog.fresh_result().cloned() {
            watchdog.expires = after(self.idle_timeout);
            result?;
            user.notify(&Ok(()));
        }
        watchdog.users.insert(serial, user);
        Ok((
            Id {
                namespace,
                serial: watchdog.serial,
            },
            serial,
        ))
    }

    /// Removes an idle watchdog if it belongs to another owner, or the oldest idle one if there are
    /// too many.
    fn make_room(&mut self, namespace: &str, owner: &str) -> Result<(), WatchdogError> {
        let in_the_way = match self.watchdogs.get(namespace) {
            Some(known) if known.owner == owner => return Ok(()),
            Some(known) if known.users.is_empty() => namespace.into(),
            Some(known) => {
                return Err(WatchdogError::OtherOwner {
                    namespace: namespace.into(),
                    owner: known.owner.clone(),
                });
            }
            None if self.watchdogs.len() < MAX_WATCHDOGS => return Ok(()),
            None => {
                let idle = self
                    .watchdogs
                    .iter()
                    .filter(|(_, watchdog)| watchdog.users.is_empty());
                idle.min_by_key(|(_, watchdog)| watchdog.expires)
                    .ok_or(WatchdogError::TooMany)?
                    .0
                    .clone()
            }
        };
        self.watchdogs.remove(&in_the_way);
        Ok(())
    }

    pub(super) fn leave(&mut self, id: &Id, user: u64) {
        let (expires, shut_down) = (after(self.idle_timeout), self.shut_down);
        let Some(watchdog) = self.find(id) else {
            return;
        };
        watchdog.users.remove(&user);
        watchdog.expires = expires;
        watchdog.wake.notify_one();
        if shut_down && watchdog.users.is_empty() {
            self.watchdogs.remove(&id.namespace);
        }
    }

    pub(super) fn next_step(&mut self, id: &Id) -> NextStep {
        let Some(watchdog) = self.find(id) else {
            return NextStep::End;
        };
        if !watchdog.users.is_empty() {
            watchdog
                .fresh_result()
                .map_or(NextStep::Check, |(_, stale_at)| NextStep::Sleep(*stale_at))
        } else if Instant::now() < watchdog.expires {
            NextStep::Sleep(watchdog.expires)
        } else {
            self.watchdogs.remove(&id.namespace);
            NextStep::End
        }
    }

    /// Tells every user the result of a check. A failed check removes all users.
    pub(super) fn publish_result(&mut self, id: &Id, result: CheckResult) {
        let (stale_at, expires) = (after(self.interval), after(self.idle_timeout));
        let Some(watchdog) = self.find(id) else {
            return;
        };
        watchdog
            .users
            .values_mut()
            .for_each(|user| user.notify(&result));
        if result.is_err() && !watchdog.users.is_empty() {
            watchdog.users.clear();
            watchdog.expires = expires;
        }
        watchdog.latest = Some((result, stale_at));
        watchdog.asleep_at_latest = time_asleep();
    }

    /// Removes a watchdog that got no checker, and answers those who wait for it.
    pub(super) fn remove_without_checker(&mut self, id: &Id, result: &CheckResult) {
        if let Some(watchdog) = self.find(id) {
            watchdog
                .users
                .values_mut()
                .for_each(|user| user.notify(result));
            self.watchdogs.remove(&id.namespace);
        }
    }

    pub(super) fn shut_down(&mut self) {
        self.shut_down = true;
        self.watchdogs.retain(|_, watchdog| {
            watchdog.users.retain(|_, user| user.reply.is_none());
            !watchdog.users.is_empty()
        });
    }

    fn find(&mut self, id: &Id) -> Option<&mut Watchdog> {
        self.watchdogs
            .get_mut(&id.namespace)
            .filter(|watchdog| watchdog.serial == id.serial)
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.watchdogs.len()
    }
}
