//! `davit:controller/http-client`.

use std::time::Duration;

use davit_core::{
    BoxError,
    guest::imports::{
        ApiError, AsyncCall, HttpRequest, HttpResponse, HttpTimeouts, MAX_BODY_BYTES,
    },
};
use http::{HeaderMap, HeaderName, header::CONTENT_LENGTH};
use wasmtime_wasi_http::DEFAULT_FORBIDDEN_HEADERS;

use super::{GuestResult, http::MAX_METHOD_BYTES};
use crate::{
    bindings::wit::http_client::{Headers, Host, Response},
    instance::{MAX_HEADER_BYTES, State},
};

impl Host for State {
    async fn send(
        &mut self,
        method: String,
        url: String,
        headers: Headers,
        body: Vec<u8>,
        timeout_ms: Option<u64>,
    ) -> GuestResult<Response> {
        let header_bytes = headers
            .iter()
            .map(|(name, value)| name.len() + value.len() + 4)
            .sum();
        for (part, bytes, limit) in [
            ("method", method.len(), MAX_METHOD_BYTES),
            ("headers", header_bytes, MAX_HEADER_BYTES),
            ("body", body.len(), MAX_BODY_BYTES),
        ] {
            if bytes > limit {
                return Err(ApiError::limit(format!(
                    "the limit for a request's {part} is {limit} bytes"
                ))
                .into());
            }
        }
        let timeout = timeout_ms.map(Duration::from_millis);
        let parse = || {
            Ok::<_, BoxError>(HttpRequest {
                method: method.parse()?,
                uri: url.parse()?,
                headers: header_map(headers)?,
                body: body.into(),
                timeouts: HttpTimeouts {
                    connect: timeout,
                    first_byte: timeout,
                    between_bytes: timeout,
                },
            })
        };
        let request = parse().map_err(|error| ApiError::invalid(error.to_string()))?;
        let response: HttpResponse = self.invocation.call_async(AsyncCall::Http(request)).await?;
        let headers = response.headers.iter();
        Ok(Response {
            status: response.status.as_u16(),
            headers: headers
                .map(|(name, value)| {
                    (
                        name.to_string(),
                        String::from_utf8_lossy(value.as_bytes()).into(),
                    )
                })
                .collect(),
            body: response.body.into(),
        })
    }
}

fn header_map(headers: Headers) -> Result<HeaderMap, BoxError> {
    let mut map = HeaderMap::new();
    for (name, value) in headers {
        let name: HeaderName = name.parse()?;
        if !DEFAULT_FORBIDDEN_HEADERS.contains(&name) && name != CONTENT_LENGTH {
            map.try_append(name, value.try_into()?)?;
        }
    }
    Ok(map)
}
