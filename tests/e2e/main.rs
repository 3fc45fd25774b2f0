//! End-to-end tests: the built binary, compiled guests and a real API server.

mod auth;
mod bad_input;
mod builder;
mod deadlines;
mod dns;
mod election;
mod embedding;
mod events;
mod informers;
mod leadership;
mod local_cluster;
mod manager;
mod obstacles;
mod owner_check;
mod probes;
mod process;
mod python;
mod replicator;
mod secure_metrics;
mod setup;
mod shutdown;
mod support;
mod swap;
