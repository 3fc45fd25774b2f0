//! One exchange over `wasi:http`.

use wasip2::{
    clocks::monotonic_clock,
    http::{
        outgoing_handler,
        types::{
            ErrorCode, Fields, IncomingResponse, Method, OutgoingBody, OutgoingRequest,
            RequestOptions, Scheme,
        },
    },
    io::{poll::poll, streams::StreamError},
};

use crate::{
    Error, Result,
    http::{Request, Response, Url},
};

/// The most that one blocking write takes.
const WRITE_BYTES: usize = 4096;
const READ_BYTES: u64 = 64 << 10;

pub(super) fn send(request: &Request, url: &Url) -> Result<Response> {
    let outgoing = head(request, url)?;
    let body = outgoing.body().map_err(refused("body"))?;
    let options = RequestOptions::new();
    let nanoseconds = request.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
    // Each option limits one phase. This timer limits the sum, since the host buffers the response.
    let deadline = monotonic_clock::subscribe_duration(nanoseconds);
    let timeout = Some(nanoseconds);
    let failed = |code| failure(code, url);
    options
        .set_connect_timeout(timeout)
        .map_err(refused("timeout"))?;
    options
        .set_first_byte_timeout(timeout)
        .map_err(refused("timeout"))?;
    options
        .set_between_bytes_timeout(timeout)
        .map_err(refused("timeout"))?;
    let pending = outgoing_handler::handle(outgoing, Some(options)).map_err(failed)?;

    // A write fails if the connection broke or the server responded early. In both cases, reading
    // the response gives the better error.
    let _ = write(body, &request.body);
    poll(&[&pending.subscribe(), &deadline]);
    let response = pending
        .get()
        .ok_or_else(|| failed(ErrorCode::HttpResponseTimeout))?
        .map_err(refused("answer"))?
        .map_err(failed)?;
    read(&response, request.max_response_bytes)
}

fn head(request: &Request, url: &Url) -> Result<OutgoingRequest> {
    let headers = Fields::new();
    for (name, value) in &request.headers {
        headers
            .append(name, value.as_bytes())
            .map_err(|error| format!("the header `{name}` is refused: {error}"))?;
    }
    let method = match request.method.as_str() {
        "GET" => Method::Get,
        "HEAD" => Method::Head,
        "POST" => Method::Post,
        "PUT" => Method::Put,
        "PATCH" => Method::Patch,
        "DELETE" => Method::Delete,
        other => Method::Other(other.into()),
    };
    if !request.body.is_empty() || matches!(method, Method::Post | Method::Put | Method::Patch) {
        headers.set(
            "content-length",
            &[request.body.len().to_string().into_bytes()],
        )?;
    }
    let outgoing = OutgoingRequest::new(headers);
    let path = format!(
        "{}{}",
        url.0.path(),
        url.0
            .query()
            .map_or(String::new(), |query| format!("?{query}"))
    );
    outgoing.set_method(&method).map_err(refused("method"))?;
    outgoing
        .set_scheme(Some(if url.is_https() {
            &Scheme::Https
        } else {
            &Scheme::Http
        }))
        .map_err(refused("scheme"))?;
    outgoing
        .set_authority(Some(url.authority()))
        .map_err(refused("host"))?;
    outgoing
        .set_path_with_query(Some(&path))
        .map_err(refused("path"))?;
    Ok(outgoing)
}

fn write(body: OutgoingBody, bytes: &[u8]) -> Option<()> {
    let stream = body.write().ok()?;
    bytes
        .chunks(WRITE_BYTES)
        .try_for_each(|chunk| stream.blocking_write_and_flush(chunk))
        .ok()?;
    drop(stream);
    OutgoingBody::finish(body, None).ok()
}

fn read(incoming: &IncomingResponse, max_bytes: usize) -> Result<Response> {
    let mut response = Response::new(incoming.status(), vec![]);
    let headers = incoming.headers().entries().into_iter();
    response.headers = headers
        .map(|(name, value)| (name, String::from_utf8_lossy(&value).into()))
        .collect();
    let body = incoming.consume().map_err(refused("answer"))?;
    let stream = body.stream().map_err(refused("answer"))?;
    while response.body.len() <= max_bytes {
        match stream.blocking_read(READ_BYTES) {
            Ok(chunk) => response.body.extend(chunk),
            Err(StreamError::Closed) => return Ok(response),
            Err(StreamError::LastOperationFailed(error)) => {
                return Err(Error::new(error.to_debug_string()).context("the answer broke off"));
            }
        }
    }
    Err(Error::new(format!(
        "the answer has more than {max_bytes} bytes; raise `max_response_bytes`"
    )))
}

fn refused(part: &str) -> impl Fn(()) -> Error {
    move |()| Error::new(format!("the host refuses the request's {part}"))
}

fn failure(code: ErrorCode, url: &Url) -> Error {
    match code {
        ErrorCode::HttpRequestDenied => Error::refusal(
            0,
            "NotGranted",
            "denied: the host must be declared with `Component::host` and granted",
        ),
        // The host formats its own errors as `MESSAGE (REASON)`.
        ErrorCode::InternalError(Some(text)) => {
            match text
                .strip_suffix(')')
                .and_then(|text| text.rsplit_once(" ("))
            {
                Some((message, reason)) => Error::refusal(0, reason, message),
                None => Error::new(text),
            }
        }
        other => {
            let host = url.0.host().unwrap_or_default();
            let message = format!("no answer from {host}: {}", explain(other));
            Error::refusal(0, "Unreachable", message)
        }
    }
}

fn explain(code: ErrorCode) -> String {
    let words = match code {
        ErrorCode::DnsError(_) => "the name cannot be resolved",
        ErrorCode::DestinationUnavailable => "the proxy did not connect",
        ErrorCode::ConnectionRefused => "connection refused",
        ErrorCode::TlsCertificateError => "invalid peer certificate",
        ErrorCode::ConnectionTimeout => "connecting timed out",
        ErrorCode::ConnectionReadTimeout | ErrorCode::HttpResponseTimeout => {
            "the response timed out"
        }
        other => return format!("{other:?}").replace("ErrorCode::", ""),
    };
    words.into()
}
