//! Syncs whose writes are captured and not stored, for `host diff` and for judging a candidate.
//!
//! | Module | Job |
//! |---|---|
//! | [`run`] | Runs every key, on one revision or on two |
//! | [`objects`], [`secret_reads`] | Shows a candidate's webhooks the existing objects |
//! | [`imports`] | The layer of imports that captures a sync's effects |
//! | [`inputs`] | Gives two revisions the same reads, clock and random bytes |
//! | [`writes`], [`requests`] | Answers a write, by a dry run where it can |
//! | [`overlay`] | What one sync has written so far |
//! | [`estimate`], [`merge`] | What a write would do, without asking the server |
//! | [`change`] | Compares the results of two syncs, and writes diffs |
//! | [`findings`] | Sums up a run, and judges it against [`ShadowLimits`](crate::ShadowLimits) |

pub(crate) mod change;
mod estimate;
pub(crate) mod findings;
pub(crate) mod imports;
mod inputs;
mod merge;
pub(crate) mod objects;
mod overlay;
mod requests;
pub(crate) mod run;
pub(crate) mod secret_reads;
#[cfg(test)]
mod tests;
mod writes;
