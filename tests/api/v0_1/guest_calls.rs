//! How a guest reads and writes objects with `davit_guest`.

use std::fmt::{Debug, Display};
use std::ops::Deref;
use std::time::Duration;

use davit_guest::jiff::Timestamp;
use davit_guest::{
    Action, Api, Cache, Conditions, Context, Key, Kind, Listing, Object, Page, Patch, Propagation,
    Result, Setup, Typed, Validation,
};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::Resource;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::implements;

fn patch_type<B>() {
    implements!(Patch<u8>: Clone, Copy, Debug, Send, Sync);
    let _: fn(B) -> Patch<B> = Patch::Merge;
    let _: fn(B) -> Patch<B> = Patch::Json;
    let _: fn(B) -> Patch<B> = Patch::Strategic;
    let _: fn(B) -> Patch<B> = Patch::Apply;
}

fn propagation_type() {
    implements!(Propagation: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    let _: Propagation = Propagation::Background;
    let _: Propagation = Propagation::Foreground;
    let _: Propagation = Propagation::Orphan;
}

fn validation_type() {
    implements!(Validation: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    let _: Validation = Validation::Ignore;
    let _: Validation = Validation::Warn;
    let _: Validation = Validation::Strict;
}

fn page_type() {
    implements!(Page<ConfigMap>: Debug, Send, Sync);
    fn public_fields<T>(value: Page<T>) {
        let _: Vec<Result<T>> = value.items;
        let _: String = value.resource_version;
        let _: Option<String> = value.continue_token;
    }
}

fn context_type<'a>() {
    let _: for<'s> fn(&'s Context<'a>) -> &'s str = Context::controller;
    let _: fn(&Context<'a>, &str) -> Result<Vec<u8>> = Context::secret;
    let _: fn(&Context<'a>, &str) -> Result<String> = Context::secret_text;
    let _: fn(&Context<'a>) -> String = Context::cause;
    let _: fn(&Context<'a>) -> Timestamp = Context::now;
    let _: fn(&Context<'a>) -> Duration = Context::time_left;
    let _: fn(&Context<'a>) -> bool = Context::should_stop;
    let _: fn(&Context<'a>, &Kind) -> Result<bool> = Context::serves;
    let _: fn(&Context<'a>, &Key) -> Result<()> = Context::enqueue;
    let _: fn(&Context<'a>, &Key, Duration) -> Result<()> = Context::enqueue_after;
    let _: fn(&Context<'a>, &Key) -> Result<()> = Context::enqueue_rate_limited;
    let _: fn(&Context<'a>, &Key) -> u32 = Context::requeues;
    let _: fn(&Context<'a>, &str, &str, &str) -> Result<()> = Context::guard;
    let _: fn(&Context<'a>, &str, &str) = Context::release_guard;
    fn api<'s, 'a, T: Typed>(this: &'s Context<'a>) -> Api<'s, T> {
        Context::api::<T>(this)
    }
    fn api_of<'s, 'a, T: Object>(this: &'s Context<'a>, kind: Kind) -> Api<'s, T> {
        Context::api_of::<T>(this, kind)
    }
    fn get<'a, T: Typed>(this: &Context<'a>, key: &Key) -> Result<Option<T>> {
        Context::get::<T>(this, key)
    }
    fn cache<'s, 'a, T: Typed>(this: &'s Context<'a>) -> Cache<'s, T> {
        Context::cache::<T>(this)
    }
    fn cache_named<'s, 'a, T: Object>(this: &'s Context<'a>, watch: &str) -> Cache<'s, T> {
        Context::cache_named::<T>(this, watch)
    }
    fn create<'a, T: Typed>(this: &Context<'a>, object: &T) -> Result<T> {
        Context::create::<T>(this, object)
    }
    fn update<'a, T: Typed>(this: &Context<'a>, object: &T) -> Result<T> {
        Context::update::<T>(this, object)
    }
    fn apply<'a, T: Typed>(this: &Context<'a>, manager: &str, object: &T) -> Result<T> {
        Context::apply::<T>(this, manager, object)
    }
    fn delete<'a, T: Typed>(this: &Context<'a>, object: &T) -> Result<()> {
        Context::delete::<T>(this, object)
    }
    fn modify<'a, T: Typed>(
        this: &Context<'a>,
        object: &mut T,
        edit: impl FnOnce(&mut T),
    ) -> Result<bool> {
        Context::modify::<T>(this, object, edit)
    }
    fn modify_status<'a, T: Typed>(
        this: &Context<'a>,
        object: &mut T,
        edit: impl FnOnce(&mut T),
    ) -> Result<bool> {
        Context::modify_status::<T>(this, object, edit)
    }
    fn add_finalizer<'a, T: Typed>(this: &Context<'a>, object: &mut T, name: &str) -> Result<bool> {
        Context::add_finalizer::<T>(this, object, name)
    }
    fn remove_finalizer<'a, T: Typed>(
        this: &Context<'a>,
        object: &mut T,
        name: &str,
    ) -> Result<bool> {
        Context::remove_finalizer::<T>(this, object, name)
    }
    fn with_finalizer<'a, T: Typed>(
        this: &Context<'a>,
        name: &str,
        object: T,
        apply: impl FnOnce(T) -> Result<Action>,
        cleanup: impl FnOnce(&T) -> Result<()>,
    ) -> Result<Action> {
        Context::with_finalizer::<T>(this, name, object, apply, cleanup)
    }
    fn condition<'a>(
        this: &Context<'a>,
        object: &impl Resource,
        type_: &str,
        status: impl Into<Option<bool>>,
        reason: &str,
        message: impl Into<String>,
    ) -> Condition {
        Context::condition(this, object, type_, status, reason, message)
    }
}

fn api_type<'a, T: Object>() {
    implements!(Api<'static, ConfigMap>: Clone);
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::within;
    let _: fn(Api<'a, T>, u32) -> Api<'a, T> = Api::<T>::limit;
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::continue_from;
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::resource_version;
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::exactly_at;
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::not_older_than;
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::uid;
    let _: fn(Api<'a, T>, Propagation) -> Api<'a, T> = Api::<T>::propagation;
    let _: fn(Api<'a, T>, Duration) -> Api<'a, T> = Api::<T>::grace_period;
    let _: fn(Api<'a, T>, &str) -> Api<'a, T> = Api::<T>::field_manager;
    let _: fn(Api<'a, T>) -> Api<'a, T> = Api::<T>::force;
    let _: fn(Api<'a, T>, Validation) -> Api<'a, T> = Api::<T>::field_validation;
    let _: fn(Api<'a, T>) -> Api<'a, T> = Api::<T>::dry_run;
    let _: fn(&Api<'a, T>, &Key) -> Result<()> = Api::<T>::delete;
    let _: fn(&Api<'a, T>) -> Result<()> = Api::<T>::delete_collection;
    let _: fn(&Api<'a, T>, &Key) -> Result<T> = Api::<T>::get;
    let _: fn(&Api<'a, T>) -> Result<Page<T>> = Api::<T>::page;
    let _: fn(&Api<'a, T>, &T) -> Result<T> = Api::<T>::create;
    let _: fn(&Api<'a, T>, &T) -> Result<T> = Api::<T>::update;
    let _: fn(&Api<'a, T>, &str, &T) -> Result<T> = Api::<T>::apply;
    let _: fn(&Api<'a, T>, &mut T, &str) -> Result<bool> = Api::<T>::add_finalizer;
    let _: fn(&Api<'a, T>, &mut T, &str) -> Result<bool> = Api::<T>::remove_finalizer;
    fn subresource<'a, T, S>(this: Api<'a, T>, name: &str) -> Api<'a, S> {
        Api::<T>::subresource::<S>(this, name)
    }
    fn labels<'a, T>(this: Api<'a, T>, selector: impl Display) -> Api<'a, T> {
        Api::<T>::labels(this, selector)
    }
    fn fields<'a, T>(this: Api<'a, T>, selector: impl Display) -> Api<'a, T> {
        Api::<T>::fields(this, selector)
    }
    fn post<'a, T, R: DeserializeOwned>(this: &Api<'a, T>, key: &Key, body: &T) -> Result<R>
    where
        T: Serialize,
    {
        Api::<T>::post::<R>(this, key, body)
    }
    fn list<'a, T: Object>(this: Api<'a, T>) -> impl Iterator<Item = Result<T>> + use<'a, T> {
        Api::<T>::list(this)
    }
    fn patch<'a, T: Object>(
        this: &Api<'a, T>,
        key: &Key,
        patch: Patch<impl Serialize>,
    ) -> Result<T> {
        Api::<T>::patch(this, key, patch)
    }
    fn modify<'a, T: Object>(
        this: &Api<'a, T>,
        object: &mut T,
        edit: impl FnOnce(&mut T),
    ) -> Result<bool> {
        Api::<T>::modify(this, object, edit)
    }
    fn modify_status<'a, T: Object>(
        this: &Api<'a, T>,
        object: &mut T,
        edit: impl FnOnce(&mut T),
    ) -> Result<bool> {
        Api::<T>::modify_status(this, object, edit)
    }
    fn with_finalizer<'a, T: Object>(
        this: &Api<'a, T>,
        name: &str,
        object: T,
        apply: impl FnOnce(T) -> Result<Action>,
        cleanup: impl FnOnce(&T) -> Result<()>,
    ) -> Result<Action> {
        Api::<T>::with_finalizer(this, name, object, apply, cleanup)
    }
}

fn cache_type<'a, T: Object>() {
    let _: fn(Cache<'a, T>, &str) -> Cache<'a, T> = Cache::<T>::within;
    let _: fn(&Cache<'a, T>, &Key) -> Result<Option<T>> = Cache::<T>::get;
    let _: fn(&Cache<'a, T>) -> Result<Listing<'a, T>> = Cache::<T>::list;
    fn labels<'a, T: Object>(this: Cache<'a, T>, selector: impl Display) -> Cache<'a, T> {
        Cache::<T>::labels(this, selector)
    }
    fn index<'a, T: Object>(this: Cache<'a, T>, index: &str, value: impl Display) -> Cache<'a, T> {
        Cache::<T>::index(this, index, value)
    }
}

fn listing_type() {
    fn skip_invalid<'a, T: Object>(this: Listing<'a, T>) -> impl Iterator<Item = T> {
        Listing::<T>::skip_invalid(this)
    }
}

fn conditions_type() {
    implements!(Conditions: Clone, Debug, Default, DeserializeOwned, PartialEq, Serialize, Send);
    implements!(Conditions: Sync, Deref<Target = [Condition]>, JsonSchema);
    let _: fn(Vec<Condition>) -> Conditions = Conditions;
    let _: fn(&mut Conditions, Condition) = Conditions::set;
    let _: fn(&mut Conditions, &str) = Conditions::remove;
    let _: for<'s> fn(&'s Conditions, &str) -> Option<&'s Condition> = Conditions::find;
    let _: fn(&Conditions, &str) -> bool = Conditions::is_true;
}

fn setup_type<'a>() {
    let _: fn(&Setup<'a>) -> String = Setup::component;
    let _: fn(&Setup<'a>) -> String = Setup::revision;
    let _: fn(&Setup<'a>) -> String = Setup::host_namespace;
    fn config<'a, T: DeserializeOwned>(this: &Setup<'a>) -> Result<T> {
        Setup::config::<T>(this)
    }
}
