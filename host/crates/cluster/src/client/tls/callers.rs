//! The certificates with which callers of the host's own server log in.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerifier},
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use super::{
    certificate::{fields, value},
    verifier::{Side, Verifier, verify},
};

const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];
const ORGANIZATION: &[u8] = &[0x55, 0x04, 0x0a];
const MAX_CHAIN: usize = 5;

/// Asks for a certificate, and checks only that the caller holds its key. Whether it is trusted is
/// decided for each request, since the CA can change while a connection lasts.
pub fn optional_client_certificate() -> Arc<dyn ClientCertVerifier> {
    Arc::new(AnyCaller(Verifier { anchors: None }))
}

#[derive(Debug)]
struct AnyCaller(Verifier);

impl ClientCertVerifier for AnyCaller {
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
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

/// The user and the groups that a trusted `chain` names.
pub(crate) fn identify(
    anchors: &[CertificateDer<'_>],
    chain: &[CertificateDer<'_>],
) -> Result<(String, Vec<String>), Error> {
    let (first, rest) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
    if anchors.is_empty() {
        return Err(Error::General("no client CA is known".into()));
    }
    if chain.len() > MAX_CHAIN {
        return Err(Error::General(format!(
            "the chain has more than {MAX_CHAIN} certificates"
        )));
    }
    let subject = verify(anchors, first, rest, Side::Client, UnixTime::now())?.subject;
    let texts = |wanted: &[u8]| -> Vec<String> {
        let attributes = fields(subject)
            .into_iter()
            .flatten()
            .filter_map(fields)
            .flatten();
        let text = |attribute| match fields(attribute)?[..] {
            [id, text] if value(id)? == wanted => String::from_utf8(value(text)?.into()).ok(),
            _ => None,
        };
        attributes.filter_map(text).collect()
    };
    // Go takes the last of several.
    let user = texts(COMMON_NAME).pop().filter(|name| !name.is_empty());
    let user = user.ok_or_else(|| Error::General("the certificate has no common name".into()))?;
    Ok((user, texts(ORGANIZATION)))
}
