//! `host status`.

mod fetch;
mod key;
mod shards;
mod tables;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{anyhow, ensure};
use davit_core::Key;
use davit_host::units::parse_positive_duration;
use serde::Deserialize;
use serde_json::Value;

use self::tables::Report;
use super::output::{Output, write_private};

/// Show a running host: its verdict, components, controllers, failing keys and informers
///
/// The exit status is 0 whenever a Davit host has answered, whatever it says of itself.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host status
  kubectl port-forward deployment/davit 9090:8080 &
  host status :9090
  host status --filter team-a/registry-login
  host status --key team-a/registry-login
  host status --output json | jq '.controllers[].failing'
  host status https://davit.example:8080 --certificate-authority ca.crt --token-file token")]
pub(crate) struct Status {
    /// The host's metrics listener: HOST:PORT, :PORT for this machine, or a URL. Any flag under TLS
    /// implies https://
    #[arg(env = "DAVIT_STATUS_ADDRESS", default_value = "127.0.0.1:8080")]
    address: String,
    /// List only the failing keys with all these words in their key, error or controller. Give a
    /// key alone to see its whole error
    #[arg(long, value_name = "WORDS")]
    filter: Option<String>,
    /// Leave out this many failing keys of each controller, to see the next 50
    #[arg(long, value_name = "N")]
    skip: Option<usize>,
    /// Show one key: its last syncs and their writes, what it read, and when it runs next
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = Key::from_text, conflicts_with_all = ["filter", "skip"])]
    key: Option<Key>,
    /// Save the key's recording to this file. The token's user needs `get` on /recordings
    #[arg(long, value_name = "FILE", requires = "key")]
    recording: Option<PathBuf>,
    /// Whose recording to save, if several controllers have one
    #[arg(long, value_name = "[COMPONENT/]NAME", requires = "recording")]
    controller: Option<String>,
    #[command(flatten)]
    output: Output,
    /// How long to wait for the whole answer
    #[arg(
        long,
        env = "DAVIT_STATUS_TIMEOUT",
        value_name = "DURATION",
        default_value = "10s",
        value_parser = parse_positive_duration
    )]
    timeout: Duration,
    #[command(flatten)]
    tls: TlsFlags,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "TLS, for a host with --metrics-secure")]
struct TlsFlags {
    /// A file with the bearer token of a user who may get /status; for that, a caller on loopback
    /// needs none
    #[arg(long, env = "DAVIT_STATUS_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A PEM file with the certificates to trust, in place of the system's
    #[arg(long, env = "DAVIT_STATUS_CERTIFICATE_AUTHORITY", value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// The name to expect in the certificate, if it is not the address's
    #[arg(long, env = "DAVIT_STATUS_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Accept any certificate, such as the one that a host makes for itself
    #[arg(
        long,
        env = "DAVIT_STATUS_INSECURE_SKIP_TLS_VERIFY",
        conflicts_with = "certificate_authority"
    )]
    insecure_skip_tls_verify: bool,
}

impl Status {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let endpoint = fetch::Endpoint::new(&self.address, &self.tls)
            .map_err(|error| davit_host::Error::Options(format!("{error:#}")))?;
        let skip = self.skip.map(|skip| skip.to_string());
        let key = self.key.map(|key| key.to_string());
        let parameters = [
            ("filter", &self.filter),
            ("skip", &skip),
            ("key", &key),
            ("controller", &self.controller),
        ]
        .into_iter();
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameters.filter_map(|(name, value)| Some((name, value.as_ref()?))))
            .finish();
        if let Some(file) = &self.recording {
            let recording = endpoint
                .at(davit_host::recording::PATH)?
                .get(&query, self.timeout)
                .await?;
            write_private(file, &recording)?;
            return Ok(ExitCode::SUCCESS);
        }
        let body = endpoint.get(&query, self.timeout).await?;
        let status: Value =
            serde_json::from_slice(&body).map_err(|_| anyhow!(endpoint.not_davit("not JSON")))?;
        let mut report = Report::deserialize(&status).map_err(|error| {
            anyhow!(endpoint.not_davit(&format!(
                "other JSON ({})",
                fetch::excerpt(&error.to_string())
            )))
        })?;
        ensure!(
            query.is_empty() || report.verdict.is_some(),
            "this host is too old for --filter, --skip and --key; it lists 50 failing keys at most"
        );
        report.skip = self.skip.unwrap_or_default();
        report.filter = self.filter.unwrap_or_default();
        self.output.print(&status, |_| match &key {
            Some(key) => report.key_histories(key),
            None => report.to_string(),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
