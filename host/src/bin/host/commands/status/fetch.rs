//! One GET of `/status` or `/recordings`, with a deadline and a bounded body.

use std::{fs::File, io::Read, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use axum::{
    body::{Body, to_bytes},
    http::{HeaderValue, Request, StatusCode, Uri, header},
};
use bytes::Bytes;
use davit_core::text;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use kube::client::ConfigExt;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::TlsFlags;

const STATUS_PATH: &str = "/status";
const MAX_BODY_BYTES: usize = 32 << 20;
const MAX_FILE_BYTES: u64 = 4 << 20;

pub(super) struct Endpoint {
    /// Used only to build the TLS connector, which kube makes easy.
    config: kube::Config,
    authorization: Option<HeaderValue>,
    path: &'static str,
}

impl Endpoint {
    pub(super) fn new(address: &str, tls: &TlsFlags) -> anyhow::Result<Self> {
        let mut config = kube::Config::new(status_url(address, *tls != TlsFlags::default())?);
        // With an empty list, kube does not read the system's certificates, which may not exist.
        let verifies = is_tls(&config.cluster_url) && !tls.insecure_skip_tls_verify;
        config.root_cert = match &tls.certificate_authority {
            Some(file) => Some(certificates(file)?),
            None => (!verifies).then(Vec::new),
        };
        config.accept_invalid_certs = tls.insecure_skip_tls_verify;
        config.tls_server_name = tls.tls_server_name.clone();
        Ok(Self {
            path: STATUS_PATH,
            config,
            authorization: tls.token_file.as_deref().map(bearer).transpose()?,
        })
    }

    /// The same listener at another path.
    pub(super) fn at(mut self, path: &'static str) -> anyhow::Result<Self> {
        let url = self.config.cluster_url.to_string();
        self.config.cluster_url = format!("{}{path}", url.trim_end_matches(self.path)).parse()?;
        Ok(Self { path, ..self })
    }

    /// `query` is the URL's query, or empty.
    pub(super) async fn get(&self, query: &str, timeout: Duration) -> anyhow::Result<Bytes> {
        let url = &self.config.cluster_url;
        let (code, body) = tokio::time::timeout(timeout, self.exchange(query))
            .await
            .map_err(|_| {
                anyhow!(
                    "{url} did not answer within {timeout:?}; check the address, or raise --timeout"
                )
            })??;
        let said = || format!("{code} ({})", excerpt(&String::from_utf8_lossy(&body)));
        match code {
            StatusCode::OK => Ok(body),
            StatusCode::UNAUTHORIZED => bail!(
                "{url} refused: {}; give a valid token with --token-file",
                said()
            ),
            StatusCode::FORBIDDEN if self.authorization.is_some() => {
                bail!(
                    "{url} refused: {}; the token's user needs `get` on the non-resource URL {}",
                    said(),
                    self.path
                )
            }
            StatusCode::NOT_FOUND if self.path != STATUS_PATH => {
                bail!(
                    "{url} has nothing: {}; a host records only with --record-dir",
                    said()
                )
            }
            StatusCode::BAD_REQUEST if !query.is_empty() => bail!("{url} refused: {}", said()),
            StatusCode::FORBIDDEN => bail!("{url} refused: {}", said()),
            _ if code.is_server_error() => bail!("{url} failed: {}", said()),
            _ => bail!(self.not_davit(&code.to_string())),
        }
    }

    async fn exchange(&self, query: &str) -> anyhow::Result<(StatusCode, Bytes)> {
        let url = &self.config.cluster_url;
        davit_cluster::crypto_provider();
        let connector = self
            .config
            .rustls_https_connector()
            .context("cannot set up TLS")?;
        let separator = if query.is_empty() { "" } else { "?" };
        let mut request = Request::get(format!("{url}{separator}{query}")).body(Body::empty())?;
        request.headers_mut().extend(
            self.authorization
                .clone()
                .map(|value| (header::AUTHORIZATION, value)),
        );
        let client = Client::builder(TokioExecutor::new()).build(connector);
        let (head, body) = client
            .request(request)
            .await
            .map_err(|error| self.unreachable(&error))?
            .into_parts();
        let body = to_bytes(Body::new(body), MAX_BODY_BYTES)
            .await
            .map_err(|error| {
                anyhow!(
                    "cannot read the answer of {url}, which may have up to {} MiB: {error}",
                    MAX_BODY_BYTES >> 20
                )
            })?;
        Ok((head.status, body))
    }

    fn unreachable(&self, error: &hyper_util::client::legacy::Error) -> anyhow::Error {
        let url = &self.config.cluster_url;
        let cause = std::error::Error::source(error).map_or_else(|| error.to_string(), text::chain);
        let advice = if cause.contains("certificate") {
            "name its issuer with --certificate-authority, or pass --insecure-skip-tls-verify"
        } else if cause.contains("tcp connect") || cause.contains("dns") {
            "give the host's --metrics-bind-address; for a pod, use kubectl port-forward"
        } else if is_tls(url) {
            "a host without --metrics-secure is reached with http://"
        } else {
            "a host with --metrics-secure is reached with https://"
        };
        anyhow!("cannot reach {url}: {}; {advice}", text::printable(&cause))
    }

    pub(super) fn not_davit(&self, answer: &str) -> String {
        let url = &self.config.cluster_url;
        format!(
            "{url} is not a Davit host's status: the answer is {answer}; \
             give the host's --metrics-bind-address"
        )
    }
}

/// The start of a server's answer, made safe to print in a message.
pub(super) fn excerpt(answer: &str) -> String {
    text::printable(text::truncate(answer.trim(), 200)).into_owned()
}

fn is_tls(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

fn status_url(address: &str, wants_tls: bool) -> anyhow::Result<Uri> {
    let (scheme, rest) = address
        .split_once("://")
        .unwrap_or((if wants_tls { "https" } else { "http" }, address));
    let host = if rest.starts_with(':') {
        "127.0.0.1"
    } else {
        ""
    };
    let base = rest.trim_end_matches('/');
    let url = format!(
        "{scheme}://{host}{}/status",
        base.strip_suffix("/status").unwrap_or(base)
    )
    .parse::<Uri>()
    .ok();
    // Without this check, a port that is not a number would become the scheme's default port.
    let is_plain = |url: &Uri| {
        let port = url
            .port_u16()
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
        let is_host =
            |host: &str| !host.is_empty() && !host.bytes().all(|byte| byte.is_ascii_digit());
        url.authority().is_some_and(|authority| {
            is_host(authority.host()) && authority.as_str() == format!("{}{port}", authority.host())
        })
    };
    let url = url.filter(|url| {
        matches!(scheme, "http" | "https") && is_plain(url) && !rest.contains(['?', '#'])
    });
    let url = url.with_context(|| {
        format!(
            "{} is not an address; write :8080, 127.0.0.1:8080 or https://davit.example:8080",
            text::quoted(address)
        )
    })?;
    ensure!(
        is_tls(&url) || !wants_tls,
        "a token and the other TLS flags need https://, and the address has http://"
    );
    Ok(url)
}

fn read(file: &Path, flag: &str) -> anyhow::Result<Vec<u8>> {
    let mut content = Vec::new();
    let read =
        File::open(file).and_then(|opened| opened.take(MAX_FILE_BYTES).read_to_end(&mut content));
    read.with_context(|| format!("cannot read {flag} {}", file.display()))?;
    Ok(content)
}

fn certificates(file: &Path) -> anyhow::Result<Vec<Vec<u8>>> {
    let pem = read(file, "--certificate-authority")?;
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(&pem)
        .map(|certificate| Some(certificate.ok()?.to_vec()))
        .collect();
    all.filter(|all| !all.is_empty()).with_context(|| {
        format!(
            "--certificate-authority {} holds no PEM certificate",
            file.display()
        )
    })
}

fn bearer(file: &Path) -> anyhow::Result<HeaderValue> {
    let content = read(file, "--token-file")?;
    let token = content.trim_ascii();
    let is_token = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
    ensure!(
        is_token,
        "--token-file {} must hold one token and nothing else",
        file.display()
    );
    Ok(HeaderValue::from_bytes(&[b"Bearer ", token].concat())?)
}
