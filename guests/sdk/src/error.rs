//! How a sync ends.

use std::{fmt, time::Duration};

use kube::core::Status;

use crate::bindings::davit::controller::types;

/// The result of anything that a guest does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What follows a sync that did not fail.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Action {
    /// Nothing, until something changes. It resets the key's backoff.
    Done,
    /// As `Done`, but sync again after this long at the latest.
    RequeueAfter(Duration),
    /// Not finished: back off as after a failure, but log only at debug.
    Requeue,
}

/// Any failure. `?` makes one from every error type, and keeps its chain of causes in the message.
///
/// Returned from a sync, it is logged and retried with backoff, unless it is [terminal](Self::terminal) or a
/// [requeue](Self::requeue).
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

    /// An error as the host or the API server would give it. The code is 0 for the host's.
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

    /// Says what was being done. The reason and the handling stay.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }

    /// Marks a failure that no retry can mend: it is logged, and the key rests until it is queued again.
    pub fn terminal(mut self) -> Self {
        self.0.handling = Handling::Terminal;
        self
    }

    /// Marks an expected setback: the sync ends as with [`Action::Requeue`], and the host's status shows the message.
    pub fn requeue(mut self) -> Self {
        self.0.handling = Handling::Requeue;
        self
    }

    /// Whether it was marked with [`Self::terminal`].
    pub fn is_terminal(&self) -> bool {
        self.0.handling == Handling::Terminal
    }

    /// Whether it was marked with [`Self::requeue`].
    pub fn is_requeue(&self) -> bool {
        self.0.handling == Handling::Requeue
    }

    /// The API server's HTTP status, if the error is the server's.
    pub fn code(&self) -> Option<u16> {
        self.0
            .refusal
            .as_ref()
            .map(|it| it.code)
            .filter(|code| *code != 0)
    }

    /// The API server's reason, such as `NotFound`, or the host's, such as `NotGranted`.
    pub fn reason(&self) -> Option<&str> {
        self.0.refusal.as_ref().map(|it| it.reason.as_str())
    }

    /// The API server's whole answer, with its causes.
    pub fn status(&self) -> Option<Status> {
        serde_json::from_slice(self.0.refusal.as_ref()?.status.as_ref()?).ok()
    }

    /// The object, or its namespace or kind, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// A precondition failed, or an apply met another manager's fields.
    pub fn is_conflict(&self) -> bool {
        self.reason() == Some("Conflict")
    }

    /// A create met an object of that name.
    pub fn is_already_exists(&self) -> bool {
        self.reason() == Some("AlreadyExists")
    }

    /// The API server's validation refused the object.
    pub fn is_invalid(&self) -> bool {
        self.reason() == Some("Invalid")
    }

    /// The call is outside what the guest declared, or what the operator allows.
    pub fn is_not_granted(&self) -> bool {
        self.reason() == Some("NotGranted")
    }

    /// The watchdog's check is false, or could not be made.
    pub fn is_watchdog_refusal(&self) -> bool {
        self.reason() == Some("WatchdogRefused")
    }
}

// `Error` is no `std::error::Error`, or this would overlap with `From<T> for T`.
impl<E: Into<Box<dyn std::error::Error>>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(chain(&*error.into()))
    }
}

fn chain(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |it| it.source()).take(16) {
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

    /// Turns a write that lost a race (`Conflict`, `AlreadyExists`) into a [requeue](Error::requeue).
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
