//! The memory budget in `/status`.

use davit_core::memory::Budget;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct MemoryStatus {
    budget_bytes: Option<u64>,
    used_bytes: u64,
    instance_bytes: u64,
    cache_bytes: u64,
    mailbox_bytes: u64,
    compiler_bytes: u64,
    other_bytes: u64,
    #[serde(skip)]
    pub(super) is_tight: bool,
}

impl MemoryStatus {
    pub(super) fn of(budget: &Budget) -> Self {
        let totals = budget.totals();
        Self {
            budget_bytes: budget.limit(),
            used_bytes: totals.used(),
            instance_bytes: totals.instances,
            cache_bytes: totals.caches,
            mailbox_bytes: totals.mailboxes,
            compiler_bytes: totals.compilers,
            other_bytes: totals.other,
            is_tight: budget.is_tight(),
        }
    }
}
