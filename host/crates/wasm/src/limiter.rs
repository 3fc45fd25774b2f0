//! One budget for all the memories and tables of an instance. Wasmtime's own limit applies to each
//! one separately.

use std::sync::Arc;

use davit_core::guest::limits::{Limit, Quota};
use wasmtime::ResourceLimiter;

use crate::usage::{InstanceUsage, Usage};

/// Core instances, memories and tables in one component instance; each memory reserves 4 GiB of
/// addresses.
const MAX_INSTANCES: usize = 256;
const MAX_MEMORIES: usize = 8;
const MAX_TABLES: usize = 64;

pub(crate) struct Limiter {
    quota: Arc<Quota>,
    used: InstanceUsage,
}

impl Limiter {
    pub(crate) fn new(quota: Arc<Quota>, usage: Arc<Usage>) -> Self {
        Self {
            quota,
            used: InstanceUsage::new(usage),
        }
    }

    /// Past the limit, this traps. If it only refused the growth, the guest would abort with a less
    /// useful message.
    fn grow(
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
        self.used.resize(used);
        Ok(true)
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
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

    #[test]
    fn memories_and_tables_share_one_budget() {
        const MI: usize = 1 << 20;
        let metrics = Default::default();
        let usage = Usage::new("a", &metrics);
        let mut limiter =
            Limiter::new(Quota::new("a", Default::default(), &metrics), usage.clone());
        assert!(limiter.memory_growing(0, 40 * MI, None).unwrap());
        assert!(limiter.memory_growing(0, 80 * MI, None).unwrap());
        assert!(
            limiter
                .table_growing(0, 8 * MI / size_of::<usize>(), None)
                .unwrap()
        );
        assert!(limiter.memory_growing(40 * MI, 40 * MI + 1, None).is_err());
        assert!(limiter.table_growing(0, usize::MAX, None).is_err());
        assert_eq!(usage.memory_bytes(), 128 << 20);
    }
}
