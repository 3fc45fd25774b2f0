//! What guests import: one module for each WIT interface.

mod cache;
mod client;
mod context;
mod health;
mod http;
mod log;
mod metrics;
mod queue;
mod recorder;
mod watchdog;

pub(crate) use self::{
    cache::Listings,
    http::{Outbound, bound_http_method},
    watchdog::Guards,
};
use crate::{bindings::wit, instance::State};

/// What an import gives to a guest that can handle a refusal.
type Answer<T> = Result<T, wit::types::Error>;

impl wit::types::Host for State {}
