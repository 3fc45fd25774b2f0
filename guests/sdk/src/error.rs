//! How a sync ends.

use std::{fmt, time::Duration};

use kube::core::Status;

use crate::bindings::davit::controller::types;

/// The result of anything that a guest does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the host does after a sync that did not fail.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Action {
    /// Waits for the next change, and resets the key's backoff.
    Done,
    /// Like `Done`, but syncs again after this delay at the latest.
    RequeueAfter(Duration),
    /// Retries with backoff, as after a failure, but logs only at debug level.
    Requeue,
}

/// Any failure. `?` converts every error type into this one, and keeps the chain of causes in the
/// message.
///
/// When a sync returns an error, the host logs the error and retries with backoff, unless the error
/// is marked [terminal](Self::terminal) or [requeue](Self::requeue).
pub struct Error(Box<Inner>);

struct Inner {
    message: String,
    handling: Handling,
    refusal: Option<types::Error>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Handling {
    Retry,
    Requeue,
    Terminal,
}

impl Error {
    /// A failure with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            message: message.into(),
            handling: Handling::Retry,
            refusal: None,
        }))
    }

    /// Builds an error like one from the API server, or from the host if `code` is 0.
    pub fn refusal(code: u16, reason: &str, message: impl Into<String>) -> Self {
        Self::from_host(types::Error {
            code,
            reason: reason.into(),
            message: message.into(),
            status: None,
        })
    }

    pub(crate) fn invalid_argument(message: String) -> Self {
        Self::refusal(0, "InvalidArgument", message)
    }

    pub(crate) fn not_granted(message: String) -> Self {
        Self::refusal(0, "NotGranted", message)
    }

    pub(crate) fn from_host(refusal: types::Error) -> Self {
        let mut error = Self::new(match refusal.reason.as_str() {
            "" => refusal.message.clone(),
            reason => format!("{} ({reason})", refusal.message),
        });
        error.0.refusal = Some(refusal);
        error
    }

    /// Adds what was being done to the message. The reason and any terminal or requeue mark are
    /// kept.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }

    /// Marks a failure that retrying cannot fix. The host logs the error, and does not sync the key
    /// until something queues the key again. Use this only if the cause lies in watched objects.
    pub fn terminal(mut self) -> Self {
        self.0.handling = Handling::Terminal;
        self
    }

    /// Marks an expected, temporary failure. The sync ends as with [`Action::Requeue`], and the
    /// host's status shows the message.
    pub fn requeue(mut self) -> Self {
        self.0.handling = Handling::Requeue;
        self
    }

    /// Whether the error was marked with [`Self::terminal`].
    pub fn is_terminal(&self) -> bool {
        self.0.handling == Handling::Terminal
    }

    /// Whether the error was marked with [`Self::requeue`].
    pub fn is_requeue(&self) -> bool {
        self.0.handling == Handling::Requeue
    }

    /// The API server's HTTP status, if the error is the server's.
    pub fn code(&self) -> Option<u16> {
        self.0
            .refusal
            .as_ref()
            .map(|refusal| refusal.code)
            .filter(|code| *code != 0)
    }

    /// The API server's reason, such as `NotFound`, or the host's, such as `NotGranted`.
    pub fn reason(&self) -> Option<&str> {
        self.0
            .refusal
            .as_ref()
            .map(|refusal| refusal.reason.as_str())
    }

    /// The `Status` that the API server returned, including its causes.
    pub fn status(&self) -> Option<Status> {
        serde_json::from_slice(self.0.refusal.as_ref()?.status.as_ref()?).ok()
    }

    /// The object, or its namespace or kind, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// A precondition failed, or an apply conflicted with another field manager.
    pub fn is_conflict(&self) -> bool {
        self.reason() == Some("Conflict")
    }

    /// A create failed because an object of that name exists.
    pub fn is_already_exists(&self) -> bool {
        self.reason() == Some("AlreadyExists")
    }

    /// The API server's validation, or an admission policy, refused the object. A policy can change
    /// without an event for the object, so do not make such an error [terminal](Self::terminal).
    pub fn is_invalid(&self) -> bool {
        self.reason() == Some("Invalid")
    }

    /// The call is outside what the guest declared, or what the operator allows.
    pub fn is_not_granted(&self) -> bool {
        self.reason() == Some("NotGranted")
    }

    /// The watchdog's check returned false, or could not be run.
    pub fn is_watchdog_refusal(&self) -> bool {
        self.reason() == Some("WatchdogRefused")
    }
}

// `Error` must not implement `std::error::Error`, or this would overlap with `From<T> for T`.
impl<E: Into<Box<dyn std::error::Error>>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(chain(&*error.into()))
    }
}

fn chain(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).take(16) {
        let cause = cause.to_string();
        if !message.ends_with(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Shorthands on any `Result`.
pub trait ResultExt<T>: crate::sealed::Sealed {
    /// See [`Error::context`].
    fn context(self, doing: impl fmt::Display) -> Result<T>;

    /// See [`Error::terminal`].
    fn terminal(self) -> Result<T>;

    /// Turns "not found" into `None`.
    fn optional(self) -> Result<Option<T>>;

    /// Turns a write that lost a race (`Conflict`, `AlreadyExists`) into a
    /// [requeue](Error::requeue).
    fn requeue_if_stale(self) -> Result<T>;
}

impl<T, E: Into<Error>> ResultExt<T> for Result<T, E> {
    fn context(self, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error.into().context(doing))
    }

    fn terminal(self) -> Result<T> {
        self.map_err(|error| error.into().terminal())
    }

    fn optional(self) -> Result<Option<T>> {
        match self.map_err(Into::into) {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    fn requeue_if_stale(self) -> Result<T> {
        match self.map_err(Into::into) {
            Err(error) if error.is_conflict() || error.is_already_exists() => Err(error.requeue()),
            other => other,
        }
    }
}
