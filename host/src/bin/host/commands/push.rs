//! `host push`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::anyhow;
use davit_host::{Limit, Options, Source};

use super::output;
use crate::flags::registries::ConnectionFlags;

/// Publish a component in a registry, and print the digest of its manifest
///
/// The login comes from Docker's config.json, or from the credential helper that it names.
#[derive(clap::Args)]
#[command(after_help = "Example:
  digest=$(host push webapp.wasm oci://registry.example/team/webapp:main)
  cosign sign --key cosign.key registry.example/team/webapp@$digest")]
pub(crate) struct Push {
    /// The component, which may be gzipped
    file: PathBuf,
    /// oci://REGISTRY/REPOSITORY:TAG
    // Not parsed by clap, whose error would repeat a password in it.
    reference: String,
    #[command(flatten)]
    connection: ConnectionFlags,
}

impl Push {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let (target, mut options) = (self.reference.parse::<Source>()?, Options::default());
        self.connection.apply(&mut options)?;
        // Each host has its own limit.
        options
            .limits
            .set(Limit::ComponentSize, Limit::ComponentSize.maximum())?;
        let pushed = davit_host::push(&self.file, &target, options.limits, &options.oci).await;
        let pushed = pushed.map_err(|problem| anyhow!(problem))?;
        eprintln!(
            "Pushed {}, whose revision is {}",
            pushed.reference, pushed.revision
        );
        output::print(&format!("{}\n", pushed.manifest))?;
        Ok(ExitCode::SUCCESS)
    }
}
