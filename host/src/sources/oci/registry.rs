//! One conversation with a registry. Credentials and certificates are read anew for each.

use std::path::Path;

use davit_core::text;
use futures::StreamExt;
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    errors::{OciDistributionError, OciErrorCode},
    manifest,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::Deserialize;

use super::{credentials::Credentials, progress::Progress};
use crate::{
    OciOptions,
    sources::{Content, blocking, is_digest},
};

/// The CNCF layout's type, and the one that older tools push.
const WASM_LAYERS: [&str; 2] = ["application/wasm", manifest::WASM_LAYER_MEDIA_TYPE];
/// All but the first are accepted only so that the error can say what is there.
const MANIFESTS: [&str; 4] = [
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
];

pub(super) struct Registry<'a> {
    client: Client,
    credentials: Credentials,
    reference: &'a Reference,
    options: &'a OciOptions,
}

/// A manifest's digest, and the digest and size of its Wasm layer.
pub(super) struct Artifact {
    pub(super) manifest: String,
    pub(super) digest: String,
    pub(super) size: u64,
}

#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: u64,
}

impl<'a> Registry<'a> {
    pub(super) async fn connect(
        reference: &'a Reference,
        options: &'a OciOptions,
    ) -> Result<Self, String> {
        let (host, owned) = (reference.registry().to_owned(), options.clone());
        let prepare = move || {
            (
                client(&owned),
                Credentials::find(owned.docker_config.as_deref(), &host),
            )
        };
        let (client, credentials) = blocking(prepare).await?;
        let this = Self {
            client: client?,
            credentials,
            reference,
            options,
        };
        // Left to the first request, a failure here would be swallowed.
        let signed_in = this
            .client
            .auth(reference, &this.credentials.auth, RegistryOperation::Pull)
            .await;
        signed_in.map_err(|error| this.explain(&error))?;
        Ok(this)
    }

    /// A HEAD request, which registries do not count as a pull.
    pub(super) async fn manifest_digest(&self) -> Result<String, String> {
        let digest = self
            .client
            .fetch_manifest_digest(self.reference, &self.credentials.auth)
            .await;
        digest.map_err(|error| self.explain(&error))
    }

    pub(super) async fn artifact(&self) -> Result<Artifact, String> {
        let pulled = self
            .client
            .pull_manifest_raw(self.reference, &self.credentials.auth, &MANIFESTS)
            .await;
        let (json, manifest) = pulled.map_err(|error| self.explain(&error))?;
        let Layer { digest, size, .. } = wasm_layer(&json)?;
        Ok(Artifact {
            manifest,
            digest,
            size,
        })
    }

    pub(super) async fn download(&self, artifact: &Artifact) -> Result<Content, String> {
        let too_large = format!(
            "its layer has more than the {} bytes in its manifest; push it again",
            artifact.size
        );
        self.stream_blob(
            &artifact.digest,
            Some(artifact.size),
            artifact.size,
            too_large,
        )
        .await
    }

    /// A layer whose manifest is not known.
    pub(super) async fn download_blob(
        &self,
        digest: &str,
        max_bytes: u64,
    ) -> Result<Content, String> {
        let too_large =
            format!("it has more than the {max_bytes} bytes of the componentSize limit");
        self.stream_blob(digest, None, max_bytes, too_large).await
    }

    async fn stream_blob(
        &self,
        digest: &str,
        size: Option<u64>,
        max_bytes: u64,
        too_large: String,
    ) -> Result<Content, String> {
        tracing::info!(reference = %self.reference, revision = digest, bytes = size, "pulling");
        // By digest alone: a descriptor could name other servers to fetch from.
        let blob = self.client.pull_blob_stream(self.reference, digest).await;
        let mut stream = blob.map_err(|error| self.explain(&error))?.stream;
        let mut progress = size
            .filter(|_| self.options.show_progress)
            .map(|size| Progress::new(std::io::stderr(), self.reference.repository(), size));
        let mut wasm = Vec::with_capacity(size.unwrap_or_default() as usize);
        while let Some(chunk) = stream.next().await {
            let chunk =
                chunk.map_err(|error| format!("the download failed: {}", one_line(&error)))?;
            if (wasm.len() + chunk.len()) as u64 > max_bytes {
                return Err(too_large);
            }
            wasm.extend_from_slice(&chunk);
            if let Some(progress) = &mut progress {
                progress.show(wasm.len() as u64);
            }
        }
        let content = blocking(move || Content::of(wasm)).await?;
        if content.digest != digest {
            let sent = &content.digest;
            return Err(format!(
                "the registry sent {sent} for {digest}; push it again"
            ));
        }
        Ok(content)
    }

    fn explain(&self, error: &OciDistributionError) -> String {
        use {OciDistributionError as E, OciErrorCode as Code};
        let (registry, cause) = (self.reference.registry(), one_line(error));
        let code = match error {
            E::RegistryError { envelope, .. } => envelope.errors.first().map(|error| &error.code),
            _ => None,
        };
        match (error, code) {
            (
                E::AuthenticationFailure(_)
                | E::UnauthorizedError { .. }
                | E::ServerError { code: 403, .. },
                _,
            )
            | (_, Some(Code::Denied | Code::Unauthorized)) => {
                format!(
                    "the registry refused access ({cause}); {}",
                    self.credentials.remedy
                )
            }
            (E::ServerError { code: 404, .. }, _)
            | (_, Some(Code::ManifestUnknown | Code::NameUnknown | Code::NotFound)) => {
                "the registry does not have it; check the repository and the tag, or push it".into()
            }
            // The TLS error lies beneath several wrappers that keep only its text.
            (E::RequestError(_), _) if cause.contains("certificate") => {
                format!("{cause}; if a private CA signed it, pass --oci-ca-file")
            }
            (E::RequestError(_), _) if cause.contains("corrupt message") => {
                format!(
                    "{registry} does not speak TLS; to use it unencrypted, pass --oci-plain-http {registry}"
                )
            }
            (E::RequestError(_), _) => format!("cannot reach the registry: {cause}"),
            _ => cause,
        }
    }
}

/// Blocks, since it reads the system's certificates.
fn client(options: &OciOptions) -> Result<Client, String> {
    davit_cluster::crypto_provider();
    let build = |extra_root_certificates| {
        let config = ClientConfig {
            protocol: ClientProtocol::HttpsExcept(options.plain_http.clone()),
            user_agent: concat!("davit/", env!("CARGO_PKG_VERSION")),
            extra_root_certificates,
            ..ClientConfig::default()
        };
        Client::try_from(config).map_err(|error| one_line(&error))
    };
    // First without the private CA: with one, a system that has no certificates makes the client panic.
    let public = build(Vec::new()).map_err(|cause| {
        format!("{cause}; install ca-certificates, or set SSL_CERT_FILE to a CA's certificate")
    })?;
    let Some(path) = &options.ca_file else {
        return Ok(public);
    };
    read_certificates(path)
        .and_then(build)
        .map_err(|problem| format!("cannot use {} (--oci-ca-file): {problem}", path.display()))
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>, String> {
    let convert = |der: CertificateDer<'_>| Certificate {
        encoding: CertificateEncoding::Der,
        data: der.to_vec(),
    };
    let read = CertificateDer::pem_file_iter(path)
        .and_then(|all| all.map(|der| der.map(convert)).collect());
    Some(read.map_err(|error| error.to_string())?)
        .filter(|certificates: &Vec<_>| !certificates.is_empty())
        .ok_or_else(|| "it holds no PEM certificate".into())
}

fn wasm_layer(manifest: &[u8]) -> Result<Layer, String> {
    let Manifest { mut layers } = serde_json::from_slice(manifest)
        .map_err(|error| format!("its manifest cannot be read: {}", one_line(&error)))?;
    layers.retain(|layer| WASM_LAYERS.contains(&&*layer.media_type));
    match <[Layer; 1]>::try_from(layers) {
        Ok([layer]) if is_digest(&layer.digest) => Ok(layer),
        Ok([layer]) => Err(format!(
            "its layer's digest, {}, is not SHA-256",
            text::quoted(&layer.digest)
        )),
        Err(layers) => Err(format!(
            "it has {} layers of type application/wasm, and needs one; push it as FILE.wasm:application/wasm, \
             not as an image or an index",
            layers.len()
        )),
    }
}

/// A registry's own words may be a whole page.
fn one_line(error: &(dyn std::error::Error + 'static)) -> String {
    text::truncate(&text::chain(error), 400)
        .replace(char::is_control, " ")
        .trim()
        .into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_artifact_has_exactly_one_wasm_layer_with_a_plain_digest() {
        let digest = davit_wasm::digest(b"");
        let layer =
            |kind: &str, digest: &str| json!({"mediaType": kind, "digest": digest, "size": 1});
        let (wasm, notes) = (
            layer("application/wasm", &digest),
            layer("text/plain", "other"),
        );
        let find = |manifest: serde_json::Value| {
            wasm_layer(manifest.to_string().as_bytes()).map(|layer| layer.digest)
        };
        assert_eq!(find(json!({"layers": [notes, wasm]})), Ok(digest));
        for (manifest, problem) in [
            (json!({"manifests": []}), "0 layers"),
            (json!({"layers": [wasm, wasm]}), "2 layers"),
            (
                json!({"layers": [layer("application/wasm", "sha256:../a")]}),
                "not SHA-256",
            ),
        ] {
            assert!(find(manifest).unwrap_err().contains(problem), "{problem}");
        }
    }
}
