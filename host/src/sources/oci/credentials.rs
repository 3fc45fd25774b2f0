//! Docker's credential file. Credential helpers are not run.

use std::{collections::BTreeMap, io, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;

pub(super) struct Credentials {
    pub(super) auth: RegistryAuth,
    /// What to tell the operator if the registry refuses them.
    pub(super) remedy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: BTreeMap<String, Entry>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

impl Credentials {
    /// Anonymous if the file has none or is broken, since a public repository needs none. Blocks.
    pub(super) fn find(file: Option<&Path>, registry: &str) -> Self {
        let Some(file) = file else {
            return Self {
                auth: RegistryAuth::Anonymous,
                remedy: "set DOCKER_CONFIG to a folder with config.json".into(),
            };
        };
        let found = match std::fs::read(file) {
            Ok(json) => look_up(&json, registry),
            Err(error) if error.kind() == io::ErrorKind::NotFound => look_up(b"{}", registry),
            Err(error) => Err(format!("cannot be read: {error}")),
        };
        match found {
            Ok(auth) => Self {
                auth,
                remedy: format!("check the credentials for {registry} in {}", file.display()),
            },
            Err(problem) => Self {
                auth: RegistryAuth::Anonymous,
                remedy: format!("{} {problem}", file.display()),
            },
        }
    }
}

/// No error quotes the file.
fn look_up(json: &[u8], registry: &str) -> Result<RegistryAuth, String> {
    let file: File = serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json))
        .map_err(|error| format!("is not a Docker credential file, at line {}", error.line()))?;
    let is_ours = |key: &str| host_of(key).eq_ignore_ascii_case(host_of(registry));
    let similar = file
        .auths
        .iter()
        .filter(|(key, _)| is_ours(key))
        .map(|(_, entry)| entry);
    for entry in file.auths.get(registry).into_iter().chain(similar) {
        if !entry.registrytoken.is_empty() {
            return Ok(RegistryAuth::Bearer(entry.registrytoken.clone()));
        } else if !entry.identitytoken.is_empty() {
            return Err(format!(
                "has an identity token for {registry}, which is not supported; log in with a password"
            ));
        } else if !entry.auth.is_empty() {
            return decode(&entry.auth).ok_or_else(|| {
                format!("has an `auth` for {registry} that is not USER:PASSWORD in Base64")
            });
        } else if !entry.username.is_empty() {
            return Ok(RegistryAuth::Basic(
                entry.username.clone(),
                entry.password.clone(),
            ));
        }
    }
    if !file.creds_store.is_empty() || file.cred_helpers.keys().any(|key| is_ours(key)) {
        return Err(format!(
            "leaves {registry} to a credential helper, and helpers are not run; add it to `auths`"
        ));
    }
    Err(format!(
        "has no credentials for {registry}; run `docker login` or `oras login`, or set DOCKER_CONFIG"
    ))
}

/// `echo USER:PASSWORD | base64` adds a line end within, and wraps long lines.
fn decode(auth: &str) -> Option<RegistryAuth> {
    let pair = String::from_utf8(
        STANDARD_NO_PAD
            .decode(auth.replace(['=', '\n', '\r', ' '], ""))
            .ok()?,
    )
    .ok()?;
    let (user, password) = pair.trim_end_matches(['\r', '\n']).split_once(':')?;
    Some(RegistryAuth::Basic(user.into(), password.into()))
}

/// Older tools write a URL, and Docker Hub has three names.
fn host_of(key: &str) -> &str {
    let Some((_, url)) = key.split_once("://") else {
        return if matches!(key, "index.docker.io" | "registry-1.docker.io") {
            "docker.io"
        } else {
            key
        };
    };
    host_of(url.split('/').next().unwrap_or(url))
}

#[cfg(test)]
mod properties;

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn find(file: &Value, registry: &str) -> Result<RegistryAuth, String> {
        look_up(file.to_string().as_bytes(), registry)
    }

    #[test]
    fn credentials_go_only_to_their_own_registry() {
        let file = json!({"auths": {
            "a.example:5000": {"auth": STANDARD_NO_PAD.encode("me:pass:word\n")},
            "https://index.docker.io/v1/": {"username": "me", "password": "pass:word"},
        }});
        for registry in ["a.example:5000", "docker.io"] {
            assert_eq!(
                find(&file, registry),
                Ok(RegistryAuth::Basic("me".into(), "pass:word".into()))
            );
        }
        for registry in ["a.example", "a.example:500", "b.a.example:5000"] {
            assert!(
                find(&file, registry)
                    .unwrap_err()
                    .contains("no credentials"),
                "{registry}"
            );
        }
    }

    #[test]
    fn what_cannot_be_used_is_explained_without_quoting_it() {
        for (file, problem) in [
            (
                json!({"auths": {"a.example": {}}, "credsStore": "desktop"}),
                "helpers are not run",
            ),
            (
                json!({"credHelpers": {"a.example": "cloud"}}),
                "helpers are not run",
            ),
            (
                json!({"auths": {"a.example": {"identitytoken": "hunter2"}}}),
                "identity token",
            ),
            (
                json!({"auths": {"a.example": {"auth": "hunter2"}}}),
                "Base64",
            ),
            (json!({"auths": {"a.example": "hunter2"}}), "at line 1"),
        ] {
            let error = find(&file, "a.example").unwrap_err();
            assert!(
                error.contains(problem) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
