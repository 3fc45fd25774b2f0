//! Why a request to a registry failed. No message holds a URL's query, which may be a signature,
//! or a credential that a server has repeated.

use std::collections::HashSet;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use davit_core::text;
use reqwest::{
    Response, StatusCode,
    header::{AUTHORIZATION, HeaderMap},
};

use super::transport::read_start;
use crate::sources::oci::credentials::Login;

const MAX_ERROR_PAGE_BYTES: usize = 8 << 10;
const MAX_QUOTE_BYTES: usize = 400;
/// A page that shares this many bytes in a row with a secret is taken to repeat the secret.
const SECRET_PART_BYTES: usize = 8;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(in crate::sources) enum RegistryError {
    /// The registry or its token server does not accept the login.
    #[error("the registry refused access ({cause}); {remedy}")]
    Denied { cause: String, remedy: String },
    #[error("the registry does not have it; check the repository and the tag, or push it")]
    NotFound,
    /// The registry does not implement the request's method.
    #[error("the registry does not support the request")]
    Unsupported,
    #[error("{0}")]
    Other(String),
}

impl From<String> for RegistryError {
    fn from(message: String) -> Self {
        Self::Other(message)
    }
}

impl From<RegistryError> for String {
    fn from(error: RegistryError) -> Self {
        error.to_string()
    }
}

/// The status of a failed response and, unless the failure is temporary, the server's own words.
///
/// Pages about temporary failures often hold a request ID. Quoting those would make every poll of
/// one outage look like a new error. `sent` are the headers of the request.
pub(super) async fn describe(response: Response, logins: &[Login], sent: &HeaderMap) -> String {
    let status = response.status();
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        return status.to_string();
    }
    let page = read_start(response, MAX_ERROR_PAGE_BYTES).await;
    let page = page.unwrap_or_default();
    let page = String::from_utf8_lossy(&page);
    match one_line(&page) {
        words if words.is_empty() => status.to_string(),
        // Hiding only the matches could leave the rest of an escaped secret.
        _ if secrets(logins, sent)
            .iter()
            .any(|secret| repeats(&page, secret)) =>
        {
            format!("{status}, with a page that is not shown because it may hold a credential")
        }
        words => format!("{status}: {words}"),
    }
}

fn secrets(logins: &[Login], sent: &HeaderMap) -> Vec<String> {
    let mut secrets = Vec::new();
    for login in logins {
        match login {
            Login::Anonymous | Login::Helper(_) => {}
            Login::Password { user, password } => secrets.extend([
                password.clone(),
                STANDARD_NO_PAD.encode(password),
                STANDARD_NO_PAD.encode(format!("{user}:{password}")),
            ]),
            Login::Token(token) | Login::IdentityToken(token) => secrets.push(token.clone()),
        }
    }
    // A token from the token server is in no login.
    let header = sent.get(AUTHORIZATION).map(|header| header.as_bytes());
    let token = header.and_then(|header| header.strip_prefix(b"Bearer "));
    secrets.extend(token.map(|token| String::from_utf8_lossy(token).into_owned()));
    secrets.retain(|secret| !secret.is_empty());
    secrets
}

/// Also finds a secret that was cut short, or escaped for JSON, HTML or a URL. Those escapes
/// leave letters and digits as they are.
fn repeats(page: &str, secret: &str) -> bool {
    let parts: HashSet<_> = page.as_bytes().windows(SECRET_PART_BYTES).collect();
    let mut secret_parts = secret.as_bytes().windows(SECRET_PART_BYTES);
    let mut words = secret.split(|character: char| !character.is_ascii_alphanumeric());
    secret_parts.any(|part| parts.contains(part)) || words.all(|word| page.contains(word))
}

/// Makes another program's text fit for a message.
pub(in crate::sources) fn one_line(words: &str) -> String {
    text::truncate(&text::without_queries(words), MAX_QUOTE_BYTES)
        .replace(char::is_control, " ")
        .trim()
        .into()
}
