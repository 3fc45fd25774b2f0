//! `host setup`: the repository's setup script, for those who have only the binary.

use std::{io::Write, process::ExitCode};

use anyhow::Context;

const SCRIPT: &str = include_str!("../../../../embedded/linked/setup.sh");
const RELEASES: &str = include_str!("../../../../embedded/linked/envtest.txt");
const RELEASES_VARIABLE: &str = "DAVIT_ENVTEST_LIST";
const RUST_IS_OPTIONAL: &str = r#"
if ! command -v cargo >/dev/null; then
    echo "setup: cargo is not on PATH, so only Python projects can be built; see https://rustup.rs" >&2
    davit_without_rust=yes
fi
"#;

/// Install what a local cluster and a build need, unless it is there already
///
/// It adds the Rust target wasm32-wasip2 with rustup. It puts etcd, kube-apiserver and kubectl into
/// ~/.cache/davit (or XDG_CACHE_HOME): from conda-forge if micromamba, mamba or conda is on PATH,
/// else from the Kubernetes project's release, whose checksum it verifies. It needs no root.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  host setup && host --local-cluster")]
pub(crate) struct Setup {}

impl Setup {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let releases = tempfile::NamedTempFile::new()
            .and_then(|mut file| file.write_all(RELEASES.as_bytes()).map(|()| file))
            .context("cannot write a temporary file; check TMPDIR")?;
        let mut command = tokio::process::Command::new("bash");
        command.arg("-c").arg([RUST_IS_OPTIONAL, SCRIPT].concat());
        if std::env::var_os(RELEASES_VARIABLE).is_none() {
            command.env(RELEASES_VARIABLE, releases.path());
        }
        // The script says what went wrong.
        let status = command
            .status()
            .await
            .context("cannot run bash, which the setup needs")?;
        Ok(if status.success() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}
