//! Instances that are made on demand, reused, and dropped after a trap, a deadline or a minute
//! unused.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use davit_core::{
    guest::{
        imports::{Export, Invocation},
        limits::{Limit, Quota},
    },
    task,
};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    GuestController,
    instance::{Instance, InvocationError, end_invocation},
};

const IDLE_LIFETIME: Duration = Duration::from_secs(60);

/// Grows to one instance for each concurrent call.
pub(crate) struct InstancePool {
    controller: GuestController,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// The most recently used instance is last and is reused first, so that spare ones expire.
    instances: Vec<(Instance, Instant)>,
    expiry_task: Option<task::Task>,
}

impl InstancePool {
    pub(crate) fn new(controller: &GuestController) -> Arc<Self> {
        Arc::new(Self {
            controller: controller.clone(),
            idle: Mutex::default(),
        })
    }

    /// Calls one export. At the deadline, the epoch stops a guest that is running, and dropping the
    /// future stops one that is waiting. Either way the instance is dropped, because it was stopped
    /// in the middle of a call.
    pub(crate) async fn call<T, F>(
        self: &Arc<Self>,
        export: Export,
        deadline: Instant,
        run: F,
    ) -> Result<T, InvocationError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<T>> + Send + 'static,
    {
        let pool = self.clone();
        let call = async move {
            let GuestController {
                guest,
                name,
                imports,
            } = &pool.controller;
            let idle = pool.idle.lock().instances.pop();
            let mut instance = match idle {
                Some((instance, _)) => instance,
                None => Box::pin(guest.instantiate(imports.clone(), deadline)).await?,
            };
            let invocation = Invocation::new(imports.clone(), name.clone(), export, deadline);
            instance.begin_invocation(invocation);
            let result = run(&mut instance).await;
            let value = end_invocation(instance.store.data_mut(), result)?;
            if !instance.store.data().listings.leaks(guest.quota().limits()) {
                pool.put_back(instance);
            }
            Ok(value)
        };
        let guest = &self.controller.guest;
        guest.code().run(guest.settings(), deadline, call).await
    }

    fn put_back(self: &Arc<Self>, instance: Instance) {
        let mut idle = self.idle.lock();
        idle.instances.push((instance, Instant::now()));
        if idle.expiry_task.is_none() {
            idle.expiry_task = Some(task::spawn(drop_expired(Arc::downgrade(self))));
        }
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
    pub(crate) fn new(controller: &GuestController, instances: usize, limit: Limit) -> Self {
        let timeout = controller.guest.quota().limits().duration(limit);
        Self {
            pool: InstancePool::new(controller),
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

    /// As [`InstancePool::call`]. The timeout starts once an instance is free.
    pub(crate) async fn call<T, F>(&self, export: Export, run: F) -> Result<T, InvocationError>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Instance) -> BoxFuture<'a, wasmtime::Result<T>> + Send + 'static,
    {
        let _slot = self.slots.acquire().await;
        let result = self.pool.call(export, task::after(self.timeout), run).await;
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

/// Drops expired instances. Ends when the pool has no idle instance left.
async fn drop_expired(pool: Weak<InstancePool>) {
    loop {
        tokio::time::sleep(IDLE_LIFETIME / 2).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.idle.lock();
        idle.instances
            .retain(|(_, since)| since.elapsed() < IDLE_LIFETIME);
        if idle.instances.is_empty() {
            idle.expiry_task = None;
            return;
        }
    }
}
