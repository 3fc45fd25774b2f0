//! The API server's admission and conversion reviews, and what answers them.

mod conversion;
mod request;
#[cfg(test)]
mod tests;
mod verdict;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

pub use self::{
    conversion::ConversionRequest,
    request::AdmissionRequest,
    verdict::{Decision, Outcome, Verdict},
};
use crate::text::truncate;

/// The largest review: an update of a 3 MiB object holds that object twice.
pub const MAX_REVIEW_BYTES: usize = 7 << 20;

/// Answers the requests of one admission webhook.
#[async_trait]
pub trait Admitter: Send + Sync {
    /// Gives up at `deadline`.
    async fn admit(
        &self,
        request: &AdmissionRequest,
        deadline: Instant,
    ) -> Result<Verdict, WebhookError>;
}

/// Converts the objects of one custom resource.
#[async_trait]
pub trait Converter: Send + Sync {
    /// Returns `object` in `api_version`, or gives up at `deadline`.
    async fn convert(
        &self,
        object: Bytes,
        api_version: &str,
        deadline: Instant,
    ) -> Result<Vec<u8>, WebhookError>;
}

/// Why a webhook has no answer.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WebhookError {
    /// The code returned an error, or an answer that breaks the rules.
    #[error("{0}")]
    Failed(String),
    /// The code trapped or panicked.
    #[error("it crashed: {0}")]
    Crashed(String),
    /// The code ran past its deadline.
    #[error("it ran past its deadline")]
    TimedOut,
    /// The code could not be run in time, through no fault of its own.
    #[error("{0}")]
    Unavailable(String),
    /// Too many requests are waiting.
    #[error("too many requests are waiting")]
    Overloaded,
}

/// Returns the `request` of a review of this `api_version` and `kind`.
fn request_of<'a>(body: &'a [u8], api_version: &str, kind: &str) -> Result<&'a str, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Review<'a> {
        api_version: String,
        kind: String,
        #[serde(borrow)]
        request: &'a RawValue,
    }

    let review: Review = parse(body).map_err(|error| format!("the body is no {kind}: {error}"))?;
    if review.api_version != api_version || review.kind != kind {
        return Err(format!("the body is no {kind} of {api_version}"));
    }
    Ok(review.request.get())
}

/// Shortens the error, because Serde quotes its input in full.
fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| truncate(&error.to_string(), 256).into())
}
