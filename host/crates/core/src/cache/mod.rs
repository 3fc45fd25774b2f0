//! Objects as bytes, and the ways to follow their changes.
//!
//! An [`Informer`] is one list-and-watch and its [`Store`], shared by everyone who needs it. A
//! [`Cache`] is one controller's named view of some informers, with its own indexes.

mod index;
mod informer;
pub(crate) mod mailbox;
mod object;
mod selector;
mod store;
mod view;

pub(crate) use index::IndexListener;
pub use index::Indexer;
pub use informer::{Informer, Started, Target};
pub use object::{Object, Owner};
pub use selector::{FieldSelector, LabelSelector};
pub use store::{Change, Handler, Problem, Store, Subscription, SyncState};
pub use view::{Cache, Query};

#[cfg(test)]
pub(crate) mod fixtures;
#[cfg(test)]
pub(crate) mod properties;
#[cfg(test)]
mod tests;
