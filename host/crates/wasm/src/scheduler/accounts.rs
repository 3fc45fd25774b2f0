//! Decides which component gets the next turn. There are no threads or clocks here.

use std::{collections::VecDeque, time::Duration};

/// How far an idle component's account may fall behind the others. The component goes first until
/// it has caught up.
const CREDIT: Duration = Duration::from_millis(50);

pub(super) struct CpuAccounts<W> {
    free_turns: usize,
    /// The most CPU time that any component had used when it got a turn.
    high_water_mark: Duration,
    /// A component without an account has no waiting calls, and its full [`CREDIT`].
    accounts: Vec<Account<W>>,
}

struct Account<W> {
    component: String,
    used: Duration,
    waiters: VecDeque<W>,
}

impl<W> CpuAccounts<W> {
    pub(super) fn new(turns: usize) -> Self {
        Self {
            free_turns: turns,
            high_water_mark: CREDIT,
            accounts: Vec::new(),
        }
    }

    pub(super) fn has_waiters(&self, component: &str) -> bool {
        self.accounts
            .iter()
            .any(|account| !account.waiters.is_empty() && account.component == component)
    }

    pub(super) fn enqueue(&mut self, component: &str, waiter: W) {
        self.account(component).waiters.push_back(waiter);
    }

    pub(super) fn charge(&mut self, component: &str, time: Duration) {
        self.account(component).used += time;
    }

    /// Takes a turn, if one is free, for the oldest waiter of the component that has used the
    /// least.
    pub(super) fn next(&mut self) -> Option<W> {
        let left = self.free_turns.checked_sub(1)?;
        let account = self
            .accounts
            .iter_mut()
            .filter(|account| !account.waiters.is_empty())
            .min_by_key(|account| account.used)?;
        let waiter = account.waiters.pop_front();
        (self.free_turns, self.high_water_mark) = (left, self.high_water_mark.max(account.used));
        self.accounts.retain(|account| {
            !account.waiters.is_empty() || account.used + CREDIT > self.high_water_mark
        });
        waiter
    }

    pub(super) fn release_turn(&mut self) {
        self.free_turns += 1;
    }

    fn account(&mut self, component: &str) -> &mut Account<W> {
        let index = self
            .accounts
            .iter()
            .position(|account| account.component == component)
            .unwrap_or_else(|| {
                let used = self.high_water_mark.saturating_sub(CREDIT);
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
