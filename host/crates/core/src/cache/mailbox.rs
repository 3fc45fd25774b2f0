//! Changes on their way to code that may be slow: filters and indexers.
//!
//! The informer never waits for that code. Changes to one object merge into one, from the oldest
//! state to the newest. A full mailbox drops its changes, and its reader goes through the whole
//! cache instead. A mailbox is full at a number of changes, or when the old objects that only the
//! mailbox keeps alive take too many bytes.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Change, Handler};
use crate::{Key, memory::MailboxAccount, queue::ChangeId};

pub(crate) const CAPACITY: usize = 100_000;
/// A mail that merges more changes than this drops their IDs.
const MAX_CHANGE_IDS: usize = 16;

pub(crate) enum Mail {
    Change {
        change: Change,
        routine: bool,
        /// The IDs of the merged changes. Empty if the mail must not count as a sync's own write.
        change_ids: Vec<ChangeId>,
    },
    /// Look at every cached object, as an addition or as a repeated update.
    Replay { as_updates: bool },
    /// Changes were lost.
    Overflow,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    pending: Mutex<Pending>,
    arrived: Notify,
    /// All mail up to this number has been dealt with.
    handled: watch::Sender<u64>,
}

/// The identity includes the key because some aggregated APIs give no UID.
type Identity = (Key, Box<str>);

fn identity(change: &Change) -> Identity {
    (change.object().key().clone(), change.object().uid().into())
}

#[derive(Default)]
struct Pending {
    /// Each mail with the bytes that are counted for it.
    mail: BTreeMap<u64, (Mail, u64)>,
    account: MailboxAccount,
    /// The mail that later updates of an object merge into.
    open: HashMap<Identity, u64>,
    /// Whether a replay as additions, and one as updates, is waiting. A filter may tell them apart.
    replay_pending: [bool; 2],
    posted: u64,
}

impl Pending {
    fn post(&mut self, mut mail: Mail, mut bytes: u64) -> u64 {
        if self.mail.len() >= CAPACITY || !self.account.grow(bytes) {
            self.mail.clear();
            self.account.clear();
            (self.open, self.replay_pending) = Default::default();
            (mail, bytes) = (Mail::Overflow, 0);
        }
        self.posted += 1;
        self.mail.insert(self.posted, (mail, bytes));
        self.posted
    }

    /// The bytes that the store frees with `change`, and that this mailbox keeps alive.
    fn bytes_kept_by(&self, change: &Change, identity: &Identity) -> u64 {
        match change {
            Change::Added(_) => 0,
            Change::Updated { old, new } if Arc::ptr_eq(old, new) => 0,
            Change::Updated { old, .. } => old.memory_bytes(),
            Change::Deleted(last) => {
                let waiting = self.open.get(identity);
                let copies = match waiting.and_then(|number| self.mail.get(number)) {
                    Some((Mail::Change { change, .. }, _)) => {
                        // An earlier addition or update holds the copy that the store had.
                        1 + u64::from(!matches!(change, Change::Deleted(_)))
                    }
                    _ => 1,
                };
                copies * last.memory_bytes()
            }
        }
    }
}

impl Handler for Mailbox {
    fn changed(&self, change: &Change, routine: bool) {
        let pending = &mut *self.pending.lock();
        let identity = identity(change);
        // A deletion is never merged, since the state before an earlier change may map to other
        // keys.
        if let Change::Updated { new: newest, .. } = change
            && let Some(number) = pending.open.get(&identity)
            && let Some((mail, bytes)) = pending.mail.get_mut(number)
            && let Mail::Change {
                change: waiting,
                routine: all_routine,
                change_ids,
            } = mail
            // The old state of a waiting repeat was the store's own until now.
            && let extra = match waiting {
                Change::Updated { old, .. } if *bytes == 0 && !Arc::ptr_eq(old, newest) => {
                    old.memory_bytes()
                }
                _ => 0,
            }
            && let Change::Added(new) | Change::Updated { new, .. } = waiting
            && pending.account.grow(extra)
        {
            *bytes += extra;
            *new = newest.clone();
            *all_routine &= routine;
            if routine || !(1..MAX_CHANGE_IDS).contains(&change_ids.len()) {
                change_ids.clear();
            } else {
                change_ids.push(ChangeId::of(change));
            }
            return;
        }
        let change_ids = Vec::from_iter((!routine).then(|| ChangeId::of(change)));
        let bytes = pending.bytes_kept_by(change, &identity);
        let mail = Mail::Change {
            change: change.clone(),
            routine,
            change_ids,
        };
        let number = pending.post(mail, bytes);
        pending.open.insert(identity, number);
        self.arrived.notify_one();
    }

    fn emptied(&self) {
        // A replay that is already waiting would come before changes to objects that are now gone.
        self.pending.lock().replay_pending[0] = false;
        self.request_replay(false);
    }
}

impl Mailbox {
    pub(crate) fn new(account: MailboxAccount) -> Self {
        let mailbox = Self::default();
        mailbox.pending.lock().account = account;
        mailbox
    }

    pub(crate) fn request_replay(&self, as_updates: bool) {
        let mut pending = self.pending.lock();
        // Marked first, so that an overflow in place of this mail clears the mark.
        if !std::mem::replace(&mut pending.replay_pending[usize::from(as_updates)], true) {
            pending.post(Mail::Replay { as_updates }, 0);
            self.arrived.notify_one();
        }
    }

    /// Waits for the next mail. The call also marks the previous mail as handled.
    pub(crate) async fn next(&self) -> Mail {
        loop {
            if let Some(mail) = self.take() {
                return mail;
            }
            self.arrived.notified().await;
        }
    }

    fn take(&self) -> Option<Mail> {
        let mut pending = self.pending.lock();
        let next = pending.mail.pop_first();
        self.handled.send_replace(
            next.as_ref()
                .map_or(pending.posted, |(number, _)| number - 1),
        );
        let (number, (mail, bytes)) = next?;
        pending.account.shrink(bytes);
        match &mail {
            Mail::Change { change, .. } => {
                let identity = identity(change);
                if pending.open.get(&identity) == Some(&number) {
                    pending.open.remove(&identity);
                }
            }
            Mail::Replay { as_updates } => pending.replay_pending[usize::from(*as_updates)] = false,
            Mail::Overflow => {}
        }
        Some(mail)
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        let posted = self.pending.lock().posted;
        *self.handled.borrow() >= posted
    }

    /// Waits until all mail posted before this call has been dealt with.
    pub(crate) async fn caught_up(&self) {
        let posted = self.pending.lock().posted;
        // Cannot fail: `self` holds the sender.
        let _ = self
            .handled
            .subscribe()
            .wait_for(|handled| *handled >= posted)
            .await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::{
        cache::{Store, fixtures::object_with},
        memory::{Budget, Marks},
    };

    #[test]
    fn a_stuck_reader_keeps_only_a_bounded_number_of_bytes_alive() {
        const PADDING: usize = 10_000;
        let budget = Budget::new(Marks::of_size(1 << 20), &Default::default());
        let mailbox = Arc::new(Mailbox::new(budget.mailbox(None)));
        let store = Arc::new(Store::default());
        let _subscription = store.subscribe(mailbox.clone());
        let mut copies = Vec::new();
        for number in 0..200_u64 {
            let padding = json!({"annotations": {"padding": "x".repeat(PADDING)}});
            let object =
                |step: u64| object_with(&number.to_string(), 3 * number + step, padding.clone());
            store.apply(object(0));
            store.apply(object(1));
            copies.extend(store.list(None).iter().map(Arc::downgrade));
            store.remove(object(2));
            let alive = copies.iter().filter(|copy| copy.strong_count() > 0).count();
            // Each deletion holds a second copy.
            assert!((2 * alive * PADDING) as u64 <= budget.totals().mailboxes);
            assert!(budget.totals().mailboxes <= 1 << 18);
        }
        assert!(matches!(
            mailbox.next().now_or_never(),
            Some(Mail::Overflow)
        ));
        while mailbox.next().now_or_never().is_some() {}
        assert_eq!(budget.totals().mailboxes, 0);
    }
}
