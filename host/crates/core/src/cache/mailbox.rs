//! Changes on their way to code that may be slow: filters and indexers.
//!
//! The informer never waits for that code. Changes to one object merge into one, from the oldest
//! state to the newest. A full mailbox drops its changes, and its reader goes through the whole
//! cache instead.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Change, Handler};
use crate::{Key, queue::ChangeId};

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
    mail: BTreeMap<u64, Mail>,
    /// The mail that later updates of an object merge into.
    open: HashMap<Identity, u64>,
    /// Whether a replay as additions, and one as updates, is waiting. A filter may tell them apart.
    replay_pending: [bool; 2],
    posted: u64,
}

impl Pending {
    fn post(&mut self, mut mail: Mail) -> u64 {
        if self.mail.len() >= CAPACITY {
            *self = Self {
                posted: self.posted,
                ..Self::default()
            };
            mail = Mail::Overflow;
        }
        self.posted += 1;
        self.mail.insert(self.posted, mail);
        self.posted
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
            && let Some(Mail::Change {
                change: Change::Added(new) | Change::Updated { new, .. },
                routine: all_routine,
                change_ids,
            }) = pending.mail.get_mut(number)
        {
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
        let number = pending.post(Mail::Change {
            change: change.clone(),
            routine,
            change_ids,
        });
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
    pub(crate) fn request_replay(&self, as_updates: bool) {
        let mut pending = self.pending.lock();
        // Marked first, so that an overflow in place of this mail clears the mark.
        if !std::mem::replace(&mut pending.replay_pending[usize::from(as_updates)], true) {
            pending.post(Mail::Replay { as_updates });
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
        let (number, mail) = next?;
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
