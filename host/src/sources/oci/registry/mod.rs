//! Reads and writes manifests and blobs of one repository, by the OCI distribution protocol.
//!
//! A [`Registry`] lasts for one poll, so credentials and certificates are read anew for each. Every
//! body has a size limit, and content is checked against its digest. The caller sets the deadline.

mod auth;
mod error;
mod transport;
mod upload;

use bytes::Bytes;
use oci_spec::distribution::Reference;
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, ETAG, HeaderMap, HeaderValue},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

pub(super) use self::error::{RegistryError, one_line};
use self::{
    auth::Challenge,
    error::describe,
    transport::{Transport, address, cause_of, read_body},
};
use super::credentials::Credentials;
use crate::{
    OciOptions,
    sources::{Content, blocking},
};

/// The distribution specification expects clients to accept manifests of this size.
const MAX_MANIFEST_BYTES: usize = 4 << 20;
const DIGEST_HEADER: &str = "docker-content-digest";
/// All but the first are accepted only so that an error can say what is there.
const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";

pub(super) struct Registry<'a> {
    reference: &'a Reference,
    transport: Transport,
    credentials: Credentials,
    challenge: Option<Challenge>,
    /// The login headers with which a request has succeeded.
    accepted: Option<HeaderMap>,
    /// What a token must allow.
    actions: &'static str,
}

struct Call {
    method: Method,
    url: Url,
    /// With its media type.
    body: Option<(&'static str, Bytes)>,
}

pub(super) struct Manifest {
    /// What [`Registry::manifest_version`] returns for as long as the tag does not move.
    pub(super) version: Option<String>,
    /// The manifest, or why it is refused.
    pub(super) json: Result<Vec<u8>, String>,
}

impl<'a> Registry<'a> {
    /// Without `credentials`, those of Docker's file are used.
    pub(super) async fn connect(
        reference: &'a Reference,
        options: &OciOptions,
        credentials: Option<Credentials>,
    ) -> Result<Self, RegistryError> {
        let (owned, options) = (reference.clone(), options.clone());
        let read_files = move || {
            (
                Transport::new(owned.resolve_registry(), &options),
                credentials
                    .unwrap_or_else(|| Credentials::find(options.docker_config.as_deref(), &owned)),
            )
        };
        let (transport, credentials) = blocking(read_files).await?;
        let mut this = Self {
            reference,
            transport: transport?,
            credentials,
            challenge: None,
            accepted: None,
            actions: "pull",
        };
        // Some registries challenge only here, and answer 404 elsewhere to hide a repository.
        let transport = &this.transport;
        let response = transport
            .send(&Method::GET, &transport.base, HeaderMap::new(), None)
            .await?;
        this.challenge = this.challenge_in(&response);
        Ok(this)
    }

    /// A HEAD request, which registries do not count as a pull. Returns the manifest's digest or
    /// entity tag, or `None` if the registry gives neither.
    pub(super) async fn manifest_version(
        &mut self,
        tag_or_digest: &str,
    ) -> Result<Option<String>, RegistryError> {
        match self.request(Method::HEAD, "manifests", tag_or_digest).await {
            Ok(response) => Ok(version_in(response.headers())),
            Err(RegistryError::Unsupported) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn manifest(
        &mut self,
        tag_or_digest: &str,
    ) -> Result<Manifest, RegistryError> {
        let response = self
            .request(Method::GET, "manifests", tag_or_digest)
            .await?;
        let version = version_in(response.headers());
        let announced = header_text(response.headers(), DIGEST_HEADER);
        let Some(json) = read_body(response, MAX_MANIFEST_BYTES).await? else {
            let json = Err("its manifest has more than 4 MiB".to_owned());
            return Ok(Manifest { version, json });
        };
        // A tag cannot hold a colon.
        let asked = Some(tag_or_digest).filter(|name| name.contains(':'));
        let mut digests = asked.into_iter().chain(announced.as_deref());
        if let Some(digest) = digests.find(|digest| !has_digest(&json, digest)) {
            return Err(RegistryError::Other(format!(
                "the registry sent a manifest that does not have the digest {}",
                one_line(digest)
            )));
        }
        Ok(Manifest {
            version: version.or_else(|| Some(davit_wasm::digest(&json))),
            json: Ok(json),
        })
    }

    /// The first page of the index of the manifests that refer to `digest`.
    pub(super) async fn referrers(&mut self, digest: &str) -> Result<Vec<u8>, RegistryError> {
        let response = self.request(Method::GET, "referrers", digest).await?;
        Ok(read_body(response, MAX_MANIFEST_BYTES)
            .await?
            .unwrap_or_default())
    }

    /// The blob with this SHA-256 digest, or `None` if the blob has more than `max_bytes`.
    /// `on_progress` is told how many bytes have arrived.
    pub(super) async fn blob(
        &mut self,
        digest: &str,
        max_bytes: u64,
        mut on_progress: impl FnMut(u64),
    ) -> Result<Option<Content>, RegistryError> {
        // By digest alone: a descriptor could name other servers to fetch from.
        let mut response = self.request(Method::GET, "blobs", digest).await?;
        let failed = |error| format!("the download failed: {}", cause_of(error));
        let expected_bytes = response.content_length().unwrap_or_default();
        if expected_bytes > max_bytes {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(expected_bytes as usize);
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if (bytes.len() + chunk.len()) as u64 > max_bytes {
                return Ok(None);
            }
            bytes.extend_from_slice(&chunk);
            on_progress(bytes.len() as u64);
        }
        let content = blocking(move || Content::of(bytes)).await?;
        if content.digest != digest {
            let sent = &content.digest;
            return Err(format!("the registry sent {sent} for {digest}; push it again").into());
        }
        Ok(Some(content))
    }

    fn url(&self, kind: &str, name: &str) -> Url {
        let mut url = self.transport.base.clone();
        url.set_path(&format!(
            "/v2/{}/{kind}/{name}",
            self.reference.repository()
        ));
        url
    }

    async fn request(
        &mut self,
        method: Method,
        kind: &str,
        name: &str,
    ) -> Result<Response, RegistryError> {
        self.call(&Call {
            method,
            url: self.url(kind, name),
            body: None,
        })
        .await
    }

    /// As the kubelet does, tries each matching login until one works.
    async fn call(&mut self, call: &Call) -> Result<Response, RegistryError> {
        if let Some(headers) = self.accepted.clone() {
            let response = self.send(call, headers.clone()).await?;
            // A token may have expired, or only this request may need a login.
            if response.status() != StatusCode::UNAUTHORIZED || *response.url() != call.url {
                return self.require_success(&call.url, &headers, response).await;
            }
            self.challenge = self.challenge_in(&response).or(self.challenge.take());
        }
        let mut first_refusal = None;
        for position in 0..self.credentials.logins.len() {
            match self.call_as(position, call).await {
                Err(refusal @ (RegistryError::Denied { .. } | RegistryError::NotFound)) => {
                    first_refusal.get_or_insert(refusal);
                }
                result => return result,
            }
        }
        Err(first_refusal.unwrap_or(RegistryError::NotFound))
    }

    /// `position` is that of a login.
    async fn call_as(&mut self, position: usize, call: &Call) -> Result<Response, RegistryError> {
        let mut headers = self.log_in(position).await?;
        let mut response = self.send(call, headers.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(challenge) = self.challenge_in(&response)
            && self.challenge.as_ref() != Some(&challenge)
        {
            self.challenge = Some(challenge);
            headers = self.log_in(position).await?;
            response = self.send(call, headers.clone()).await?;
        }
        let response = self.require_success(&call.url, &headers, response).await?;
        self.accepted = Some(headers);
        Ok(response)
    }

    /// A credential helper runs only once the registry has asked for a login.
    async fn log_in(&mut self, position: usize) -> Result<HeaderMap, RegistryError> {
        if self.challenge.is_some() {
            self.credentials.run_helper(position).await;
        }
        self.authorize(&self.credentials.logins[position]).await
    }

    async fn send(&self, call: &Call, mut headers: HeaderMap) -> Result<Response, String> {
        if call.url.path().rsplit('/').nth(1) == Some("manifests") {
            headers.insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
        }
        // An upload may go to another server, which must not get the login.
        if call.url.origin() != self.transport.base.origin() {
            headers.remove(AUTHORIZATION);
        }
        let (media_type, body) = call.body.clone().unzip();
        headers.extend(
            media_type.map(|media_type| (CONTENT_TYPE, HeaderValue::from_static(media_type))),
        );
        self.transport
            .send(&call.method, &call.url, headers, body)
            .await
    }

    async fn require_success(
        &self,
        asked: &Url,
        sent: &HeaderMap,
        response: Response,
    ) -> Result<Response, RegistryError> {
        let status = response.status();
        Err(match status {
            _ if status.is_success() => return Ok(response),
            StatusCode::NOT_FOUND => RegistryError::NotFound,
            StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED => {
                RegistryError::Unsupported
            }
            // A blob store's error page repeats the signature of the URL, so it is never quoted.
            _ if response.url() != asked => RegistryError::Other(format!(
                "the registry redirected to {}, which answered {status}",
                address(response.url())
            )),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => self.denied(response, sent).await,
            _ => {
                let answer = describe(response, &self.credentials.logins, sent).await;
                RegistryError::Other(format!("the registry answered {answer}"))
            }
        })
    }

    async fn denied(&self, response: Response, sent: &HeaderMap) -> RegistryError {
        RegistryError::Denied {
            cause: describe(response, &self.credentials.logins, sent).await,
            remedy: self.credentials.remedy.clone(),
        }
    }
}

fn header_text(headers: &HeaderMap, name: &str) -> Option<String> {
    let text = headers.get(name)?.to_str().ok()?;
    (!text.is_empty()).then(|| text.to_owned())
}

fn version_in(headers: &HeaderMap) -> Option<String> {
    header_text(headers, DIGEST_HEADER).or_else(|| header_text(headers, ETAG.as_str()))
}

fn has_digest(bytes: &[u8], digest: &str) -> bool {
    let (hash, expected) = match digest.split_once(':') {
        Some(("sha256", hex)) => (Sha256::digest(bytes).to_vec(), hex),
        Some(("sha384", hex)) => (Sha384::digest(bytes).to_vec(), hex),
        Some(("sha512", hex)) => (Sha512::digest(bytes).to_vec(), hex),
        _ => return false,
    };
    let actual: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
    actual.eq_ignore_ascii_case(expected)
}
