//! One limit for all the memories and tables of an instance, since Wasmtime's own limit applies to
//! each one separately. Growth within that limit must also fit in the host's budget.

use std::sync::Arc;

use async_trait::async_trait;
use davit_core::{
    guest::limits::{Limit, Quota},
    memory::Lease,
};
use wasmtime::ResourceLimiterAsync;

use crate::usage::{InstanceUsage, Usage};

/// Core instances, memories and tables in one component instance; each memory reserves 4 GiB of
/// addresses.
const MAX_INSTANCES: usize = 256;
const MAX_MEMORIES: usize = 8;
const MAX_TABLES: usize = 64;

pub(crate) struct Limiter {
    quota: Arc<Quota>,
    used: InstanceUsage,
    lease: Arc<Lease>,
}

impl Limiter {
    pub(crate) fn new(quota: Arc<Quota>, usage: Arc<Usage>, lease: Arc<Lease>) -> Self {
        Self {
            quota,
            used: InstanceUsage::new(usage),
            lease,
        }
    }

    /// Past the limit, this traps. If it only refused the growth, the guest would abort with a less
    /// useful message.
    async fn grow(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
        unit: usize,
    ) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        let used = self
            .used
            .bytes()
            .saturating_add(desired.saturating_sub(current).saturating_mul(unit));
        if used > self.quota.limits().count(Limit::Memory) {
            return Err(self.quota.hit(Limit::Memory).into());
        }
        self.lease.grow((used - self.used.bytes()) as u64).await?;
        self.used.resize(used);
        Ok(true)
    }
}

#[async_trait]
impl ResourceLimiterAsync for Limiter {
    async fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1).await
    }

    async fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
            .await
    }

    fn instances(&self) -> usize {
        MAX_INSTANCES
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }

    fn tables(&self) -> usize {
        MAX_TABLES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn memories_and_tables_share_one_limit() {
        const MI: usize = 1 << 20;
        let metrics = Default::default();
        let usage = Usage::new("a", &metrics);
        let quota = Quota::new("a", Default::default(), &metrics);
        let lease = Arc::new(usage.new_group().lease().await);
        let mut limiter = Limiter::new(quota, usage.clone(), lease.clone());
        assert!(limiter.memory_growing(0, 40 * MI, None).await.unwrap());
        assert!(limiter.memory_growing(0, 80 * MI, None).await.unwrap());
        let elements = 8 * MI / size_of::<usize>();
        assert!(limiter.table_growing(0, elements, None).await.unwrap());
        let one_more_byte = limiter.memory_growing(40 * MI, 40 * MI + 1, None);
        assert!(one_more_byte.await.is_err());
        assert!(limiter.table_growing(0, usize::MAX, None).await.is_err());
        assert_eq!(lease.bytes(), 128 << 20);
        assert_eq!(usage.memory_bytes(), 128 << 20);
    }
}
