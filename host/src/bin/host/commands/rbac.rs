//! `host rbac`.

use std::process::ExitCode;

use anyhow::{anyhow, bail};
use davit_core::text;
use davit_host::preflight::{self, GroupResource, Survey};

use super::output::Manifests;
use crate::{flags::Flags, logging};

/// Print the least RBAC that a host with these flags needs, without asking a cluster
///
/// The ServiceAccount is in --namespace, or else in `default`. A component that is narrowed to
/// namespaces gets a Role in each of them. Components declare their own needs, so read the output
/// before you apply it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host rbac --component replicator.wasm | kubectl apply -f -
  host rbac --config config.yaml --namespace davit-system --leader-elect --metrics-secure > \
  rbac.yaml")]
pub(crate) struct Rbac {
    /// The name of the ServiceAccount
    #[arg(
        long,
        env = "DAVIT_SERVICE_ACCOUNT",
        value_name = "NAME",
        default_value = "davit",
        value_parser = parse_account
    )]
    service_account: String,
    /// A custom resource that is not namespaced, and that a component calls without watching it.
    /// Repeatable
    #[arg(
        long,
        env = "DAVIT_CLUSTER_SCOPED",
        value_name = "PLURAL.GROUP",
        value_delimiter = ','
    )]
    cluster_scoped: Vec<GroupResource>,
    #[command(flatten)]
    output: Manifests,
    #[command(flatten)]
    flags: Flags,
}

fn parse_account(name: &str) -> Result<String, String> {
    let is_name = name.len() <= 63
        && name
            .split('.')
            .all(|label| text::check_namespace(label).is_ok());
    is_name
        .then(|| name.into())
        .ok_or_else(|| "write up to 63 lower-case letters, digits, '-' or '.'".into())
}

impl Rbac {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(self.flags.log_format, &self.flags.log_level);
        let builder = self.flags.into_builder()?;
        let survey = Survey::of(&builder).await?;
        // Print nothing if a component failed to load: applying partial RBAC would remove its
        // rights.
        if !survey.failed.is_empty() {
            bail!(super::inspect::failures(&survey));
        }
        if survey.loaded.is_empty() && !survey.has_tenants() {
            eprintln!(
                "warning: there is no component, so only the host's own rules are printed; \
                 see --component and --config"
            );
        }
        let rbac = preflight::rbac(
            &builder,
            &survey,
            &self.service_account,
            &self.cluster_scoped,
        );
        let preflight::Rbac { objects, warnings } = rbac.map_err(|problem| anyhow!(problem))?;
        survey
            .skipped
            .iter()
            .chain(&warnings)
            .for_each(|warning| eprintln!("warning: {}", text::printable(warning)));
        self.output.print(&objects)?;
        Ok(ExitCode::SUCCESS)
    }
}
