//! One budget for all the memories and tables of an instance. Wasmtime's own limit is for each alone.

use std::sync::Arc;

use wasmtime::ResourceLimiter;

use crate::usage::{Footprint, Usage};

/// Core instances, memories and tables in one component instance; each memory reserves 4 GiB of addresses.
const MAX_INSTANCES: usize = 256;
const MAX_MEMORIES: usize = 8;
const MAX_TABLES: usize = 64;

pub(crate) struct Limiter {
    limit: usize,
    used: Footprint,
}

impl Limiter {
    pub(crate) fn new(limit: usize, usage: Arc<Usage>) -> Self {
        Self { limit, used: Footprint::new(usage) }
    }

    /// Traps rather than refuses, since a refused guest would only abort with a less useful message.
    fn grow(&mut self, current: usize, desired: usize, maximum: Option<usize>, unit: usize) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        let used = self.used.bytes().saturating_add(desired.saturating_sub(current).saturating_mul(unit));
        let mebibytes = self.limit as f64 / f64::from(1 << 20);
        wasmtime::ensure!(
            used <= self.limit,
            "the guest passed its memory limit of {mebibytes:.1} MiB; see --memory-limit and `limits.memory`"
        );
        self.used.resize(used);
        Ok(true)
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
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
        let mut limiter = Limiter::new(1000, Usage::new("a", &Default::default()));
        assert!(limiter.memory_growing(0, 400, None).unwrap());
        assert!(limiter.memory_growing(0, 520, None).unwrap());
        assert!(limiter.table_growing(0, 80 / size_of::<usize>(), None).unwrap());
        assert!(limiter.memory_growing(400, 401, None).is_err());
        assert!(limiter.table_growing(0, usize::MAX, None).is_err());
    }
}
