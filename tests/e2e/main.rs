//! End-to-end tests: the built binary, compiled guests and a real API server.

mod auth;
mod builder;
mod dns;
mod election;
mod embedding;
mod events;
mod informers;
mod leadership;
mod local_cluster;
mod manager;
mod owner_check;
mod process;
mod python;
mod secure_metrics;
mod setup;
mod support;
