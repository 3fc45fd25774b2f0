//! Accepts connections, with limits that `axum::serve` lacks.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{Extension, Router, extract::ConnectInfo};
use davit_core::{BoxError, supervisor::RunContext};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::pki_types::CertificateDer;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
};
use tower::Layer;
use tracing::instrument::WithSubscriber;

use super::{BindAddress, Tls};

const MAX_CONNECTIONS: usize = 256;
/// Also limits a TLS handshake, and the idle time between requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(32);
const MAX_HEADER_BYTES: usize = 256 << 10;
/// How long responses in progress may take once the server stops.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) address: SocketAddr,
    /// The caller holds the first one's key. Nothing else has been checked.
    pub(super) certificates: Arc<[CertificateDer<'static>]>,
}

pub(crate) struct Listener {
    name: &'static str,
    /// Not tied to a runtime, since the server may run on another than the one that binds.
    socket: std::net::TcpListener,
    address: SocketAddr,
    tls: Option<Arc<Tls>>,
}

impl Listener {
    pub(crate) async fn bind(
        name: &'static str,
        address: &BindAddress,
        tls: Option<Tls>,
    ) -> io::Result<Self> {
        let socket = address.bind().await?;
        Ok(Self {
            name,
            address: socket.local_addr()?,
            socket: socket.into_std()?,
            tls: tls.map(Arc::new),
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) async fn serve(self, routes: Router, cx: RunContext) -> Result<(), BoxError> {
        let socket = TcpListener::from_std(self.socket)?;
        tracing::info!(
            server = self.name,
            address = %self.address,
            tls = self.tls.is_some(),
            "listening"
        );
        let mut connections = JoinSet::new();
        let mut by_age: Vec<AbortHandle> = Vec::new();
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept() => accepted,
                Some(_) = connections.join_next() => continue,
                () = cx.stopping() => break,
            };
            match accepted {
                Ok((stream, peer)) => {
                    by_age.retain(|connection| !connection.is_finished());
                    // Close the oldest connection, so that idle ones cannot lock the kubelet out.
                    if by_age.len() >= MAX_CONNECTIONS {
                        by_age.remove(0).abort();
                    }
                    let connection =
                        handle(stream, peer, self.tls.clone(), routes.clone(), cx.clone());
                    by_age.push(connections.spawn(connection.with_current_subscriber()));
                }
                Err(error) => {
                    tracing::warn!(server = self.name, %error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(socket);
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, connections.join_all()).await;
        Ok(())
    }
}

async fn handle(
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<Arc<Tls>>,
    routes: Router,
    cx: RunContext,
) {
    let served = async {
        stream.set_nodelay(true)?;
        match tls {
            Some(tls) => {
                let handshake = tls.acceptor().await.accept(stream);
                let stream = tokio::time::timeout(HEADER_TIMEOUT, handshake).await??;
                let certificates = stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .unwrap_or_default()
                    .into();
                answer(
                    stream,
                    Caller {
                        address: peer,
                        certificates,
                    },
                    routes,
                    cx,
                )
                .await
            }
            None => {
                answer(
                    stream,
                    Caller {
                        address: peer,
                        certificates: Arc::default(),
                    },
                    routes,
                    cx,
                )
                .await
            }
        }
    };
    if let Err(error) = served.await {
        tracing::debug!(%peer, %error, "a connection failed");
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    caller: Caller,
    routes: Router,
    cx: RunContext,
) -> Result<(), BoxError> {
    let extensions = (Extension(ConnectInfo(caller.address)), Extension(caller));
    let service = TowerToHyperService::new(extensions.layer(routes));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        result = connection.as_mut() => return Ok(result?),
        () = cx.stopping() => connection.as_mut().graceful_shutdown(),
    }
    Ok(connection.await?)
}
