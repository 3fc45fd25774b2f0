//! Decides whether to trust a certificate, by the rules of Go and so of kubectl.
//!
//! webpki's rules differ both ways. It refuses a server certificate that is a CA's, or that is
//! itself trusted but not self-signed. It accepts a trust anchor that has expired or is no CA.
//! It also differs on wildcards, name constraints and policies.

use std::sync::Arc;

use davit_core::BoxError;
use jiff::Timestamp;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::verify_tls13_signature_with_raw_key,
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{certificate::Certificate, ecdsa::ALGORITHMS, policies};

/// Bounds the search, whatever certificates the peer sends.
const MAX_SIGNATURE_CHECKS: usize = 100;
/// Anyone can be a client, and is checked at each request.
const MAX_SIGNATURE_CHECKS_OF_CLIENT: usize = 8;
/// Bounds the work for one CA's name constraints.
const MAX_NAME_COMPARISONS: usize = 250_000;

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any certificate whose key the server holds.
    pub(super) anchors: Option<Vec<CertificateDer<'static>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Server,
    Client,
}

/// The search for a chain from the peer's certificate to a trust anchor.
struct Search<'a> {
    anchors: &'a [Certificate<'a>],
    intermediates: &'a [Certificate<'a>],
    now: UnixTime,
    side: Side,
    checks_left: usize,
    /// Why the last issuer that was found could not be used.
    refusal: Error,
}

impl<'a> Search<'a> {
    /// Whether `chain`, which begins with the peer's certificate, can be continued to an anchor.
    fn completes(&mut self, chain: &[&'a Certificate<'a>]) -> bool {
        let child = chain[chain.len() - 1];
        let (anchors, intermediates) = (self.anchors, self.intermediates);
        let anchors = anchors.iter().map(|anchor| (anchor, true));
        for (issuer, is_anchor) in anchors.chain(intermediates.iter().map(|ca| (ca, false))) {
            let is_used = chain.iter().any(|link| link.der == issuer.der);
            if issuer.subject != child.issuer || is_used || self.checks_left == 0 {
                continue;
            }
            self.checks_left -= 1;
            let longer = [chain, &[issuer]].concat();
            let checked = check_signature(child, issuer)
                .and_then(|()| check_use(issuer, "CA's", self.side, self.now))
                .and_then(|()| check_issuer(issuer, is_anchor, chain.len() - 1));
            match checked {
                Ok(()) if is_anchor => match check_chain(&longer) {
                    Ok(()) => return true,
                    Err(refusal) => self.refusal = refusal,
                },
                Ok(()) if self.completes(&longer) => return true,
                Ok(()) => {}
                Err(refusal) => self.refusal = refusal,
            }
        }
        false
    }
}

fn refusal(reason: String) -> Error {
    CertificateError::Other(OtherError(Arc::from(BoxError::from(reason)))).into()
}

fn check_signature(child: &Certificate, issuer: &Certificate) -> Result<(), Error> {
    let mut algorithms = ALGORITHMS
        .all
        .iter()
        .filter(|algorithm| *algorithm.signature_alg_id() == *child.signature_algorithm);
    if algorithms.any(|algorithm| {
        issuer
            .key
            .verifies(*algorithm, child.signed, child.signature)
    }) {
        return Ok(());
    }
    Err(refusal(
        "the signature is not that of the CA of that name, or uses SHA-1 or an RSA key of less \
         than 2048 bits"
            .into(),
    ))
}

/// The checks that apply to every certificate of a chain.
fn check_use(
    certificate: &Certificate,
    whose: &str,
    side: Side,
    now: UnixTime,
) -> Result<(), Error> {
    let now = Timestamp::from_second(now.as_secs().cast_signed()).unwrap_or(Timestamp::MAX);
    let problem = if now < certificate.not_before {
        format!("is not valid before {}", certificate.not_before)
    } else if now > certificate.not_after {
        format!("expired at {}", certificate.not_after)
    } else if side == Side::Server && !certificate.allows_servers {
        "has an extended key usage without serverAuth".into()
    } else if side == Side::Client && !certificate.allows_clients {
        "has an extended key usage without clientAuth".into()
    } else if certificate.has_unknown_critical_extension {
        "has an unknown critical extension".into()
    } else {
        return Ok(());
    };
    Err(refusal(format!("the {whose} certificate {problem}")))
}

fn check_issuer(issuer: &Certificate, is_anchor: bool, cas_below: usize) -> Result<(), Error> {
    let problem = if !(issuer.is_ca || (is_anchor && issuer.predates_extensions)) {
        "is not a CA"
    } else if !issuer.may_sign_certificates {
        "has a key usage without keyCertSign"
    } else if issuer.max_path_length.is_some_and(|most| cas_below > most) {
        "allows fewer intermediate CAs"
    } else {
        return Ok(());
    };
    Err(refusal(format!("an issuer in the chain {problem}")))
}

/// `chain` runs from the peer's certificate to the anchor.
fn check_chain(chain: &[&Certificate]) -> Result<(), Error> {
    for (position, ca) in chain.iter().enumerate() {
        let Some(constraints) = &ca.name_constraints else {
            continue;
        };
        let mut names = chain[..position].iter().flat_map(|link| &link.names);
        if names.clone().count() * constraints.count() > MAX_NAME_COMPARISONS {
            return Err(refusal(
                "the chain has too many names and name constraints".into(),
            ));
        }
        if let Some(name) = names.find(|name| !constraints.allow(**name)) {
            let name = name.text();
            return Err(refusal(format!(
                "a CA's name constraints do not allow the name '{name}'"
            )));
        }
    }
    if !policies::are_satisfied(chain) {
        return Err(refusal(
            "the chain does not meet its own certificate policy constraints".into(),
        ));
    }
    Ok(())
}

fn check_name(server: &Certificate, expected: &ServerName) -> Result<(), Error> {
    if server.names.iter().any(|name| name.identifies(expected)) {
        return Ok(());
    }
    Err(Error::from(CertificateError::NotValidForNameContext {
        expected: expected.to_owned(),
        presented: server.names.iter().map(|name| name.text()).collect(),
    }))
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<Certificate<'a>, Error> {
    Certificate::parse(der).ok_or(CertificateError::BadEncoding.into())
}

pub(super) fn verify<'a>(
    anchors: &[CertificateDer<'_>],
    end_entity: &'a CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    side: Side,
    now: UnixTime,
) -> Result<Certificate<'a>, Error> {
    let anchors: Vec<_> = anchors.iter().flat_map(parse).collect();
    let intermediates = intermediates.iter().map(parse);
    let intermediates = intermediates.collect::<Result<Vec<_>, _>>()?;
    let peer = parse(end_entity)?;
    check_use(
        &peer,
        if side == Side::Server {
            "server's"
        } else {
            "client's"
        },
        side,
        now,
    )?;
    let mut search = Search {
        anchors: &anchors,
        intermediates: &intermediates,
        now,
        side,
        checks_left: match side {
            Side::Server => MAX_SIGNATURE_CHECKS,
            Side::Client => MAX_SIGNATURE_CHECKS_OF_CLIENT,
        },
        refusal: CertificateError::UnknownIssuer.into(),
    };
    let is_anchor = anchors.iter().any(|anchor| anchor.der == peer.der);
    if !is_anchor && !search.completes(&[&peer]) {
        return Err(search.refusal);
    }
    Ok(peer)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(anchors) = &self.anchors else {
            return Ok(ServerCertVerified::assertion());
        };
        check_name(
            &verify(anchors, end_entity, intermediates, Side::Server, now)?,
            name,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.key;
        ALGORITHMS
            .mapping
            .iter()
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| algorithms.iter())
            .any(|algorithm| key.verifies(*algorithm, message, signed.signature()))
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.key;
        verify_tls13_signature_with_raw_key(message, &key.der.into(), signed, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
