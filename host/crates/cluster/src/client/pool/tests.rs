//! The pool, against a TLS server on loopback.

use std::{convert::Infallible, future::pending};

use davit_core::task::{self, Task};
use futures::future::try_join_all;
use http_body_util::StreamBody;
use hyper::{body::Frame, server::conn, service::service_fn};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::{net::TcpListener, sync::Notify, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use super::*;
use crate::client::tls::{self, Trust};

#[derive(Default)]
struct Server {
    /// `None` for a server without HTTP/2.
    max_streams: Option<u32>,
    connections: AtomicUsize,
    requests: AtomicUsize,
    /// Makes the open connections fall silent, without closing them.
    freeze: Notify,
    /// Sends `GOAWAY` on the open connections.
    go_away: Notify,
}

impl Server {
    async fn start(max_streams: Option<u32>) -> (Arc<Self>, Pool, Task) {
        let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let chain = vec![certified.cert.der().clone()];
        let key = PrivateKeyDer::try_from(certified.signing_key.serialize_der()).unwrap();
        let client_tls = tls::client_config(&Trust::Anchors(chain.clone()), None).unwrap();
        let builder = ServerConfig::builder_with_provider(crate::crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        let mut server_tls = builder.with_single_cert(chain, key).unwrap();
        server_tls
            .alpn_protocols
            .extend(max_streams.map(|_| b"h2".to_vec()));
        let acceptor = TlsAcceptor::from(Arc::new(server_tls));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let dialer = Dialer::new(&kube::Config::new(url.parse().unwrap())).unwrap();
        let server = Arc::new(Self {
            max_streams,
            ..Self::default()
        });
        let serving = server.clone();
        let task = task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                connections.spawn(serving.clone().serve(acceptor.accept(stream)));
            }
        });
        (server, Pool::new(dialer.into(), client_tls.into()), task)
    }

    async fn serve(self: Arc<Self>, accepting: tokio_rustls::Accept<tokio::net::TcpStream>) {
        self.connections.fetch_add(1, Relaxed);
        let stream = TokioIo::new(accepting.await.unwrap());
        let server = self.clone();
        let service = service_fn(move |request: Request<hyper::body::Incoming>| {
            server.requests.fetch_add(1, Relaxed);
            let body = match request.uri().path() {
                "/watch" => {
                    let frames = futures::stream::pending::<Result<Frame<Bytes>, Infallible>>();
                    StreamBody::new(frames).boxed_unsync()
                }
                _ => Full::new(Bytes::new()).boxed_unsync(),
            };
            std::future::ready(Ok::<_, Infallible>(Response::new(body)))
        });
        let Some(max_streams) = self.max_streams else {
            let _ = conn::http1::Builder::new()
                .serve_connection(stream, service)
                .await;
            return;
        };
        let mut builder = conn::http2::Builder::new(TokioExecutor::new());
        builder.max_concurrent_streams(max_streams);
        let mut connection = pin!(builder.serve_connection(stream, service));
        tokio::select! {
            biased;
            () = self.freeze.notified() => pending::<()>().await,
            () = self.go_away.notified() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
            _ = &mut connection => {}
        }
    }
}

async fn post(pool: &Pool, path: &str) -> Result<Response<Incoming>, SendError> {
    pool.send(Request::post(path).body(Bytes::new()).unwrap())
        .await
}

#[tokio::test]
async fn watches_share_a_connection_up_to_the_servers_limit_and_never_hold_up_a_call() {
    for (max_streams, connections) in [(Some(1000), 1), (Some(7), 5), (None, 31)] {
        let (server, pool, _task) = Server::start(max_streams).await;
        let watches = try_join_all((0..30).map(|_| post(&pool, "/watch")));
        let _watches = timeout(Duration::from_secs(30), watches)
            .await
            .unwrap()
            .unwrap();
        for _ in 0..10 {
            post(&pool, "/").await.unwrap().collect().await.unwrap();
        }
        assert_eq!(server.connections.load(Relaxed), connections);
    }
}

#[tokio::test]
async fn a_ping_ends_the_watches_of_a_connection_that_has_fallen_silent() {
    let (server, pool, _task) = Server::start(Some(100)).await;
    let watch = post(&pool, "/watch").await.unwrap();
    server.freeze.notify_waiters();
    tokio::time::pause();
    let limit = PING_AFTER + PING_TIMEOUT + Duration::from_secs(1);
    assert!(timeout(limit, watch.collect()).await.unwrap().is_err());
    tokio::time::resume();
    post(&pool, "/").await.unwrap();
}

#[tokio::test]
async fn after_a_call_gets_no_answer_the_next_takes_another_connection() {
    let (server, pool, _task) = Server::start(Some(100)).await;
    post(&pool, "/").await.unwrap();
    server.freeze.notify_waiters();
    tokio::time::pause();
    assert!(timeout(2 * SUSPECT_AFTER, post(&pool, "/")).await.is_err());
    tokio::time::resume();
    post(&pool, "/").await.unwrap();
    assert_eq!(server.connections.load(Relaxed), 2);
}

#[tokio::test]
async fn writes_that_meet_a_goaway_arrive_exactly_once() {
    let (server, pool, _task) = Server::start(Some(100)).await;
    let mut watches = Vec::new();
    for _ in 0..5 {
        watches.push(post(&pool, "/watch").await.unwrap());
        server.go_away.notify_waiters();
        for _ in 0..4 {
            try_join_all((0..10).map(|_| post(&pool, "/")))
                .await
                .unwrap();
        }
    }
    assert_eq!(server.requests.load(Relaxed), 5 * 41);
    assert!(server.connections.load(Relaxed) >= 5);
}
