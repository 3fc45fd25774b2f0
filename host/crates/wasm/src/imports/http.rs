//! `wasi:http/outgoing-handler`. Both bodies are buffered, so that an exchange is one call, which
//! passes the grant check and the write gate once.

use std::sync::Arc;

use bytes::Bytes;
use davit_core::{
    guest::imports::{
        ApiError, AsyncCall, HttpFailure, HttpRequest, HttpResponse, HttpTimeouts, MAX_BODY_BYTES,
    },
    guest::limits::{Limit, Quota},
};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{Instrument, instrument::WithSubscriber};
use wasmtime::{
    StoreContextMut,
    component::{Linker, Resource},
};
use wasmtime_wasi_http::{
    Error, RequestOptions, WasiBody, WasiHttpHooks, WasiHttpView,
    p2::bindings::http::types::{HostOutgoingRequest, Method, OutgoingRequest},
};

use super::CurrentInvocation;
use crate::instance::State;

/// How much of a request's body the guest can write before it sends the request.
const BODY_CHUNK_BYTES: usize = 64 << 10;
pub(super) const MAX_METHOD_BYTES: usize = 64;

type Completion = Box<dyn Future<Output = Result<(), Error>> + Send>;

pub(crate) struct HttpHooks {
    invocation: CurrentInvocation,
    quota: Arc<Quota>,
    /// Requests in flight and unread responses.
    exchanges: Arc<Semaphore>,
}

impl HttpHooks {
    pub(crate) fn new(invocation: CurrentInvocation, quota: Arc<Quota>) -> Self {
        let exchanges = Arc::new(Semaphore::new(quota.limits().count(Limit::HttpRequests)));
        Self {
            invocation,
            quota,
            exchanges,
        }
    }
}

/// Wasmtime accepts a method name of any length, so a guest could hold megabytes with each handle.
pub(super) fn limit_method_length(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    linker.instance("wasi:http/types@0.2.12")?.func_wrap(
        "[method]outgoing-request.set-method",
        |mut store: StoreContextMut<'_, State>,
         (request, method): (Resource<OutgoingRequest>, Method)| match method {
            Method::Other(name) if name.len() > MAX_METHOD_BYTES => Ok((Err(()),)),
            method => Ok((HostOutgoingRequest::set_method(
                &mut store.data_mut().http(),
                request,
                method,
            )?,)),
        },
    )?;

    Ok(())
}

/// Counts against [`Limit::HttpRequests`] until the response's body is dropped.
struct CountedBody {
    bytes: Bytes,
    _slot: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for CountedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl WasiHttpHooks for HttpHooks {
    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        BODY_CHUNK_BYTES
    }

    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Completion,
    ) -> Box<dyn Future<Output = Result<(Response<WasiBody>, Completion), Error>> + Send> {
        let invocation = self.invocation.get();
        let slot = self.exchanges.clone().try_acquire_owned();
        let slot = slot.map_err(|_| {
            self.quota
                .report(Limit::HttpRequests, "a request was refused")
        });
        let exchange = async move {
            let slot = slot.map_err(|_| Error::ConnectionLimitReached)?;
            let (head, body) = request.into_parts();
            let body = Limited::new(body, MAX_BODY_BYTES)
                .collect()
                .await
                .map_err(|_| Error::HttpRequestBodySize(None))?;
            let call = AsyncCall::Http(HttpRequest {
                method: head.method,
                uri: head.uri,
                headers: head.headers,
                body: body.to_bytes(),
                timeouts: options.map_or_else(HttpTimeouts::default, |options| HttpTimeouts {
                    connect: options.connect_timeout,
                    first_byte: options.first_byte_timeout,
                    between_bytes: options.between_bytes_timeout,
                }),
            });
            let reply: HttpResponse = invocation.call_async(call).await.map_err(translate)?;
            let body = Full::new(Bytes::from_owner(CountedBody {
                bytes: reply.body,
                _slot: slot,
            }));
            let mut response = Response::new(body.map_err(|never| match never {}).boxed_unsync());
            *response.status_mut() = reply.status;
            *response.headers_mut() = reply.headers;
            Ok((response, Box::new(async { Ok(()) }) as Completion))
        };
        Box::new(exchange.in_current_span().with_current_subscriber())
    }
}

/// The host's own limits and interruptions stay internal errors, whose text names the remedy.
fn translate(error: ApiError) -> Error {
    match HttpFailure::from_reason(&error.reason) {
        Some(HttpFailure::Dns) => Error::DnsError {
            rcode: None,
            info_code: None,
        },
        Some(HttpFailure::Unroutable) => Error::DestinationIpUnroutable,
        Some(HttpFailure::ConnectionRefused) => Error::ConnectionRefused,
        Some(HttpFailure::ConnectionClosed) => Error::ConnectionTerminated,
        Some(HttpFailure::ProxyRefused) => Error::DestinationUnavailable,
        Some(HttpFailure::TlsCertificate) => Error::TlsCertificateError,
        Some(HttpFailure::TlsAlert) => Error::TlsAlertReceived {
            alert_id: None,
            alert_message: Some(error.message),
        },
        Some(HttpFailure::TlsProtocol) => Error::TlsProtocolError,
        Some(HttpFailure::ConnectTimeout) => Error::ConnectionTimeout,
        Some(HttpFailure::ResponseTimeout) => Error::HttpResponseTimeout,
        Some(HttpFailure::ReadTimeout) => Error::ConnectionReadTimeout,
        Some(HttpFailure::Incomplete) => Error::HttpResponseIncomplete,
        Some(HttpFailure::Protocol) => Error::HttpProtocolError,
        Some(HttpFailure::Configuration) => Error::ConfigurationError,
        None if error.reason == ApiError::NOT_GRANTED => Error::HttpRequestDenied,
        Some(HttpFailure::Other) | None => Error::InternalError(Some(error.to_string())),
    }
}
