//! The module `davit_host::protobuf`.

use std::fmt::Debug;

use davit_host::core::ApiError;
use davit_host::kube::api::{DeleteParams, ListParams, WatchParams};
use davit_host::protobuf::k8s_pb::api::core::v1::{Namespace, Pod};
use davit_host::protobuf::k8s_pb::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use davit_host::protobuf::{Api, Event, Kind, List, k8s_pb};
use davit_host::{Error, StartContext};
use futures::stream::BoxStream;

use crate::{implements, send_future};

fn kind_trait() {
    implements!(Pod: Kind);
    implements!(Namespace: Kind);
    fn supertraits(value: impl Kind) -> impl k8s_pb::Metadata<Ty = ObjectMeta> + Default + 'static {
        value
    }
}

fn protobuf_api<K: Kind>(this: &StartContext, namespace: &str) -> Result<Api<K>, Error> {
    StartContext::protobuf_api::<K>(this, namespace)
}

fn api_type() {
    implements!(Api<Pod>: Send, Sync);
    fn get<K: Kind>(this: &Api<K>, name: &str) {
        send_future::<Result<K, ApiError>>(Api::get(this, name));
    }
    fn list<K: Kind>(this: &Api<K>, parameters: &ListParams) {
        send_future::<Result<List<K>, ApiError>>(Api::list(this, parameters));
    }
    fn watch<K: Kind>(this: &Api<K>, parameters: &WatchParams, version: &str) {
        type Events<K> = BoxStream<'static, Result<Event<K>, ApiError>>;
        send_future::<Result<Events<K>, ApiError>>(Api::watch(this, parameters, version));
    }
    fn create<K: Kind>(this: &Api<K>, object: &K) {
        send_future::<Result<K, ApiError>>(Api::create(this, object));
    }
    fn update<K: Kind>(this: &Api<K>, object: &K) {
        send_future::<Result<K, ApiError>>(Api::update(this, object));
    }
    fn delete<K: Kind>(this: &Api<K>, name: &str, parameters: &DeleteParams) {
        send_future::<Result<(), ApiError>>(Api::delete(this, name, parameters));
    }
}

fn list_type() {
    implements!(List<Pod>: Clone, Debug, Send, Sync);
    fn public_fields<K>(value: List<K>) {
        let _: ListMeta = value.metadata;
        let _: Vec<K> = value.items;
    }
}

fn event_type<K>() {
    implements!(Event<Pod>: Clone, Debug, PartialEq, Send, Sync);
    let _: fn(K) -> Event<K> = Event::Added;
    let _: fn(K) -> Event<K> = Event::Modified;
    let _: fn(K) -> Event<K> = Event::Deleted;
    let _: fn(String) -> Event<K> = Event::Bookmark;
}
