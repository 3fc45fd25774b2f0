//! Which writes are safe to send as dry runs.

use davit_core::guest::imports::{ApiError, Operation, Request};

use crate::Client;

/// The reason of the error for a write that is not sent.
pub const NOT_SUPPORTED: &str = "DryRunNotSupported";

/// Whether the write replaces or deletes an object, or a part of one. Other subresources act, as
/// an eviction or a proxy does.
pub fn edits_object(request: &Request) -> bool {
    const PARTS: [&str; 6] = [
        "status",
        "scale",
        "approval",
        "finalize",
        "ephemeralcontainers",
        "resize",
    ];
    let edits = matches!(
        request.operation(),
        Operation::Update(_) | Operation::Patch(..)
    );
    request.subresource().is_empty() || (edits && PARTS.contains(&request.subresource()))
}

/// Whether the write is a question, such as a SubjectAccessReview, and stores nothing.
pub fn is_review(request: &Request) -> bool {
    ["authentication.k8s.io", "authorization.k8s.io"].contains(&request.resource().group.as_str())
}

/// An aggregated API with storage of its own may ignore the option, and store the write.
pub(super) async fn check(client: &Client, request: &Request) -> Result<(), ApiError> {
    let resource = request.resource();
    if is_review(request) || (edits_object(request) && client.honours_dry_runs(resource).await?) {
        return Ok(());
    }
    let message = format!("{} may not support dry runs", request.resource_name());
    Err(ApiError::host(NOT_SUPPORTED, message))
}
