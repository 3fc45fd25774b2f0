//! `host compile`.

use std::process::ExitCode;

use davit_core::text::printable;
use davit_host::preflight;

use super::output;
use crate::{flags::Flags, logging};

/// Compile the components of a host with these flags into --cache-dir, without running them
///
/// A host that starts with that folder then needs neither the time nor the memory of a compile. The
/// code is used only by the same version of the host, on a CPU with the same features.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host compile --config config.yaml --cache-dir /var/cache/davit")]
pub(crate) struct Compile {
    #[command(flatten)]
    flags: Flags,
}

impl Compile {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(self.flags.log_format, &self.flags.log_level);
        let results = preflight::compile(&self.flags.into_builder()?).await?;
        anyhow::ensure!(
            !results.is_empty(),
            "there is nothing to compile; pass --component or --config"
        );
        for (name, result) in &results {
            match result {
                Ok(digest) => output::print(&format!("{name} ({digest}) is in the cache\n"))?,
                Err(error) => eprintln!("error: {name}: {}", printable(error)),
            }
        }
        Ok(ExitCode::from(u8::from(
            results.iter().any(|(_, result)| result.is_err()),
        )))
    }
}
