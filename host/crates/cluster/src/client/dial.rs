//! Opens one connection to the API server: TCP, then a proxy's tunnel, then TLS.

use std::{io, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use davit_core::text::{chain, quoted};
use http::{HeaderValue, Uri};
use hyper_util::{
    client::legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    rt::TokioIo,
};
use percent_encoding::percent_decode_str;
use rustls::{CertificateError, ClientConfig, pki_types::ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use crate::proxy::bare_host;

/// A connection whose peer has vanished is probed after this long, and closed after three probes.
const KEEPALIVE: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 3;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) type Stream = Box<dyn Io>;

/// The way to one API server.
pub(super) struct Dialer {
    /// The scheme, host and port.
    pub(super) server: Uri,
    pub(super) timeout: Duration,
    proxy: Option<Proxy>,
    tls_server_name: Option<String>,
    offers_http2: bool,
    tcp: HttpConnector,
}

struct Proxy {
    /// The scheme, host and port.
    address: Uri,
    login: Option<(String, String)>,
}

impl Proxy {
    fn is_socks(&self) -> bool {
        matches!(self.address.scheme_str(), Some("socks5" | "socks5h"))
    }

    fn authorization(&self) -> Option<HeaderValue> {
        let (user, password) = self.login.as_ref()?;
        Some(basic_authorization(user, password))
    }
}

impl Dialer {
    pub(super) fn new(config: &kube::Config) -> Result<Self, String> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
        tcp.set_keepalive_retries(Some(PROBES));
        tcp.set_connect_timeout(config.connect_timeout);
        let proxy = match &config.proxy_url {
            Some(url) => Some(Proxy {
                address: origin(url)?,
                login: login(url),
            }),
            None => None,
        };
        Ok(Self {
            server: origin(&config.cluster_url)?,
            timeout: config.connect_timeout.unwrap_or(Duration::from_secs(30)),
            proxy,
            tls_server_name: config.tls_server_name.clone(),
            // client-go's switch, for a load balancer that handles HTTP/2 badly.
            offers_http2: std::env::var_os("DISABLE_HTTP2").is_none_or(|value| value.is_empty()),
            tcp,
        })
    }

    pub(super) fn may_speak_http2(&self) -> bool {
        self.offers_http2 && is_https(&self.server)
    }

    /// Whether an HTTP proxy gets the requests themselves, as it does for a server without TLS.
    pub(super) fn proxy_forwards(&self) -> bool {
        !is_https(&self.server) && self.proxy.as_ref().is_some_and(|proxy| !proxy.is_socks())
    }

    pub(super) fn proxy_authorization(&self) -> Option<HeaderValue> {
        self.proxy.as_ref()?.authorization()
    }

    /// The connection, and whether the server chose HTTP/2. The caller sets the deadline.
    pub(super) async fn dial(&self, tls: &ClientConfig) -> Result<(Stream, bool), String> {
        let stream = match &self.proxy {
            None => self.open_tcp(&self.server).await?,
            Some(proxy) => self
                .through(proxy, tls)
                .await
                .map_err(|cause| format!("through the proxy {}: {cause}", proxy.address))?,
        };
        self.secure(stream, &self.server, tls, self.offers_http2)
            .await
    }

    async fn open_tcp(&self, address: &Uri) -> Result<Stream, String> {
        match self.tcp.clone().oneshot(address.clone()).await {
            Ok(stream) => Ok(Box::new(stream.into_inner())),
            Err(error) => Err(std::error::Error::source(&error)
                .map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    async fn through(&self, proxy: &Proxy, tls: &ClientConfig) -> Result<Stream, String> {
        if proxy.is_socks() {
            let opened = self.socks(proxy, proxy.login.clone()).await;
            return match opened {
                // Go offers a login and none at once, and the library only one of the two.
                Err(error) if proxy.login.is_some() => self.socks(proxy, None).await.or(Err(error)),
                opened => opened,
            };
        }
        let stream = self.open_tcp(&proxy.address).await?;
        // As in kubectl, the cluster's TLS settings apply to the proxy too.
        let (stream, _) = self.secure(stream, &proxy.address, tls, false).await?;
        if self.proxy_forwards() {
            return Ok(stream);
        }
        let mut tunnel = Tunnel::new(proxy.address.clone(), Opened(Some(stream)));
        if let Some(authorization) = proxy.authorization() {
            tunnel = tunnel.with_auth(authorization);
        }
        let opened = tunnel.oneshot(self.server.clone()).await;
        opened
            .map(TokioIo::into_inner)
            .map_err(|error| chain(&error))
    }

    async fn socks(
        &self,
        proxy: &Proxy,
        login: Option<(String, String)>,
    ) -> Result<Stream, String> {
        let stream = self.open_tcp(&proxy.address).await?;
        let mut socks = SocksV5::new(proxy.address.clone(), Opened(Some(stream)));
        if let Some((user, password)) = login {
            socks = socks.with_auth(user, password);
        }
        let opened = socks.oneshot(self.server.clone()).await;
        opened
            .map(TokioIo::into_inner)
            .map_err(|error| chain(&error))
    }

    /// Adds TLS if the scheme of `peer` asks for it, and says whether the peer chose HTTP/2.
    async fn secure(
        &self,
        stream: Stream,
        peer: &Uri,
        tls: &ClientConfig,
        offers_http2: bool,
    ) -> Result<(Stream, bool), String> {
        if !is_https(peer) {
            return Ok((stream, false));
        }
        let name = self.tls_server_name.as_deref().unwrap_or(bare_host(peer));
        let name = ServerName::try_from(name.trim_end_matches('.').to_owned())
            .map_err(|_| format!("{} is neither a DNS name nor an IP address", quoted(name)))?;
        let mut tls = tls.clone();
        if offers_http2 {
            tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        }
        let stream = TlsConnector::from(Arc::new(tls))
            .connect(name, stream)
            .await;
        let stream = stream.map_err(|error| explain(&error))?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2".as_slice());
        Ok((Box::new(stream), is_http2))
    }
}

/// Hands a connection that is open already to one of the library's proxy handshakes.
struct Opened(Option<Stream>);

impl tower::Service<Uri> for Opened {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = std::future::Ready<io::Result<TokioIo<Stream>>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<io::Result<()>> {
        Ok(()).into()
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let stream = self.0.take().map(TokioIo::new);
        std::future::ready(stream.ok_or(io::ErrorKind::NotConnected.into()))
    }
}

fn explain(error: &io::Error) -> String {
    match error
        .get_ref()
        .and_then(|cause| cause.downcast_ref::<rustls::Error>())
    {
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(reason))) => {
            format!("invalid peer certificate: {reason}")
        }
        _ => error.to_string(),
    }
}

fn is_https(address: &Uri) -> bool {
    address.scheme_str() == Some("https")
}

/// `url` without its login and path.
fn origin(url: &Uri) -> Result<Uri, String> {
    let (scheme, host) = (url.scheme_str(), url.host().unwrap_or_default());
    let port = match (url.port_u16(), scheme) {
        (Some(port), _) => format!(":{port}"),
        (None, Some("socks5" | "socks5h")) => ":1080".into(),
        (None, _) => String::new(),
    };
    format!("{}://{host}{port}", scheme.unwrap_or("http"))
        .parse()
        .map_err(|_| format!("{} is no host", quoted(host)))
}

/// The user and the password in `url`.
pub(super) fn login(url: &Uri) -> Option<(String, String)> {
    let (login, _host) = url.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decode(user), decode(password)))
}

pub(super) fn basic_authorization(user: &str, password: &str) -> HeaderValue {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is ASCII");
    value.set_sensitive(true);
    value
}
