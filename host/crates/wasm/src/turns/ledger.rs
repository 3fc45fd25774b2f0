//! Whose turn it is, free of threads and of clocks.

use std::{collections::VecDeque, time::Duration};

/// How far a component that was quiet may be behind the others. It goes first until it has caught up.
const CREDIT: Duration = Duration::from_millis(50);

pub(super) struct Ledger<W> {
    free_turns: usize,
    /// The most that a component had used when it got a turn.
    level: Duration,
    /// A component that is absent has no waiters, and all of its credit.
    accounts: Vec<Account<W>>,
}

struct Account<W> {
    component: String,
    used: Duration,
    waiters: VecDeque<W>,
}

impl<W> Ledger<W> {
    pub(super) fn new(turns: usize) -> Self {
        Self {
            free_turns: turns,
            level: CREDIT,
            accounts: Vec::new(),
        }
    }

    pub(super) fn has_waiters(&self, component: &str) -> bool {
        self.accounts
            .iter()
            .any(|it| !it.waiters.is_empty() && it.component == component)
    }

    pub(super) fn line_up(&mut self, component: &str, waiter: W) {
        self.account(component).waiters.push_back(waiter);
    }

    pub(super) fn charge(&mut self, component: &str, time: Duration) {
        self.account(component).used += time;
    }

    /// Takes a turn, if one is free, for the oldest waiter of the component that has used the least.
    pub(super) fn next(&mut self) -> Option<W> {
        let left = self.free_turns.checked_sub(1)?;
        let account = self
            .accounts
            .iter_mut()
            .filter(|it| !it.waiters.is_empty())
            .min_by_key(|it| it.used)?;
        let waiter = account.waiters.pop_front();
        (self.free_turns, self.level) = (left, self.level.max(account.used));
        self.accounts
            .retain(|it| !it.waiters.is_empty() || it.used + CREDIT > self.level);
        waiter
    }

    pub(super) fn give_back(&mut self) {
        self.free_turns += 1;
    }

    fn account(&mut self, component: &str) -> &mut Account<W> {
        let index = self
            .accounts
            .iter()
            .position(|it| it.component == component)
            .unwrap_or_else(|| {
                let used = self.level.saturating_sub(CREDIT);
                self.accounts.push(Account {
                    component: component.into(),
                    used,
                    waiters: VecDeque::new(),
                });
                self.accounts.len() - 1
            });
        &mut self.accounts[index]
    }
}
