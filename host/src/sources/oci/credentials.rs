//! Docker's credential file, and pull secrets in the same format.

mod helper;
mod pattern;
#[cfg(test)]
mod properties;

use std::{collections::BTreeMap, io, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use oci_spec::distribution::Reference;
use serde::Deserialize;

use self::{helper::Helper, pattern::Pattern};

#[derive(Clone, PartialEq)]
#[cfg_attr(test, derive(Debug))]
pub(super) enum Login {
    Anonymous,
    Password {
        user: String,
        password: String,
    },
    Token(String),
    /// Is exchanged for a token at the registry's token server.
    IdentityToken(String),
    /// Becomes one of the others when it is needed.
    Helper(Helper),
}

/// The logins for one repository.
pub(super) struct Credentials {
    /// In the order in which to try them. Never empty.
    pub(super) logins: Vec<Login>,
    /// What to tell the operator if the registry refuses them.
    pub(super) remedy: String,
}

/// Go programs write `null` for what is empty, so every field is optional.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    auths: Option<BTreeMap<String, Option<Entry>>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(alias = "Auth")]
    auth: Option<String>,
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Password")]
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

impl Credentials {
    /// Anonymous if the file has none or is broken, since a public repository needs none. Blocks.
    pub(super) fn find(file: Option<&Path>, reference: &Reference) -> Self {
        let anonymous = |remedy| Self {
            logins: vec![Login::Anonymous],
            remedy,
        };
        let Some(file) = file else {
            return anonymous("set DOCKER_CONFIG to a folder with config.json".into());
        };
        let (registry, repository) = (reference.registry(), reference.repository());
        let found = match std::fs::read(file) {
            Ok(json) => look_up(&json, registry, repository),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                look_up(b"{}", registry, repository)
            }
            Err(error) => Err(format!("cannot be read: {error}")),
        };
        match found {
            Ok(logins) => Self {
                logins,
                remedy: format!("check the credentials for {registry} in {}", file.display()),
            },
            Err(problem) => anonymous(format!("{} {problem}", file.display())),
        }
    }

    /// From pull secrets, each with its name. Their helpers are never run, since a tenant wrote them.
    pub(super) fn of_secrets(secrets: &[(String, Vec<u8>)], reference: &Reference) -> Self {
        let (mut logins, mut remedy) = (
            Vec::new(),
            "name a Secret with a login in `pullSecrets`".to_owned(),
        );
        for (name, json) in secrets {
            let found =
                look_up(json, reference.registry(), reference.repository()).unwrap_or_default();
            logins.extend(
                found
                    .into_iter()
                    .filter(|login| !matches!(login, Login::Helper(_))),
            );
            remedy = format!(
                "check that `auths` in the Secret {name} has a valid login for {}",
                reference.registry()
            );
        }
        if logins.is_empty() {
            logins.push(Login::Anonymous);
        }
        Self { logins, remedy }
    }

    /// If the login at `position` is a helper, replaces it with the helper's answer. A helper that
    /// fails leaves an anonymous login, since a public repository needs no other.
    pub(super) async fn run_helper(&mut self, position: usize) {
        if let Login::Helper(helper) = &self.logins[position] {
            let answer = helper.run().await;
            self.remedy = answer
                .as_ref()
                .err()
                .cloned()
                .unwrap_or_else(|| format!("check the login that {helper} gives"));
            self.logins[position] = answer.unwrap_or(Login::Anonymous);
        }
    }
}

/// At least one login, the most specific first. No error quotes the file.
fn look_up(json: &[u8], registry: &str, repository: &str) -> Result<Vec<Login>, String> {
    let file: File = serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json))
        .map_err(|error| format!("is not a Docker credential file, at line {}", error.line()))?;
    let mut entries: Vec<_> = (file.auths.iter().flatten())
        .filter_map(|(key, entry)| Some((Pattern::parse(key), entry.as_ref()?)))
        .filter(|(pattern, _)| pattern.covers_registry(registry))
        .collect();
    entries.sort_by(|(a, _), (b, _)| b.cmp(a));
    let is_for_repository = |(pattern, _): &(Pattern, _)| pattern.covers_repository(repository);
    if entries.iter().any(is_for_repository) {
        entries.retain(is_for_repository);
    } else {
        // Docker ignores the path of a key that is written as a URL.
        entries.retain(|(pattern, _)| pattern.is_url());
    }

    let (mut logins, mut first_problem) = (Vec::new(), None);
    for (_, entry) in entries {
        match entry.login(registry) {
            Ok(found) => found.into_iter().for_each(|login| {
                if !logins.contains(&login) {
                    logins.push(login)
                }
            }),
            Err(problem) => first_problem = first_problem.or(Some(problem)),
        }
    }
    let mut helpers = file.cred_helpers.iter().flatten();
    let own = helpers.find(|(key, _)| Pattern::parse(key).covers_registry(registry));
    let helper = filled(own.map_or(&file.creds_store, |(_, helper)| helper));
    logins.extend(helper.map(|name| Login::Helper(Helper::new(name, registry))));
    if !logins.is_empty() {
        return Ok(logins);
    }
    Err(first_problem.unwrap_or_else(|| {
        format!(
            "has no credentials for {registry}/{repository}; run `docker login` or `oras login`, \
         or set DOCKER_CONFIG"
        )
    }))
}

impl Entry {
    fn login(&self, registry: &str) -> Result<Vec<Login>, String> {
        if let Some(token) = filled(&self.registrytoken) {
            return Ok(vec![Login::Token(token.into())]);
        }
        let login = match filled(&self.auth) {
            Some(auth) => Some(decode(auth).ok_or_else(|| {
                format!("has an `auth` for {registry} that is not USER:PASSWORD in Base64")
            })?),
            None => filled(&self.username).map(|user| Login::Password {
                user: user.into(),
                password: self.password.clone().unwrap_or_default(),
            }),
        };
        let token = filled(&self.identitytoken).map(|token| Login::IdentityToken(token.into()));
        // Beside an identity token, Docker stores a user without a password.
        let is_usable = |login: &Login| {
            token.is_none()
                || matches!(login, Login::Password { password, .. } if !password.is_empty())
        };
        Ok(login.filter(is_usable).into_iter().chain(token).collect())
    }
}

fn filled(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

/// `echo USER:PASSWORD | base64` adds a line end within, and wraps long lines.
fn decode(auth: &str) -> Option<Login> {
    let pair = String::from_utf8(
        STANDARD_NO_PAD
            .decode(auth.replace(['=', '\n', '\r', ' '], ""))
            .ok()?,
    )
    .ok()?;
    let (user, password) = pair.trim_end_matches(['\r', '\n']).split_once(':')?;
    Some(Login::Password {
        user: user.into(),
        password: password.into(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn find(file: &Value, registry: &str) -> Result<Vec<Login>, String> {
        look_up(file.to_string().as_bytes(), registry, "team/web")
    }

    /// The keys whose logins are tried for `REGISTRY/team/web`.
    fn tried(keys: &[&str], registry: &str) -> Vec<String> {
        let entry = |key: &&str| (key.to_string(), json!({"username": key, "password": "pw"}));
        let file = json!({"auths": serde_json::Map::from_iter(keys.iter().map(entry))});
        let user = |login| match login {
            Login::Password { user, .. } => user,
            other => panic!("{other:?}"),
        };
        find(&file, registry)
            .into_iter()
            .flatten()
            .map(user)
            .collect()
    }

    #[test]
    fn keys_match_as_they_do_for_the_kubelet() {
        for (key, registry, is_match) in [
            ("a.example/", "a.example", true),
            ("a.example/team", "a.example", true),
            ("a.example/team/", "a.example", true),
            ("a.example/team/web", "a.example", true),
            ("a.example/v2/team", "a.example", true),
            ("a.example/ops", "a.example", false),
            ("a.example/team/web/more", "a.example", false),
            ("*.example", "a.example", true),
            ("*.example/team", "a.example", true),
            ("*.example", "b.a.example", false),
            ("*.example", "a.example.org", false),
            ("*.example", "a.example:5000", false),
            ("*.example:5000", "a.example:5000", true),
            ("a.example:*", "a.example:5000", false),
            ("eu-*-1.*.example", "eu-west-1.a.example", true),
            ("eu-*-1.*.example", "eu-1.a.example", false),
            ("registry-1.docker.io/team", "docker.io", true),
            ("*.docker.io", "registry-1.docker.io", true),
            ("", "a.example", false),
        ] {
            assert_eq!(
                !tried(&[key], registry).is_empty(),
                is_match,
                "{key} for {registry}"
            );
        }
    }

    #[test]
    fn every_matching_login_is_tried_from_the_most_specific_on() {
        let keys = [
            "*.example",
            "a.example",
            "https://a.example/ops",
            "https://a.example/team",
        ];
        assert_eq!(tried(&keys, "a.example"), [keys[3], keys[1], keys[0]]);
        assert_eq!(tried(&keys[2..3], "a.example"), [keys[2]]);
    }

    #[test]
    fn nulls_and_unusable_entries_do_not_hide_a_login() {
        let auths = json!({
            "a.example": {"auth": null, "username": "me", "password": "pw", "identitytoken": "t"},
            "a.example/team": {"auth": "?"},
            "a.example/team/web": null,
        });
        let file = json!({"auths": auths, "credHelpers": null, "credsStore": null});
        let (user, password) = ("me".into(), "pw".into());
        assert_eq!(
            find(&file, "a.example"),
            Ok(vec![
                Login::Password { user, password },
                Login::IdentityToken("t".into())
            ])
        );
    }

    #[test]
    fn a_registrys_own_helper_goes_before_the_store_and_a_pull_secret_runs_none() {
        let file = json!({"auths": {"a.example": {}}, "credsStore": "desktop", "credHelpers": {"b.example": "cloud"}});
        for (registry, name) in [("a.example", "desktop"), ("b.example", "cloud")] {
            assert_eq!(
                find(&file, registry),
                Ok(vec![Login::Helper(Helper::new(name, registry))])
            );
        }
        let secrets = [("pull".into(), file.to_string().into_bytes())];
        assert_eq!(
            Credentials::of_secrets(&secrets, &"a.example/web".parse().unwrap()).logins,
            [Login::Anonymous]
        );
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
                Ok(vec![Login::Password {
                    user: "me".into(),
                    password: "pass:word".into()
                }])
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
