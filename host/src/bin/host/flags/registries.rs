//! The flags on how components are pulled.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use davit_host::{Error, Options, VerifyKey, units::parse_positive_duration};

#[derive(Args)]
#[command(next_help_heading = "Registries")]
pub(crate) struct RegistryFlags {
    /// How often a tag is checked, give or take a fifth
    #[arg(
        long,
        env = "DAVIT_OCI_POLL_INTERVAL",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = parse_positive_duration
    )]
    oci_poll_interval: Duration,
    /// Run only artifacts that cosign has signed with this public key, or another that is given. Repeatable
    #[arg(
        long,
        env = "DAVIT_VERIFY_KEY",
        value_name = "FILE",
        value_delimiter = ','
    )]
    verify_key: Vec<PathBuf>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

// How registries are reached.
#[derive(Args)]
pub(crate) struct ConnectionFlags {
    /// The deadline of one pull or push
    #[arg(
        long,
        env = "DAVIT_OCI_TIMEOUT",
        value_name = "DURATION",
        default_value = "2m",
        value_parser = parse_positive_duration
    )]
    oci_timeout: Duration,
    /// PEM certificates to trust beside the system's
    #[arg(long, env = "DAVIT_OCI_CA_FILE", value_name = "FILE")]
    oci_ca_file: Option<PathBuf>,
    /// A registry, token server or redirect target that is reached without TLS. Repeatable
    #[arg(
        long,
        env = "DAVIT_OCI_PLAIN_HTTP",
        value_name = "HOST[:PORT]",
        value_delimiter = ',',
        value_parser = parse_registry
    )]
    oci_plain_http: Vec<String>,
}

impl RegistryFlags {
    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        options.oci.poll_interval = self.oci_poll_interval;
        for path in &self.verify_key {
            let key = VerifyKey::read(path)
                .map_err(|problem| Error::Options(format!("--verify-key: {problem}")))?;
            options.oci.verify_keys.push(key);
        }
        self.connection.apply(options)
    }
}

impl ConnectionFlags {
    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        if let Some(path) = self.oci_ca_file.as_ref().filter(|path| !path.is_file()) {
            return Err(Error::Options(format!(
                "--oci-ca-file: {} is not a file; check the path",
                path.display()
            )));
        }
        options.oci.timeout = self.oci_timeout;
        options.oci.ca_file = self.oci_ca_file;
        options.oci.plain_http = self.oci_plain_http;
        Ok(())
    }
}

fn parse_registry(text: &str) -> Result<String, String> {
    let is_host = !text.contains('/')
        && format!("oci://{text}/a")
            .parse::<davit_host::Source>()
            .is_ok();
    is_host
        .then(|| text.into())
        .ok_or_else(|| "write the registry as its sources do, such as localhost:5000".into())
}
