//! Sorts the errors of outbound HTTP into the kinds that `wasi:http` tells apart.

use std::{error::Error, io};

use davit_core::{guest::imports::HttpFailure, text};

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Failure {
    pub(super) kind: HttpFailure,
    message: String,
}

impl Failure {
    pub(super) fn new(kind: HttpFailure, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    /// The innermost cause that is recognised decides the kind.
    pub(super) fn of(error: &(dyn Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |&error| cause_of(error));
        let kind = causes.filter_map(kind_of).last();
        Self::new(kind.unwrap_or(HttpFailure::Other), text::chain(error))
    }
}

/// The `source` of an I/O error skips the error that it wraps.
fn cause_of<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(error) => Some(error.get_ref()?),
        None => error.source(),
    }
}

fn kind_of(error: &(dyn Error + 'static)) -> Option<HttpFailure> {
    use io::ErrorKind::*;

    if let Some(failure) = error.downcast_ref::<Failure>() {
        Some(failure.kind)
    } else if let Some(error) = error.downcast_ref::<rustls::Error>() {
        Some(match error {
            rustls::Error::InvalidCertificate(_) => HttpFailure::TlsCertificate,
            rustls::Error::AlertReceived(_) => HttpFailure::TlsAlert,
            _ => HttpFailure::TlsProtocol,
        })
    } else if let Some(error) = error.downcast_ref::<hyper::Error>() {
        let is_closed = error.is_incomplete_message() || error.is_canceled() || error.is_closed();
        Some(match is_closed {
            true => HttpFailure::ConnectionClosed,
            false => HttpFailure::Protocol,
        })
    } else {
        match error.downcast_ref::<io::Error>()?.kind() {
            ConnectionRefused => Some(HttpFailure::ConnectionRefused),
            HostUnreachable | NetworkUnreachable | AddrNotAvailable => {
                Some(HttpFailure::Unroutable)
            }
            TimedOut => Some(HttpFailure::ConnectTimeout),
            ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof => {
                Some(HttpFailure::ConnectionClosed)
            }
            _ => None,
        }
    }
}
