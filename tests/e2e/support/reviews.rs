//! Talks to a webhook server directly, as the API server does.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rcgen::CertifiedKey;
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore},
};

use super::{PATIENCE, Reply};

/// A folder for `--webhook-cert-path`, with a self-signed certificate for `localhost`.
pub struct CertificateFolder {
    dir: tempfile::TempDir,
    connector: TlsConnector,
}

/// One connection, which is kept open between requests.
pub struct Connection(http1::SendRequest<Full<Bytes>>);

impl CertificateFolder {
    pub fn new() -> Self {
        let CertifiedKey { cert, signing_key } =
            rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("tls.crt"), cert.pem()).unwrap();
        fs::write(dir.path().join("tls.key"), signing_key.serialize_pem()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(cert.der().clone()).unwrap();
        let config = ClientConfig::builder_with_provider(davit_cluster::crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self {
            dir,
            connector: Arc::new(config).into(),
        }
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub async fn connect(&self, server: SocketAddr) -> anyhow::Result<Connection> {
        let stream = TcpStream::connect(server).await?;
        stream.set_nodelay(true)?;
        let stream = timeout(
            PATIENCE,
            self.connector.connect("localhost".try_into()?, stream),
        )
        .await??;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Connection(sender))
    }
}

impl Connection {
    pub async fn post(&mut self, path: &str, body: impl Into<Bytes>) -> Reply {
        self.send(
            Request::post(path).header(CONTENT_TYPE, "application/json"),
            body,
        )
        .await
    }

    pub async fn send(&mut self, head: http::request::Builder, body: impl Into<Bytes>) -> Reply {
        let request = head
            .header("host", "localhost")
            .body(Full::new(body.into()))
            .unwrap();
        let exchange = async {
            self.0.ready().await.unwrap();
            let (head, body) = self.0.send_request(request).await.unwrap().into_parts();
            Reply {
                status: head.status.as_u16(),
                headers: head.headers,
                body: String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
            }
        };
        timeout(PATIENCE, exchange).await.unwrap()
    }
}

/// The review of creating a ConfigMap that the webhooks of `misbehave` select.
pub fn review(namespace: &str, name: &str, data: Value) -> Value {
    let metadata =
        json!({"namespace": namespace, "name": name, "labels": {"davit.example/admit": ""}});
    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "705ab4f5-6393-11e8-b7cc-42010a800002",
            "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
            "resource": {"group": "", "version": "v1", "resource": "configmaps"},
            "namespace": namespace,
            "name": name,
            "operation": "CREATE",
            "userInfo": {"username": "ada"},
            "object": {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data},
        },
    })
}
