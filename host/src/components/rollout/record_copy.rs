//! One host's copy of a rollout record. The host acts on its own edits at once, and stores them
//! when it can.

use super::record::{Edit, Record};

/// While the record cannot be stored, older edits than these survive only in the copy.
const MAX_UNSAVED_EDITS: usize = 64;

#[derive(Default)]
pub(super) struct RecordCopy {
    /// The stored record with the unsaved edits applied.
    current: Record,
    unsaved: Vec<Edit>,
    saving: Saving,
    has_seen_stored: bool,
}

#[derive(Clone, Copy, Default)]
enum Saving {
    #[default]
    Idle,
    /// This many of the unsaved edits are being written.
    InFlight(usize),
    /// The next attempt follows the next read, which paces them.
    Failed,
}

impl RecordCopy {
    pub(super) fn get(&self) -> &Record {
        &self.current
    }

    pub(super) fn has_seen_stored(&self) -> bool {
        self.has_seen_stored
    }

    pub(super) fn has_unsaved_edits(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn has_unsaved_verdict(&self) -> bool {
        self.unsaved.iter().any(Edit::is_verdict)
    }

    pub(super) fn is_saving(&self) -> bool {
        matches!(self.saving, Saving::InFlight(_))
    }

    pub(super) fn edit(&mut self, edit: Edit) {
        self.current.apply(&edit);
        if self.unsaved.len() >= MAX_UNSAVED_EDITS && !self.is_saving() {
            let is_rollback = |edit: &Edit| matches!(edit, Edit::RollBack { .. });
            let least_needed = self.unsaved.iter().position(|edit| !is_rollback(edit));
            self.unsaved.remove(least_needed.unwrap_or(0));
        }
        self.unsaved.push(edit);
    }

    /// Changes the copy alone, until a stored record is read.
    pub(super) fn assume(&mut self, change: impl FnOnce(&mut Record)) {
        change(&mut self.current);
    }

    /// Takes what a read has found. If that is nothing, the copy stays as it is.
    pub(super) fn receive(&mut self, stored: Option<Record>) {
        if matches!(self.saving, Saving::Failed) {
            self.saving = Saving::Idle;
        }
        if let Some(mut stored) = stored {
            self.unsaved.iter().for_each(|edit| stored.apply(edit));
            (self.current, self.has_seen_stored) = (stored, true);
        }
    }

    /// Returns the edits to store now, if there are any.
    pub(super) fn begin_save(&mut self) -> Option<Vec<Edit>> {
        (matches!(self.saving, Saving::Idle) && self.has_unsaved_edits()).then(|| {
            self.saving = Saving::InFlight(self.unsaved.len());
            self.unsaved.clone()
        })
    }

    /// Takes the record that a save has stored, or `None` if the save failed.
    pub(super) fn end_save(&mut self, stored: Option<Record>) {
        let Saving::InFlight(count) = std::mem::take(&mut self.saving) else {
            return;
        };
        if stored.is_some() {
            self.unsaved.drain(..count);
            self.receive(stored);
        } else {
            self.saving = Saving::Failed;
        }
    }

    /// Forgets a save in flight, whose answer will not come.
    pub(super) fn abandon_save(&mut self) {
        self.saving = Saving::Idle;
    }

    /// Drops the edits that the next leader may outdate.
    pub(super) fn end_term(&mut self) {
        self.abandon_save();
        self.unsaved.retain(Edit::is_verdict);
    }
}
