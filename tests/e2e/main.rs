//! End-to-end tests: the built binary, compiled guests and a real API server.

mod auth;
mod dns;
mod election;
mod events;
mod informers;
mod local_cluster;
mod owner_check;
mod python;
mod setup;
mod support;
