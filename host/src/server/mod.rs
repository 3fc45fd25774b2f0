//! The probe server and the metrics server.

mod address;
mod listener;
mod metrics;
mod page;
mod probes;
#[cfg(test)]
mod properties;
mod tls;

pub use self::{address::BindAddress, tls::Certificate};
pub(crate) use self::{
    listener::Listener,
    metrics::{METRICS_PATH, PAGE_PATH, STATUS_PATH, metrics_routes},
    page::page,
    probes::probe_routes,
    tls::{Tls, acceptor},
};
