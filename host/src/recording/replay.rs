//! `host replay`: runs a component's sync against a recording, with no cluster.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use davit_core::{
    controller::{Controller, ControllerSpec, detached},
    guest::limits::Limit,
    text::quoted,
};
use davit_wasm::GuestController;
use serde::Serialize;

use super::{
    format::{MAX_FILE_BYTES, Outcome, Recording},
    player::Player,
};
use crate::{
    ComponentConfig, Options, Source, components::SetupRunner, config::decode_text,
    environment::Environment, sources::fetch_once,
};

/// A call that the replayed guest made.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct ReplayedCall {
    pub call: String,
    pub answer: String,
}

/// Where a replay first differs from its recording.
#[derive(Serialize)]
pub struct Departure {
    /// The call's number, from 1.
    pub call: usize,
    /// `None` if the recorded sync made no further call.
    pub recorded: Option<String>,
    /// `None` if the replayed sync made no further call.
    pub replayed: Option<String>,
}

/// What came of a replay.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Replay {
    /// As `COMPONENT/NAME`.
    pub controller: String,
    pub key: String,
    pub recorded_at: String,
    pub recorded_revision: String,
    pub revision: String,
    pub redacted: bool,
    /// Without timers, and reads of the clock, of random bytes and of the context.
    pub calls: Vec<ReplayedCall>,
    pub departure: Option<Departure>,
    pub recorded_outcome: Outcome,
    pub outcome: Outcome,
    pub same_outcome: bool,
    pub same_writes: bool,
}

/// Replays the recording in `file` on the code of `source`.
pub async fn replay(file: &Path, source: Source, options: &Options) -> Result<Replay, String> {
    let in_file = |problem| format!("{} {problem}", file.display());
    let text = read(file).map_err(|problem| format!("{}: {problem}", file.display()))?;
    let recording = Recording::parse(&text).map_err(in_file)?;
    let settings = recording
        .key()
        .and_then(|key| Ok((key, settings(&recording, source)?)));
    let (key, config) = settings.map_err(|problem| in_file(format!("is damaged: {problem}")))?;

    let mut options = options.clone();
    // The stack's size belongs to the engine.
    options.limits = config.limits.or(&options.limits);
    let environment = Arc::new(Environment::of_command(&options, &recording.host_namespace));
    let runner = SetupRunner::new(environment.clone()).map_err(|error| error.to_string())?;
    let guest = runner
        .set_up(&config, fetch_once(&config, &environment).await?)
        .await?;
    let declared = guest
        .declaration()
        .controllers
        .iter()
        .map(|declared| declared.name.as_str());
    let declared: Vec<_> = declared.collect();
    if !declared.contains(&recording.controller.as_str()) {
        return Err(format!(
            "the recording is of the controller {} of {}, and {} declares only [{}]",
            quoted(&recording.controller),
            quoted(&recording.component),
            config.source,
            declared.join(", ")
        ));
    }

    let player = Arc::new(Player::new(&recording, guest.host_imports()));
    let syncer = GuestController::new(&guest, &recording.controller, player.clone()).syncer(None);
    let (name, spec) = (
        format!("{}/{}", config.name, recording.controller),
        ControllerSpec::new(syncer),
    );
    let controller = Controller::new(
        &name,
        spec.quota(guest.quota().clone()),
        &environment.metrics,
    );
    let controller = controller.map_err(|error| error.to_string())?;
    let (result, cx) = detached::sync(&controller, key.clone(), "queued", None).await;
    let (outcome, played) = (Outcome::of(&cx, Some(result.as_ref())), player.finish());
    Ok(Replay {
        controller: name,
        key: key.to_string(),
        recorded_at: recording.time,
        recorded_revision: recording.revision,
        revision: guest.code().digest().into(),
        redacted: recording.redacted,
        calls: played.calls,
        departure: played.departure,
        same_outcome: outcome.matches(&recording.outcome),
        same_writes: played.has_same_writes,
        recorded_outcome: recording.outcome,
        outcome,
    })
}

fn read(file: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(file)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    match read.map_err(|error| format!("cannot read it: {error}"))? {
        ..=MAX_FILE_BYTES => {
            decode_text(&bytes).map_err(|problem| format!("it is not a Davit recording: {problem}"))
        }
        _ => Err(format!(
            "it has more than {} MiB, so it is not a Davit recording",
            MAX_FILE_BYTES >> 20
        )),
    }
}

fn settings(recording: &Recording, source: Source) -> Result<ComponentConfig, String> {
    davit_core::text::check_plain_name(&recording.component)?;
    let mut config = ComponentConfig::new(&recording.component, source);
    config.config =
        serde_json::from_str(&recording.config).map_err(|error| format!("config: {error}"))?;
    config.process = recording.process.clone();
    // The guest's lines are shown among its calls.
    config.log_level = Some(tracing::level_filters::LevelFilter::OFF);
    // A limit that this host does not know cannot change what the guest does here.
    for (limit, value) in recording
        .limits
        .iter()
        .filter_map(|(name, value)| Some((Limit::named(name)?, *value)))
    {
        config
            .limits
            .set(limit, value)
            .map_err(|error| error.to_string())?;
    }
    Ok(config)
}
