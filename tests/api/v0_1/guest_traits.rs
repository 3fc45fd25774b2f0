//! The traits, generic implementations and macro of `davit_guest`, and the trait of the test kit.
//!
//! The SDK's traits are sealed or implemented for every fitting type, so users only call them.

use std::{
    fmt::{Debug, Display},
    ops::Deref,
};

use davit_guest::{
    Component, Context, Error, Key, Listing, Object, ObjectExt, Result, ResultExt, Scope, Setup,
    Typed,
};
use davit_testkit::Attempt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Resource,
    core::{ClusterResourceScope, NamespaceResourceScope},
};
use serde::{Serialize, de::DeserializeOwned};

davit_guest::export!(setup);

fn setup(_: &Setup) -> Result<Component> {
    Ok(Component::new())
}

fn resource_as_object(
    value: impl Resource + Clone + Serialize + DeserializeOwned + 'static,
) -> impl Object {
    value
}

fn object_as_resource(
    value: impl Object,
) -> impl Resource + Clone + Serialize + DeserializeOwned + 'static {
    value
}

fn object_as_typed(value: impl Object + Resource<DynamicType = (), Scope: Scope>) -> impl Typed {
    value
}

fn typed_as_object(value: impl Typed) -> impl Object + Resource<DynamicType = (), Scope: Scope> {
    value
}

const _: bool = <NamespaceResourceScope as Scope>::NAMESPACED;
const _: bool = <ClusterResourceScope as Scope>::NAMESPACED;

fn object_ext<T: Resource>(object: T, any_owner: &impl Resource, typed_owner: &impl Typed) {
    let _: fn(&T) -> Key = ObjectExt::key;
    let _: for<'s> fn(&'s T, &str) -> Option<&'s str> = ObjectExt::label;
    let _: for<'s> fn(&'s T, &str) -> Option<&'s str> = ObjectExt::annotation;
    let _: fn(&T) -> bool = ObjectExt::is_deleting;
    let _: fn(&T) -> Option<&OwnerReference> = ObjectExt::controller_ref;
    let _: bool = ObjectExt::is_controlled_by(&object, any_owner);
    let _: Result<T> = ObjectExt::controlled_by(object, typed_owner);
}

fn result_ext<T, E: Into<Error>>(result: Result<T, E>, doing: impl Display) {
    let _: Result<T> = ResultExt::<T>::context(result, doing);
    let _: fn(Result<T, E>) -> Result<T> = ResultExt::terminal;
    let _: fn(Result<T, E>) -> Result<Option<T>> = ResultExt::optional;
    let _: fn(Result<T, E>) -> Result<T> = ResultExt::requeue_if_stale;
}

fn any_error_as_guest_error(error: impl Into<Box<dyn std::error::Error>>) -> Error {
    Error::from(error)
}

fn context_as_setup<'a>(cx: Context<'a>) -> impl Deref<Target = Setup<'a>> {
    cx
}

fn listing_as_iterator<T: Object>(listing: Listing<'_, T>) -> impl Iterator<Item = Result<T>> {
    listing
}

struct Custom;

impl Attempt for Custom {
    type Output = u8;

    fn outcome(self) -> Result<u8, String> {
        Ok(0)
    }
}

fn attempts<T, E: Debug>() {
    let _: fn(bool) -> Result<(), String> = Attempt::outcome;
    let _: fn(Option<T>) -> Result<T, String> = Attempt::outcome;
    let _: fn(Result<T, E>) -> Result<T, String> = Attempt::outcome;
}

const _: std::time::Duration = davit_testkit::PATIENCE;
