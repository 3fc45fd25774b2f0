//! Choosing keys for a change by one's own rules.

use async_trait::async_trait;

use crate::{
    BoxError, Key,
    cache::{Change, Object},
};

/// Maps a change to the keys to queue. It runs on a task of its own, so it may be slow; changes to
/// one object then merge. If it fails or panics, every known key is queued.
#[async_trait]
pub trait Filter: Send + Sync {
    /// The keys for `change`; none to ignore it.
    async fn keys(&self, change: &Change) -> Result<Vec<Key>, BoxError>;

    /// Where the changes that wait for this filter are counted.
    #[doc(hidden)]
    fn mailbox_account(&self) -> crate::memory::MailboxAccount {
        Default::default()
    }
}

type Test = Box<dyn Fn(&Object) -> bool + Send + Sync>;
type PairTest = Box<dyn Fn(&Object, &Object) -> bool + Send + Sync>;
type Parent = Box<dyn Fn(&Object) -> Key + Send + Sync>;

/// A filter made of predicates. A change without one is ignored, and the key is by default the
/// object's own.
#[derive(Default)]
#[must_use]
pub struct FilterFuncs {
    add: Option<Test>,
    update: Option<PairTest>,
    delete: Option<Test>,
    parent: Option<Parent>,
}

impl FilterFuncs {
    /// Passes every change of an object that `test` accepts, before or after the change.
    pub fn simple(test: impl Fn(&Object) -> bool + Clone + Send + Sync + 'static) -> Self {
        Self::default()
            .on_add(test.clone())
            .on_delete(test.clone())
            .on_update(move |old, new| test(old) || test(new))
    }

    /// Passes every change of an object with one of these names, in any namespace.
    pub fn by_names<S: Into<String>>(names: impl IntoIterator<Item = S>) -> Self {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        Self::simple(move |object| names.iter().any(|name| name == object.key().name()))
    }

    /// Decides on additions.
    pub fn on_add(self, test: impl Fn(&Object) -> bool + Send + Sync + 'static) -> Self {
        Self {
            add: Some(Box::new(test)),
            ..self
        }
    }

    /// Decides on updates, given the old state and the new.
    pub fn on_update(
        self,
        test: impl Fn(&Object, &Object) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self {
            update: Some(Box::new(test)),
            ..self
        }
    }

    /// Decides on deletions, given the last known state.
    pub fn on_delete(self, test: impl Fn(&Object) -> bool + Send + Sync + 'static) -> Self {
        Self {
            delete: Some(Box::new(test)),
            ..self
        }
    }

    /// Chooses the key, from the object's newest state.
    pub fn parent(self, parent: impl Fn(&Object) -> Key + Send + Sync + 'static) -> Self {
        Self {
            parent: Some(Box::new(parent)),
            ..self
        }
    }

    /// Makes the key the singleton.
    pub fn singleton(self) -> Self {
        self.parent(|_| Key::singleton())
    }
}

#[async_trait]
impl Filter for FilterFuncs {
    async fn keys(&self, change: &Change) -> Result<Vec<Key>, BoxError> {
        let passes = match change {
            Change::Added(object) => self.add.as_ref().is_some_and(|test| test(object)),
            Change::Updated { old, new } => self.update.as_ref().is_some_and(|test| test(old, new)),
            Change::Deleted(object) => self.delete.as_ref().is_some_and(|test| test(object)),
        };
        let key = || {
            self.parent.as_ref().map_or_else(
                || change.object().key().clone(),
                |parent| parent(change.object()),
            )
        };
        Ok(Vec::from_iter(passes.then(key)))
    }
}
