//! Runs a kubeconfig's credential plugin, as kubectl does.

use std::{
    io::{self, IsTerminal},
    pin::pin,
    process::Stdio,
    time::Duration,
};

use davit_core::text::{printable, truncate};
use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStderr, Command},
    time::timeout,
};

use crate::client::tls::Identity;

const TIME_LIMIT: Duration = Duration::from_secs(120);
/// A person may have to log in.
const TIME_LIMIT_AT_A_TERMINAL: Duration = Duration::from_secs(900);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_LOGGED_BYTES: u64 = 16 << 10;
const MAX_LINE_BYTES: usize = 512;
/// The plugin may have started a daemon, which keeps its standard error open.
const WAIT_FOR_LAST_LINE: Duration = Duration::from_millis(100);

/// What a plugin has printed.
#[derive(Clone)]
pub(super) struct Issued {
    pub(super) token: Option<String>,
    pub(super) identity: Option<Identity>,
    pub(super) expiry: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: Option<String>,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    expiration_timestamp: Option<String>,
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

/// Dropping the future kills the plugin. An error never quotes its arguments or its output.
pub(super) async fn run(plugin: &ExecConfig) -> Result<Issued, String> {
    let program = plugin.command.as_deref().unwrap_or_default();
    let has_terminal = io::stdin().is_terminal();
    let limit = match has_terminal {
        true => TIME_LIMIT_AT_A_TERMINAL,
        false => TIME_LIMIT,
    };
    timeout(limit, output(plugin, program, has_terminal))
        .await
        .unwrap_or_else(|_| Err(format!("did not finish within {limit:?}")))
        .and_then(|output| parse(&output, plugin.api_version.as_deref()))
        .map_err(|problem| format!("the credential plugin {program} {problem}"))
}

fn command(plugin: &ExecConfig, program: &str, has_terminal: bool) -> Result<Command, String> {
    let is_interactive = match plugin.interactive_mode {
        Some(ExecInteractiveMode::Never) => false,
        Some(ExecInteractiveMode::Always) if !has_terminal => {
            return Err("has interactiveMode: Always, but standard input is no terminal".into());
        }
        _ => has_terminal,
    };
    let mut info = json!({
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": is_interactive},
    });
    if plugin.provide_cluster_info {
        info["spec"]["cluster"] = json!(plugin.cluster);
    }
    let mut command = Command::new(program);
    for variable in plugin.env.iter().flatten() {
        if let Some(name) = variable.get("name") {
            command.env(name, variable.get("value").map_or("", String::as_str));
        }
    }
    for name in plugin.drop_env.iter().flatten() {
        command.env_remove(name);
    }
    let inherited_if = |inherits, other| if inherits { Stdio::inherit() } else { other };
    command
        .args(plugin.args.iter().flatten())
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(inherited_if(is_interactive, Stdio::null()))
        .stdout(Stdio::piped())
        .stderr(inherited_if(io::stderr().is_terminal(), Stdio::piped()))
        .kill_on_drop(true);
    // A group of its own lets us kill the plugin's children, but could not read the terminal.
    if !has_terminal {
        command.process_group(0);
    }
    Ok(command)
}

/// Kills the process group of a plugin that has not ended.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            // Fails if the plugin shares our group. Then only the plugin itself is killed.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

async fn output(plugin: &ExecConfig, program: &str, has_terminal: bool) -> Result<Vec<u8>, String> {
    let spawned = command(plugin, program, has_terminal)?.spawn();
    let mut child = Running(spawned.map_err(|error| match &plugin.install_hint {
        Some(hint) => format!("cannot be run: {error}; {}", printable(hint.trim())),
        None => format!("cannot be run: {error}"),
    })?);
    let (stdout, stderr) = (child.0.stdout.take(), child.0.stderr.take());
    let (mut output, mut last_line) = (Vec::new(), String::new());
    let status = {
        let mut logging = pin!(futures::future::maybe_done(log(stderr, &mut last_line)));
        let ending = async {
            if let Some(stdout) = stdout {
                let mut stdout = stdout.take(MAX_OUTPUT_BYTES);
                stdout.read_to_end(&mut output).await?;
            }
            child.0.wait().await
        };
        let mut ending = pin!(ending);
        let status = tokio::select! {
            status = &mut ending => status,
            () = &mut logging => ending.await,
        };
        let _ = timeout(WAIT_FOR_LAST_LINE, logging).await;
        status.map_err(|error| format!("cannot be read: {error}"))?
    };
    match status.success() {
        true => Ok(output),
        false if last_line.is_empty() => Err(format!("failed ({status})")),
        false => Err(format!("failed ({status}): {last_line}")),
    }
}

/// A plugin's standard error may tell the user how to log in.
async fn log(stderr: Option<ChildStderr>, last_line: &mut String) {
    let Some(mut stderr) = stderr else { return };
    let mut lines = BufReader::new((&mut stderr).take(MAX_LOGGED_BYTES)).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        if !line.trim().is_empty() {
            *last_line = printable(truncate(line.trim(), MAX_LINE_BYTES)).into_owned();
            tracing::warn!(line = last_line.as_str(), "the credential plugin says");
        }
    }
    let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
}

fn parse(output: &[u8], api_version: Option<&str>) -> Result<Issued, String> {
    let answer: ExecCredential = serde_json::from_slice(output)
        .or_else(|_| serde_saphyr::from_slice(output))
        .map_err(|_| "printed no ExecCredential")?;
    if let Some((wanted, printed)) = api_version.zip(answer.api_version)
        && wanted != printed
    {
        return Err(format!("printed another apiVersion than {wanted}"));
    }
    let status = answer.status.ok_or("printed no status")?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let certificate = given(status.client_certificate_data);
    let identity = match (certificate, given(status.client_key_data)) {
        (Some(chain), Some(key)) => Some(Identity {
            chain: chain.into(),
            key: key.into(),
        }),
        (None, None) => None,
        _ => return Err("printed only one of a certificate and its key".into()),
    };
    let token = given(status.token);
    if token.is_none() && identity.is_none() {
        return Err("printed neither a token nor a certificate".into());
    }
    let stated = given(status.expiration_timestamp)
        .map(|text| text.parse::<Timestamp>())
        .transpose()
        .map_err(|_| "printed an expirationTimestamp that is no time")?;
    let certified = identity.as_ref().and_then(Identity::expiry);
    Ok(Issued {
        token,
        identity,
        expiry: stated.into_iter().chain(certified).min(),
    })
}
