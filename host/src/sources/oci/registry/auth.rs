//! Answers a registry's challenge with a password, or with a token from its token server.

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE},
};
use serde::Deserialize;

use super::{
    Registry, RegistryError,
    error::describe,
    transport::{address, read_body},
};
use crate::sources::oci::credentials::Login;

const MAX_TOKEN_RESPONSE_BYTES: usize = 1 << 20;

/// How a registry wants its clients to log in.
#[derive(Clone, PartialEq)]
pub(super) enum Challenge {
    Basic,
    Bearer {
        realm: String,
        service: Option<String>,
        /// Asked for beside the rights on the repository.
        other_scopes: Vec<String>,
    },
}

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry<'_> {
    /// Only the registry itself may challenge, or a server that it redirects to could ask for the
    /// password. A token is preferred, since the password then goes to the token server alone.
    pub(super) fn challenge_in(&self, response: &Response) -> Option<Challenge> {
        if response.url().origin() != self.transport.base.origin() {
            return None;
        }
        let headers = response.headers().get_all(WWW_AUTHENTICATE);
        let offered = headers
            .iter()
            .filter_map(|header| header.to_str().ok())
            .flat_map(|header| http_auth::ChallengeParser::new(header).map_while(Result::ok));
        let mut basic = None;
        for challenge in offered {
            let parameter = |wanted: &str| {
                let mut parameters = challenge.params.iter();
                let (_, value) = parameters.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
                Some(value.to_unescaped())
            };
            if challenge.scheme.eq_ignore_ascii_case("basic") {
                basic = Some(Challenge::Basic);
            } else if challenge.scheme.eq_ignore_ascii_case("bearer")
                && let Some(realm) = parameter("realm")
            {
                // A challenge on `/v2/` is about no repository, so its scope is a placeholder.
                let scopes = parameter("scope").filter(|_| *response.url() != self.transport.base);
                let other_scopes = scopes
                    .iter()
                    .flat_map(|scopes| scopes.split_whitespace())
                    .filter(|scope| *scope != self.own_scope())
                    .map(str::to_owned)
                    .collect();
                return Some(Challenge::Bearer {
                    realm,
                    service: parameter("service"),
                    other_scopes,
                });
            }
        }
        basic
    }

    /// The headers that answer the latest challenge. A password is sent only after a challenge.
    pub(super) async fn authorize(&self, login: &Login) -> Result<HeaderMap, RegistryError> {
        match (&self.challenge, login) {
            (_, Login::Token(_)) | (Some(Challenge::Basic), _) => headers_of(login),
            (None, _) => Ok(HeaderMap::new()),
            (
                Some(Challenge::Bearer {
                    realm,
                    service,
                    other_scopes,
                }),
                _,
            ) => {
                let mut url = Url::parse(realm)
                    .ok()
                    .filter(|url| matches!(url.scheme(), "http" | "https"))
                    .ok_or_else(|| "the registry names an invalid token server".to_owned())?;
                url.query_pairs_mut()
                    .extend_pairs(service.iter().map(|service| ("service", service)))
                    .append_pair("scope", &self.own_scope())
                    .extend_pairs(other_scopes.iter().map(|scope| ("scope", scope)));
                headers_of(&Login::Token(self.fetch_token(&url, login).await?))
            }
        }
    }

    async fn fetch_token(&self, url: &Url, login: &Login) -> Result<String, RegistryError> {
        let server = address(url);
        if *login != Login::Anonymous && !self.transport.may_receive_password(url) {
            return Err(RegistryError::Other(format!(
                "the token server {server} has no TLS, so the password was not sent; \
                 to send it unencrypted, pass --oci-plain-http {server}"
            )));
        }
        let headers = headers_of(login)?;
        let response = match login {
            Login::IdentityToken(token) => self.exchange(url, token).await?,
            _ => {
                self.transport
                    .send(&Method::GET, url, headers.clone(), None)
                    .await?
            }
        };
        let failed =
            |problem: &str| RegistryError::Other(format!("the token server {server} {problem}"));
        match response.status() {
            status if status.is_success() => {}
            StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                return Err(self.denied(response, &headers).await);
            }
            _ => {
                let answer = describe(response, &self.credentials.logins, &headers).await;
                return Err(failed(&format!("answered {answer}")));
            }
        }
        let body = read_body(response, MAX_TOKEN_RESPONSE_BYTES)
            .await?
            .ok_or_else(|| failed("sent more than 1 MiB"))?;
        // The parser's error is dropped, because it could quote the token.
        serde_json::from_slice::<TokenResponse>(&body)
            .into_iter()
            .flat_map(|response| [response.token, response.access_token])
            .flatten()
            .find(|token| !token.is_empty())
            .ok_or_else(|| failed("sent no token"))
    }

    /// OAuth 2's refresh grant, which takes in a form what a GET has in its query.
    async fn exchange(&self, url: &Url, identity_token: &str) -> Result<Response, String> {
        let scopes = url.query_pairs().filter(|(name, _)| name == "scope");
        let scope = Vec::from_iter(scopes.map(|(_, scope)| scope)).join(" ");
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(url.query_pairs().filter(|(name, _)| name != "scope"))
            .extend_pairs([
                ("grant_type", "refresh_token"),
                ("client_id", "davit"),
                ("scope", &scope),
                ("refresh_token", identity_token),
            ])
            .finish();
        let mut url = url.clone();
        url.set_query(None);
        let headers = HeaderMap::from_iter([(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-www-form-urlencoded"),
        )]);
        self.transport
            .send(&Method::POST, &url, headers, Some(form.into()))
            .await
    }

    fn own_scope(&self) -> String {
        format!(
            "repository:{}:{}",
            self.reference.repository(),
            self.actions
        )
    }
}

fn headers_of(login: &Login) -> Result<HeaderMap, RegistryError> {
    let value = match login {
        Login::Anonymous | Login::IdentityToken(_) | Login::Helper(_) => {
            return Ok(HeaderMap::new());
        }
        Login::Password { user, password } => {
            format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
        }
        Login::Token(token) => format!("Bearer {token}"),
    };
    let mut value = HeaderValue::try_from(value)
        .map_err(|_| "the registry's token has characters that HTTP does not allow".to_owned())?;
    value.set_sensitive(true);
    Ok(HeaderMap::from_iter([(AUTHORIZATION, value)]))
}
