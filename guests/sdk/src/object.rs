//! Keys, kinds, and the traits that tie Rust types to them.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Resource, ResourceExt,
    core::{
        ApiResource, ClusterResourceScope, NamespaceResourceScope, ObjectMeta, PartialObjectMeta,
    },
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Result, owners};

/// Identifies one piece of work, usually an object.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Key {
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    /// Empty for the singleton.
    pub name: String,
}

impl Key {
    /// The one key of a controller that works on everything at once.
    pub const SINGLETON: Self = Self {
        namespace: String::new(),
        name: String::new(),
    };

    /// The key of a namespaced object.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The key of a cluster-scoped object.
    pub fn cluster(name: impl Into<String>) -> Self {
        Self::new("", name)
    }

    /// Metadata with this namespace and name, to start a new object from.
    pub fn metadata(&self) -> ObjectMeta {
        let namespace = Some(self.namespace.clone()).filter(|namespace| !namespace.is_empty());
        ObjectMeta {
            namespace,
            name: Some(self.name.clone()),
            ..ObjectMeta::default()
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// A kind of object. You need to build one by hand only for untyped objects.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub struct Kind {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) plural: String,
    pub(crate) namespaced: bool,
}

impl Kind {
    /// The kind of a Rust type.
    pub fn of<T: Typed>() -> Self {
        let namespaced = <T::Scope as Scope>::NAMESPACED;
        Self {
            namespaced,
            ..Self::namespaced(&T::api_version(&()), &T::kind(&()), &T::plural(&()))
        }
    }

    /// A namespaced kind. `api_version` is as in a manifest: `v1` or `apps/v1`.
    pub fn namespaced(api_version: &str, kind: &str, plural: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self {
            group: group.into(),
            version: version.into(),
            kind: kind.into(),
            plural: plural.into(),
            namespaced: true,
        }
    }

    /// A kind whose objects have no namespace.
    pub fn cluster_scoped(api_version: &str, kind: &str, plural: &str) -> Self {
        Self {
            namespaced: false,
            ..Self::namespaced(api_version, kind, plural)
        }
    }

    /// Converts the kind to kube's `ApiResource`, which `DynamicObject::new` takes.
    pub fn api_resource(&self) -> ApiResource {
        let Self {
            group,
            version,
            kind,
            plural,
            ..
        } = self.clone();
        ApiResource {
            api_version: self.api_version(),
            group,
            version,
            kind,
            plural,
        }
    }

    pub(crate) fn api_version(&self) -> String {
        kube::core::api_version_from_group_version((&self.group).into(), (&self.version).into())
            .into()
    }
}

/// As kubectl spells it: `configmaps`, `deployments.apps`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group.as_str() {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}

/// The metadata of a `T`. A watch of this type caches only metadata.
pub type Metadata<T> = PartialObjectMeta<T>;

/// Any API object, kube's `DynamicObject` included.
pub trait Object: Resource + Clone + Serialize + DeserializeOwned + 'static {}

impl<T: Resource + Clone + Serialize + DeserializeOwned + 'static> Object for T {}

/// An object whose Rust type determines its kind: the types of k8s-openapi, those derived with
/// kube, and their [`Metadata`].
pub trait Typed: Object + Resource<DynamicType = (), Scope: Scope> {}

impl<T: Object + Resource<DynamicType = (), Scope: Scope>> Typed for T {}

/// The scopes that a [`Typed`] object can have.
pub trait Scope: crate::sealed::Sealed {
    /// Whether objects live in namespaces.
    const NAMESPACED: bool;
}

impl Scope for NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl Scope for ClusterResourceScope {
    const NAMESPACED: bool = false;
}

/// Methods on objects, in addition to those of kube's `ResourceExt`.
pub trait ObjectExt: Resource + Sized {
    /// The object's namespace and name.
    fn key(&self) -> Key {
        let meta = self.meta();
        Key::new(
            meta.namespace.as_deref().unwrap_or_default(),
            meta.name.as_deref().unwrap_or_default(),
        )
    }

    /// The value of one label.
    fn label(&self, name: &str) -> Option<&str> {
        self.labels().get(name).map(String::as_str)
    }

    /// The value of one annotation.
    fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations().get(name).map(String::as_str)
    }

    /// Whether the object was deleted, and remains only because of finalizers or a grace period.
    fn is_deleting(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// The reference to the object's controlling owner.
    fn controller_ref(&self) -> Option<&OwnerReference> {
        self.owner_references()
            .iter()
            .find(|reference| reference.controller == Some(true))
    }

    /// Whether `owner` is the controlling owner. Compares UIDs, so another object of the same name
    /// does not count.
    fn is_controlled_by(&self, owner: &impl Resource) -> bool {
        self.controller_ref()
            .is_some_and(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
    }

    /// Makes `owner` the controlling owner, so that this object is deleted along with `owner`, and
    /// a foreground delete of `owner` waits for this object. Replaces a reference to an earlier
    /// owner of the same kind and name.
    ///
    /// Fails if the object has another controlling owner, or if the garbage collector would not
    /// honour the reference.
    ///
    /// Some clusters allow `blockOwnerDeletion` only to those who may update the owner's
    /// `finalizers`. If a write is refused for that reason, it is repeated without the field.
    fn controlled_by(mut self, owner: &impl Typed) -> Result<Self> {
        owners::set_controller(&mut self, owner)?;
        Ok(self)
    }
}

impl<T: Resource> ObjectExt for T {}
