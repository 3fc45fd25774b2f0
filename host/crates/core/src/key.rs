//! The identity of one piece of work.

use std::{fmt, sync::Arc};

use crate::resource::MAX_OBJECT_NAME_BYTES;

/// A namespace and a name. The namespace is empty for a cluster-scoped object, and both are empty
/// for the singleton.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key {
    namespace: Arc<str>,
    name: Arc<str>,
}

impl Key {
    /// The key of `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// As [`Self::new`], for text that is not trusted: each part has a limit in bytes.
    #[doc(hidden)]
    pub fn checked(namespace: &str, name: &str) -> Result<Self, String> {
        match [(namespace, 253), (name, MAX_OBJECT_NAME_BYTES)]
            .into_iter()
            .find(|(part, most)| part.len() > *most || part.contains(char::is_control))
        {
            Some((part, most)) => Err(format!(
                "{} in a key has more than {most} bytes, or a control character",
                crate::text::quoted(part)
            )),
            None => Ok(Self::new(namespace, name)),
        }
    }

    /// Reads a key as it is displayed.
    #[doc(hidden)]
    pub fn from_text(text: &str) -> Result<Self, String> {
        match text.trim() {
            "" => Err("write a key as NAMESPACE/NAME, NAME or (singleton)".into()),
            "(singleton)" => Ok(Self::singleton()),
            text => {
                let (namespace, name) = text.split_once('/').unwrap_or(("", text));
                Self::checked(namespace, name)
            }
        }
    }

    /// The only key of a controller that syncs everything in one go.
    pub fn singleton() -> Self {
        Self::default()
    }

    /// Uses the memory of `other` for the parts that are equal.
    pub(crate) fn share_text(&mut self, other: &Self) {
        for (own, other) in [
            (&mut self.namespace, &other.namespace),
            (&mut self.name, &other.name),
        ] {
            if own == other {
                own.clone_from(other);
            }
        }
    }

    /// The namespace, or the empty string.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The name, or the empty string.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.namespace(), self.name()) {
            ("", "") => f.write_str("(singleton)"),
            ("", name) => f.write_str(name),
            (namespace, name) => write!(f, "{namespace}/{name}"),
        }
    }
}
