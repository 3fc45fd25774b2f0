//! Changes on their way to code that may be slow: filters and indexers.
//!
//! The informer never waits for it. Changes to one object merge (oldest old, newest new), and past
//! a bound they are dropped in favour of one look at the whole cache.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Change, Handler};
use crate::Key;

pub(crate) const CAPACITY: usize = 100_000;

pub(crate) enum Mail {
    Change {
        change: Change,
        routine: bool,
        merged: bool,
    },
    /// Look at every cached object, as an addition or as a repeated update.
    Replay {
        as_updates: bool,
    },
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

/// The key is part of it because some aggregated APIs give no UID.
type Identity = (Key, Box<str>);

fn identity(change: &Change) -> Identity {
    (change.object().key().clone(), change.object().uid().into())
}

#[derive(Default)]
struct Pending {
    mail: BTreeMap<u64, Mail>,
    /// The mail that later updates of an object merge into.
    open: HashMap<Identity, u64>,
    replay_pending: bool,
    posted: u64,
}

impl Pending {
    fn post(&mut self, mut mail: Mail) -> u64 {
        if self.mail.len() >= CAPACITY {
            *self = Self { posted: self.posted, ..Self::default() };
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
        // A deletion stays apart from what came before it, whose old state may map to other keys.
        if let Change::Updated { new: newest, .. } = change
            && let Some(number) = pending.open.get(&identity)
            && let Some(Mail::Change {
                change: Change::Added(new) | Change::Updated { new, .. },
                routine: all_routine,
                merged,
            }) = pending.mail.get_mut(number)
        {
            *new = newest.clone();
            *all_routine &= routine;
            *merged = true;
            return;
        }
        let number = pending.post(Mail::Change { change: change.clone(), routine, merged: false });
        pending.open.insert(identity, number);
        self.arrived.notify_one();
    }
}

impl Mailbox {
    pub(crate) fn request_replay(&self, as_updates: bool) {
        let mut pending = self.pending.lock();
        if !pending.replay_pending {
            pending.post(Mail::Replay { as_updates });
            pending.replay_pending = true;
            self.arrived.notify_one();
        }
    }

    /// Waits for the next mail. Calling this says that the one before it has been dealt with.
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
        self.handled.send_replace(next.as_ref().map_or(pending.posted, |(number, _)| number - 1));
        let (number, mail) = next?;
        match &mail {
            Mail::Change { change, .. } => {
                let identity = identity(change);
                if pending.open.get(&identity) == Some(&number) {
                    pending.open.remove(&identity);
                }
            }
            Mail::Replay { .. } => pending.replay_pending = false,
            Mail::Overflow => {}
        }
        Some(mail)
    }

    /// Waits until all mail posted before this call has been dealt with.
    pub(crate) async fn caught_up(&self) {
        let posted = self.pending.lock().posted;
        // Cannot fail: `self` holds the sender.
        let _ = self.handled.subscribe().wait_for(|handled| *handled >= posted).await;
    }
}
