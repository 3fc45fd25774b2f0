//! `host diff`.

use std::{fmt, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::anyhow;
use davit_core::Key;
use davit_host::{
    diff::{DiffOptions, Findings, Progress},
    units::parse_positive_duration,
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    changes,
    output::{Output, with_status_2, write_private},
};
use crate::{flags::Flags, logging};

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

/// Show what components would do to the cluster, and store nothing there
///
/// It syncs every key once with the writes captured, and shows webhooks the existing objects.
/// Credentials that may only read are enough; the results are then estimates. The exit status is 0
/// for no change, 1 for changes or denials, and 2 for an error or a key that fails or is
/// inconclusive.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host diff --component replicator.wasm
  host diff --config config.yaml --output json
  host diff --component replicator.wasm --key team-a/registry-login --record sync.json")]
pub(crate) struct Diff {
    /// Sync only this key
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = Key::from_text)]
    key: Option<Key>,
    /// Run only this controller
    #[arg(long, value_name = "[COMPONENT/]NAME")]
    controller: Option<String>,
    /// Record the key's sync in this file, for `host replay`
    #[arg(long, value_name = "FILE", requires = "key")]
    record: Option<PathBuf>,
    /// After this time, the keys that are left are inconclusive
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    flags: Flags,
}

impl Diff {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(self.flags.log_format, &self.flags.log_level);
        self.compare().await.map_err(with_status_2)
    }

    async fn compare(self) -> anyhow::Result<ExitCode> {
        let options = DiffOptions {
            key: self.key,
            controller: self.controller,
            record: self
                .record
                .as_ref()
                .map(|_| self.flags.guests.record_secrets),
            timeout: self.timeout,
            progress: Default::default(),
        };
        let (builder, progress) = (self.flags.into_builder()?, options.progress.clone());
        let diff = tokio::select! {
            diff = davit_host::diff::diff(&builder, options) => diff?,
            never = draw(&progress) => match never {},
        };
        self.output
            .print(&diff.findings, |findings| Text(findings).to_string())?;
        if let Some((file, recording)) = self.record.zip(diff.recording) {
            write_private(
                &file,
                &recording.map_err(|why| anyhow!("nothing was recorded: {why}"))?,
            )?;
        }
        let counts = diff.findings.counts;
        Ok(ExitCode::from(
            match (
                counts.failed + counts.inconclusive,
                counts.changed + counts.deleted + counts.denied,
            ) {
                (0, 0) => 0,
                (0, _) => 1,
                _ => 2,
            },
        ))
    }
}

/// Draws on stderr, if that is a terminal, until the future is dropped.
async fn draw(progress: &Progress) -> std::convert::Infallible {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} keys");
    let bar = ProgressBar::new(0).with_finish(ProgressFinish::AndClear);
    let bar = bar.with_style(style.expect("the template is valid"));
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        let (done, total) = progress.keys();
        bar.set_message(if total == 0 { "loading" } else { "syncing" });
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}

struct Text<'a>(&'a Findings);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.", changes::totals(self.0))?;
        if self.0.estimated {
            writeln!(
                f,
                "These credentials may not write, so the results are estimates, without the API \
                 server's defaults, validation and admission."
            )?;
        }
        changes::summary(f, self.0)?;
        changes::details(f, self.0)
    }
}
