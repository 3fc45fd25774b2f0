//! A certificate, its key, and the authorities that vouch for it.

use std::{
    io::ErrorKind,
    path::Path,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::TlsAcceptor;

use super::rotation::{Authority, Vouched};
use crate::server::acceptor;

/// How far the API server's clock may lag behind ours.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

#[derive(Clone, PartialEq)]
pub(super) struct Identity {
    /// `tls.crt`, `tls.key` and `ca.crt`, as PEM.
    pub(super) files: [Vec<u8>; 3],
    authorities: Vec<Authority>,
}

impl Vouched for Identity {
    fn authorities(&self) -> &[Authority] {
        &self.authorities
    }
}

impl Identity {
    pub(super) const FILES: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];

    /// With an empty `ca.crt`, the API server is told to trust the certificate itself.
    pub(super) fn new(files: [Vec<u8>; 3]) -> Result<Self, String> {
        let [certificate, _, authority] = &files;
        let trusted = if authority.trim_ascii().is_empty() {
            certificate
        } else {
            authority
        };
        let authorities: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(trusted).collect();
        let this = Self {
            authorities: authorities.unwrap_or_default(),
            files,
        };
        this.acceptor()?;
        match this.authorities.is_empty() {
            true => Err("ca.crt holds no PEM certificate".into()),
            false => Ok(this),
        }
    }

    pub(super) fn acceptor(&self) -> Result<TlsAcceptor, String> {
        let [certificate, key, _] = self.files.clone();
        acceptor(
            &(certificate, key),
            rustls::server::WebPkiClientVerifier::no_client_auth(),
        )
    }

    /// `name` is the one that the API server will ask for, if this host registers it.
    pub(super) async fn read(folder: &Path, name: Option<&str>) -> Result<Self, String> {
        let read = async {
            let mut files = <[Vec<u8>; 3]>::default();
            for (name, content) in Self::FILES.iter().zip(&mut files) {
                *content = match tokio::fs::read(folder.join(name)).await {
                    Err(error) if error.kind() == ErrorKind::NotFound && *name == "ca.crt" => {
                        Vec::new()
                    }
                    result => result.map_err(|error| format!("cannot read {name}: {error}"))?,
                };
            }
            let this = Self::new(files)?;
            if let Some(name) = name {
                davit_cluster::check_server_certificate(&this.files[0], &this.authorities, name)
                    .map_err(|why| {
                        format!("the API server would refuse tls.crt for {name}: {why}")
                    })?;
            }
            Ok::<_, String>(this)
        };
        read.await
            .map_err(|problem| format!("--webhook-cert-path {}: {problem}", folder.display()))
    }

    /// Makes a CA, and a certificate for `names`. Returns them with the time to replace them. The
    /// CA's key is dropped, so nothing else can ever be signed with it.
    pub(super) fn issue(
        names: Vec<String>,
        lifetime: Duration,
    ) -> Result<(Self, SystemTime), String> {
        let now = SystemTime::now();
        let params = |names: Vec<String>, subject: String| {
            let mut params = CertificateParams::new(names)?;
            (params.not_before, params.not_after) =
                ((now - CLOCK_SKEW).into(), (now + lifetime).into());
            params.distinguished_name.push(DnType::CommonName, subject);
            Ok::<_, rcgen::Error>(params)
        };
        let make = || {
            let mut authority = params(
                Vec::new(),
                format!("davit webhook CA {}", uuid::Uuid::new_v4()),
            )?;
            authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
            let (mut server, key) = (
                params(names, "davit webhooks".into())?,
                KeyPair::generate()?,
            );
            server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            server.use_authority_key_identifier_extension = true;
            Ok::<_, rcgen::Error>([
                server.signed_by(&key, &authority)?.pem(),
                key.serialize_pem(),
                authority.pem(),
            ])
        };
        let files = make().map_err(|error| format!("cannot make a certificate: {error}"))?;
        Ok((Self::new(files.map(Vec::from))?, now + lifetime / 3 * 2))
    }
}
