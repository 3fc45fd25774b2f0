//! A blocking HTTP client, for the hosts that the [`Component`](crate::Component::host) declares.
//!
//! A guest that sends nothing does not import `wasi:http`. Redirects are not followed.
//!
//! ```
//! # use davit_guest::{prelude::*, http::{Request, segment}};
//! # fn sync(cx: &Context, key: &Key) -> Result<()> {
//! Request::put(format!("https://api.example.com/things/{}", segment(&key.name)))
//!     .bearer(&cx.secret_text("token")?)
//!     .json(&json!({"size": 3}))?
//!     .send(cx)?
//!     .error_for_status()?;
//! # Ok(()) }
//! ```

use std::{borrow::Cow, fmt::Display, time::Duration};

use ::http::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Context, Error, Result, ResultExt, json};

/// Escapes text for use as one path segment or query value. `.` and `..` cannot be made safe by
/// escaping, but no Kubernetes object has either name.
pub fn segment(text: &str) -> impl Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b'~');
    utf8_percent_encode(text, RESERVED)
}

/// An HTTP request. Nothing happens until [`Self::send`].
#[derive(Clone)]
#[must_use]
#[non_exhaustive]
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// With the scheme `http` or `https`.
    pub url: String,
    /// Names and values.
    pub headers: Vec<(String, String)>,
    /// Empty for none.
    pub body: Vec<u8>,
    /// See [`Self::timeout()`].
    pub timeout: Duration,
    /// The largest response body that is accepted.
    pub max_response_bytes: usize,
}

impl Request {
    /// A request with any method.
    pub fn new(method: &str, url: impl Into<String>) -> Self {
        let (timeout, max_response_bytes) = (Duration::from_secs(30), 8 << 20);
        Self {
            method: method.into(),
            url: url.into(),
            headers: vec![],
            body: vec![],
            timeout,
            max_response_bytes,
        }
    }

    /// A GET.
    pub fn get(url: impl Into<String>) -> Self {
        Self::new("GET", url)
    }

    /// A POST.
    pub fn post(url: impl Into<String>) -> Self {
        Self::new("POST", url)
    }

    /// A PUT.
    pub fn put(url: impl Into<String>) -> Self {
        Self::new("PUT", url)
    }

    /// A DELETE.
    pub fn delete(url: impl Into<String>) -> Self {
        Self::new("DELETE", url)
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.to_ascii_lowercase(), value.into()));
        self
    }

    /// Authenticates with a bearer token.
    pub fn bearer(self, token: &str) -> Self {
        self.header("authorization", format!("Bearer {token}"))
    }

    /// Sets the body.
    pub fn body(self, body: impl Into<Vec<u8>>) -> Self {
        Self {
            body: body.into(),
            ..self
        }
    }

    /// Sets a JSON body, and its content type.
    pub fn json(self, body: &impl Serialize) -> Result<Self> {
        Ok(self
            .header("content-type", "application/json")
            .body(json::encode(body)?))
    }

    /// How long the whole exchange may take; 30 s by default, and never more than the host's
    /// `--request-timeout`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Refuses a larger response body; 8 MiB by default.
    pub fn max_response_bytes(self, max_response_bytes: usize) -> Self {
        Self {
            max_response_bytes,
            ..self
        }
    }

    /// Sends the request and reads the whole response. An HTTP error status is not an `Err`; see
    /// [`Response::error_for_status`].
    pub fn send(&self, cx: &Context) -> Result<Response> {
        let url = Url::parse(&self.url)?;
        // The query may hold a credential, so leave the query out of messages.
        let summary = format!(
            "{} {}",
            self.method,
            self.url.split('?').next().unwrap_or_default()
        );
        let response = cx.host.send(self, &url).context(&summary)?;
        Ok(Response {
            summary,
            ..response
        })
    }
}

/// An HTTP response, with its whole body.
#[derive(Clone, Debug)]
pub struct Response {
    /// Such as 200.
    pub status: u16,
    /// Names and values.
    pub headers: Vec<(String, String)>,
    /// Empty for none.
    pub body: Vec<u8>,
    summary: String,
}

impl Response {
    /// A response without headers.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: vec![],
            body: body.into(),
            summary: String::new(),
        }
    }

    /// The first header of this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    /// The body as text.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// The body as JSON. An error names the field.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        json::decode(&self.body).context(format_args!("{}: unexpected answer", self.summary))
    }

    /// Fails unless the status is 2xx. The error includes the start of the body.
    pub fn error_for_status(self) -> Result<Self> {
        if (200..300).contains(&self.status) {
            return Ok(self);
        }
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(256)]);
        Err(Error::new(format!(
            "{}: HTTP {}: {}",
            self.summary,
            self.status,
            start.trim()
        )))
    }
}

/// An absolute `http` or `https` URL.
pub(crate) struct Url(pub(crate) Uri);

impl Url {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let url = Self(text.parse().context("the URL is malformed")?);
        if !matches!(url.0.scheme_str(), Some("http" | "https")) || url.authority().is_empty() {
            return Err(Error::new(
                "a URL must start with http:// or https://, and a host",
            ));
        }
        if url.authority().contains('@') {
            return Err(Error::new(
                "a URL must not hold credentials; send them in a header",
            ));
        }
        Ok(url)
    }

    pub(crate) fn authority(&self) -> &str {
        self.0
            .authority()
            .map_or("", |authority| authority.as_str())
    }

    pub(crate) fn is_https(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }
}
