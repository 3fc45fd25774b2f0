//! `host crds`.

use std::process::ExitCode;

use anyhow::{anyhow, bail};
use davit_core::text;
use davit_host::preflight::{self, Survey};

use super::output::Manifests;
use crate::{flags::Flags, logging};

/// Print the CRDs that the components of a host with these flags carry, without asking a cluster
///
/// With --webhook-service or --webhook-url, a CRD's conversion points at that host, which adds its
/// CA when it runs.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host crds --component webapp.wasm | kubectl apply --server-side -f -
  host crds --config config.yaml --namespace davit-system --webhook-service davit-webhooks")]
pub(crate) struct Crds {
    #[command(flatten)]
    output: Manifests,
    #[command(flatten)]
    flags: Flags,
}

impl Crds {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(self.flags.log_format, &self.flags.log_level);
        let builder = self.flags.into_builder()?;
        let survey = Survey::of(&builder).await?;
        // Print nothing then: a tool that prunes would delete the missing CRDs, with their objects.
        if !survey.failed.is_empty() {
            bail!(super::inspect::failures(&survey));
        }
        let preflight::Crds { objects, warnings } =
            preflight::crds(&builder, &survey).map_err(|problem| anyhow!(problem))?;
        let none = objects
            .is_empty()
            .then(|| "no component carries a CRD".to_owned());
        for warning in survey.skipped.iter().chain(&warnings).chain(&none) {
            eprintln!("warning: {}", text::printable(warning));
        }
        self.output.print(&objects)?;
        Ok(ExitCode::SUCCESS)
    }
}
