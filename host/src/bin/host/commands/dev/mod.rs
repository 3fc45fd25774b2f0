//! `host dev`. One loop builds the project on every save, and another runs a host on the result.
//!
//! A failed build does not touch that file. After a good build, the host swaps the code as usual.

mod changes;
mod cluster;

use std::{
    path::{Path, PathBuf},
    pin::pin,
    process::ExitCode,
    time::Instant,
};

use anyhow::{anyhow, bail};
use davit_core::text;
use davit_host::{Builder, ComponentConfig, Host, Source};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::{changes::Changes, cluster::Cluster};
use super::{
    output,
    project::{GoFlags, Project},
    signals::Signals,
};
use crate::{flags::Flags, logging};

/// Build a project on every save, and swap the new code in
///
/// It runs against your current cluster, or a throwaway one with --local-cluster, which also gets
/// the project's CRDs and webhooks. A build that fails is shown, and the last good code keeps running.
///
/// To give the controller settings, list it under the project's name in a --config file, with the
/// built file as its source.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host dev --local-cluster
  host dev path/to/greeter --context staging --log-level info,guest=debug")]
pub(crate) struct Dev {
    /// The project: one that `host new` made, any Rust guest, or a Go operator
    #[arg(value_name = "DIR", default_value = ".", value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
    #[command(flatten)]
    go: GoFlags,
    #[command(flatten)]
    flags: Flags,
}

impl Dev {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(self.flags.log_format, &self.flags.log_level);
        let mut signals = Signals::new()?;
        let (project, cluster, builder, host) = tokio::select! {
            biased;
            () = signals.next() => return Ok(ExitCode::SUCCESS),
            prepared = self.prepare() => prepared?,
        };
        let (built, builds) = watch::channel(());
        let stop = CancellationToken::new();
        let mut serving = pin!(keep_serving(host, builder, builds, &stop));
        // Leaving this `select!` kills a build that is under way.
        let outcome = tokio::select! {
            () = signals.next() => Ok(()),
            outcome = keep_building(&project, &cluster, &built) => outcome,
            error = cluster.ended() => Err(error),
            outcome = &mut serving => return outcome.map(|()| ExitCode::SUCCESS),
        };
        stop.cancel();
        let stopped = tokio::select! {
            () = signals.next() => Err(anyhow!("a second signal; exiting at once")),
            stopped = serving => stopped,
        };
        outcome.and(stopped).map(|()| ExitCode::SUCCESS)
    }

    /// Checks as much as possible up front, because the first build takes long.
    async fn prepare(self) -> anyhow::Result<(Project, Cluster, Builder, Host)> {
        let Self {
            folder,
            go,
            mut flags,
        } = self;
        let project = Project::open(&folder, &go).await?;
        if flags
            .config
            .as_deref()
            .is_some_and(|file| lists_component(file, &project.name))
        {
            say(&format!(
                "--config lists {}; its source must be {}",
                project.name,
                project.output.display()
            ));
        } else {
            flags.component.push(ComponentConfig::new(
                &project.name,
                Source::Path(project.output.clone()),
            ));
        }
        flags.webhooks.local_webhooks |= flags.cluster.local_cluster;
        let cluster = Cluster::open(&mut flags.cluster, &folder).await?;
        let builder = flags.into_builder()?.without_rollout_record();
        let host = builder.clone().build().await?;
        cluster.announce();
        Ok((project, cluster, builder, host))
    }
}

/// Whether `config` lists the component `name`. A bad file counts as no; the host reports it later.
fn lists_component(config: &Path, name: &str) -> bool {
    let text = config
        .is_file()
        .then(|| std::fs::read_to_string(config).ok())
        .flatten();
    let config: Value = text
        .and_then(|text| serde_saphyr::from_str(&text).ok())
        .unwrap_or_default();
    config["components"]
        .as_array()
        .is_some_and(|all| all.iter().any(|entry| entry["name"] == name))
}

/// Ends only with an error.
async fn keep_building(
    project: &Project,
    cluster: &Cluster,
    built: &watch::Sender<()>,
) -> anyhow::Result<()> {
    let mut changes = Changes::new(project.sources.clone());
    let (mut applied, mut is_first) = (None, true);
    loop {
        changes.next().await?;
        cluster
            .define_resources(&project.folder, &mut applied)
            .await;
        if std::mem::take(&mut is_first) {
            cluster.collect_garbage();
        }
        say(&format!("Building {}", project.name));
        let started = Instant::now();
        if !project.build().await? {
            say("The build failed, so nothing is swapped. Waiting for the next save");
            continue;
        }
        if Project::open(&project.folder, &GoFlags::default())
            .await
            .is_ok_and(|now| now.output != project.output)
        {
            bail!(
                "the project no longer builds {}; start `host dev` again",
                project.output.display()
            );
        }
        say(&format!(
            "Built {} in {:.1} s, for {}",
            project.name,
            started.elapsed().as_secs_f32(),
            cluster.name
        ));
        built.send_replace(());
    }
}

/// A host exits if its first code does not load. A new host is then started after the next build.
async fn keep_serving(
    mut host: Host,
    builder: Builder,
    mut builds: watch::Receiver<()>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    while let Some(Ok(())) = stop.run_until_cancelled(builds.changed()).await {
        let manager = host.manager().clone();
        let mut serving = pin!(host.serve());
        match stop.run_until_cancelled(&mut serving).await {
            None => {
                manager.stop();
                return Ok(serving.await?);
            }
            // The host stopped because of --restart-on-change.
            Some(Ok(())) => builds.mark_changed(),
            Some(Err(error)) => {
                logging::report_fatal_error(&text::chain(&error));
                say("The controller is not running. Waiting for the next save");
            }
        }
        host = builder.clone().build().await?;
    }
    Ok(())
}

/// A line for the developer, whatever the log's level.
fn say(line: &str) {
    // Ignore a failure: if the terminal has closed, SIGHUP stops the command anyway.
    let _ = output::print(&format!("==> {}\n", text::printable(line)));
}
