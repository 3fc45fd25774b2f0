//! Instances that are made on demand, reused, and dropped after a trap, a deadline or a minute
//! unused, or when the memory budget needs their room.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::{
    gate::{Interruption, Term},
    guest::{
        imports::{Export, Invocation},
        limits::{Limit, Quota},
    },
    memory::{Group, Lease, MailboxAccount, Shortage},
    task,
};
use futures::future::{BoxFuture, Either, OptionFuture};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    GuestController, Usage,
    instance::{Instance, InvocationError, end_invocation},
    lanes::{Lane, SharedLanes},
};

const IDLE_LIFETIME: Duration = Duration::from_secs(60);
/// How long a call waits for room in the memory budget.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// The pause before a call that gave way to others is made again.
const PAUSE_AFTER_STOP: Duration = Duration::from_millis(250);

/// One export's way to its instances.
pub(crate) struct InstancePool {
    controller: GuestController,
    lane: Lane,
}

/// Grows to one instance for each concurrent call, as far as the memory budget allows.
pub(crate) struct Instances {
    group: Group,
    idle: Mutex<Idle>,
    /// Held by the call whose turn it is to get an instance, so that no waiting call is overtaken.
    turn: tokio::sync::Mutex<()>,
    /// Whether the last instance stays when it is unused.
    keeps_one: bool,
}

#[derive(Default)]
struct Idle {
    /// The most recently used instance is last and is reused first, so that spare ones expire.
    instances: Vec<(Instance, Instant)>,
    expiry_task: Option<task::Task>,
}

impl Instances {
    pub(crate) fn new(usage: &Usage, keeps_one: bool) -> Arc<Self> {
        Arc::new(Self {
            group: usage.new_group(),
            idle: Mutex::default(),
            turn: Default::default(),
            keeps_one,
        })
    }

    pub(crate) fn drop_idle(&self) {
        self.idle.lock().instances.clear();
    }

    fn take_idle(&self) -> Option<Instance> {
        loop {
            let (instance, _) = self.idle.lock().instances.pop()?;
            if instance.lease.resume() {
                return Some(instance);
            }
        }
    }

    fn put_back(self: &Arc<Self>, mut instance: Instance) {
        // Released last, so that the next call finds the instance.
        let _turn = instance.turn.take();
        // Locked first, so that a call which `rest` wakes finds the instance.
        let mut idle = self.idle.lock();
        if !instance.lease.rest() {
            return;
        }
        idle.instances.push((instance, Instant::now()));
        if idle.expiry_task.is_none() {
            let expiry = drop_expired(Arc::downgrade(self), self.group.clone());
            idle.expiry_task = Some(task::spawn(expiry));
        }
    }
}

impl InstancePool {
    /// `shared` picks the lane, if the guest shares instances.
    pub(crate) fn new(
        controller: &GuestController,
        shared: fn(&SharedLanes) -> Option<&Lane>,
    ) -> Arc<Self> {
        let lane = controller.guest.lanes().and_then(shared);
        // Another instance would lack the state.
        let lane = lane
            .filter(|lane| !controller.is_apart || lane.state.is_some())
            .cloned();
        Arc::new(Self {
            controller: controller.clone(),
            lane: lane.unwrap_or_else(|| Lane::separate(&controller.guest.settings().usage)),
        })
    }

    /// An instance for one call; `term` is that of a sync. Waiting for other calls, waiting for
    /// memory and starting the instance have deadlines of their own, so the call's deadline should
    /// begin afterwards.
    pub(crate) async fn instance(&self, term: Option<Term>) -> Result<Instance, InvocationError> {
        let Lane {
            instances,
            turns,
            state,
        } = &self.lane;
        let turn = OptionFuture::from(turns.clone().map(Semaphore::acquire_owned)).await;
        if state
            .as_ref()
            .is_some_and(|state| state.take_outdated(term))
        {
            instances.drop_idle();
        }
        let room = wait_for_room(&instances.group, &instances.turn, || instances.take_idle()).await;
        let mut instance = match room.map_err(|shortage| InvocationError::from(&shortage))? {
            Either::Left(instance) => instance,
            Either::Right(lease) => {
                let GuestController { guest, imports, .. } = &self.controller;
                let instance = Box::pin(guest.instantiate(imports.clone(), lease)).await?;
                state.iter().for_each(|state| state.note_start());
                instance
            }
        };
        instance.turn = turn.and_then(Result::ok);
        Ok(instance)
    }

    /// Calls one export. At the deadline, the epoch stops a guest that is running, and dropping the
    /// future stops one that is waiting. Either way the instance is dropped, because it was stopped
    /// in the middle of a call.
    pub(crate) async fn call<T, F>(
        self: &Arc<Self>,
        mut instance: Instance,
        export: Export,
        deadline: Instant,
        run: F,
    ) -> Result<T, InvocationError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<T>> + Send + 'static,
    {
        let GuestController {
            guest,
            name,
            imports,
            ..
        } = &self.controller;
        let invocation = Invocation::new(imports.clone(), name.clone(), export, deadline);
        let lease = instance.lease.clone();
        let call = async move {
            instance.begin_invocation(invocation);
            let result = run(&mut instance).await;
            let value = end_invocation(instance.store.data_mut(), result)?;
            Ok((value, instance))
        };
        let call = guest
            .code()
            .run((guest.settings(), guest.share()), &lease, deadline, call);
        let (value, instance) = call.await?;
        if !instance.store.data().listings.leaks(guest.quota().limits()) {
            self.lane.instances.put_back(instance);
        }
        Ok(value)
    }
}

/// Waits for `turn`, and then for an idle instance or the lease for a new one.
async fn wait_for_room<I>(
    group: &Group,
    turn: &tokio::sync::Mutex<()>,
    take_idle: impl Fn() -> Option<I>,
) -> Result<Either<I, Lease>, Shortage> {
    let give_up = task::after(LONGEST_WAIT);
    let waited_too_long = |_| group.waited_too_long();
    let turn = timeout_at(give_up, turn.lock()).await;
    let _turn = turn.map_err(waited_too_long)?;
    loop {
        let relieved = group.budget().relieved();
        if let Some(instance) = take_idle() {
            return Ok(Either::Left(instance));
        }
        if let Some(lease) = group.try_lease() {
            return Ok(Either::Right(lease));
        }
        (timeout_at(give_up, relieved).await).map_err(waited_too_long)?;
    }
}

/// A pool with a maximum size, for exports other than `sync`. A caller waits for a free instance.
pub(crate) struct BoundedPool {
    pool: Arc<InstancePool>,
    slots: Semaphore,
    limit: Limit,
    timeout: Duration,
}

impl BoundedPool {
    /// Each call may take as long as `limit` says.
    pub(crate) fn new(pool: Arc<InstancePool>, instances: usize, limit: Limit) -> Self {
        let timeout = pool.controller.guest.quota().limits().duration(limit);
        Self {
            pool,
            slots: Semaphore::new(instances),
            limit,
            timeout,
        }
    }

    /// Also limits each call to `timeout`.
    pub(crate) fn within(self, timeout: Duration) -> Self {
        Self {
            timeout: timeout.min(self.timeout),
            ..self
        }
    }

    pub(crate) fn quota(&self) -> &Quota {
        self.pool.controller.guest.quota()
    }

    pub(crate) fn new_mailbox_account(&self) -> MailboxAccount {
        let settings = self.pool.controller.guest.settings();
        settings.usage.new_mailbox_account()
    }

    /// As [`InstancePool::call`]. The timeout starts once an instance is ready.
    ///
    /// A call that gives way in the memory budget is made again. Its failure would leave an object
    /// out of an index, or fail a watchdog's check, because of someone else's use.
    pub(crate) async fn call<T, F>(
        &self,
        export: fn() -> Export,
        run: F,
    ) -> Result<T, InvocationError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<T>>,
        F: Clone + Send + 'static,
    {
        let _slot = self.slots.acquire().await;
        let give_up = task::after(LONGEST_WAIT);
        let result = loop {
            let result = match self.pool.instance(None).await {
                Ok(instance) => {
                    let deadline = task::after(self.timeout);
                    let call = self.pool.call(instance, export(), deadline, run.clone());
                    call.await
                }
                Err(error) => Err(error),
            };
            let gave_way = matches!(
                result,
                Err(InvocationError::Interrupted(Interruption::Memory(_)))
            );
            if !gave_way || Instant::now() >= give_up {
                break result;
            }
            sleep(PAUSE_AFTER_STOP).await;
        };
        let is_the_limit = self.timeout == self.quota().limits().duration(self.limit);
        result.map_err(|error| {
            if is_the_limit {
                error.attribute_to(self.limit, self.quota())
            } else {
                error
            }
        })
    }
}

/// Drops the idle instances that have expired, or that the memory budget has stopped. Ends when the
/// pool has no idle instance left.
async fn drop_expired(pool: Weak<Instances>, group: Group) {
    loop {
        let _ = tokio::time::timeout(IDLE_LIFETIME / 2, group.some_lease_stopped()).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.idle.lock();
        idle.instances
            .retain(|(instance, _)| !instance.lease.is_stopped());
        let spare = idle.instances.len().saturating_sub(pool.keeps_one.into());
        let expired =
            idle.instances[..spare].partition_point(|(_, since)| since.elapsed() >= IDLE_LIFETIME);
        idle.instances.drain(..expired);
        if idle.instances.is_empty() {
            idle.expiry_task = None;
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use davit_core::memory::{Budget, Marks};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn calls_wait_for_memory_in_order_and_for_at_most_a_minute() {
        let budget = Budget::new(Marks::of_size(100 << 20), &Default::default());
        let (group, turn) = (budget.instances_of("a"), tokio::sync::Mutex::new(()));
        let running = group.try_lease().unwrap();
        running.grow(80 << 20).await.unwrap();
        let began = Instant::now();
        let call_at = async |second| {
            sleep(Duration::from_secs(second)).await;
            let room = wait_for_room(&group, &turn, || None::<()>).await;
            let Ok(Either::Right(lease)) = room else {
                return (began.elapsed().as_secs(), None);
            };
            lease.grow(80 << 20).await.unwrap();
            (began.elapsed().as_secs(), Some(lease))
        };
        let end_running_call = async move {
            sleep(Duration::from_secs(65)).await;
            drop(running);
        };
        let (third, second, first, ()) =
            tokio::join!(call_at(20), call_at(10), call_at(0), end_running_call);
        let ends = [first, second, third].map(|(time, lease)| (time, lease.is_some()));
        assert_eq!(ends, [(60, false), (65, true), (80, false)]);
    }
}
