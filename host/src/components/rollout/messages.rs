//! What the rollout's state machine is told, and what it asks its driver to do.

use super::{
    conversions::ConversionFacts,
    record::{Edit, Record, RevisionId, RevisionSettings, RollbackReason},
    shadow::{Hold, Reach},
    shards::HeldShards,
};

/// The parts of a component's configuration that decide its rollout.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RolloutConfig {
    pub(crate) source: String,
    /// The only digest that may be fetched, if there is one.
    pub(crate) pin: Option<String>,
    pub(crate) pull_secrets: Vec<String>,
    /// Whether a new process serves what the record names while the source is refused. An unsigned
    /// push is routine, and a tenant's failure does not stall a rolling update.
    pub(crate) starts_from_record: bool,
    pub(crate) settings: RevisionSettings,
    /// A digest of the names and paths of the secrets.
    pub(crate) secrets: String,
    /// A digest of the settings that never roll back: namespaces, grants, secrets, keys and log level.
    pub(crate) access: String,
    pub(crate) has_probation: bool,
    /// The limits of a shadow run as text, or `None` if candidates need no run.
    pub(crate) shadow: Option<String>,
    /// Set together with `shadow`.
    pub(crate) reach: Option<Reach>,
    pub(crate) paused: bool,
}

impl RolloutConfig {
    /// Whether a change to `new` must be judged together with what the source holds by then.
    pub(crate) fn needs_source_read(&self, new: &Self) -> bool {
        (&self.source, &self.pin, &self.settings, &self.access)
            != (&new.source, &new.pin, &new.settings, &new.access)
            || self.pull_secrets != new.pull_secrets
    }
}

/// A revision, set up with one version of [`RolloutConfig::access`].
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct LoadKey {
    pub(crate) revision: RevisionId,
    pub(crate) access: String,
}

/// A candidate, and the serving revision that it is compared with, if there is one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ShadowRun {
    pub(crate) candidate: LoadKey,
    pub(crate) baseline: Option<LoadKey>,
    pub(crate) limits: String,
}

/// How the access of the serving revision compares with the current configuration.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum AccessFit {
    Within,
    /// It reaches something that the operator has taken away.
    Exceeds,
    /// Its declaration is no longer granted, for this reason.
    NotGranted(String),
}

/// Why a revision was not loaded.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LoadRefusal {
    /// One word, for metrics.
    pub(crate) cause: &'static str,
    pub(crate) message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LoadState {
    Loading,
    /// It is set up, but its caches cannot sync yet.
    Stalled,
    /// The driver may go on trying, so any other state can follow.
    Refused(LoadRefusal),
    Ready,
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// If [`RolloutConfig::needs_source_read`], the driver also reads the source again.
    Configured {
        config: RolloutConfig,
        fit: AccessFit,
        /// Whether the serving revision would reach something that it does not reach now.
        gains_access: bool,
    },
    SourceHolds(String),
    SourceFailed {
        /// What the source holds, if that is known. Otherwise it may hold what it held before.
        digest: Option<String>,
        message: String,
    },
    LoadChanged(LoadKey, LoadState),
    /// A term of leadership has begun. A host without leader election has one endless term.
    Elected,
    Deposed,
    /// With sharding: this host now holds these shards.
    ShardsChanged(HeldShards),
    /// `None` if there is no record, or if it cannot be read.
    RecordRead(Option<Record>),
    /// The component has served from another source, and so is no first install.
    PredecessorRead(Record),
    /// The answer to [`Action::SaveRecord`]: the stored record, or `None` if the save failed.
    RecordSaved(Option<Record>),
    /// Whether the revision on probation has synced all its keys cleanly, and lacks only time.
    ProbationProgress(bool),
    /// The shadow run has passed, or holds its candidate.
    ShadowRunEnded(Option<Box<Hold>>),
    Conversions(Box<ConversionFacts>),
    /// The serving code was found in the signed manifest with this digest.
    SignedAs {
        digest: String,
        manifest: String,
    },
    ProbationPassed,
    ProbationFailed(RollbackReason),
    /// The restored revision fails on the same keys, so the rolled-back one was not the cause.
    RestoredFailsToo,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// Starts to load a revision, in place of an earlier attempt.
    Load(LoadKey),
    /// Cancels a load, or releases a revision and its watches.
    Unload(LoadKey),
    /// Makes a loaded revision the serving one, and queues every known key.
    Switch(LoadKey),
    /// Stops the serving revision's controllers.
    Stop,
    /// Lets the controllers take keys, or keeps them from it.
    SetSyncing(bool),
    /// Queues every known key.
    Resync,
    /// Judges the serving revision against the syncs of these revisions.
    StartProbation {
        baseline: Vec<RevisionId>,
    },
    EndProbation,
    /// Ends the shadow run that is under way, and starts this one.
    SetShadowRun(Option<Box<ShadowRun>>),
    /// Watches whether the restored revision fails on the keys that caused the rollback.
    CheckRollback,
    /// Reads the stored record now, in place of any read or save in flight.
    ReadRecord,
    /// Applies `edits` to the stored record. If there is none, stores `record`.
    SaveRecord {
        edits: Vec<Edit>,
        record: Box<Record>,
    },
    Report(Report),
}

/// Something that an operator should be told.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Report {
    Started(String),
    Swapped {
        from: String,
        to: String,
    },
    RolledBack {
        to: Option<String>,
        reason: RollbackReason,
    },
    Refused {
        digest: Option<String>,
        refusal: LoadRefusal,
    },
    Passed(String),
    /// A shadow run holds this revision, for this reason.
    Held(String, Box<Hold>),
    /// The source holds this revision, which was rolled back earlier for this reason.
    Skipped(String, String),
    /// A rolled-back revision gets another probation, for this reason.
    Retried(String, &'static str),
}
