//! The metrics server's certificate.

use std::{path::PathBuf, sync::Arc, time::Duration};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::danger::ClientCertVerifier,
};
use tokio::{sync::Mutex, time::Instant};
use tokio_rustls::TlsAcceptor;

/// A handshake rereads the files if they were last read longer ago than this.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// Where a serving certificate comes from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Certificate {
    /// Made at the start, for `localhost`.
    SelfSigned,
    /// `tls.crt` and `tls.key` in this folder. They are reloaded when they change.
    Directory(PathBuf),
}

type PemPair = (Vec<u8>, Vec<u8>);

pub(crate) struct Tls {
    source: Certificate,
    current: Mutex<Loaded>,
}

struct Loaded {
    acceptor: TlsAcceptor,
    last_read: Result<PemPair, String>,
    read_at: Instant,
}

impl Tls {
    pub(crate) async fn load(source: &Certificate) -> Result<Self, String> {
        let pair = source.read().await?;
        let loaded = Loaded {
            acceptor: metrics_acceptor(&pair)?,
            last_read: Ok(pair),
            read_at: Instant::now(),
        };
        Ok(Self {
            source: source.clone(),
            current: Mutex::new(loaded),
        })
    }

    /// Keeps the old certificate if the new one and its key do not match, as during a rotation.
    pub(super) async fn acceptor(&self) -> TlsAcceptor {
        let mut current = self.current.lock().await;
        if matches!(self.source, Certificate::Directory(_))
            && current.read_at.elapsed() >= REREAD_AFTER
        {
            let read = self.source.read().await;
            if read != current.last_read {
                match read
                    .as_ref()
                    .map_err(Clone::clone)
                    .and_then(metrics_acceptor)
                {
                    Ok(acceptor) => {
                        tracing::info!("reloaded the serving certificate");
                        current.acceptor = acceptor;
                    }
                    Err(error) => tracing::warn!(error, "the serving certificate was not reloaded"),
                }
            }
            (current.last_read, current.read_at) = (read, Instant::now());
        }
        current.acceptor.clone()
    }
}

impl Certificate {
    async fn read(&self) -> Result<PemPair, String> {
        match self {
            Self::SelfSigned => {
                let names = ["localhost", "127.0.0.1", "::1"].map(String::from);
                let made = rcgen::generate_simple_self_signed(names)
                    .map_err(|error| format!("cannot make a certificate: {error}"))?;
                Ok((
                    made.cert.pem().into(),
                    made.signing_key.serialize_pem().into(),
                ))
            }
            Self::Directory(dir) => {
                let read = async |name| {
                    let path = dir.join(name);
                    let content = tokio::fs::read(&path).await;
                    content.map_err(|error| {
                        format!(
                            "cannot read {}: {error}; --metrics-cert-path names a folder with \
                             tls.crt and tls.key",
                            path.display()
                        )
                    })
                };
                Ok((read("tls.crt").await?, read("tls.key").await?))
            }
        }
    }
}

fn metrics_acceptor(pair: &PemPair) -> Result<TlsAcceptor, String> {
    acceptor(pair, davit_cluster::optional_client_certificate())
}

pub(crate) fn acceptor(
    (certificates, key): &PemPair,
    callers: Arc<dyn ClientCertVerifier>,
) -> Result<TlsAcceptor, String> {
    let chain = CertificateDer::pem_slice_iter(certificates)
        .collect::<Result<_, _>>()
        .map_err(|error| format!("tls.crt is not PEM: {error}"))?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|error| format!("tls.key holds no PEM private key: {error}"))?;
    let config = ServerConfig::builder_with_provider(davit_cluster::crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_client_cert_verifier(callers)
                .with_single_cert(chain, key)
        });
    Ok(Arc::new(
        config.map_err(|error| format!("tls.crt and tls.key do not make a pair: {error}"))?,
    )
    .into())
}
