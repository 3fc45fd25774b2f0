//! The TLS settings for the API server: whom to trust, and which certificate to show.

pub(crate) mod callers;
mod certificate;
mod ecdsa;
mod names;
mod policies;
mod verifier;

use std::sync::Arc;

use jiff::Timestamp;
use rustls::{
    ClientConfig,
    client::{Resumption, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::{CertifiedKey, SigningKey, SingleCertAndKey},
};

use self::{
    certificate::{Certificate, PublicKey},
    ecdsa::P521Key,
    verifier::Verifier,
};

/// Which server certificates are accepted.
#[derive(Clone, Eq, PartialEq)]
pub(super) enum Trust {
    Any,
    System,
    Anchors(Vec<CertificateDer<'static>>),
}

/// A client certificate with its chain, and its key, both in PEM.
#[derive(Clone, Eq, PartialEq)]
pub(super) struct Identity {
    pub(super) chain: Vec<u8>,
    pub(super) key: Vec<u8>,
}

impl Identity {
    pub(super) fn expiry(&self) -> Option<Timestamp> {
        Some(Certificate::parse(certificates(&self.chain).first()?)?.not_after)
    }

    fn load(&self) -> Result<CertifiedKey, String> {
        let chain = certificates(&self.chain);
        let certificate = chain.first().and_then(|der| Certificate::parse(der));
        let certificate = certificate.ok_or("the client certificate is no PEM certificate")?;
        let labelled = pem_blocks::<PrivateKeyDer>(&self.key).into_iter().next();
        let labelled = labelled.ok_or("the client key is no unencrypted PEM private key")?;
        let der = labelled.secret_der();
        // As in Go, the key's content decides its format, and not its PEM label.
        let provided = PrivateKeyDer::try_from(der.to_vec()).ok().and_then(|key| {
            let provider = crate::crypto_provider();
            provider.key_provider.load_private_key(key).ok()
        });
        let key = provided
            .or_else(|| Some(Arc::new(P521Key::parse(der)?) as Arc<dyn SigningKey>))
            .ok_or(
                "the client key must be RSA of 2048 to 4096 bits, ECDSA on P-256, P-384 or P-521, \
                 or Ed25519",
            )?;
        let fits = key.public_key().is_none_or(|public| {
            PublicKey::parse(&public).is_some_and(|public| public.bytes == certificate.key.bytes)
        });
        if !fits {
            return Err("the client key does not belong to the client certificate".into());
        }
        Ok(CertifiedKey::new(chain, key))
    }
}

/// The certificates of a PEM file. As in Go, whatever else the file holds is skipped.
pub(crate) fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    let mut found = pem_blocks::<CertificateDer>(pem);
    found.retain(|der| Certificate::parse(der).is_some());
    found
}

/// Each block is read alone, so that a broken one hides no other.
fn pem_blocks<T: PemObject>(pem: &[u8]) -> Vec<T> {
    String::from_utf8_lossy(pem)
        .split("-----BEGIN ")
        .skip(1)
        .filter_map(|block| T::from_pem_slice(format!("-----BEGIN {block}").as_bytes()).ok())
        .collect()
}

/// The settings for a server outside the cluster, whose certificate is checked by the same rules.
/// Trusts `anchors` and the system's certificates. Blocks.
pub fn external_tls_config(
    mut anchors: Vec<CertificateDer<'static>>,
) -> Result<ClientConfig, String> {
    anchors.extend(rustls_native_certs::load_native_certs().certs);
    if anchors.is_empty() {
        return Err("the system has no CA certificates".into());
    }
    client_config(&Trust::Anchors(anchors), None)
}

/// Whether a Go client that trusts only `anchors` would accept the PEM `chain` for `name` now.
pub fn check_server_certificate(
    chain: &[u8],
    anchors: &[CertificateDer<'static>],
    name: &str,
) -> Result<(), String> {
    let (chain, name) = (
        certificates(chain),
        ServerName::try_from(name).map_err(|error| error.to_string())?,
    );
    let (own, intermediates) = chain.split_first().ok_or("there is no certificate")?;
    let verifier = Verifier {
        anchors: Some(anchors.into()),
    };
    match verifier.verify_server_cert(own, intermediates, &name, &[], UnixTime::now()) {
        Ok(_) => Ok(()),
        Err(rustls::Error::InvalidCertificate(rustls::CertificateError::Other(reason))) => {
            Err(reason.to_string())
        }
        Err(error) => Err(error.to_string()),
    }
}

/// Reads the system's trust store, if `trust` asks for it.
pub(super) fn client_config(
    trust: &Trust,
    identity: Option<&Identity>,
) -> Result<ClientConfig, String> {
    let anchors = match trust {
        Trust::Any => None,
        Trust::System => Some(rustls_native_certs::load_native_certs().certs),
        Trust::Anchors(anchors) => Some(anchors.clone()),
    };
    let builder = ClientConfig::builder_with_provider(crate::crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { anchors }));
    let mut config = match identity {
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.load()?)))
        }
        None => builder.with_no_client_auth(),
    };
    // A resumed session would skip the check of a certificate that has expired since.
    config.resumption = Resumption::disabled();
    Ok(config)
}
