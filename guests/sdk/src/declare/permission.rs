//! What a guest may ask of the API server.

use serde::Serialize;

use crate::{Kind, Typed};

/// What a call does, by RBAC's name for it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verb {
    /// A read from the API server. Cached reads need a watch instead.
    Get,
    /// A list from the API server.
    List,
    /// A create, or a post to a subresource. An apply needs it too.
    Create,
    /// A replacement.
    Update,
    /// Any patch. The helpers that modify an object need this verb.
    Patch,
    /// A delete of one object.
    Delete,
    /// A delete of all that match.
    DeleteCollection,
    /// Binding a role that has permissions which the host lacks. Like the verbs below, it is not a
    /// call: the API server checks it during a write.
    Bind,
    /// Writing a role that has permissions which the host lacks.
    Escalate,
    /// Approving certificate requests for a signer.
    Approve,
    /// Using a policy, such as one of OpenShift's security context constraints.
    Use,
}

/// One rule, as in RBAC.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[must_use]
pub struct Permission {
    pub(crate) group: String,
    pub(crate) resource: String,
    pub(crate) subresource: String,
    pub(crate) verbs: Vec<Verb>,
    pub(crate) names: Vec<String>,
    pub(crate) namespaces: Vec<String>,
}

impl Permission {
    /// Allows these verbs on all objects of type `T`.
    pub fn on<T: Typed>(verbs: impl Into<Vec<Verb>>) -> Self {
        let kind = Kind::of::<T>();
        Self::new(&kind.group, &kind.plural, verbs)
    }

    /// Allows these verbs on a resource, by its group and plural name. `*` stands for all.
    pub fn new(group: &str, resource: &str, verbs: impl Into<Vec<Verb>>) -> Self {
        let (subresource, names, namespaces) = Default::default();
        Self {
            group: group.into(),
            resource: resource.into(),
            subresource,
            verbs: verbs.into(),
            names,
            namespaces,
        }
    }

    /// Applies the rule to this subresource instead of the object.
    pub fn subresource(self, name: &str) -> Self {
        Self {
            subresource: name.into(),
            ..self
        }
    }

    /// Only objects of this name. Call again to allow more names.
    pub fn named(mut self, name: &str) -> Self {
        self.names.push(name.into());
        self
    }

    /// Only in this namespace. Call again to allow more namespaces.
    pub fn within(mut self, namespace: &str) -> Self {
        self.namespaces.push(namespace.into());
        self
    }
}
