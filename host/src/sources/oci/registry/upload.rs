//! Writes blobs and manifests.

use bytes::Bytes;
use reqwest::{Method, header::LOCATION};

use super::{Call, Registry, RegistryError};

impl Registry<'_> {
    /// Asks token servers for the right to push too.
    pub(in crate::sources::oci) fn for_pushing(self) -> Self {
        Self {
            actions: "pull,push",
            ..self
        }
    }

    pub(in crate::sources::oci) async fn put_blob(
        &mut self,
        blob: Bytes,
    ) -> Result<(), RegistryError> {
        let digest = davit_wasm::digest(&blob);
        if self.request(Method::HEAD, "blobs", &digest).await.is_ok() {
            return Ok(());
        }
        let begin = Call {
            method: Method::POST,
            url: self.url("blobs", "uploads/"),
            body: Some(("application/octet-stream", Bytes::new())),
        };
        let begun = self.call(&begin).await?;
        let location = begun
            .headers()
            .get(LOCATION)
            .and_then(|location| begun.url().join(location.to_str().ok()?).ok());
        let mut url =
            location.ok_or_else(|| "the registry did not say where to upload".to_owned())?;
        self.transport.check_step(begun.url(), &url)?;
        url.query_pairs_mut().append_pair("digest", &digest);
        self.call(&Call {
            method: Method::PUT,
            url,
            body: Some(("application/octet-stream", blob)),
        })
        .await
        .map(drop)
    }

    pub(in crate::sources::oci) async fn put_manifest(
        &mut self,
        tag: &str,
        media_type: &'static str,
        manifest: Bytes,
    ) -> Result<(), RegistryError> {
        let call = Call {
            method: Method::PUT,
            url: self.url("manifests", tag),
            body: Some((media_type, manifest)),
        };
        self.call(&call).await.map(drop)
    }
}
