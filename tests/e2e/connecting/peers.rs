//! A server and a proxy that note who calls them, and how.

use std::{convert::Infallible, io, sync::Arc};

use bytes::Bytes;
use davit_core::task::{self, Task};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
        client::danger::HandshakeSignatureValid,
        pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
        server::danger::{ClientCertVerified, ClientCertVerifier},
        sign::{CertifiedKey, SingleCertAndKey},
        version::{TLS12, TLS13},
    },
};

use super::pki::Pki;

/// Passes for the version, for discovery and for an access review.
const ANSWER: &str = r#"{"gitVersion":"v1.34.0","resources":[],"status":{"allowed":true}}"#;

/// What a server learns from a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub version: http::Version,
    pub has_prefix: bool,
    /// The authorization, and the headers for impersonation.
    pub headers: Vec<String>,
    pub client_certificate: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Protocol {
    #[default]
    Http2,
    Http1,
    Tls12,
    Plain,
}

/// A loopback listener, and what it has noted.
pub struct Peer<T> {
    pub port: u16,
    notes: Notes<T>,
    _task: Task,
}

type Notes<T> = Arc<Mutex<Vec<T>>>;

impl<T: Send + 'static> Peer<T> {
    async fn listen<F>(serve: impl Fn(TcpStream, Notes<T>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let notes = Notes::default();
        Self {
            port: listener.local_addr().unwrap().port(),
            notes: notes.clone(),
            _task: task::spawn(async move {
                let mut connections = JoinSet::new();
                while let Ok((stream, _)) = listener.accept().await {
                    connections.spawn(serve(stream, notes.clone()));
                }
            }),
        }
    }

    pub fn take_notes(&self) -> Vec<T> {
        std::mem::take(&mut *self.notes.lock())
    }
}

/// `chain` names the certificates that are shown, and `key` the key that signs.
pub fn acceptor(pki: &Pki, chain: &[&str], key: &str, protocol: Protocol) -> TlsAcceptor {
    let provider = davit_cluster::crypto_provider();
    let read = |name| CertificateDer::from_pem_file(pki.path(&format!("{name}.crt"))).unwrap();
    let key = PrivateKeyDer::from_pem_file(pki.path(&format!("{key}.key"))).unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let certified = CertifiedKey::new(chain.iter().map(read).collect(), key);
    let version = if protocol == Protocol::Tls12 {
        &TLS12
    } else {
        &TLS13
    };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(Arc::new(AnyClient))
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
    if protocol != Protocol::Http1 {
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    }
    Arc::new(config).into()
}

pub async fn server(tls: Option<TlsAcceptor>) -> Peer<Call> {
    Peer::listen(move |stream, notes| {
        let tls = tls.clone();
        async move {
            let Some(tls) = tls else {
                return answer(stream, false, None, notes).await;
            };
            let stream = tls.accept(stream).await?;
            let session = stream.get_ref().1;
            let is_http2 = session.alpn_protocol() == Some(b"h2".as_slice());
            let certificate = session.peer_certificates().map(|chain| chain[0].to_vec());
            answer(stream, is_http2, certificate, notes).await
        }
    })
    .await
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_http2: bool,
    client_certificate: Option<Vec<u8>>,
    notes: Notes<Call>,
) -> io::Result<()> {
    let service = service_fn(move |request: Request<Incoming>| {
        let mut headers: Vec<_> = (request.headers().iter())
            .map(|(name, value)| format!("{name}: {value:?}"))
            .filter(|line| line.starts_with("authorization") || line.starts_with("impersonate"))
            .collect();
        headers.sort();
        notes.lock().push(Call {
            version: request.version(),
            has_prefix: request.uri().path().starts_with("/prefix/"),
            headers,
            client_certificate: client_certificate.clone(),
        });
        async move {
            let _ = request.into_body().collect().await;
            Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(ANSWER)))
        }
    });
    let stream = TokioIo::new(stream);
    let served = if is_http2 {
        let builder = http2::Builder::new(TokioExecutor::new());
        builder.serve_connection(stream, service).await
    } else {
        http1::Builder::new()
            .serve_connection(stream, service)
            .await
    };
    served.map_err(io::Error::other)
}

/// Speaks SOCKS 5, HTTP and HTTPS, and connects to `server_port` whatever it is asked for.
pub async fn proxy(server_port: u16, tls: TlsAcceptor) -> Peer<String> {
    Peer::listen(move |stream: TcpStream, notes| {
        let tls = tls.clone();
        async move {
            let mut first = [0];
            stream.peek(&mut first).await?;
            let server = TcpStream::connect(("127.0.0.1", server_port)).await?;
            match first {
                [5] => socks(stream, server, notes).await,
                [0x16] => forward(tls.accept(stream).await?, server, notes).await,
                _ => forward(stream, server, notes).await,
            }
        }
    })
    .await
}

async fn socks(
    mut client: TcpStream,
    mut server: TcpStream,
    notes: Notes<String>,
) -> io::Result<()> {
    async fn counted(client: &mut TcpStream) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
    let mut login = Vec::new();
    client.read_u8().await?;
    if counted(&mut client).await?.contains(&2) {
        client.write_all(&[5, 2]).await?;
        client.read_u8().await?;
        login = [counted(&mut client).await?, counted(&mut client).await?].join(&b':');
        client.write_all(&[1, 0]).await?;
    } else {
        client.write_all(&[5, 0]).await?;
    }
    let [.., address_type] = client.read_u32().await?.to_be_bytes();
    let host = match address_type {
        1 => client.read_u32().await?.to_be_bytes().to_vec(),
        _ => counted(&mut client).await?,
    };
    let port = client.read_u16().await?;
    let (host, login) = (
        host.escape_ascii().to_string(),
        login.escape_ascii().to_string(),
    );
    notes.lock().push(format!("SOCKS {host}:{port} {login}"));
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

async fn forward(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    mut server: TcpStream,
    notes: Notes<String>,
) -> io::Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    let login = head.lines().find_map(|line| {
        let (name, value) = line.split_once(": ")?;
        name.eq_ignore_ascii_case("proxy-authorization")
            .then_some(value)
    });
    let words: Vec<_> = head.split(' ').collect();
    let target = words[1]
        .trim_start_matches("http://")
        .split('/')
        .next()
        .unwrap();
    notes
        .lock()
        .push(format!("{} {target} {login:?}", words[0]));
    match words[0] {
        "CONNECT" => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
        _ => server.write_all(head.as_bytes()).await?,
    }
    client.flush().await?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// Asks for a client certificate, and takes any or none.
#[derive(Debug)]
struct AnyClient;

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let provided = davit_cluster::crypto_provider().signature_verification_algorithms;
        [
            provided.supported_schemes(),
            vec![SignatureScheme::ECDSA_NISTP521_SHA512],
        ]
        .concat()
    }
}
