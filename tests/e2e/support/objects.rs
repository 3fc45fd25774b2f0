//! Objects of any kind as JSON, for the administrator.

use davit_cluster::Client;
use http::{Method, Request, header::CONTENT_TYPE};
use serde_json::Value;

use super::{Scenario, eventually};

/// One kind in one namespace. A name may end in a subresource, as in `web/status`.
pub struct Objects {
    client: Client,
    path: String,
}

impl Scenario {
    /// The objects of one kind in the scenario's namespace.
    pub fn objects(&self, api_version: &str, plural: &str) -> Objects {
        let root = if api_version.contains('/') {
            "apis"
        } else {
            "api"
        };
        let path = format!(
            "/{root}/{api_version}/namespaces/{}/{plural}",
            self.namespace
        );
        Objects {
            client: self.cluster.admin(),
            path,
        }
    }
}

impl Objects {
    /// Null if it does not exist.
    pub async fn get(&self, name: &str) -> Value {
        match self.client.get(&format!("{}/{name}", self.path)).await {
            Err(error) if error.code == 404 => Value::Null,
            other => other.unwrap(),
        }
    }

    pub async fn create(&self, object: Value) -> Value {
        self.client
            .json(Method::POST, &self.path, Some(&object))
            .await
            .unwrap()
    }

    pub async fn merge(&self, name: &str, patch: Value) {
        let request = Request::patch(format!("{}/{name}", self.path))
            .header(CONTENT_TYPE, "application/merge-patch+json");
        self.client
            .send(request.body(patch.to_string().into()).unwrap(), None)
            .await
            .unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.client
            .json::<Value>(
                Method::DELETE,
                &format!("{}/{name}", self.path),
                None::<&Value>,
            )
            .await
            .unwrap();
    }

    /// Waits until the object, or null for none, is as wanted.
    pub async fn until(&self, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(
            &format!("{}/{name} to be as wanted", self.path),
            async || {
                let object = self.get(name).await;
                if wanted(&object) {
                    Ok(object)
                } else {
                    Err(object.to_string())
                }
            },
        )
        .await
    }
}
