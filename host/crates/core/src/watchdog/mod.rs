//! Watchdogs: checks that work must pass before it starts and while it runs.
