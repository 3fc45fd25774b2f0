//! HTTP to a registry, and to the token servers and blob stores that the registry names.
//!
//! Redirects are followed here, so that each step obeys two rules. An `Authorization` header goes
//! only to the origin that it was made for. A request leaves TLS only if the operator allowed that.

use std::path::Path;

use bytes::Bytes;
use davit_cluster::external_tls_config;
use davit_core::text;
use reqwest::{
    Client, Method, Response, Url,
    header::{AUTHORIZATION, CONTENT_LENGTH, HeaderMap, LOCATION},
    redirect,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::error::one_line;
use crate::OciOptions;

const MAX_REDIRECTS: usize = 10;

pub(super) struct Transport {
    client: Client,
    /// The registry's `/v2/`.
    pub(super) base: Url,
    plain_http: Vec<String>,
}

impl Transport {
    /// Blocks, since it reads certificates.
    pub(super) fn new(registry: &str, options: &OciOptions) -> Result<Self, String> {
        let is_plain = options.plain_http.iter().any(|named| named == registry);
        let scheme = if is_plain { "http" } else { "https" };
        let base = Url::parse(&format!("{scheme}://{registry}/v2/"))
            .map_err(|error| format!("{registry} is not a registry's address: {error}"))?;
        let tls = match &options.ca_file {
            Some(path) => read_certificates(path)
                .and_then(external_tls_config)
                .map_err(|why| format!("cannot use {} (--oci-ca-file): {why}", path.display()))?,
            None => external_tls_config(Vec::new()).map_err(|error| {
                format!("{error}; install ca-certificates, or pass --oci-ca-file")
            })?,
        };
        let client = Client::builder()
            .tls_backend_preconfigured(tls)
            .user_agent(concat!("davit/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .build()
            .map_err(|error| one_line(&text::chain(&error)))?;
        Ok(Self {
            client,
            base,
            plain_http: options.plain_http.clone(),
        })
    }

    /// Returns the first response that is not a redirect, whatever its status.
    pub(super) async fn send(
        &self,
        method: &Method,
        url: &Url,
        mut headers: HeaderMap,
        body: Option<Bytes>,
    ) -> Result<Response, String> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(body) = &body {
                request = request
                    .header(CONTENT_LENGTH, body.len())
                    .body(body.clone());
            }
            let response = request.headers(headers.clone()).send().await;
            let response = response.map_err(|error| self.explain(&url, error))?;
            let location = response.headers().get(LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes()));
            let next = next
                .ok()
                .filter(|next| matches!(next.scheme(), "http" | "https"))
                .ok_or_else(|| format!("{} redirects to an invalid URL", address(&url)))?;
            self.check_step(&url, &next)?;
            if next.origin() != url.origin() {
                // A form holds an identity token.
                if *method == Method::POST && body.as_ref().is_some_and(|body| !body.is_empty()) {
                    return Err(format!(
                        "{} redirects a login to {}, which is not followed",
                        address(&url),
                        address(&next)
                    ));
                }
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        Err(format!(
            "the registry redirects more than {MAX_REDIRECTS} times"
        ))
    }

    /// Refuses to leave TLS, unless the operator allowed that.
    pub(super) fn check_step(&self, from: &Url, to: &Url) -> Result<(), String> {
        if from.scheme() == "https" && !self.is_secure_or_named(to) {
            let (from, to) = (address(from), address(to));
            return Err(format!(
                "{from} redirects to {to} without TLS; to allow that, pass --oci-plain-http {to}"
            ));
        }
        Ok(())
    }

    /// Whether a password may be sent to `url`. Naming a registry in `--oci-plain-http` also covers
    /// a token server on another port of the same host.
    pub(super) fn may_receive_password(&self, url: &Url) -> bool {
        self.is_secure_or_named(url)
            || (self.base.scheme() == "http" && self.base.host() == url.host())
    }

    fn is_secure_or_named(&self, url: &Url) -> bool {
        let is_named = |named: &String| {
            Url::parse(&format!("http://{named}")).is_ok_and(|named| named.origin() == url.origin())
        };
        url.scheme() == "https" || self.plain_http.iter().any(is_named)
    }

    fn explain(&self, url: &Url, error: reqwest::Error) -> String {
        let (cause, server) = (cause_of(error), address(url));
        let is_registry = url.origin() == self.base.origin();
        // The TLS error lies beneath several wrappers that keep only its text.
        if cause.contains("certificate") {
            format!("{server}: {cause}; if a private CA signed it, pass --oci-ca-file")
        } else if !is_registry {
            format!("cannot reach {server}, which the registry refers to: {cause}")
        } else if cause.contains("corrupt message") {
            let registry = url.authority();
            format!(
                "{registry} does not speak TLS; to use it unencrypted, pass --oci-plain-http {registry}"
            )
        } else {
            format!("cannot reach the registry: {cause}")
        }
    }
}

/// `HOST:PORT`. Messages show no more of a URL, since a signature may be in its path or its query.
pub(super) fn address(url: &Url) -> String {
    let port = url.port_or_known_default().unwrap_or_default();
    format!("{}:{port}", url.host_str().unwrap_or_default())
}

pub(super) fn cause_of(error: reqwest::Error) -> String {
    one_line(&text::chain(&error.without_url()))
}

/// The whole body, or `None` if the body has more than `max_bytes`.
pub(super) async fn read_body(
    response: Response,
    max_bytes: usize,
) -> Result<Option<Vec<u8>>, String> {
    let body = read_start(response, max_bytes + 1).await?;
    Ok((body.len() <= max_bytes).then_some(body))
}

/// Stops reading after `max_bytes`.
pub(super) async fn read_start(
    mut response: Response,
    max_bytes: usize,
) -> Result<Vec<u8>, String> {
    let broke_off = |error| format!("the registry's answer broke off: {}", cause_of(error));
    let mut body = Vec::new();
    while body.len() < max_bytes
        && let Some(chunk) = response.chunk().await.map_err(broke_off)?
    {
        body.extend_from_slice(&chunk[..chunk.len().min(max_bytes - body.len())]);
    }
    Ok(body)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| error.to_string())?;
    if certificates.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(certificates)
}
