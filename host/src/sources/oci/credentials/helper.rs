//! Docker's credential helpers: `docker-credential-NAME get`, with the registry on stdin.

use std::{fmt, io, process::Stdio, time::Duration};

use serde::Deserialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use super::Login;

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// The user name with which a helper says that the secret is an identity token.
const IDENTITY_TOKEN_USER: &str = "<token>";

#[derive(Clone, Debug, PartialEq)]
pub(in crate::sources::oci) struct Helper {
    name: String,
    server: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

impl Helper {
    pub(super) fn new(name: &str, registry: &str) -> Self {
        // Docker stores its own registry's login under this address.
        let server = if registry == "docker.io" {
            "https://index.docker.io/v1/"
        } else {
            registry
        };
        Self {
            name: name.into(),
            server: server.into(),
        }
    }

    /// No error quotes the helper's output, which may hold the secret.
    pub(super) async fn run(&self) -> Result<Login, String> {
        let output = tokio::time::timeout(TIMEOUT, self.output()).await;
        let output = output.map_err(|_| format!("{self} did not answer within {TIMEOUT:?}"))?;
        let output = output.map_err(|error| format!("cannot run {self}: {error}"))?;
        let answer = output.and_then(|json| serde_json::from_slice(&json).ok());
        let Answer { username, secret } = answer.ok_or_else(|| {
            format!(
                "{self} has no login for {}; run `docker login`",
                self.server
            )
        })?;
        Ok(match &*username {
            IDENTITY_TOKEN_USER => Login::IdentityToken(secret),
            _ => Login::Password {
                user: username,
                password: secret,
            },
        })
    }

    /// `None` if the helper fails.
    async fn output(&self) -> io::Result<Option<Vec<u8>>> {
        let mut command = Command::new(self.to_string());
        command
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.kill_on_drop(true).spawn()?;
        let (mut stdin, stdout) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .expect("both are piped");
        // A helper need not read its input.
        let _ = stdin.write_all(self.server.as_bytes()).await;
        drop(stdin);
        let mut output = Vec::new();
        stdout
            .take(MAX_ANSWER_BYTES)
            .read_to_end(&mut output)
            .await?;
        Ok(child.wait().await?.success().then_some(output))
    }
}

impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "docker-credential-{}", self.name)
    }
}
