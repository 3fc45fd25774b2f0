//! The error type of every call that a guest or a sync makes to the host.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::encoding;
use crate::{gate::Interruption, text::truncate};

/// An error from the API server, or from the host itself.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize, thiserror::Error)]
#[error("{message} ({reason})")]
#[non_exhaustive]
pub struct ApiError {
    /// The HTTP status, or 0 if the error is the host's.
    pub code: u16,
    /// A `Status` reason such as `NotFound`, or one of this type's constants. More reasons may be
    /// added.
    pub reason: String,
    /// A sentence for people.
    pub message: String,
    /// The API server's `Status`, unchanged.
    #[serde(with = "encoding::optional_bytes")]
    pub status: Option<Bytes>,
}

impl ApiError {
    /// The call is outside what the component declared or the operator allows.
    pub const NOT_GRANTED: &str = "NotGranted";
    /// The call is malformed.
    pub const INVALID_ARGUMENT: &str = "InvalidArgument";
    /// The call would exceed one of the host's limits.
    pub const LIMIT_EXCEEDED: &str = "LimitExceeded";
    /// The sync has lost its permit, or never had one. A write may have been sent already.
    pub const INTERRUPTED: &str = "Interrupted";
    /// No answer came. A write may have been applied anyway.
    pub const UNREACHABLE: &str = "Unreachable";
    /// The host lacks what the call needs, such as a cluster or a secret's file.
    pub const UNAVAILABLE: &str = "Unavailable";
    /// A watchdog refuses the work.
    pub const WATCHDOG_REFUSED: &str = "WatchdogRefused";

    /// An error that comes from the host, not from the API server.
    pub fn host(reason: &str, message: impl Into<String>) -> Self {
        Self {
            code: 0,
            reason: reason.into(),
            message: message.into(),
            status: None,
        }
    }

    /// A malformed call.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::host(Self::INVALID_ARGUMENT, message)
    }

    /// A call that would exceed a limit.
    pub fn limit(message: impl Into<String>) -> Self {
        Self::host(Self::LIMIT_EXCEEDED, message)
    }

    /// The error in an HTTP response, whose body need not be a `Status`.
    pub fn from_response(code: u16, body: Bytes) -> Self {
        #[derive(Deserialize)]
        struct Status {
            #[serde(default)]
            reason: String,
            message: String,
        }
        let (reason, message, status) = match serde_json::from_slice::<Status>(&body) {
            Ok(status) => (status.reason, status.message, Some(body)),
            Err(_) => (
                String::new(),
                format!(
                    "HTTP {code}: {}",
                    truncate(String::from_utf8_lossy(&body).trim(), 512)
                ),
                None,
            ),
        };
        let reason = match (reason.as_str(), code) {
            ("", 404) => "NotFound".into(),
            ("", _) => "Unknown".into(),
            _ => reason,
        };
        Self {
            code,
            reason,
            message,
            status,
        }
    }

    /// Whether the object, or its kind, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code == 404
    }

    /// Whether a write that failed like this may have been applied.
    pub fn outcome_is_unknown(&self) -> bool {
        self.code >= 500
            || (self.code == 0
                && [Self::UNREACHABLE, Self::INTERRUPTED].contains(&self.reason.as_str()))
    }
}

impl From<Interruption> for ApiError {
    fn from(cause: Interruption) -> Self {
        Self::host(Self::INTERRUPTED, cause.to_string())
    }
}
