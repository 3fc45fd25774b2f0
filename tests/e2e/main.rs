//! End-to-end tests: the built binary, compiled guests and a real API server.

mod informers;
mod local_cluster;
mod setup;
mod support;
