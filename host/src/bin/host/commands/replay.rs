//! `host replay`.

use std::{fmt, path::PathBuf, process::ExitCode};

use anyhow::anyhow;
use davit_core::text::printable;
use davit_host::{ComponentConfig, Options, recording};

use super::output::{Output, with_status_2};
use crate::{
    flags::{COMPILE_COMMAND, RegistryFlags, default_cache_dir, own_program},
    logging::{self, LogFormat},
};

/// Run a recorded sync again, with no cluster
///
/// It shows the guest's calls, log and outcome, and where they first depart from the recording.
/// The exit status is 0 if the outcome and the writes are as recorded, 1 if they differ, and 2 for
/// an error.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  host replay sync.json --component replicator.wasm")]
pub(crate) struct Replay {
    /// A recording from --record-dir, `host status --recording` or `host diff --record`
    file: PathBuf,
    /// The code to run: a .wasm file, or oci://REGISTRY/REPOSITORY:TAG
    #[arg(long, value_name = "SOURCE")]
    component: ComponentConfig,
    /// Where compiled code is kept [default: davit in the user's cache folder]
    #[arg(long, env = "DAVIT_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    registries: RegistryFlags,
}

impl Replay {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(LogFormat::Text, "warn");
        self.replay().await.map_err(with_status_2)
    }

    async fn replay(self) -> anyhow::Result<ExitCode> {
        let mut options = Options::default();
        self.registries.apply(&mut options)?;
        options.compile.command =
            own_program().map(|program| (program, vec![COMPILE_COMMAND.into()]));
        options.compile.cache_dir = self.cache_dir.or_else(default_cache_dir);
        let replay = recording::replay(&self.file, self.component.source, &options).await;
        let replay = replay.map_err(|error| anyhow!(error))?;
        self.output
            .print(&replay, |replay| Text(replay).to_string())?;
        Ok(u8::from(!(replay.same_outcome && replay.same_writes)).into())
    }
}

struct Text<'a>(&'a recording::Replay);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let replay = self.0;
        let mut line = |text: &str| writeln!(f, "{}", printable(text));
        let (key, controller, time) = (&replay.key, &replay.controller, &replay.recorded_at);
        line(&format!(
            "{key} in {controller}, recorded at {time} on {}",
            replay.recorded_revision
        ))?;
        if replay.revision != replay.recorded_revision {
            line(&format!(
                "It is replayed on other code: {}",
                replay.revision
            ))?;
        }
        if replay.redacted {
            line(
                "The recording was redacted: Secrets, HTTP headers and random bytes are placeholders.",
            )?;
        }
        line("")?;
        for (number, call) in (1..).zip(&replay.calls) {
            let arrow = if call.answer.is_empty() { "" } else { " → " };
            line(&format!("{number:>4}  {}{arrow}{}", call.call, call.answer))?;
        }
        line("")?;
        format!("Outcome: {}", replay.outcome)
            .lines()
            .try_for_each(&mut line)?;
        if !replay.same_outcome {
            format!("Recorded outcome: {}", replay.recorded_outcome)
                .lines()
                .try_for_each(&mut line)?;
        }
        if let Some(departure) = &replay.departure {
            line("")?;
            line(&format!(
                "It first departs from the recording at call {}:",
                departure.call
            ))?;
            for (label, call) in [
                ("recorded", &departure.recorded),
                ("replayed", &departure.replayed),
            ] {
                line(&format!(
                    "  {label}: {}",
                    call.as_deref().unwrap_or("no further call")
                ))?;
            }
        }
        let is_same_code = replay.revision == replay.recorded_revision;
        if replay.redacted && is_same_code && !(replay.same_outcome && replay.same_writes) {
            line(
                "The code is the same, so the likely cause is the redaction, as when a guest hashes a Secret. Record with --record-secrets.",
            )?;
        }
        line("")?;
        line(match (replay.same_outcome, replay.same_writes) {
            (true, true) => "The outcome and the writes are as recorded.",
            (true, false) => "The outcome is as recorded, and the writes differ.",
            (false, true) => "The writes are as recorded, and the outcome differs.",
            (false, false) => "The outcome and the writes differ from the recording.",
        })
    }
}
