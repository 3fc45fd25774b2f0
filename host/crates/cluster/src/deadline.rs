//! A deadline for API calls that must be quicker than the client's own.

use std::time::Duration;

use davit_core::guest::imports::ApiError;

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    let late = |_| {
        ApiError::host(
            ApiError::UNREACHABLE,
            format!("the API server did not answer within {limit:?}"),
        )
    };
    tokio::time::timeout(limit, call).await.map_err(late)?
}

/// Whether the API server is at fault rather than the call, so that the same call may work later.
pub(crate) fn is_transient(error: &ApiError) -> bool {
    matches!(error.code, 429 | 502..=504)
        || (error.code == 0 && error.reason == ApiError::UNREACHABLE)
}
