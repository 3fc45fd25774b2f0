//! `host check`.

use std::process::ExitCode;

use davit_core::text::printable;
use davit_host::preflight::{self, Against, Report, Severity};

use super::output::Output;
use crate::{flags::Flags, logging};

/// Say whether a host with these flags would start and could do its work
///
/// It checks the configuration, each component and its grants, and in the cluster the kinds and the
/// RBAC. It changes nothing there, and listens on no port. The exit status is 0 without errors, 2
/// if the flags or the configuration have one, and otherwise 1.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host check --config config.yaml --offline
  host check --config config.yaml --leader-elect --as system:serviceaccount:davit-system:davit")]
pub(crate) struct Check {
    /// Ask no cluster, and so check neither kinds nor RBAC
    #[arg(long, env = "DAVIT_OFFLINE")]
    offline: bool,
    /// Check this user's RBAC, by impersonation as in kubectl [default: the kubeconfig's user]
    #[arg(
        long = "as",
        env = "DAVIT_AS",
        value_name = "USER",
        conflicts_with = "offline",
        value_parser = clap::builder::NonEmptyStringValueParser::new()
    )]
    user: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    flags: Flags,
}

impl Check {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        logging::init(self.flags.log_format, &self.flags.log_level);
        let against = if self.offline {
            Against::NoCluster
        } else {
            Against::Cluster { user: self.user }
        };
        let mut report = Report::default();
        match self.flags.into_builder() {
            Ok(builder) => report = preflight::check(&builder, against).await,
            Err(error) => report.fail(error),
        }
        self.output.print(&report, describe)?;
        Ok(report.exit_code.into())
    }
}

fn describe(report: &Report) -> String {
    let mut lines: Vec<_> = report
        .components
        .iter()
        .map(|(name, digest)| format!("loaded: {name} {digest}"))
        .collect();
    for finding in &report.findings {
        let severity = if finding.severity == Severity::Error {
            "error"
        } else {
            "warning"
        };
        let component = finding
            .component
            .as_ref()
            .map(|name| format!("{name}: "))
            .unwrap_or_default();
        lines.push(format!("{severity}: {component}{}", finding.message));
    }
    let verdict = match report
        .findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count()
    {
        0 => "No errors".into(),
        1 => "1 error".into(),
        errors => format!("{errors} errors"),
    };
    lines.push(match &report.cluster {
        Some(server) => {
            format!("{verdict}. Kinds and RBAC were checked in the cluster at {server}.")
        }
        None => format!("{verdict}. Kinds and RBAC were not checked."),
    });
    lines
        .iter()
        .map(|line| format!("{}\n", printable(line)))
        .collect()
}
