//! Sets of namespaces.

use std::{collections::BTreeSet, fmt};

/// All namespaces, or some, which may be none.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Namespaces {
    /// Every namespace, and cluster-scoped objects too.
    All,
    /// Only these namespaces.
    Only(BTreeSet<String>),
}

impl Namespaces {
    pub(super) const NONE: Self = Self::Only(BTreeSet::new());

    /// The namespaces of a configured list. An empty list means all.
    pub fn listed(names: &[String]) -> Self {
        if names.is_empty() {
            Self::All
        } else {
            Self::Only(names.iter().cloned().collect())
        }
    }

    /// Whether `namespace` is in the set. Only [`All`](Self::All) contains the empty name.
    pub fn contains(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(namespace),
        }
    }

    pub(super) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::All, either) | (either, Self::All) => either,
            (Self::Only(ours), Self::Only(theirs)) => Self::Only(&ours & &theirs),
        }
    }

    pub(super) fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Only(ours), Self::Only(theirs)) => Self::Only(&ours | &theirs),
            _ => Self::All,
        }
    }
}

impl fmt::Display for Namespaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all namespaces"),
            Self::Only(names) => f.write_str(
                &names
                    .iter()
                    .map(String::as_str)
                    .collect::<Vec<_>>()
                    .join(", "),
            ),
        }
    }
}
