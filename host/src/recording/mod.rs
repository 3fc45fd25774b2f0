//! Recordings of syncs, and their replay.
//!
//! A recording holds every call of one instance, from its `setup` to the end of one sync, with the
//! replies. The instance is new, because a reused one's memory would be a hidden input.

mod describe;
mod folder;
mod format;
mod log;
mod player;
mod recorder;
mod redact;
mod replay;
mod serve;

pub use self::{
    format::Outcome,
    replay::{Departure, Replay, ReplayedCall, replay},
    serve::PATH,
};
pub(crate) use self::{
    recorder::{Recorder, RecordingSyncer},
    serve::serve,
};
