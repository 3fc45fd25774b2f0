//! A client that speaks protobuf, which the API server encodes faster than JSON. It serves only
//! built-in kinds that way.
//!
//! The types are those of [`k8s_pb`]. They drop the fields that a newer server has added, so an
//! update can clear such fields.

mod wire;

use std::{any::TypeId, marker::PhantomData, sync::Arc};

use bytes::{Bytes, BytesMut};
use davit_core::{
    ResourceType,
    gate::{Interruption, Permit},
    guest::imports::ApiError,
};
use futures::{StreamExt, stream::BoxStream};
use http::{HeaderValue, Method, Request, header};
pub use k8s_pb;
use k8s_pb::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use kube::{
    api::{DeleteParams, ListParams, WatchParams},
    client::Body,
};
use prost::Message;

use super::{Client, call::Reading, resource_path, typed::permit_for};

/// A built-in kind, such as [`k8s_pb::api::core::v1::Pod`].
pub trait Kind:
    k8s_pb::Metadata<Ty = ObjectMeta, Scope: 'static> + Message + Default + 'static
{
}

impl<K: k8s_pb::Metadata<Ty = ObjectMeta, Scope: 'static> + Message + Default + 'static> Kind
    for K
{
}

/// One page of a list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct List<K> {
    /// The version to watch from, and the token of the next page.
    pub metadata: ListMeta,
    /// In the server's order.
    pub items: Vec<K>,
}

/// What a watch reports.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<K> {
    /// The object has been created, or has begun to match the selectors.
    Added(K),
    /// Its new state.
    Modified(K),
    /// Its last state.
    Deleted(K),
    /// Nothing has happened up to this version.
    Bookmark(String),
}

/// The objects of one kind. Its calls have the throttle, metrics, retries and deadlines of the host's.
pub struct Api<K> {
    client: Client,
    permit: Arc<dyn Fn() -> Result<Permit, Interruption> + Send + Sync>,
    namespace: String,
    kind: PhantomData<K>,
}

impl Client {
    /// `permit` is as for [`Self::kube`]. An empty `namespace` lists and watches all.
    pub fn protobuf<K: Kind>(
        &self,
        namespace: &str,
        permit: impl Fn() -> Result<Permit, Interruption> + Send + Sync + 'static,
    ) -> Api<K> {
        Api {
            client: self.clone(),
            permit: Arc::new(permit),
            namespace: namespace.into(),
            kind: PhantomData,
        }
    }
}

impl<K: Kind> Api<K> {
    /// One object.
    pub async fn get(&self, name: &str) -> Result<K, ApiError> {
        self.answer(request(Method::GET, self.path_of(name)?, Vec::new())?)
            .await
    }

    /// One page of at most 64 MiB. Set a limit for more, and pass the page's token on.
    pub async fn list(&self, parameters: &ListParams) -> Result<List<K>, ApiError> {
        let request = self.collection().list(parameters).map_err(invalid)?;
        let list: wire::List = self.answer(request).await?;
        let items = list
            .items
            .into_iter()
            .map(K::decode)
            .collect::<Result<_, _>>();
        Ok(List {
            metadata: list.metadata.unwrap_or_default(),
            items: items.map_err(|error| self.client.garbled(&error))?,
        })
    }

    /// The changes after `version`, until the server ends the watch. An error ends it too; its code
    /// is 410 if the version has expired.
    pub async fn watch(
        &self,
        parameters: &WatchParams,
        version: &str,
    ) -> Result<BoxStream<'static, Result<Event<K>, ApiError>>, ApiError> {
        let request = self
            .collection()
            .watch(parameters, version)
            .map_err(invalid)?;
        let start = (
            self.client.clone(),
            self.send(request, Reading::Watch).await?,
            BytesMut::new(),
        );
        let events =
            futures::stream::try_unfold(start, |(client, mut body, mut buffer)| async move {
                loop {
                    if let Some(frame) = wire::take_frame(&mut buffer)? {
                        let event =
                            wire::event(frame).map_err(|error| client.garbled(&error))??;
                        return Ok(Some((event, (client, body, buffer))));
                    }
                    let silence = client.options().watch_idle_timeout;
                    let chunk = tokio::time::timeout(silence, client.next_chunk(&mut body)).await;
                    match chunk.map_err(|_| client.timed_out(silence))?? {
                        Some(chunk) => buffer.extend_from_slice(&chunk),
                        None if buffer.is_empty() => return Ok(None),
                        None => return Err(client.garbled(&"its watch ends within an event")),
                    }
                }
            });
        Ok(events.boxed())
    }

    /// Returns the object as it was stored.
    pub async fn create(&self, object: &K) -> Result<K, ApiError> {
        self.answer(request(Method::POST, self.path(""), wire::encode(object))?)
            .await
    }

    /// Replaces the object. That fails with 409 if it has a version, and the stored one is another.
    pub async fn update(&self, object: &K) -> Result<K, ApiError> {
        let name = object
            .metadata()
            .and_then(|metadata| metadata.name.as_deref());
        let path = self.path_of(name.unwrap_or_default())?;
        self.answer(request(Method::PUT, path, wire::encode(object))?)
            .await
    }

    /// Begins the deletion, which finalizers may delay.
    pub async fn delete(&self, name: &str, parameters: &DeleteParams) -> Result<(), ApiError> {
        let options = serde_json::to_vec(parameters).map_err(invalid)?;
        let mut request = request(Method::DELETE, self.path_of(name)?, options)?;
        request.headers_mut().insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        );
        self.send(request, Reading::Whole).await.map(drop)
    }

    fn path(&self, name: &str) -> String {
        let mut resource = ResourceType::namespaced(K::API_VERSION, K::KIND, K::URL_PATH_SEGMENT);
        resource.namespaced = Self::is_namespaced();
        resource_path(&resource, &self.namespace, name, "")
    }

    /// A path without a name would be that of the collection, and one without a namespace is never found.
    fn path_of(&self, name: &str) -> Result<String, ApiError> {
        if matches!(name, "" | "." | "..") {
            return Err(ApiError::invalid(format!(
                "{name:?} is not the name of a {}",
                K::KIND
            )));
        }
        if Self::is_namespaced() && self.namespace.is_empty() {
            return Err(ApiError::invalid(format!(
                "a call on one {} needs a client for its namespace",
                K::KIND
            )));
        }
        Ok(self.path(name))
    }

    fn is_namespaced() -> bool {
        TypeId::of::<K::Scope>() == TypeId::of::<k8s_pb::NamespaceResourceScope>()
    }

    fn collection(&self) -> kube::core::Request {
        kube::core::Request::new(self.path(""))
    }

    async fn answer<T: Message + Default>(&self, request: Request<Vec<u8>>) -> Result<T, ApiError> {
        let body = self
            .send(request, Reading::Whole)
            .await?
            .collect_bytes()
            .await;
        let body = body.map_err(|error| self.client.unreachable(&error))?;
        wire::decode(&body).map_err(|error| self.client.garbled(&error))
    }

    async fn send(
        &self,
        mut request: Request<Vec<u8>>,
        reading: Reading,
    ) -> Result<Body, ApiError> {
        let permit = permit_for(request.method(), &*self.permit)?;
        request
            .headers_mut()
            .insert(header::ACCEPT, wire::MEDIA_TYPE);
        let (head, body) = self
            .client
            .call(request.map(Bytes::from), permit, reading)
            .await?
            .into_parts();
        match head.status.is_success() {
            true => Ok(body),
            false => Err(wire::error(
                head.status.as_u16(),
                body.collect_bytes().await.unwrap_or_default(),
            )),
        }
    }
}

fn request(method: Method, path: String, body: Vec<u8>) -> Result<Request<Vec<u8>>, ApiError> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::CONTENT_TYPE, wire::MEDIA_TYPE);
    request.body(body).map_err(invalid)
}

fn invalid(error: impl ToString) -> ApiError {
    ApiError::invalid(error.to_string())
}
