//! The one method that a controller's author writes.

use std::{fmt, time::Duration};

use async_trait::async_trait;

use super::SyncContext;
use crate::{BoxError, gate::Interruption, text};

/// Brings the object or objects behind one key to their desired state.
///
/// The future is dropped when the sync is interrupted: at its deadline, on losing leadership, by a
/// watchdog, or at the end of the grace period. A panic costs this one sync.
#[async_trait]
pub trait Syncer: Send + Sync {
    /// Syncs [`SyncContext::key`].
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError>;
}

#[async_trait]
impl<F, R> Syncer for F
where
    F: Fn(SyncContext) -> R + Send + Sync,
    R: Future<Output = Result<Action, SyncError>> + Send,
{
    async fn sync(&self, cx: SyncContext) -> Result<Action, SyncError> {
        self(cx).await
    }
}

/// What follows a sync that did not fail.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Action {
    /// Nothing, until the key is queued again.
    Done,
    /// Another sync after this long at the latest.
    RequeueAfter(Duration),
    /// A synthetic requeue: it backs off and spends a retry, but is logged at debug.
    Requeue,
}

/// Why a sync failed. `?` turns any error into [`SyncError::Failed`].
#[derive(Debug)]
#[non_exhaustive]
pub enum SyncError {
    /// The key is retried with backoff.
    Failed(BoxError),
    /// The key is not retried.
    Terminal(BoxError),
    /// The sync panicked or trapped. The key is retried with backoff, and an event reports the
    /// panic.
    Panicked(String),
    /// The sync was interrupted.
    Interrupted(Interruption),
}

impl SyncError {
    /// A failure that a retry cannot fix.
    pub fn terminal(error: impl Into<BoxError>) -> Self {
        Self::Terminal(error.into())
    }
}

impl<E: Into<BoxError>> From<E> for SyncError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl fmt::Display for SyncError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(error) | Self::Terminal(error) => f.write_str(&text::chain(&**error)),
            Self::Panicked(message) => f.write_str(message),
            Self::Interrupted(cause) => cause.fmt(f),
        }
    }
}
