//! One object that the host keeps for itself, with calls that RBAC can limit to its name.

use std::{fmt, time::Duration};

use davit_cluster::{Client, resource_path};
use davit_core::{Key, ResourceType, guest::imports::ApiError};
use http::{Method, Request, header::CONTENT_TYPE};
use serde_json::{Value, json};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Object {
    client: Client,
    resource: ResourceType,
    key: Key,
}

/// Whether a host has created this object.
pub(crate) fn is_ours(object: &Value) -> bool {
    object["metadata"]["labels"][MANAGED_BY] == "davit"
}

impl Object {
    pub(crate) fn new(client: Client, resource: ResourceType, namespace: &str, name: &str) -> Self {
        Self {
            client,
            resource,
            key: Key::new(namespace, name),
        }
    }

    pub(crate) async fn get(&self) -> Result<Option<Value>, ApiError> {
        match self.call(Method::GET, "", None).await {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Uses server-side apply, because RBAC can limit an apply to one name, but not a POST.
    pub(crate) async fn create(&self, content: Value) -> Result<Value, ApiError> {
        self.call(
            Method::PATCH,
            "?fieldManager=davit",
            Some(&self.complete(content)),
        )
        .await
    }

    /// Fails with a conflict if the object has changed since `object` was read.
    pub(crate) async fn replace(&self, object: &Value) -> Result<Value, ApiError> {
        self.call(Method::PUT, "?fieldManager=davit", Some(object))
            .await
    }

    /// Asks whether the API server would accept `content`.
    pub(crate) async fn try_out(&self, content: Value) -> Result<(), ApiError> {
        let query = "?fieldManager=davit&force=true&dryRun=All";
        self.call(Method::PATCH, query, Some(&self.complete(content)))
            .await
            .map(drop)
    }

    /// Deletes the object, unless it has changed since `object` was read.
    pub(crate) async fn delete(&self, object: &Value) -> Result<(), ApiError> {
        let options =
            json!({"preconditions": {"resourceVersion": object["metadata"]["resourceVersion"]}});
        self.call(Method::DELETE, "", Some(&options))
            .await
            .map(drop)
    }

    fn complete(&self, mut content: Value) -> Value {
        content["apiVersion"] = self.resource.api_version().into();
        content["kind"] = self.resource.kind.as_str().into();
        content["metadata"]["name"] = self.key.name().into();
        content["metadata"]["labels"][MANAGED_BY] = "davit".into();
        content
    }

    async fn call(
        &self,
        method: Method,
        query: &str,
        body: Option<&Value>,
    ) -> Result<Value, ApiError> {
        let invalid = |error: &dyn std::error::Error| ApiError::invalid(error.to_string());
        let media_type = if method == Method::PATCH {
            "application/apply-patch+yaml"
        } else {
            "application/json"
        };
        let path = resource_path(&self.resource, self.key.namespace(), self.key.name(), "");
        let request = Request::builder()
            .method(method)
            .uri(path + query)
            .header(CONTENT_TYPE, media_type);
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into());
        let sent = tokio::time::timeout(
            TIMEOUT,
            self.client
                .send(request.map_err(|error| invalid(&error))?, None),
        );
        let late = |_| {
            ApiError::host(
                ApiError::UNREACHABLE,
                format!("no answer within {TIMEOUT:?}"),
            )
        };
        let answer = sent.await.map_err(late)?.map_err(|mut error| {
            if error.code == 403 && error.message.contains(" cannot ") {
                error.message += "; apply the output of `host rbac`";
            }
            error
        });
        serde_json::from_slice(&answer?).map_err(|error| invalid(&error))
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.resource.kind, self.key)
    }
}
