//! `host unregister`.

use std::process::ExitCode;

use anyhow::anyhow;
use davit_core::text::printable;
use davit_host::webhook::{Unregistered, unregister};

use super::{output, overrule::HostFlags};

/// Remove the webhook registrations and the certificate of a host that is gone for good
///
/// A CRD that the host converted then serves only its stored version. If it has several of those,
/// it is left as it is, and the exit status is 1. No CRD is deleted. A host that still runs
/// registers its webhooks again.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  host unregister --namespace davit-system")]
pub(crate) struct Unregister {
    #[command(flatten)]
    host: HostFlags,
}

impl Unregister {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let connect = self.host.connect();
        let result = unregister(&connect, self.host.namespace, &self.host.leader_election_id).await;
        let Unregistered { done, left } = result.map_err(|error| anyhow!(error))?;
        done.iter()
            .try_for_each(|line| output::print(&format!("{}\n", printable(line))))?;
        left.iter()
            .for_each(|line| eprintln!("error: {}", printable(line)));
        Ok(u8::from(!left.is_empty()).into())
    }
}
