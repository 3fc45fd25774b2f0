//! Converts a guest's imports into calls on its stack of [`Imports`], and the replies back into
//! WIT types. There is one module for each interface.
//!
//! [`Imports`]: davit_core::guest::imports::Imports

mod cache;
mod client;
mod clocks;
mod context;
mod health;
mod http;
mod http_client;
mod log;
mod metrics;
mod queue;
mod random;
mod recorder;
mod stdio;
mod watchdog;

use std::sync::Arc;

use davit_core::guest::imports::{ApiError, AsyncCall, Call, Invocation, Reply};
use parking_lot::Mutex;
use wasmtime::component::{HasSelf, Linker};

pub(crate) use self::{
    cache::Listings,
    http::HttpHooks,
    stdio::{LineWriter, StdioHandle},
};
use crate::{
    bindings::{FullOperator, wit},
    instance::State,
};

/// The result of an import whose error the guest can handle.
type GuestResult<T> = Result<T, wit::types::Error>;

impl wit::types::Host for State {}

/// Defines every import that a guest may have.
pub(crate) fn add_to_linker(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    wasmtime_wasi::p2::add_to_linker_async(linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(linker)?;
    FullOperator::add_to_linker::<_, HasSelf<_>>(linker, |state| state)?;

    // These replace some of Wasmtime's own definitions.
    linker.allow_shadowing(true);
    clocks::add_to_linker(linker)?;
    random::add_to_linker(linker)?;
    http::limit_method_length(linker)?;
    linker.allow_shadowing(false);
    Ok(())
}

/// The invocation that an instance is running. Streams and timers outlive an invocation, so they
/// share this with the instance.
#[derive(Clone)]
pub(crate) struct CurrentInvocation(Arc<Mutex<Arc<Invocation>>>);

impl CurrentInvocation {
    pub(crate) fn new(invocation: Arc<Invocation>) -> Self {
        Self(Arc::new(Mutex::new(invocation)))
    }

    pub(crate) fn get(&self) -> Arc<Invocation> {
        self.0.lock().clone()
    }

    /// Returns the previous invocation.
    pub(crate) fn replace(&self, invocation: Arc<Invocation>) -> Arc<Invocation> {
        std::mem::replace(&mut self.0.lock(), invocation)
    }

    fn call<T: TryFrom<Reply, Error = ApiError>>(&self, call: Call) -> Result<T, ApiError> {
        self.get().call(call)
    }

    async fn call_async<T>(&self, call: AsyncCall) -> Result<T, ApiError>
    where
        T: TryFrom<Reply, Error = ApiError>,
    {
        self.get().call_async(call).await
    }
}
