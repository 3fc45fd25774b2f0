//! Opens connections for guests' HTTP, directly or through the proxy that the environment names.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use davit_cluster::{ProxyVariables, external_tls_config};
use davit_core::{BoxError, guest::imports::HttpFailure, text};
use futures::future::BoxFuture;
use http::{HeaderValue, Uri, uri::Scheme};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::legacy::connect::{
        Connected, Connection, HttpConnector,
        dns::GaiResolver,
        proxy::{SocksV5, Tunnel},
    },
    rt::TokioIo,
};
use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
};
use tokio_rustls::TlsConnector;
use tower::{Service, ServiceExt, service_fn};

use super::failure::Failure;

const SOCKS_PORT: u16 = 1080;

#[derive(Clone)]
pub(super) struct Connector {
    proxies: Arc<ProxyVariables>,
    /// Made on first use: the system's root certificates take memory, and may not exist.
    tls: Arc<OnceCell<Arc<ClientConfig>>>,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) struct Stream {
    io: TokioIo<Box<dyn Io>>,
    /// Whether requests go to a proxy, which needs their whole URL.
    is_forwarded: bool,
}

impl Connector {
    pub(super) fn new(proxies: ProxyVariables, tls: Option<Arc<ClientConfig>>) -> Self {
        Self {
            proxies: proxies.into(),
            tls: OnceCell::new_with(tls).into(),
        }
    }

    /// The `Proxy-Authorization` for a request that a proxy forwards. A request inside a tunnel
    /// must not have one, since its server would see the proxy's password.
    pub(super) fn proxy_authorization(&self, target: &Uri) -> Option<HeaderValue> {
        let proxy = self.proxies.proxy_for(target)?;
        basic_auth(proxy).filter(|_| !is_https(target) && !is_socks(proxy))
    }

    async fn connect(self, target: Uri) -> Result<Stream, Failure> {
        let Some(proxy) = self.proxies.proxy_for(&target) else {
            return self.open(target).await;
        };
        let through_proxy = self.through(proxy, &target).await;
        let stream = through_proxy.map_err(|failure| {
            let proxy = proxy.host().unwrap_or_default();
            Failure::new(failure.kind, format!("at the proxy {proxy}: {failure}"))
        })?;
        self.secure_if_https(stream, &target).await
    }

    async fn through(&self, proxy: &Uri, target: &Uri) -> Result<Stream, Failure> {
        let (scheme, host) = (proxy.scheme_str(), proxy.host().unwrap_or_default());
        let address = match (scheme, proxy.port_u16()) {
            (_, port) if is_socks(proxy) => format!("http://{host}:{}", port.unwrap_or(SOCKS_PORT)),
            (Some(scheme @ ("http" | "https")), Some(port)) => format!("{scheme}://{host}:{port}"),
            (Some(scheme @ ("http" | "https")), None) => format!("{scheme}://{host}"),
            _ => {
                let message = "its scheme must be http, https, socks5 or socks5h";
                return Err(Failure::new(HttpFailure::Configuration, message));
            }
        };
        let address = address
            .parse::<Uri>()
            .map_err(|error| Failure::of(&error))?;
        let mut stream = self.open(address.clone()).await?;
        if !is_socks(proxy) && !is_https(target) {
            stream.is_forwarded = true;
            return Ok(stream);
        }
        // hyper-util's handshakes open their own connection, so hand them this one.
        let mut stream = Some(stream);
        let opened = service_fn(move |_: Uri| {
            std::future::ready(
                stream
                    .take()
                    .ok_or(io::Error::from(io::ErrorKind::NotConnected)),
            )
        });
        if is_socks(proxy) {
            let mut socks = SocksV5::new(address, opened);
            if let Some((user, password)) = login(proxy) {
                socks = socks.with_auth(user, password);
            }
            let stream = socks.oneshot(target.clone()).await;
            return stream.map_err(|error| Failure::new(HttpFailure::ProxyRefused, error));
        }
        let mut tunnel = Tunnel::new(address, opened);
        if let Some(authorization) = basic_auth(proxy) {
            tunnel = tunnel.with_auth(authorization);
        }
        let stream = tunnel.oneshot(target.clone()).await;
        stream.map_err(|error| Failure::new(HttpFailure::ProxyRefused, text::chain(&error)))
    }

    async fn open(&self, server: Uri) -> Result<Stream, Failure> {
        let resolver = GaiResolver::new().map_err(|error| Failure::new(HttpFailure::Dns, error));
        let mut tcp = HttpConnector::new_with_resolver(resolver);
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let socket = tcp.oneshot(server.clone()).await;
        let socket = socket.map_err(|error| Failure::of(&error))?.into_inner();
        self.secure_if_https(Stream::new(socket), &server).await
    }

    async fn secure_if_https(&self, stream: Stream, server: &Uri) -> Result<Stream, Failure> {
        if !is_https(server) {
            return Ok(stream);
        }
        let config = self.tls.get_or_try_init(|| async {
            let config = tokio::task::spawn_blocking(|| external_tls_config(Vec::new())).await??;
            Ok(Arc::new(config))
        });
        let config = config.await.map_err(|error: BoxError| {
            let message = format!("{error}; install ca-certificates, or set SSL_CERT_FILE");
            Failure::new(HttpFailure::Configuration, message)
        })?;
        let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned())
            .map_err(|error| Failure::new(HttpFailure::Dns, error))?;
        let handshake = TlsConnector::from(config.clone()).connect(name, stream.io.into_inner());
        let secured = handshake.await.map_err(|error| Failure::of(&error))?;
        Ok(Stream::new(secured))
    }
}

/// Only `http` goes without TLS.
fn is_https(uri: &Uri) -> bool {
    uri.scheme() != Some(&Scheme::HTTP)
}

fn is_socks(proxy: &Uri) -> bool {
    matches!(proxy.scheme_str(), Some("socks5" | "socks5h"))
}

fn login(proxy: &Uri) -> Option<(String, String)> {
    let (login, _) = proxy.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decode(user), decode(password)))
}

fn basic_auth(proxy: &Uri) -> Option<HeaderValue> {
    let (user, password) = login(proxy)?;
    let encoded = STANDARD.encode(format!("{user}:{password}"));
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Stream, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        Box::pin(self.clone().connect(target))
    }
}

impl Stream {
    fn new(io: impl Io + 'static) -> Self {
        Self {
            io: TokioIo::new(Box::new(io)),
            is_forwarded: false,
        }
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_forwarded)
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
