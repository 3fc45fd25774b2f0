//! Why a request to a registry failed. No message holds a URL's query, which may be a signature.

use davit_core::text;
use reqwest::{Response, StatusCode};

use super::transport::read_start;

const MAX_ERROR_PAGE_BYTES: usize = 8 << 10;
const MAX_QUOTE_BYTES: usize = 400;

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
/// one outage look like a new error.
pub(super) async fn describe(response: Response) -> String {
    let status = response.status();
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        return status.to_string();
    }
    let page = read_start(response, MAX_ERROR_PAGE_BYTES).await;
    match one_line(&String::from_utf8_lossy(&page.unwrap_or_default())) {
        words if words.is_empty() => status.to_string(),
        words => format!("{status}: {words}"),
    }
}

/// Makes another program's text fit for a message.
pub(in crate::sources) fn one_line(words: &str) -> String {
    text::truncate(&text::without_queries(words), MAX_QUOTE_BYTES)
        .replace(char::is_control, " ")
        .trim()
        .into()
}
