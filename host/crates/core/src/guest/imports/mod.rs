//! The one interface between a guest and everything outside it.
//!
//! Each import that reads an input or causes an effect becomes a [`Call`] or an [`AsyncCall`] to a
//! stack of [`Imports`]. Calls and [`Reply`]s can be serialised. The live stack is, from the top:
//!
//! | Layer | Job |
//! |---|---|
//! | [`Granted`] | Refuses what the component's grants do not allow |
//! | `ClusterImports` | Caches and the API server |
//! | `ExternalImports` | Outbound HTTP and secret files |
//! | [`HostImports`] | Context, clocks, random, log, queue, events, health, metrics, watchdog |

mod call;
mod encoding;
mod error;
mod granted;
mod host;
mod http_failure;
mod invocation;
mod log;
#[cfg(test)]
mod properties;
mod reply;
mod request;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use call::{AsyncCall, Call, Clock, Delay, HttpRequest, HttpTimeouts};
pub use error::ApiError;
use futures::future::BoxFuture;
pub use granted::Granted;
pub use host::{HostImports, MAX_RANDOM_BYTES};
pub use http_failure::HttpFailure;
pub use invocation::{Export, Invocation};
pub use log::{LogLine, LogStatus, MAX_LINE_BYTES, OWN_LEVEL_TARGET, StdStream};
pub use reply::{HttpResponse, Reply};
pub use request::{MAX_BODY_BYTES, Operation, Options, PatchType, Request};

/// The future of an [`AsyncCall`]'s reply. Dropping the future cancels the call.
pub type PendingReply<'a> = BoxFuture<'a, Result<Reply, ApiError>>;

/// One layer of the stack that serves a guest. A layer answers a call, refuses it, or passes it,
/// perhaps changed, to the layer below.
///
/// There are two methods so that a call that never waits, such as a clock read, needs no future.
pub trait Imports: Send + Sync {
    /// Serves a call that never waits.
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError>;

    /// Serves a call that may wait. To pass the call on without an allocation, return the future of
    /// the layer below.
    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a>;
}

impl<I: Imports + ?Sized> Imports for Arc<I> {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        (**self).call(invocation, call)
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        (**self).call_async(invocation, call)
    }
}
