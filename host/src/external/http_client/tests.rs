//! The client against servers and proxies on loopback that follow a script.

use davit_core::guest::imports::HttpTimeouts;
use parking_lot::Mutex;
use rustls::pki_types::PrivateKeyDer;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use super::*;

const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
const HALF: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\no";
const SHORT: Option<Duration> = Some(Duration::from_millis(100));

/// The heads of the requests that a server has read, in lower case.
type Heads = Arc<Mutex<Vec<String>>>;

async fn serve<F: Future<Output = ()> + Send + 'static>(
    script: impl FnOnce(TcpStream) -> F + Send + 'static,
) -> (u16, task::Task) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = async move { script(listener.accept().await.unwrap().0).await };
    (port, task::spawn(server))
}

async fn answer(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), response: &str) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
    stream.write_all(response.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
    String::from_utf8(head).unwrap().to_lowercase()
}

/// A server for `api.test`, and a client's settings that trust the server.
fn tls_pair() -> (TlsAcceptor, Arc<rustls::ClientConfig>) {
    let issued = rcgen::generate_simple_self_signed(["api.test".to_owned()]).unwrap();
    let client = davit_cluster::external_tls_config(vec![issued.cert.der().clone()]).unwrap();
    let key = PrivateKeyDer::try_from(issued.signing_key.serialize_der()).unwrap();
    let server = rustls::ServerConfig::builder_with_provider(davit_cluster::crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key);
    (Arc::new(server.unwrap()).into(), client.into())
}

/// Every proxy variable but `NO_PROXY` is `proxy`.
fn client(proxy: Option<String>, tls: Arc<rustls::ClientConfig>) -> HttpClient {
    let lookup = |name: &str| proxy.clone().filter(|_| name.starts_with("HTTP"));
    let connector = Connector::new(ProxyVariables::from_lookup(lookup), Some(tls));
    HttpClient::with_connector(Duration::from_secs(60), connector)
}

async fn get(client: &HttpClient, url: &str, timeouts: HttpTimeouts) -> Result<Bytes, HttpFailure> {
    let request = HttpRequest {
        method: http::Method::GET,
        uri: url.parse().unwrap(),
        headers: Default::default(),
        body: Bytes::new(),
        timeouts,
    };
    let quota = Quota::new("a", Default::default(), &Default::default());
    let response = client.send(request, None, quota).await.map_err(|error| {
        assert!(!error.message.contains("secret"), "{error}");
        HttpFailure::from_reason(&error.reason).unwrap()
    });
    Ok(response?.body)
}

#[tokio::test]
async fn plain_http_is_forwarded_by_the_proxy() {
    let heads = Heads::default();
    let seen = heads.clone();
    let (port, _proxy) = serve(|mut stream| async move {
        let head = answer(&mut stream, OK).await;
        seen.lock().push(head);
    })
    .await;
    let client = client(Some(format!("me:p%40ss@127.0.0.1:{port}")), tls_pair().1);
    let body = get(&client, "http://api.test/a?b", Default::default()).await;
    assert_eq!(body, Ok("ok".into()));
    let head = heads.lock().remove(0);
    assert!(head.starts_with("get http://api.test/a?b "), "{head}");
    assert!(
        head.contains("proxy-authorization: basic bwu6cebzcw=="),
        "{head}"
    );
}

#[tokio::test]
async fn https_goes_through_a_tunnel_and_the_server_never_sees_the_proxys_password() {
    let (heads, (acceptor, tls)) = (Heads::default(), tls_pair());
    let seen = heads.clone();
    let (port, _proxy) = serve(|mut stream| async move {
        let outer = answer(&mut stream, "HTTP/1.1 200 OK\r\n\r\n").await;
        let inner = answer(&mut acceptor.accept(stream).await.unwrap(), OK).await;
        seen.lock().extend([outer, inner]);
    })
    .await;
    let client = client(Some(format!("http://me:secret@127.0.0.1:{port}")), tls);
    let body = get(&client, "https://api.test/a", Default::default()).await;
    assert_eq!(body, Ok("ok".into()));
    let [outer, inner] = <[String; 2]>::try_from(heads.lock().clone()).unwrap();
    assert!(outer.starts_with("connect api.test:443 ") && outer.contains("proxy-authorization"));
    assert!(inner.starts_with("get /a ") && !inner.contains("proxy-authorization"));
}

#[tokio::test]
async fn a_socks_proxy_resolves_the_name() {
    let (port, _proxy) = serve(|mut stream| async move {
        stream.read_exact(&mut [0; 3]).await.unwrap();
        stream.write_all(&[5, 0]).await.unwrap();
        let mut request = [0; 15];
        stream.read_exact(&mut request).await.unwrap();
        assert_eq!(&request[5..], b"api.test\0\x50");
        stream
            .write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
            .await
            .unwrap();
        assert!(answer(&mut stream, OK).await.starts_with("get /a "));
    })
    .await;
    let client = client(Some(format!("socks5://127.0.0.1:{port}")), tls_pair().1);
    let body = get(&client, "http://api.test/a", Default::default()).await;
    assert_eq!(body, Ok("ok".into()));
}

#[tokio::test]
async fn each_timeout_ends_its_own_phase() {
    let long = Some(Duration::from_secs(600));
    for (scheme, sent, [connect, first_byte, between_bytes], failure) in [
        (
            "https",
            None,
            [SHORT, long, long],
            HttpFailure::ConnectTimeout,
        ),
        (
            "http",
            None,
            [long, SHORT, long],
            HttpFailure::ResponseTimeout,
        ),
        (
            "http",
            Some(HALF),
            [long, long, SHORT],
            HttpFailure::ReadTimeout,
        ),
    ] {
        let (port, _server) = serve(move |mut stream| async move {
            if let Some(sent) = sent {
                answer(&mut stream, sent).await;
            }
            std::future::pending().await
        })
        .await;
        let timeouts = HttpTimeouts {
            connect,
            first_byte,
            between_bytes,
        };
        let (url, start) = (
            format!("{scheme}://127.0.0.1:{port}/?secret"),
            Instant::now(),
        );
        assert_eq!(
            get(&client(None, tls_pair().1), &url, timeouts).await,
            Err(failure)
        );
        assert!(start.elapsed() < Duration::from_secs(30));
    }
}

#[tokio::test]
async fn the_first_byte_timeout_does_not_limit_a_slow_body() {
    let timeout = Duration::from_secs(1);
    let (port, _server) = serve(move |mut stream| async move {
        answer(&mut stream, HALF).await;
        tokio::time::sleep(2 * timeout).await;
        stream.write_all(b"k").await.unwrap();
    })
    .await;
    let timeouts = HttpTimeouts {
        connect: Some(timeout),
        first_byte: Some(timeout),
        between_bytes: None,
    };
    let url = format!("http://127.0.0.1:{port}/");
    assert_eq!(
        get(&client(None, tls_pair().1), &url, timeouts).await,
        Ok("ok".into())
    );
}

#[tokio::test]
async fn failures_are_told_apart() {
    let (acceptor, tls) = tls_pair();
    let fails = async |proxy, url: String| {
        let result = get(&client(proxy, tls.clone()), &url, Default::default()).await;
        result.unwrap_err()
    };
    for (scheme, sent, failure) in [
        ("http", &b""[..], HttpFailure::ConnectionClosed),
        ("http", HALF.as_bytes(), HttpFailure::Incomplete),
        ("http", b"not HTTP\r\n\r\n", HttpFailure::Protocol),
        ("https", OK.as_bytes(), HttpFailure::TlsProtocol),
        (
            "https",
            b"\x15\x03\x03\x00\x02\x02\x28",
            HttpFailure::TlsAlert,
        ),
    ] {
        let (port, _server) = serve(move |mut stream| async move {
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(sent).await.unwrap();
        })
        .await;
        assert_eq!(
            fails(None, format!("{scheme}://127.0.0.1:{port}/?secret")).await,
            failure
        );
    }

    let (port, _server) = serve(|stream| async move { drop(acceptor.accept(stream).await) }).await;
    let wrong_name = format!("https://127.0.0.1:{port}/");
    assert_eq!(fails(None, wrong_name).await, HttpFailure::TlsCertificate);

    // Bound, so that no other test gets the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = format!("http://{}/", socket.local_addr().unwrap());
    assert_eq!(fails(None, closed).await, HttpFailure::ConnectionRefused);

    // The resolver refuses a label of this length without asking a name server.
    let nameless = format!("http://{}.invalid/", "a".repeat(64));
    assert_eq!(fails(None, nameless).await, HttpFailure::Dns);

    let (port, _proxy) = serve(|mut stream| async move {
        answer(&mut stream, "HTTP/1.1 403 Forbidden\r\n\r\n").await;
    })
    .await;
    let proxy = Some(format!("http://me:secret@127.0.0.1:{port}"));
    assert_eq!(
        fails(proxy, "https://api.test/".into()).await,
        HttpFailure::ProxyRefused
    );
}
