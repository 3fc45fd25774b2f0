//! Instances that are made on demand, reused, and dropped after a trap, a deadline or a long idle.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::{
    guest::limits::{Limit, Quota},
    task,
};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    Guest,
    instance::{CallError, Instance, Scope, end_call},
};

const IDLE_LIFETIME: Duration = Duration::from_secs(60);

/// It holds as many instances as its user makes calls at once.
pub(crate) struct Pool {
    guest: Guest,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// The most recently used is last and is taken first, so that a surplus grows old.
    instances: Vec<(Instance, Instant)>,
    reaper: Option<task::Task>,
}

impl Pool {
    pub(crate) fn new(guest: Guest) -> Arc<Self> {
        Arc::new(Self {
            guest,
            idle: Mutex::default(),
        })
    }

    /// Calls one export. The epoch stops a guest that runs at the deadline; dropping the future
    /// stops one that waits. Either way the instance is dropped, since it stands mid-call.
    pub(crate) async fn call<T, F>(
        self: &Arc<Self>,
        scope: Scope,
        deadline: Instant,
        export: F,
    ) -> Result<T, CallError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<T>> + Send + 'static,
    {
        let pool = self.clone();
        let call = async move {
            let idle = pool.idle.lock().instances.pop();
            let mut instance = match idle {
                Some((instance, _)) => instance,
                None => Box::pin(pool.guest.instantiate(deadline)).await?,
            };
            instance.begin_call(scope, deadline);
            let result = export(&mut instance).await;
            let value = end_call(instance.store.data_mut(), result)?;
            if !instance
                .store
                .data()
                .listings
                .leaks(pool.guest.settings().quota.limits())
            {
                pool.put_back(instance);
            }
            Ok(value)
        };
        self.guest
            .code()
            .run(self.guest.settings(), deadline, call)
            .await
    }

    fn put_back(self: &Arc<Self>, instance: Instance) {
        let mut idle = self.idle.lock();
        idle.instances.push((instance, Instant::now()));
        if idle.reaper.is_none() {
            idle.reaper = Some(task::spawn(reap(Arc::downgrade(self))));
        }
    }
}

/// A pool for an export other than `sync`, whose callers take turns so that it holds only so many instances.
pub(crate) struct BoundedPool {
    pool: Arc<Pool>,
    turns: Semaphore,
    limit: Limit,
    timeout: Duration,
}

impl BoundedPool {
    /// Each call may take as long as `limit` says.
    pub(crate) fn new(guest: &Guest, instances: usize, limit: Limit) -> Self {
        let timeout = guest.settings().quota.limits().duration(limit);
        Self {
            pool: Pool::new(guest.clone()),
            turns: Semaphore::new(instances),
            limit,
            timeout,
        }
    }

    /// Gives each call no more than `timeout` either.
    pub(crate) fn within(self, timeout: Duration) -> Self {
        Self {
            timeout: timeout.min(self.timeout),
            ..self
        }
    }

    pub(crate) fn quota(&self) -> &Quota {
        &self.pool.guest.settings().quota
    }

    /// As [`Pool::call`]. The time starts with the caller's turn.
    pub(crate) async fn call<T, F>(&self, scope: Scope, export: F) -> Result<T, CallError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<T>> + Send + 'static,
    {
        let _turn = self.turns.acquire().await;
        let result = self
            .pool
            .call(scope, task::after(self.timeout), export)
            .await;
        let is_the_limit = self.timeout == self.quota().limits().duration(self.limit);
        result.map_err(|error| {
            if is_the_limit {
                error.blame(self.limit, self.quota())
            } else {
                error
            }
        })
    }
}

/// Runs for as long as any instance is idle.
async fn reap(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_LIFETIME / 2).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.idle.lock();
        idle.instances
            .retain(|(_, since)| since.elapsed() < IDLE_LIFETIME);
        if idle.instances.is_empty() {
            idle.reaper = None;
            return;
        }
    }
}
