//! `wasi:http/outgoing-handler`. Both bodies are held whole, so that a request passes the effects
//! seam and the write gate as one piece.

use std::sync::Arc;

use bytes::Bytes;
use davit_core::{
    guest::imports::{ApiError, MAX_BODY_BYTES},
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

use crate::instance::{Scope, State};

/// What a request's body can hold before the request is sent.
const BODY_CHUNK_BYTES: usize = 64 << 10;
const MAX_METHOD_BYTES: usize = 64;

type Completion = Box<dyn Future<Output = Result<(), Error>> + Send>;

pub(crate) struct Outbound {
    pub(crate) scope: Scope,
    quota: Arc<Quota>,
    /// Requests in flight and unread responses.
    exchanges: Arc<Semaphore>,
}

impl Outbound {
    pub(crate) fn new(quota: Arc<Quota>) -> Self {
        let exchanges = Arc::new(Semaphore::new(quota.limits().count(Limit::HttpRequests)));
        Self {
            scope: Scope::default(),
            quota,
            exchanges,
        }
    }
}

/// Wasmtime keeps a method of any length, so each handle could hold the largest value.
pub(crate) fn bound_http_method(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    linker
        .allow_shadowing(true)
        .instance("wasi:http/types@0.2.12")?
        .func_wrap(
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
    linker.allow_shadowing(false);
    Ok(())
}

/// Holds a slot for as long as the host holds the body.
struct CountedBody {
    bytes: Bytes,
    _slot: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for CountedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl WasiHttpHooks for Outbound {
    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        BODY_CHUNK_BYTES
    }

    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Completion,
    ) -> Box<dyn Future<Output = Result<(Response<WasiBody>, Completion), Error>> + Send> {
        let (scope, slot) = (
            self.scope.clone(),
            self.exchanges.clone().try_acquire_owned(),
        );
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
            let sent = scope.effects().map_err(translate)?.http(
                scope.sync.as_ref(),
                Request::from_parts(head, body.to_bytes()),
            );
            let response = match options.and_then(|options| options.first_byte_timeout) {
                Some(timeout) => tokio::time::timeout_at(davit_core::task::after(timeout), sent)
                    .await
                    .map_err(|_| Error::HttpResponseTimeout)?,
                None => sent.await,
            };
            let counted = |bytes| Full::new(Bytes::from_owner(CountedBody { bytes, _slot: slot }));
            let response = response.map_err(translate)?.map(|bytes| {
                counted(bytes)
                    .map_err(|never| match never {})
                    .boxed_unsync()
            });
            Ok((response, Box::new(async { Ok(()) }) as Completion))
        };
        Box::new(exchange.in_current_span().with_current_subscriber())
    }
}

fn translate(error: ApiError) -> Error {
    match error.reason.as_str() {
        ApiError::NOT_GRANTED => Error::HttpRequestDenied,
        _ => Error::InternalError(Some(error.to_string())),
    }
}
