//! A CRD that a component carries.

use kube::CustomResourceExt;
use serde::Serialize;
use serde_json::Value;

use crate::json;

/// A CustomResourceDefinition, generated from types that derive kube's `CustomResource`.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
#[must_use]
pub struct Crd(Value);

impl Crd {
    /// The CRD of `T`, which is the storage version.
    pub fn of<T: CustomResourceExt>() -> Self {
        Self(json::tree(&T::crd()).expect("a CRD is JSON"))
    }

    /// Also serves the version `T`. Unless the versions have the same fields, add a
    /// [`Conversion`](crate::Conversion) too.
    pub fn version<T: CustomResourceExt>(mut self) -> Self {
        let mut version = Self::of::<T>().0["spec"]["versions"][0].take();
        version["storage"] = false.into();
        if let Value::Array(versions) = &mut self.0["spec"]["versions"] {
            versions.push(version);
        }
        self
    }
}
