//! Makes a credential from a configuration, its files, and what its plugin has issued.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use davit_core::text::quoted;
use http::HeaderValue;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig};
use rustls::ClientConfig;
use serde_json::Value;

use super::{Credential, plugin::Issued};
use crate::client::{
    dial::{basic_authorization, login},
    tls::{self, Identity, Trust},
};

pub(super) struct Source {
    /// `None` for a client that has another credential too. As in kubectl, that one wins.
    pub(super) plugin: Option<ExecConfig>,
    /// From the token, or the user and password, in the configuration itself.
    authorization: Option<HeaderValue>,
    token_file: Option<PathBuf>,
    identity: Option<(Pem, Pem)>,
    trust: Trust,
    ca_file: Option<PathBuf>,
    /// The last TLS settings, with what they were made from. New settings mean new connections.
    tls: Option<(Trust, Option<Identity>, Arc<ClientConfig>)>,
}

enum Pem {
    Inline(Vec<u8>),
    File(PathBuf),
}

impl Pem {
    fn of(user: &Value, field: &str) -> Result<Option<Self>, String> {
        match text(user, &format!("{field}-data")) {
            Some(data) => match BASE64_STANDARD.decode(data) {
                Ok(pem) => Ok(Some(Self::Inline(pem))),
                Err(_) => Err(format!("{field}-data is not base64")),
            },
            None => Ok(text(user, field).map(|path| Self::File(path.into()))),
        }
    }

    fn read(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::Inline(pem) => Ok(pem.clone()),
            Self::File(path) => read(path),
        }
    }
}

impl Source {
    pub(super) fn new(config: &kube::Config) -> Result<Self, String> {
        let user = fields(&config.auth_info);
        let identity = match (
            Pem::of(&user, "client-certificate")?,
            Pem::of(&user, "client-key")?,
        ) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (Some(_), None) => return Err("the client certificate has no client-key".into()),
            (None, _) => None,
        };
        let authorization = inline_authorization(config, &user)?;
        let token_file = text(&user, "tokenFile").map(PathBuf::from);
        let has_other = authorization.is_some() || token_file.is_some() || identity.is_some();
        let uses_tls = [Some(&config.cluster_url), config.proxy_url.as_ref()]
            .into_iter()
            .any(|url| url.is_some_and(|url| url.scheme_str() == Some("https")));
        let trust = match &config.root_cert {
            _ if config.accept_invalid_certs => Trust::Any,
            Some(anchors) => Trust::Anchors(anchors.iter().cloned().map(Into::into).collect()),
            None if uses_tls => Trust::System,
            None => Trust::Anchors(Vec::new()),
        };
        Ok(Self {
            plugin: config.auth_info.exec.clone().filter(|_| !has_other),
            authorization,
            token_file,
            identity,
            ca_file: config
                .root_cert_file
                .clone()
                .filter(|_| trust != Trust::Any),
            trust,
            tls: None,
        })
    }

    pub(super) fn has_files(&self) -> bool {
        let has_identity_file =
            matches!(self.identity, Some((Pem::File(_), _) | (_, Pem::File(_))));
        has_identity_file || self.token_file.is_some() || self.ca_file.is_some()
    }

    /// Reads the files. `previous` supplies the token if its file has become unusable.
    pub(super) fn load(
        &mut self,
        issued: Option<&Issued>,
        previous: Option<&Credential>,
    ) -> Result<Credential, String> {
        let issued_token = issued.and_then(|issued| issued.token.as_deref());
        let authorization = match (&self.token_file, issued_token) {
            // As in client-go, the file wins over a token beside it.
            (Some(path), _) => Some(read_token(path).or_else(|problem| {
                let last = previous.and_then(|previous| previous.authorization.clone());
                last.or(self.authorization.clone()).ok_or(problem)
            })?),
            (None, Some(token)) => Some(bearer(token)?),
            (None, None) => self.authorization.clone(),
        };
        let tls = match (self.load_tls(issued), previous) {
            (Ok(tls), _) => tls,
            // A certificate that is half written must not hold back a new token.
            (Err(error), Some(previous)) if previous.authorization != authorization => {
                tracing::warn!(error, "the certificates were not reloaded");
                previous.tls.clone()
            }
            (Err(error), _) => return Err(error),
        };
        let expiry = issued.and_then(|issued| issued.expiry);
        Ok(Credential {
            authorization,
            tls,
            // If a new credential has expired already, our clock may be wrong. The server decides.
            expiry: expiry.filter(|expiry| *expiry > Timestamp::now()),
        })
    }

    fn load_tls(&mut self, issued: Option<&Issued>) -> Result<Arc<ClientConfig>, String> {
        if let Some(path) = &self.ca_file {
            match read(path).map(|pem| tls::certificates(&pem)) {
                Ok(anchors) if !anchors.is_empty() => self.trust = Trust::Anchors(anchors),
                // The last anchors that could be read stay in use.
                _ if self.trust != Trust::System => {}
                Ok(_) => return Err(format!("{} holds no PEM certificate", path.display())),
                Err(problem) => return Err(problem),
            }
        }
        let identity = match &self.identity {
            Some((chain, key)) => Some(Identity {
                chain: chain.read()?,
                key: key.read()?,
            }),
            None => issued.and_then(|issued| issued.identity.clone()),
        };
        if let Some((last_trust, last_identity, tls)) = &self.tls
            && (last_trust, last_identity) == (&self.trust, &identity)
        {
            return Ok(tls.clone());
        }
        let tls = Arc::new(tls::client_config(&self.trust, identity.as_ref())?);
        self.tls = Some((self.trust.clone(), identity, tls.clone()));
        Ok(tls)
    }
}

/// The user as a kubeconfig holds it, secrets included.
pub(super) fn fields(user: &AuthInfo) -> Value {
    serde_json::to_value(user).unwrap_or_default()
}

fn text<'a>(object: &'a Value, field: &str) -> Option<&'a str> {
    object[field].as_str().filter(|text| !text.is_empty())
}

fn inline_authorization(
    config: &kube::Config,
    user: &Value,
) -> Result<Option<HeaderValue>, String> {
    if let Some(token) = text(user, "token") {
        return bearer(token).map(Some);
    }
    if let Some(name) = text(user, "username") {
        let password = text(user, "password").unwrap_or_default();
        return Ok(Some(basic_authorization(name, password)));
    }
    match &config.auth_info.auth_provider {
        Some(provider) if provider.name == "oidc" => {
            let token = text(&user["auth-provider"]["config"], "id-token");
            let missing = "the auth-provider oidc has no id-token; run kubectl once to get one";
            bearer(token.ok_or(missing)?).map(Some)
        }
        Some(provider) => Err(format!(
            "the auth-provider {} is not supported; use its credential plugin, under `exec`",
            quoted(&provider.name)
        )),
        None => {
            let login = login(&config.cluster_url);
            Ok(login.map(|(name, password)| basic_authorization(&name, &password)))
        }
    }
}

fn bearer(token: &str) -> Result<HeaderValue, String> {
    let mut value =
        HeaderValue::try_from(format!("Bearer {}", token.trim_end_matches([' ', '\t'])))
            .map_err(|_| "the token holds a line break or another control character")?;
    value.set_sensitive(true);
    Ok(value)
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn read_token(path: &Path) -> Result<HeaderValue, String> {
    let file = path.display();
    let text = fs::read_to_string(path)
        .map_err(|error| format!("cannot read the token file {file}: {error}"))?;
    match text.trim() {
        "" => Err(format!("the token file {file} is empty")),
        token => bearer(token)
            .map_err(|_| format!("the token file {file} holds something other than one token")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_is_trimmed_and_one_without_a_token_is_named_but_not_quoted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path();
        let read = |text: &str| fs::write(path, text).map(|()| read_token(path)).unwrap();
        assert_eq!(read(" hunter2\r\n").unwrap(), "Bearer hunter2");
        for text in ["\n", "hunter2\nhunter3"] {
            let problem = read(text).unwrap_err();
            assert!(
                problem.contains(path.to_str().unwrap()) && !problem.contains("hunter"),
                "{problem}"
            );
        }
    }
}
