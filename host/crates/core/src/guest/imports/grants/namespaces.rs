//! Sets of namespaces.

use std::{collections::BTreeSet, fmt};

/// All namespaces, or some, which may be none.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Namespaces {
    /// Every namespace, and what is in none.
    All,
    /// These alone.
    Only(BTreeSet<String>),
}

impl Namespaces {
    pub(super) const NONE: Self = Self::Only(BTreeSet::new());

    /// From a list as people write it, in which nothing stands for all.
    pub fn listed(names: &[String]) -> Self {
        if names.is_empty() {
            Self::All
        } else {
            Self::Only(names.iter().cloned().collect())
        }
    }

    /// Whether `namespace` is among them. The empty name is in [`All`](Self::All) alone.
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
