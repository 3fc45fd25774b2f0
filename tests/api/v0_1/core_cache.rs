//! `davit_host::core::cache`, and the types at the root of `core`.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use davit_host::InvalidInput;
use davit_host::core::cache::{
    Cache, Change, FieldSelector, Handler, Indexer, Informer, LabelSelector, Object, Owner,
    Problem, Query, Started, Store, Subscription, SyncState, Target,
};
use davit_host::core::gate::Interruption;
use davit_host::core::{ApiError, BoxError, CheckError, Key, ResourceType};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::{implements, send_future};

fn key_type() {
    implements!(Key: Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Send, Sync);
    implements!(Key: Display);
    let _: fn(&str, &str) -> Key = Key::new;
    let _: fn() -> Key = Key::singleton;
    let _: fn(&Key) -> &str = Key::namespace;
    let _: fn(&Key) -> &str = Key::name;
}

fn resource_type_type() {
    implements!(ResourceType: Clone, Debug, DeserializeOwned, Eq, Hash, JsonSchema, PartialEq);
    implements!(ResourceType: Send, Sync, Display);
    let _: fn(&str, &str, &str) -> ResourceType = ResourceType::namespaced;
    let _: fn(&str, &str, &str) -> ResourceType = ResourceType::cluster_scoped;
    let _: fn(&ResourceType) -> String = ResourceType::api_version;
    fn public_fields(value: ResourceType) {
        let _: String = value.group;
        let _: String = value.version;
        let _: String = value.kind;
        let _: String = value.plural;
        let _: bool = value.namespaced;
    }
    fn literal(
        group: String,
        version: String,
        kind: String,
        plural: String,
        namespaced: bool,
    ) -> ResourceType {
        ResourceType {
            group,
            version,
            kind,
            plural,
            namespaced,
        }
    }
}

fn api_error_type() {
    implements!(ApiError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    implements!(ApiError: From<Interruption>);
    const _: &str = ApiError::NOT_GRANTED;
    const _: &str = ApiError::INVALID_ARGUMENT;
    const _: &str = ApiError::LIMIT_EXCEEDED;
    const _: &str = ApiError::INTERRUPTED;
    const _: &str = ApiError::UNREACHABLE;
    const _: &str = ApiError::UNAVAILABLE;
    const _: &str = ApiError::WATCHDOG_REFUSED;
    let _: fn(u16, Bytes) -> ApiError = ApiError::from_response;
    let _: fn(&ApiError) -> bool = ApiError::is_not_found;
    let _: fn(&ApiError) -> bool = ApiError::outcome_is_unknown;
    fn public_fields(value: ApiError) {
        let _: u16 = value.code;
        let _: String = value.reason;
        let _: String = value.message;
        let _: Option<Bytes> = value.status;
    }
    fn host(reason: &str, message: impl Into<String>) -> ApiError {
        ApiError::host(reason, message)
    }
    fn invalid(message: impl Into<String>) -> ApiError {
        ApiError::invalid(message)
    }
    fn limit(message: impl Into<String>) -> ApiError {
        ApiError::limit(message)
    }
}

fn check_error_type() {
    implements!(CheckError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: fn(String) -> CheckError = CheckError::Duplicate;
    let _: fn(String) -> CheckError = CheckError::InvalidName;
}

fn target_type() {
    implements!(Target: Clone, Debug, Eq, Hash, PartialEq, Send, Sync, Display);
    let _: fn(ResourceType) -> Target = Target::new;
    let _: fn(Target, LabelSelector) -> Target = Target::with_labels;
    let _: fn(&Target, &str) -> bool = Target::covers_namespace;
    fn public_fields(value: Target) {
        let _: ResourceType = value.resource;
        let _: Option<String> = value.namespace;
        let _: LabelSelector = value.labels;
        let _: FieldSelector = value.fields;
        let _: bool = value.metadata_only;
        let _: bool = value.managed_fields;
    }
    fn in_namespace(this: Target, namespace: impl Into<String>) -> Target {
        Target::in_namespace(this, namespace)
    }
}

fn informer_type() {
    implements!(Informer: Send, Sync);
    let _: fn(&Informer) -> &Target = Informer::target;
    let _: fn(&Informer) -> &Arc<Store> = Informer::store;
    let _: fn(&Informer) -> bool = Informer::is_running;
    let _: fn(&Informer) -> Started = Informer::start;
    fn new<F>(
        target: Target,
        runtime: Handle,
        feed: impl Fn(Arc<Store>) -> F + Send + Sync + 'static,
    ) -> Arc<Informer>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Informer::new::<F>(target, runtime, feed)
    }
}

fn started_type() {
    implements!(Started: Send, Sync);
}

fn object_type() {
    implements!(Object: Debug, Send, Sync);
    let _: fn(&[u8], &ResourceType, bool) -> serde_json::Result<Object> = Object::parse;
    let _: fn(&Object) -> &Key = Object::key;
    let _: fn(&Object) -> &str = Object::uid;
    let _: fn(&Object) -> &str = Object::resource_version;
    let _: fn(&Object) -> Option<i64> = Object::generation;
    let _: for<'s> fn(&'s Object, &str) -> Option<&'s str> = Object::label;
    let _: fn(&Object) -> Option<&Owner> = Object::owner;
    let _: fn(&Object) -> bool = Object::is_finalized;
    let _: fn(&Object) -> &[u8] = Object::json;
    fn decode<T: DeserializeOwned>(this: &Object) -> Result<T, BoxError> {
        Object::decode::<T>(this)
    }
}

fn owner_type() {
    implements!(Owner: Debug, Eq, PartialEq, Send, Sync);
    fn public_fields(value: Owner) {
        let _: String = value.group;
        let _: String = value.kind;
        let _: String = value.name;
    }
}

fn label_selector_type() {
    implements!(LabelSelector: Clone, Debug, Default, Eq, Hash, PartialEq, Send, Sync);
    implements!(LabelSelector: FromStr<Err = InvalidInput>, Display);
    let _: fn(&LabelSelector) -> bool = LabelSelector::is_empty;
    let _: fn(&LabelSelector, &Object) -> bool = LabelSelector::matches;
}

fn field_selector_type() {
    implements!(FieldSelector: Clone, Debug, Default, Eq, Hash, PartialEq, Send, Sync);
    implements!(FieldSelector: FromStr<Err = InvalidInput>, Display);
    let _: fn(&FieldSelector) -> bool = FieldSelector::is_empty;
    let _: fn(FieldSelector, &str) -> FieldSelector = FieldSelector::and_name;
    let _: fn(&FieldSelector) -> Option<&str> = FieldSelector::only_name;
}

fn change_type() {
    implements!(Change: Clone, Debug, Send, Sync);
    let _: fn(Arc<Object>) -> Change = Change::Added;
    let _: fn(Arc<Object>) -> Change = Change::Deleted;
    let _: fn(&Change) -> &Arc<Object> = Change::object;
    fn variants(value: Change) {
        match value {
            Change::Added(_) => {}
            Change::Updated { old, new } => {
                let _: Arc<Object> = old;
                let _: Arc<Object> = new;
            }
            Change::Deleted(_) => {}
        }
    }
    fn states(this: &Change) -> impl Iterator<Item = &Arc<Object>> {
        Change::states(this)
    }
}

fn problem_type() {
    implements!(Problem: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    let _: Problem = Problem::NotServed;
    let _: fn(String) -> Problem = Problem::Failing;
}

fn sync_state_type() {
    implements!(SyncState: Clone, Debug, Default, Eq, PartialEq, Send, Sync);
    fn public_fields(value: SyncState) {
        let _: bool = value.synced;
        let _: Option<Problem> = value.problem;
    }
}

fn store_type() {
    implements!(Store: Default, Send, Sync);
    let _: fn(&Store, &Key) -> Option<Arc<Object>> = Store::get;
    let _: fn(&Store) -> usize = Store::len;
    let _: fn(&Store) -> bool = Store::is_empty;
    let _: fn(&Store, Option<&str>) -> Vec<Arc<Object>> = Store::list;
    let _: fn(&Arc<Store>, Arc<dyn Handler>) -> Subscription = Store::subscribe;
    let _: fn(&Store) -> SyncState = Store::state;
    let _: fn(&Store) -> Option<Instant> = Store::last_contact;
    let _: fn(&Store, Vec<Arc<Object>>, &str) = Store::replace;
    let _: fn(&Store, Object) = Store::apply;
    let _: fn(&Store, Object) = Store::remove;
    async fn wait_until(this: &Store, condition: impl Fn(&Store) -> bool) {
        Store::wait_until(this, condition).await
    }
    fn wait_until_is_send(this: &Store, condition: impl Fn(&Store) -> bool + Send + Sync) {
        send_future::<()>(Store::wait_until(this, condition));
    }
}

fn subscription_type() {
    implements!(Subscription: Send, Sync);
}

fn query_type() {
    implements!(Query: Clone, Debug, Default, Eq, Hash, PartialEq, Send, Sync);
    fn public_fields(value: Query) {
        let _: Option<String> = value.namespace;
        let _: LabelSelector = value.labels;
        let _: Option<(String, String)> = value.index;
    }
}

fn cache_type() {
    implements!(Cache: Clone, Send, Sync, From<Arc<Informer>>);
    let _: fn(&str, Vec<Arc<Informer>>) -> Cache = Cache::new;
    let _: fn(Cache) -> Cache = Cache::optional;
    let _: fn(&Cache) -> &str = Cache::name;
    let _: fn(&Cache) -> &[Arc<Informer>] = Cache::informers;
    let _: fn(&Cache) -> bool = Cache::is_synced;
    let _: fn(&Cache, &Key) -> Option<Arc<Object>> = Cache::get;
    fn with_index(this: Cache, name: &str, indexer: impl Indexer + 'static) -> Cache {
        Cache::with_index(this, name, indexer)
    }
    fn synced(this: &Cache) {
        send_future::<()>(Cache::synced(this));
    }
    fn list(this: &Cache, query: &Query) {
        send_future::<Result<Vec<Arc<Object>>, ApiError>>(Cache::list(this, query));
    }
}
