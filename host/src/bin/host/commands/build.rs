//! `host build`.

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, bail};
use davit_core::text::printable;

use super::{
    output,
    project::{GoFlags, Project, replace_file},
    signals::Signals,
};

/// Build a Rust, Python or Go project into a component
///
/// A Go project is an operator on controller-runtime, with the manifests that `make manifests` has
/// written to config/. It needs no change, and nothing is written into it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host build --output operator.wasm
  host build path/to/operator --main cmd/manager --leave-out exec --output operator.wasm")]
pub(crate) struct Build {
    /// The project
    #[arg(value_name = "DIR", default_value = ".", value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
    /// The file to write. It is replaced in one step, so a running host can follow it
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    go: GoFlags,
}

impl Build {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let mut signals = Signals::new()?;
        // Leaving this `select!` kills the build.
        tokio::select! {
            () = signals.next() => bail!("the build was interrupted"),
            result = self.build() => result.map(|()| ExitCode::SUCCESS),
        }
    }

    async fn build(self) -> anyhow::Result<()> {
        let file = std::path::absolute(&self.output)?;
        if file.is_dir() || !file.parent().is_some_and(|folder| folder.is_dir()) {
            bail!(
                "--output {}: name a file in a folder that exists",
                file.display()
            );
        }
        let mut project = Project::open(&self.folder, &self.go).await?;
        project.prefer_output(&file);
        if !project.build().await? {
            bail!("the build of {} failed", project.name);
        }
        if project.output != file {
            let built = fs::read(&project.output)
                .with_context(|| format!("cannot read {}", project.output.display()))?;
            replace_file(&file, &built)?;
        }
        let mebibytes = fs::metadata(&file)?.len() as f64 / f64::from(1 << 20);
        output::print(&format!(
            "Built {} ({mebibytes:.1} MiB)\n",
            printable(&self.output.to_string_lossy())
        ))?;
        Ok(())
    }
}
