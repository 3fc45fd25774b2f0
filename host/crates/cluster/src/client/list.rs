//! Lists and watches of a target, read as they arrive.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    Key,
    cache::{Object, Store, Target},
    guest::imports::ApiError,
    memory::CacheAccount,
    task::after,
};
use http::{Request, header};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout_at;

use super::{
    Client,
    call::{Reading, successful},
    collector::Collector,
    resource_path,
    split::{self, ListMeta},
};

const PAGE_SIZE: &str = "500";
/// How many timeouts one answer may take while it keeps arriving.
const LIST_PATIENCE: u32 = 10;

/// A complete list.
pub(crate) struct Listing {
    pub(crate) objects: Vec<Arc<Object>>,
    pub(crate) version: String,
    /// Whether it came in more than one page.
    pub(crate) paged: bool,
    /// Whether some objects are outdated or missing, for lack of memory.
    pub(crate) is_partial: bool,
}

impl Client {
    /// One consistent list of `target`, in the form that its informer caches.
    pub async fn list_live(&self, target: &Target) -> Result<Vec<Arc<Object>>, ApiError> {
        let (client, target) = (self.clone(), target.clone());
        self.on_client_runtime(async move {
            Ok(client
                .list(&target, "", true, &Store::default(), None)
                .await?
                .objects)
        })
        .await
    }

    /// The version that the server has reached. It costs a list of one object's metadata.
    pub(crate) async fn newest_version(&self, target: &Target) -> Result<String, ApiError> {
        // With a label selector, the server might read every object to find one that matches.
        let mut target = target.clone().with_labels(Default::default());
        target.metadata_only = true;
        let meta = self.page(&target, &[("limit", "1")], |_| Ok(())).await?;
        Ok(meta.resource_version)
    }

    /// The present version of each object. It costs a list of their metadata.
    pub(crate) async fn versions(&self, target: &Target) -> Result<HashMap<Key, u64>, ApiError> {
        let (mut target, mut versions) = (target.clone(), HashMap::new());
        target.metadata_only = true;
        self.page(&target, &[], |object| {
            versions.insert(
                object.key().clone(),
                object.resource_version().parse().unwrap_or(0),
            );
            Ok(())
        })
        .await?;
        Ok(versions)
    }

    /// Lists at `version` or later; empty means the newest.
    /// Unchanged objects are shared with `known`.
    pub(crate) async fn list(
        &self,
        target: &Target,
        version: &str,
        in_pages: bool,
        known: &Store,
        memory: Option<&CacheAccount>,
    ) -> Result<Listing, ApiError> {
        let mut limit = if in_pages { PAGE_SIZE } else { "" };
        let (mut token, mut paged) = (String::new(), false);
        let mut list = Collector::new(known, memory);
        loop {
            let position = if token.is_empty() {
                ("resourceVersion", version)
            } else {
                ("continue", &*token)
            };
            // Without this, a version beside a limit asks for exactly that old state.
            let is_relist = token.is_empty() && !matches!(version, "" | "0");
            let matching = (
                "resourceVersionMatch",
                if is_relist { "NotOlderThan" } else { "" },
            );
            match self
                .page(target, &[position, matching, ("limit", limit)], |object| {
                    list.push(object)
                })
                .await
            {
                Ok(meta) if meta.next_page.is_empty() => {
                    return Ok(Listing {
                        objects: list.objects,
                        is_partial: list.is_partial,
                        version: meta.resource_version,
                        paged,
                    });
                }
                Ok(meta) if meta.next_page == token => {
                    return Err(self.garbled(&"its list repeats a page"));
                }
                Ok(meta) => (token, paged) = (meta.next_page, true),
                // The snapshot expired between two pages, and would again.
                Err(error) if error.code == 410 && !token.is_empty() && !limit.is_empty() => {
                    (list, token, limit) = (Collector::new(known, memory), String::new(), "");
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn page(
        &self,
        target: &Target,
        query: &[(&str, &str)],
        mut keep: impl FnMut(Object) -> Result<(), ApiError>,
    ) -> Result<ListMeta, ApiError> {
        let mut body = self.open(target, query, Reading::List).await?;
        let timeout = self.0.options.timeout;
        let whole_limit = timeout.saturating_mul(LIST_PATIENCE);
        let (deadline, mut list) = (after(whole_limit), split::List::default());
        loop {
            let (until, limit) = (after(timeout), timeout).min((deadline, whole_limit));
            let chunk = timeout_at(until, self.next_chunk(&mut body))
                .await
                .map_err(|_| self.timed_out(limit))??;
            let Some(chunk) = chunk else {
                return list.finish().map_err(|error| self.garbled(&error));
            };
            let mut kept = Ok(());
            let mut keep_until_refused = |object| {
                if kept.is_ok() {
                    kept = keep(object);
                }
            };
            list.push(&chunk, |item| {
                parse(target, item).map(&mut keep_until_refused)
            })
            .map_err(|error| self.garbled(&error))?;
            kept?;
        }
    }

    /// Opens a watch, with bookmarks, that the server will end after `lifetime`.
    pub(crate) async fn watch(
        &self,
        target: &Target,
        version: &str,
        lifetime: Duration,
    ) -> Result<Body, ApiError> {
        let seconds = lifetime.as_secs().to_string();
        let query = [
            ("watch", "true"),
            ("resourceVersion", version),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds),
        ];
        self.open(target, &query, Reading::Watch).await
    }

    async fn open(
        &self,
        target: &Target,
        query: &[(&str, &str)],
        reading: Reading,
    ) -> Result<Body, ApiError> {
        let (labels, fields) = (target.labels.to_string(), target.fields.to_string());
        let selectors = [("labelSelector", &*labels), ("fieldSelector", &*fields)];
        let pairs = query
            .iter()
            .chain(&selectors)
            .filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs)
            .finish();
        let path = resource_path(
            &target.resource,
            target.namespace.as_deref().unwrap_or_default(),
            "",
            "",
        );
        let accept = match (target.metadata_only, reading) {
            (false, _) => "application/json",
            (true, Reading::Watch) => {
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
            }
            (true, _) => {
                "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
            }
        };
        let request = Request::get(format!("{path}?{query}"))
            .header(header::ACCEPT, accept)
            .body(Bytes::new());
        let request = request
            .map_err(|error| ApiError::invalid(format!("cannot ask for {target}: {error}")))?;
        successful(self.call(request, None, reading).await?).await
    }

    /// The next part of a streamed body, or `None` at its end. The caller sets the deadline.
    pub(crate) async fn next_chunk(&self, body: &mut Body) -> Result<Option<Bytes>, ApiError> {
        let frame = body
            .frame()
            .await
            .transpose()
            .map_err(|error| self.unreachable(&error))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

/// Reads one object in the form that `target` asks for.
pub(crate) fn parse(target: &Target, json: &[u8]) -> serde_json::Result<Object> {
    #[derive(Deserialize)]
    struct Partial<'a> {
        #[serde(borrow)]
        metadata: &'a RawValue,
    }
    if !target.metadata_only {
        return Object::parse(json, &target.resource, target.managed_fields);
    }
    // The server calls it a PartialObjectMetadata; without that name it gains its real kind.
    let Partial { metadata } = serde_json::from_slice(json)?;
    Object::parse(
        format!(r#"{{"metadata":{metadata}}}"#).as_bytes(),
        &target.resource,
        target.managed_fields,
    )
}
