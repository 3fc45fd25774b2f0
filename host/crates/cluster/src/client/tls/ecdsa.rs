//! The forms of ECDSA that Go has and ring lacks: the curve P-521, and the hash SHA-512.

use std::sync::LazyLock;

use p521::ecdsa::signature::{Signer as _, hazmat::PrehashVerifier};
use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer, alg_id,
    },
    sign::{Signer, SigningKey, public_key_to_spki},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// The provider's algorithms, and those of this module.
pub(super) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    // TLS 1.3 takes only the first algorithm of a scheme, and TLS 1.2 any of them.
    static WITH_SHA512: [Algorithm; 3] = [
        &Ecdsa(Curve::P521, Hash::Sha512),
        &Ecdsa(Curve::P384, Hash::Sha512),
        &Ecdsa(Curve::P256, Hash::Sha512),
    ];
    static WITH_SHORTER_HASH: [Algorithm; 2] = [
        &Ecdsa(Curve::P521, Hash::Sha384),
        &Ecdsa(Curve::P521, Hash::Sha256),
    ];
    let provided = crate::crypto_provider().signature_verification_algorithms;
    let mut mapping = provided.mapping.to_vec();
    if !mapping.iter().any(|(scheme, _)| *scheme == P521_SCHEME) {
        mapping.push((P521_SCHEME, &WITH_SHA512[..]));
    }
    let all = [provided.all, &WITH_SHA512[..], &WITH_SHORTER_HASH[..]].concat();
    WebPkiSupportedAlgorithms {
        all: all.leak(),
        mapping: mapping.leak(),
    }
});

const P521_SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

#[derive(Debug)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug)]
struct Ecdsa(Curve, Hash);

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let digest = match self.1 {
            Hash::Sha256 => Sha256::digest(message).to_vec(),
            Hash::Sha384 => Sha384::digest(message).to_vec(),
            Hash::Sha512 => Sha512::digest(message).to_vec(),
        };
        macro_rules! verify_on {
            ($curve:ident) => {
                $curve::ecdsa::VerifyingKey::from_sec1_bytes(public_key).and_then(|key| {
                    key.verify_prehash(&digest, &$curve::ecdsa::Signature::from_der(signature)?)
                })
            };
        }
        let verified = match self.0 {
            Curve::P256 => verify_on!(p256),
            Curve::P384 => verify_on!(p384),
            Curve::P521 => verify_on!(p521),
        };
        verified.map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.0 {
            Curve::P256 => alg_id::ECDSA_P256,
            Curve::P384 => alg_id::ECDSA_P384,
            Curve::P521 => alg_id::ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self.1 {
            Hash::Sha256 => alg_id::ECDSA_SHA256,
            Hash::Sha384 => alg_id::ECDSA_SHA384,
            Hash::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

/// A client's private key on the curve P-521.
#[derive(Clone, Debug)]
pub(super) struct P521Key(p521::ecdsa::SigningKey);

impl P521Key {
    /// `der` is in PKCS #8 or SEC 1.
    pub(super) fn parse(der: &[u8]) -> Option<Self> {
        Some(Self(p521::SecretKey::from_der(der).ok()?.into()))
    }
}

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered
            .contains(&P521_SCHEME)
            .then(|| Box::new(self.clone()) as Box<dyn Signer>)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let point = self.0.verifying_key().to_sec1_point(false);
        Some(public_key_to_spki(&alg_id::ECDSA_P521, point.as_bytes()))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signed: Result<p521::ecdsa::Signature, _> = self.0.try_sign(message);
        let signature = signed.map_err(|error| rustls::Error::General(error.to_string()))?;
        Ok(signature.to_der().as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        P521_SCHEME
    }
}
